"""From a run to its record. Each backbone is trained once, and kept in the scratch folder.

A run's model is a built-in one. With no options it is the frozen backbone. Its options are
    pcr: the options of `fit_pcr`;
    epochs: the most for the backbone.
"""

import json
import time
from dataclasses import replace

import pandas as pd
from filelock import FileLock

from benchmarks.datasets import GALAXIES, load
from benchmarks.papers.fitting import errors, fit
from benchmarks.papers.plan import Record, Run, Setup
from dpr import Forecaster

LOOKBACK = 96
GALAXY_CHANNELS = 128  # without `full_size`; the families take turns, so each keeps its share
_SIZES = {"patchtst": {"d_model": 16, "hidden": 32, "num_layers": 1, "num_heads": 1}}
# Time-Series-Library's defaults.
_FULL_SIZES = {"patchtst": {"d_model": 512, "hidden": 2048, "num_layers": 2, "num_heads": 8}}


def train(run: Run, setup: Setup) -> Record:
    frame = load(run.data, setup.data, setup.download, run.seed)
    if run.data in GALAXIES and not setup.full_size:
        frame = frame.iloc[:, :GALAXY_CHANNELS]
    backbone_options = {name: value for name, value in run.options.items() if name != "pcr"}
    frozen, record = _backbone(replace(run, options=backbone_options), frame, setup)
    if "pcr" not in run.options:
        return record
    started = time.process_time()
    metrics = frozen.fit_pcr(frame, **run.options["pcr"]).metrics
    seconds = round(time.process_time() - started, 1)
    report = metrics["pcr"]
    return errors(metrics) | {
        "alpha": report["alpha"],
        "parameters": report["parameters"],
        "cpu_seconds": seconds,
    }


def _backbone(run: Run, frame: pd.DataFrame, setup: Setup) -> tuple[Forecaster, Record]:
    saved, record_file = setup.scratch / run.digest, setup.scratch / f"{run.digest}.json"
    with FileLock(setup.scratch / f"{run.digest}.training"):  # another worker waits for this one's
        if not record_file.exists():
            sizes = (_FULL_SIZES if setup.full_size else _SIZES).get(run.model, {})
            forecaster = Forecaster(
                run.horizon,
                LOOKBACK,
                run.model,
                protocol="tslib",
                seed=run.seed,
                model_options=sizes,
                **run.options,
            )
            record = fit(forecaster, frame, run, setup)
            forecaster.save(saved, overwrite=True)
            record_file.write_text(json.dumps(record))
    return Forecaster.load(saved), json.loads(record_file.read_text())
