"""PCR on a fitted network: what it is fitted on, how it takes new columns, and what a run records of it."""

import copy
import itertools
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from dpr.common.messages import listed
from dpr.forecaster.assessment import assess
from dpr.forecaster.dataset import Channels, Dataset
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.mixture import Mixture
from dpr.forecaster.networks import shapes_checked
from dpr.forecaster.seen_rows import check_unseen
from dpr.pcr import PCR
from dpr.pcr.batches import Batches
from dpr.training.windows import Scaler, Windows

_FIT_OPTIONS = ("rounds", "max_features", "joint", "epochs", "learning_rate", "seed")

# Neighbouring windows say nearly the same, so a large table gives a sample: this many series, or windows.
_MOST_SERIES, _FEWEST_WINDOWS = 2**20, 2048


def fit(run: Fitted, data: Dataset, batch_size: int, options: Mapping[str, Any]) -> Fitted:
    """Fit a new correction of the run's network, or of its backbone if it has one already."""
    started = time.perf_counter()
    if (frozen := _frozen(run.trained)) is None:
        raise ValueError(
            "a joint fit has retrained this run's model; start from the run that it was made from"
        )
    run = replace(run, seen=run.seen[:1])  # an earlier correction goes, with all that it learned
    check_unseen(run.seen, data.test, data.table, "test")
    fitting = {name: value for name, value in options.items() if name in _FIT_OPTIONS}
    pcr = PCR(frozen, **{name: value for name, value in options.items() if name not in fitting})
    training = _batches(data.training, batch_size, options["seed"])
    pcr.fit(training, lambda: data.validation.batches(batch_size), channels=data.channels.names, **fitting)
    return _assess(run, pcr, frozen, data, batch_size, started)


def add_channels(run: Fitted, data: Dataset, batch_size: int, seed: int) -> Fitted:
    """Solve for the weights of the channels of `data` that come after the run's."""
    started, wider, names = time.perf_counter(), copy.deepcopy(run.pcr), data.channels.names
    check_unseen(run.seen, data.test, data.table, "test")
    wider.add_channels(_batches(data.training, batch_size, seed), names, seed=seed)
    return _assess(run, wider, _frozen(wider), data, batch_size, started)


def with_new_channels(run: Fitted, found: Channels) -> Channels:
    """The run's channels as they were, and then the others of `found`."""
    known, old = run.channels, set(run.pcr.channels)
    new = np.array([name not in old for name in found.names])
    if not new.any():
        raise ValueError(f"the data has no new column with enough values; the run has {listed(known.names)}")
    scaler = Scaler(*(np.append(a, b[new]) for a, b in zip(known.scaler, found.scaler, strict=True)))
    names = known.names + [name for name in found.names if name not in old]
    return Channels(names, scaler, np.append(known.constant, found.constant[new]))


def _frozen(network: nn.Module) -> nn.Module | None:
    """The model as it was before PCR, unless a joint fit has changed it."""
    if not isinstance(network, PCR):
        return network
    return None if network.report["joint"] else network.backbone


def _assess(
    run: Fitted, pcr: PCR, frozen: nn.Module | None, data: Dataset, batch_size: int, started: float
) -> Fitted:
    """Score `pcr` beside `frozen`. On the run's own table, what the run has scored is not scored again."""
    before = run.metrics
    same = all(data.facts[fact] == before["data"].get(fact) for fact in ("checksums", "season"))
    name, levels = before["model"].removesuffix(" + PCR"), map(float, before["intervals"]["coverage"])
    with shapes_checked(pcr.eval(), data.training):
        baselines = before["baselines"] if same else None
        state = assess(f"{name} + PCR", _served(run, pcr), data, batch_size, levels, baselines)

    metrics = before | state.metrics
    if frozen is None:
        metrics.pop("frozen", None)
    elif same and frozen is run.network:
        metrics["frozen"] = before["test"]
    else:
        without = assess(name, _served(run, frozen), data, batch_size, (), metrics["baselines"])
        metrics["frozen"] = without.metrics["test"]
    left_out = [name for name in before["data"]["left_out"] if name not in pcr.channels]
    metrics["data"] = data.facts | {"left_out": left_out}
    weights = dict(zip(pcr.channels, pcr.weights.tolist(), strict=True))
    seconds = round(time.perf_counter() - started, 1)
    metrics["pcr"] = pcr.options | pcr.report | {"weights": weights, "seconds": seconds}
    known = state.seen[0].checksums in (seen.checksums for seen in run.seen)
    return replace(state, metrics=metrics, seen=run.seen if known else run.seen + state.seen)


def _served(run: Fitted, network: nn.Module) -> nn.Module | Mixture:
    """The run's model with `network` in place of its own, both scored and refitted."""
    if not (mixture := run.mixture):
        return network
    refitted = {name: member for name, member in mixture.refitted.items() if name != "dprnet"}
    weights = mixture.weights | {"dprnet": 1.0}  # at 0, it would stay out of the next solve
    return Mixture(weights, mixture.learned | {"dprnet": network}, refitted, mixture.season)


def _batches(windows: Windows, batch_size: int, seed: int) -> Batches:
    most = max(_FEWEST_WINDOWS, _MOST_SERIES // windows.view.shape[2])
    count = math.ceil(most / batch_size)
    return lambda: itertools.islice(windows.batches(batch_size, torch.Generator().manual_seed(seed)), count)
