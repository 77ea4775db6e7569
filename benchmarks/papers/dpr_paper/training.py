"""From a run's model and options to a `Forecaster`, and from that to a record.

A run's model is "dprnet" or a host. Its options are
    dpr: False for none, or else the layer's options, where a `gamma` of "random" is drawn from the seed;
    moe: DPRNet has a mixture with this many active experts in DPR's place;
    wider, deeper, matched: a host's size (see `build_host`), or widened by the adapter's parameters;
    d_model: DPRNet's width, if not `Forecaster`'s;
    curve: the record also holds each epoch's training loss;
and `Forecaster`'s own. All variants of one size start from the same weights at one seed.
"""

import itertools
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.datasets import SOURCES, load
from benchmarks.papers.dpr_paper.costs import count_costs
from benchmarks.papers.dpr_paper.hosts import Shape, build_host, host_width
from benchmarks.papers.dpr_paper.moe import MoE
from benchmarks.papers.fitting import fit
from benchmarks.papers.plan import Record, Run, Setup
from dpr import DPRNet, Forecaster
from dpr.adapter import attach_dpr
from dpr.common.seeding import seeded
from dpr.models import FIT_OPTIONS
from dpr.tables.splits import default_lookback
from dpr.training import Recipe
from dpr.training.learner import Learner

PAPER_WIDTH = 256  # DPRNet's
_CPU = torch.device("cpu")
_RANDOM_GAMMA = 0.01  # its standard deviation in the authors' code
_TIMED_BATCH = 32  # the paper's batch size


def train(run: Run, setup: Setup) -> Record:
    forecaster = build_forecaster(run, setup.full_size)
    record = fit(forecaster, load(run.data, setup.data, setup.download), run, setup)
    metrics, (lookback, _, channels) = forecaster.metrics, _shape(run)
    window = torch.ones(1, lookback, channels, device=forecaster.device).cumsum(1)
    record |= {
        "modulation": metrics["mean_modulation"],
        "backend": metrics["backend"],
        "macs": count_costs(forecaster.network, window).macs,
    }
    if run.options.get("curve"):
        record["curve"] = [epoch["train_mae"] for epoch in metrics["epochs"]]
    return record


def build_forecaster(run: Run, full_size: bool = False) -> Forecaster:
    options = dict(run.options)
    options.pop("curve", None)
    layer = options.pop("dpr", {})
    if layer and layer.get("gamma") == "random":
        layer = layer | {"gamma": np.random.default_rng(run.seed).normal(0, _RANDOM_GAMMA)}
    lookback, horizon, channels = shape = _shape(run)
    size = {name: options.pop(name) for name in ("wider", "deeper", "d_model") if name in options}
    if options.pop("matched", False):
        size["wider"] = _matching_widening(run.model, shape, full_size)

    model: Any
    with seeded(run.seed, _CPU):
        if run.model != "dprnet":
            model = build_host(run.model, shape, full_size, **size)
            options["adapter"] = True if layer == {} else layer
        else:
            sizes = ({"d_model": PAPER_WIDTH} if full_size else FIT_OPTIONS["dprnet"]) | size
            model = DPRNet(lookback, horizon, channels, use_dpr=layer is not False, **sizes, **layer or {})
            if top_k := options.pop("moe", None):
                for block in model.blocks:
                    block.dpr = MoE(sizes["d_model"], top_k)
    return Forecaster(horizon, lookback, model, protocol="paper", seed=run.seed, **options)


def time_steps(run: Run, _: Setup) -> Record:
    """Time a step of training and of inference on the CPU. Nothing else should be running."""
    model, (lookback, horizon, channels) = build_forecaster(run).model, _shape(run)
    assert isinstance(model, nn.Module)
    with seeded(run.seed, _CPU):
        inputs, targets = torch.randn(_TIMED_BATCH, lookback + horizon, channels).split(
            [lookback, horizon], 1
        )
        learner = Learner(model.train(), Recipe(), 1e-3)
        training = _milliseconds(lambda: learner.step(inputs, targets))
    with torch.no_grad():
        inference = _milliseconds(lambda: model.eval()(inputs))
    return {
        "training_ms": training,
        "inference_ms": inference,
        "threads": torch.get_num_threads(),
        "parameters": _parameters(model),
        "macs": count_costs(model, inputs[:1]).macs,
    }


def _milliseconds(step: Callable[[], object]) -> float:
    """The fastest of five, as the heap grows for the first few."""
    return round(1000 * min(timeit.repeat(step, number=1, repeat=5)), 2)


def _shape(run: Run) -> Shape:
    source = SOURCES[run.data]
    return Shape(
        default_lookback(source.rows, run.horizon, "paper", source.file), run.horizon, source.channels
    )


def _parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _matching_widening(host: str, shape: Shape, full_size: bool) -> float:
    adapted, width = build_host(host, shape, full_size), host_width(host, full_size)
    attach_dpr(adapted)
    step = 4 if full_size else 2  # attention's heads divide a width, and sinusoidal positions come in pairs
    factors = (wider / width for wider in itertools.count(width, step))
    return next(
        f for f in factors if _parameters(build_host(host, shape, full_size, f)) >= _parameters(adapted)
    )
