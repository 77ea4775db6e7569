"""From a run to its record. Each backbone is trained once, and kept in the scratch folder.

A run's model is a built-in one, or "least-squares" for the DLinear of least squared error. With no options
it is the frozen backbone. Its options are
    pcr: the options of `PCR`, which is fitted as in the paper, with one strength for all channels;
    per_series: fit it in the default way instead, with a strength for each channel;
    epochs: the most for the backbone.
"""

import time
from dataclasses import replace

import pandas as pd
from filelock import FileLock
from torch import nn

from benchmarks.datasets import GALAXIES, SOURCES, load
from benchmarks.papers.fitting import errors, fit
from benchmarks.papers.plan import Record, Run, Setup
from benchmarks.pcr.tasks import Task, batches, least_squares_dlinear
from dpr import PCR, Forecaster
from dpr.forecaster.run_format import is_run
from dpr.training.scoring import score

LOOKBACK = 96
GALAXY_CHANNELS = 128  # without `full_size`; the families take turns, so each keeps its share
_SCORED_BATCH = 32
_SIZES = {"patchtst": {"d_model": 16, "hidden": 32, "num_layers": 1, "num_heads": 1}}
# Time-Series-Library's defaults.
_FULL_SIZES = {"patchtst": {"d_model": 512, "hidden": 2048, "num_layers": 2, "num_heads": 8}}


def train(run: Run, setup: Setup) -> Record:
    frame = load(run.data, setup.data, setup.download, run.seed)
    if run.data in GALAXIES and not setup.full_size:
        frame = frame.iloc[:, :GALAXY_CHANNELS]
    task = Task.of(frame.to_numpy(float), LOOKBACK, run.horizon, SOURCES[run.data].file)
    backbone = least_squares_dlinear(task) if run.model == "least-squares" else _trained(run, frame, setup)
    if "pcr" not in run.options:
        return _errors(backbone, task)
    started = time.process_time()
    pcr = PCR(backbone, **run.options["pcr"])
    per_series = run.options.get("per_series", False)
    report = pcr.fit(batches(task.training), batches(task.validation), per_series=per_series, seed=run.seed)
    seconds = round(time.process_time() - started, 1)
    return _errors(pcr, task) | {"alpha": report["alpha"], "cpu_seconds": seconds}


def _trained(run: Run, frame: pd.DataFrame, setup: Setup) -> nn.Module:
    run = replace(run, options={name: value for name, value in run.options.items() if name == "epochs"})
    saved = setup.scratch / run.digest
    with FileLock(setup.scratch / f"{run.digest}.training"):  # another worker waits for this one's
        if not is_run(saved):
            sizes = (_FULL_SIZES if setup.full_size else _SIZES).get(run.model, {})
            options = {"protocol": "tslib", "seed": run.seed, "model_options": sizes, **run.options}
            forecaster = Forecaster(run.horizon, LOOKBACK, run.model, **options)
            fit(forecaster, frame, run, setup)
            forecaster.save(saved, overwrite=True)
    return Forecaster.load(saved, device="cpu").network


def _errors(model: nn.Module, task: Task) -> Record:
    return errors(
        {
            "validation": score(model, task.validation, _SCORED_BATCH),
            "test": score(model, task.test, _SCORED_BATCH),
        }
    )
