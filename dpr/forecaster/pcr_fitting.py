"""PCR on a fitted network: what it is fitted on, how it takes new columns, and what a run records of it."""

import copy
import itertools
import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from dpr.common.messages import listed
from dpr.forecaster.assessment import Assessment, assess, rivals_of
from dpr.forecaster.dataset import Channels, Dataset
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.mixture import Mixture, corrects
from dpr.forecaster.networks import shapes_checked
from dpr.forecaster.scores import mean_errors
from dpr.forecaster.seen_rows import Seen, check_unseen
from dpr.pcr import PCR, UncorrectedWarning
from dpr.pcr.batches import Batches
from dpr.training.windows import Scaler, Windows

_FIT_OPTIONS = ("rounds", "max_features", "joint", "epochs", "learning_rate", "seed", "per_series")
_FIT_AGAIN = "fit a new run on this table, and correct that one"

# Neighbouring windows say nearly the same, so a large table gives a sample: this many series, or windows.
_MOST_SERIES, _FEWEST_WINDOWS = 2**20, 2048


def fit(run: Fitted, data: Dataset, batch_size: int, options: Mapping[str, Any]) -> Fitted:
    """Fit a new correction of the run's network, or of its backbone if it has one already."""
    started = time.perf_counter()
    if (frozen := _frozen(run.network)) is None:
        raise ValueError(
            "a joint fit has retrained this run's model; start from the run that it was made from"
        )
    run = replace(run, seen=run.seen[:1])  # an earlier correction goes, with all that it learned
    check_unseen(run.seen, data.test, data.table, "test", _FIT_AGAIN)
    fitting = {name: value for name, value in options.items() if name in _FIT_OPTIONS}
    pcr = PCR(frozen, **{name: value for name, value in options.items() if name not in fitting})
    training = _shuffled_batches(data.training, batch_size, options["seed"])
    validation = partial(data.validation.batches, batch_size)
    # A constant or young series is left out of validation on purpose, so PCR's advice does not apply.
    with warnings.catch_warnings(action="ignore", category=UncorrectedWarning):
        pcr.fit(training, validation, channels=data.channels.names, **fitting)
    return _assess(run, pcr, frozen, data, batch_size, started)


def add_channels(run: Fitted, data: Dataset, batch_size: int, seed: int) -> Fitted:
    """Solve for the weights of the channels of `data` that come after the run's."""
    started, wider, names = time.perf_counter(), copy.deepcopy(run.pcr), data.channels.names
    check_unseen(run.seen, data.test, data.table, "test", _FIT_AGAIN)
    most = _most_windows(data.training)
    wider.add_channels(lambda: data.training.sample(batch_size, most), names, seed=seed)  # oldest first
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
    """Score `pcr` beside `frozen`. A correction that changes nothing leaves weights and intervals alone."""
    data = replace(data, season=run.season)  # a longer table may show another
    levels = [float(level) for level in run.report["intervals"]["coverage"]]
    rivals, width = rivals_of(data, batch_size), len(data.channels.names)
    widened = width > len(run.channels.names)
    weighted_for_frozen = not (widened or corrects(run.network))

    def assess_with(network: nn.Module) -> Assessment:
        if weighted_for_frozen and not corrects(network):
            return assess(run.mixture.with_network(network), data, rivals, batch_size, levels, run.intervals)
        mixture = run.mixture.with_network(network, width=width, fixed_spread=None)
        if widened:
            mixture = mixture.with_network(network, refitted=None)  # it has no place for the new series
        return assess(Mixture.equal(mixture.members, width), data, rivals, batch_size, levels)

    with shapes_checked(pcr.eval(), data.training):
        corrected = assess_with(pcr)
    report = run.report | corrected.report
    if frozen is None:
        report.pop("frozen", None)
    elif not corrects(pcr):
        report["frozen"] = report["test"]
    elif weighted_for_frozen:
        report["frozen"] = mean_errors(run.mixture.with_network(frozen), data.panel, data.test, batch_size)
    else:
        report["frozen"] = assess_with(frozen).report["test"]
    left_out = [name for name in run.left_out if name not in pcr.channels]
    weights = dict(zip(pcr.channels, pcr.weights.tolist(), strict=True))
    seconds = round(time.perf_counter() - started, 1)
    report |= {
        "model": f"{run.report['model'].removesuffix(' + PCR')} + PCR",
        "data": data.facts | {"left_out": left_out},
        "pcr": pcr.options | pcr.report | {"weights": weights, "seconds": seconds},
    }
    seen = Seen.of(data)
    return replace(
        run,
        channels=data.channels,
        left_out=left_out,
        seen=run.seen if seen.checksum == run.seen[-1].checksum else (*run.seen, seen),
        mixture=corrected.mixture,
        intervals=corrected.intervals,
        recalibrated=corrected.recalibrated or run.recalibrated,
        series_errors=corrected.series_errors,
        report=report,
    )


def _most_windows(windows: Windows) -> int:
    return max(_FEWEST_WINDOWS, _MOST_SERIES // windows.view.shape[2])


def _shuffled_batches(windows: Windows, batch_size: int, seed: int) -> Batches:
    count = math.ceil(_most_windows(windows) / batch_size)
    return lambda: itertools.islice(windows.batches(batch_size, torch.Generator().manual_seed(seed)), count)
