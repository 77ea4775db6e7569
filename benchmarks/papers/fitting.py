"""One run through `Forecaster`, and the record that it leaves."""

import time
from typing import Any

import pandas as pd

from benchmarks.datasets import SOURCES
from benchmarks.papers.plan import Record, Run, Setup
from dpr import Forecaster


def fit(forecaster: Forecaster, frame: pd.DataFrame, run: Run, setup: Setup) -> Record:
    """Fit on the run's data. After a kill, training goes on from its checkpoint."""
    checkpoint = setup.scratch / f"{run.digest}.checkpoint"
    resumed, started = checkpoint.exists(), time.process_time()
    try:
        forecaster.fit(frame, name=SOURCES[run.data].file, progress=False, checkpoint=checkpoint)
    except Exception:
        checkpoint.unlink(missing_ok=True)  # it may be the cause, if the code has changed since
        raise
    # The time before a kill is unknown, and a part must not pass for the whole.
    seconds = None if resumed else round(time.process_time() - started, 1)
    checkpoint.unlink(missing_ok=True)

    metrics = forecaster.metrics
    return errors(metrics) | {
        "parameters": metrics["parameters"],
        "epochs": len(metrics["epochs"]),
        "best_epoch": metrics["best_epoch"],
        "cpu_seconds": seconds,
    }


def errors(metrics: dict[str, Any]) -> Record:
    return {
        f"{part}_{name}": metrics[part][name] for part in ("validation", "test") for name in ("mse", "mae")
    }
