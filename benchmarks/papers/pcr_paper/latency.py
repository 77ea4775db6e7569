"""The time of one window's forecast on the CPU. Weights do not affect it, so nothing is trained."""

import statistics
import timeit

import numpy as np
import torch

from benchmarks.datasets import SOURCES
from benchmarks.papers.pcr_paper.rivals import build_rival
from benchmarks.papers.pcr_paper.training import LOOKBACK, sizes
from benchmarks.papers.plan import Record, Run, Setup
from dpr import PCR
from dpr.common.seeding import seeded
from dpr.models import MODELS

_CALLS, _CALENDAR = 201, 5


def time_window(run: Run, setup: Setup) -> Record:
    """The median call. Nothing else should be running."""
    channels = SOURCES[run.data].channels
    with seeded(run.seed, torch.device("cpu")):
        model = MODELS[run.model](LOOKBACK, run.horizon, channels, **sizes(run.model, setup.full_size))
        inputs, targets = torch.randn(8, LOOKBACK + run.horizon, channels).split([LOOKBACK, run.horizon], 1)
        window = inputs[:1].contiguous()
        if "pcr" in run.options:
            # With its head named, PCR reads the backbone as the rivals do, and not by its fast path.
            model = PCR(model, head="head", **run.options["pcr"])
            model.fit([(inputs, targets)], [(inputs, targets)], rounds=1)
        elif name := run.options.get("rival"):
            calendar = np.eye(_CALENDAR) if name == "MoLE" else None
            model = build_rival(name, model, window, calendar)
            if calendar is not None:
                window = torch.cat([window, torch.zeros(1, LOOKBACK, _CALENDAR)], 2)
    model.eval()
    with torch.no_grad():
        seconds = statistics.median(timeit.repeat(lambda: model(window), number=1, repeat=_CALLS))
    return {"latency_ms": round(1000 * seconds, 3), "threads": torch.get_num_threads()}
