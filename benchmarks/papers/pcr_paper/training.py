"""From a run to its record. Each backbone is trained once, and kept in the scratch folder.

A run's model is a built-in one. With no options it is the frozen backbone. Its options are
    pcr: the options of `fit_pcr`;
    rival: "MoLE", "CCM" or "VE";
    epochs: the most for the backbone, and for a rival or a joint fit.
"""

import json
import time
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from filelock import FileLock
from torch import Tensor

from benchmarks.datasets import SOURCES, load
from benchmarks.papers.fitting import errors, fit
from benchmarks.papers.pcr_paper.rivals import build_rival
from benchmarks.papers.plan import Record, Run, Setup
from dpr import Forecaster
from dpr.common.seeding import seeded
from dpr.forecaster.run_format import is_run
from dpr.training.scoring import score
from dpr.training.windows import Windows

LOOKBACK = 96
_SIZES: dict[str, dict[str, int]] = {
    "patchtst": {"d_model": 16, "hidden": 32, "num_layers": 1, "num_heads": 1},
    "itransformer": {"d_model": 64, "hidden": 64, "num_layers": 1, "num_heads": 1},
}
# Time-Series-Library's defaults.
_FULL_SIZE = {"d_model": 512, "hidden": 2048, "num_layers": 2, "num_heads": 8}


def train(run: Run, setup: Setup) -> Record:
    frame = load(run.data, setup.data, setup.download, run.seed)
    frozen, record = _backbone(replace(run, options=_limit(run)), frame, setup)
    if "pcr" in run.options:
        return _pcr(frozen, run, frame)
    if "rival" in run.options:
        return _rival(frozen, run, frame, setup)
    return record


def sizes(model: str, full_size: bool) -> dict[str, int]:
    return {} if model == "dlinear" else _FULL_SIZE if full_size else _SIZES[model]


def calendar(frame: pd.DataFrame, step: str | None) -> np.ndarray:
    """[rows, T]: each row's calendar features, within [-0.5, 0.5].

    Rows with no times are `step` apart. That gives their place in the day and the week up to a shift.
    """
    dated = isinstance(frame.index, pd.DatetimeIndex)
    if not (dated or step):
        raise ValueError("MoLE needs a column of times, and this data has none")
    times = pd.DatetimeIndex(frame.index) if dated else pd.date_range("2001", periods=len(frame), freq=step)
    shares = [times.minute / 59, times.hour / 23, times.day_of_week / 6]
    if dated:
        shares += [(times.day - 1) / 30, (times.day_of_year - 1) / 365]
    return np.stack(shares, 1) - 0.5


def _backbone(run: Run, frame: pd.DataFrame, setup: Setup) -> tuple[Forecaster, Record]:
    saved, record = setup.scratch / run.digest, setup.scratch / f"{run.digest}.json"
    with FileLock(setup.scratch / f"{run.digest}.training"):  # another worker waits for this one's
        if not is_run(saved):
            forecaster = _forecaster(run, run.model, model_options=sizes(run.model, setup.full_size))
            record.write_text(json.dumps(fit(forecaster, frame, run, setup)))
            forecaster.save(saved, overwrite=True)
    return Forecaster.load(saved), json.loads(record.read_text())


def _pcr(frozen: Forecaster, run: Run, frame: pd.DataFrame) -> Record:
    started = time.process_time()
    corrected = frozen.fit_pcr(frame, **run.options["pcr"], **_limit(run))
    seconds, report = time.process_time() - started, corrected.metrics["pcr"]
    unfrozen = frozen.metrics["parameters"] if run.options["pcr"].get("joint") else 0
    return errors(corrected.metrics) | {
        "alpha": report["alpha"],
        "parameters": report["parameters"] + unfrozen,
        "cpu_seconds": round(seconds, 1),
    }


def _rival(frozen: Forecaster, run: Run, frame: pd.DataFrame, setup: Setup) -> Record:
    data, channels = frozen.prepare(frame), len(frozen.columns)
    name, known = run.options["rival"], None
    if name == "MoLE":
        dates = calendar(frame, SOURCES[run.data].step)
        known = dates[data.split.train]
        frame = frame.assign(**{f"calendar {i}": column for i, column in enumerate(dates.T)})
    with seeded(run.seed, frozen.device):
        rival = build_rival(name, frozen.network, next(data.training.batches(1))[0], known)
    batch_size = frozen.recipe.windows_per_batch(channels)  # which a calendar must not change
    forecaster = _forecaster(run, rival, batch_size=batch_size)
    record = fit(forecaster, frame, run, setup)
    if len(forecaster.columns) > channels:
        data = forecaster.prepare(frame)
        parts = {"validation": data.validation, "test": data.test}
        record |= errors({name: _score_first(channels, forecaster, part) for name, part in parts.items()})
    return record


def _score_first(channels: int, forecaster: Forecaster, windows: Windows) -> dict[str, float]:
    """The errors of the first `channels` columns alone."""
    sums = []

    def observe(_: Tensor, absolute: Tensor) -> None:
        kept = absolute[..., :channels].double()
        sums.append(torch.stack([kept.square().nansum(), kept.nansum(), kept.isfinite().sum()]))

    score(forecaster.network, windows, forecaster.recipe.windows_per_batch(channels), observe)
    squares, absolutes, count = torch.stack(sums).sum(0).tolist()
    return {"mse": squares / count, "mae": absolutes / count}


def _forecaster(run: Run, model: str | torch.nn.Module, **options: Any) -> Forecaster:
    return Forecaster(run.horizon, LOOKBACK, model, protocol="tslib", seed=run.seed, **options, **_limit(run))


def _limit(run: Run) -> dict[str, Any]:
    return {"epochs": run.options["epochs"]} if "epochs" in run.options else {}
