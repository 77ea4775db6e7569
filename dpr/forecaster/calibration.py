"""A mixture's weights and intervals, from its errors on windows that its members did not learn from.

The pool's weights aim at the least absolute error over all series, and are drawn towards a prior. Each
series' own weights aim at its error alone, and are drawn towards the pool's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dpr.forecaster.baseline_models import find_season
from dpr.forecaster.dataset import Dataset
from dpr.forecaster.intervals import Intervals, relative_errors
from dpr.forecaster.mixture import Batch, Mixture
from dpr.forecaster.pretrained import PRETRAINED
from dpr.training.windows import Windows, varies
from dpr_kernels import sparse_ridge_solve

# A member's weight before there are errors to go by, against 1 for each that is not listed.
_PRIOR_WEIGHTS = {
    PRETRAINED: 4.0,
    "seasonal_naive": 0.5,
    "weekly_naive": 0.5,
    "seasonal_median": 0.5,
    "recent_median": 0.3,
}
_POOL_PRIOR = 3.0  # independent forecasts at which the pool's errors count as much as the prior
_SERIES_PRIOR = 15.0  # the same for one series' errors, against the pool's weights
_SAMPLED_SERIES_PRIOR = 200.0  # with a pretrained member, whose few windows say little about one series
_OLDEST_SHARE = 0.25  # the oldest window's errors count this much, against the newest's
_REWEIGHTINGS = 2  # more gave no gain on the tuning tables
_SMALL_ERROR = 0.3  # of the mean size; keeps a near hit from getting an unbounded share
_MOST_ERRORS, _FEWEST_WINDOWS = 2**20, 2  # bounds the memory that calibrating takes


class Calibration(NamedTuple):
    weights: Tensor  # as in `Mixture`
    intervals: Intervals

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        arrays = (tensors[f"intervals.{field}"].numpy() for field in Intervals._fields)
        return cls(tensors["weights"], Intervals(*arrays))

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        tensors = {f"{prefix}intervals.{k}": torch.from_numpy(a) for k, a in self.intervals._asdict().items()}
        return tensors | {f"{prefix}weights": self.weights}


class Sample(NamedTuple):
    """The forecasts from some or all of the `windows` of one part of a table."""

    windows: Windows
    batches: list[Batch]


def sample_size(windows: Windows) -> int:
    """The most windows to calibrate on."""
    return max(_FEWEST_WINDOWS, _MOST_ERRORS // (windows.horizon * windows.view.shape[-1]))


def calibrate(mixture: Mixture, samples: Sequence[Sample], data: Dataset) -> Calibration:
    """Solve for the weights, and then the intervals. No row after the last of `samples` is read."""
    horizon, seen = samples[0].windows.horizon, data.values[: samples[-1].windows.target_rows.stop]
    # Overlapping windows repeat the same errors, and so in part do a table's series.
    rows = sum(len(windows.target_rows) for windows, _ in samples)
    targets = sum(windows.count_targets() for windows, _ in samples)
    origins = min(rows / horizon, sum(mixture.affordable(windows) for windows, _ in samples))
    forecasts = origins * math.sqrt(max(1, targets) / rows)
    # A series that has yet to vary has errors of rounding alone, or a scale from later rows.
    flat = torch.from_numpy(~varies(seen)).to(data.series.device)
    batches = [
        batch._replace(targets=batch.targets.masked_fill(flat, torch.nan))
        for sample in samples
        for batch in sample.batches
    ]

    names = list(mixture.members)
    # Only a table that was long enough for the ridge regression can show that it has no season to repeat.
    if {"ridge", "seasonal_naive"} <= set(names) and _lacks_season(seen, data.season):
        names.remove("seasonal_naive")
    weights, weighted = torch.zeros_like(mixture.weights), [name in names for name in mixture.members]
    weights[:, weighted] = solve_weights(batches, names, forecasts, origins)

    mixture = replace(mixture, weights=weights)
    mixed = ((mixture.mix(batch), batch.targets) for batch in batches)
    ratios = torch.cat([relative_errors(each.point, each.spread, targets) for each, targets in mixed])
    return Calibration(weights, Intervals.fit(ratios, forecasts * math.sqrt(horizon)))


def _lacks_season(values: np.ndarray, season: int | None) -> bool:
    return len(values) >= 3 * (season or 0) and not find_season(values)


def solve_weights(batches: list[Batch], names: list[str], forecasts: float, origins: float) -> Tensor:
    """[C + 1, members]: each series' weights, and last the pool's.

    The errors are worth so many independent `forecasts` in all, and `origins` for a series without gaps.
    """
    prior = torch.tensor([_PRIOR_WEIGHTS.get(name, 1.0) for name in names], dtype=torch.float64)
    scales, known = _scales(batches, names)
    series_prior = _SAMPLED_SERIES_PRIOR if PRETRAINED in names else _SERIES_PRIOR
    weights = (prior / prior.sum()).expand(len(scales) + 1, -1)
    # Reweighted least squares moves towards the least absolute error, on which a spike has little say.
    for _ in range(_REWEIGHTINGS):
        grams = _grams(batches, names, scales, weights[:-1])
        pooled = _pooled_weights(grams.sum(0), prior, _POOL_PRIOR / forecasts)
        pulls = series_prior / (origins * known)
        own = _own_weights(grams, pooled, pulls) if len(grams) > 1 else pooled[None]
        weights = torch.cat([own, pooled[None]])
    return weights


def _pooled_weights(gram: Tensor, prior: Tensor, pull: float) -> Tensor:
    mean_square = float(gram.diag().mean())
    ridge = pull * mean_square if mean_square else 1.0
    penalty = torch.diag(ridge * prior.mean() / prior)  # alone, this gives weights in proportion to the prior
    return sparse_ridge_solve(gram + penalty, torch.zeros_like(prior), len(prior))


def _own_weights(grams: Tensor, pooled: Tensor, pulls: Tensor) -> Tensor:
    # The penalty is in units of the best member's error, so one that is far worse loses its weight at once.
    squares = grams.diagonal(dim1=1, dim2=2)
    best = squares.amin(1) + 1e-4 * squares.mean(1)
    ridges = (pulls * best).where(best > 0, 1.0)
    return sparse_ridge_solve(grams, ridges[:, None] * pooled, len(pooled), ridges)


def _scales(batches: list[Batch], names: list[str]) -> tuple[Tensor, Tensor]:
    """For each series, the factor that gives its errors a mean size of 1, and the share of known targets."""
    sizes, counts = torch.zeros(2, len(batches[0].places), dtype=torch.float64)
    for batch in batches:
        errors, known = _errors(batch, names)
        counts += known.sum((0, 1))
        sizes += errors.abs_().sum((0, 1, 2)) / len(names)
    targets_per_series = sum(batch.targets[..., 0].numel() for batch in batches)
    return (counts / sizes).where(sizes > 0, 0), counts / targets_per_series


def _grams(batches: list[Batch], names: list[str], scales: Tensor, weights: Tensor) -> Tensor:
    """Each series' Gram matrix of the members' errors, [C, M, M].

    A target counts less the older it is, and the further the mean with these `weights` [C, M] missed it.
    """
    grams = torch.zeros(len(scales), len(names), len(names), dtype=torch.float64)
    lengths = [len(batch.origins) for batch in batches]
    recency = _OLDEST_SHARE ** torch.linspace(1, 0, sum(lengths), dtype=torch.float64)
    for batch, by_age in zip(batches, recency.split(lengths), strict=True):
        errors = _errors(batch, names)[0].mul_(scales)
        missed_by = torch.einsum("mbhc,cm->bhc", errors, weights).abs_()
        shares = by_age[:, None, None] / (missed_by + _SMALL_ERROR)
        grams += torch.einsum("mbhc,nbhc->cmn", errors, errors * shares)
    return grams


def _errors(batch: Batch, names: list[str]) -> tuple[Tensor, Tensor]:
    """The members' errors [M, B, H, C], which are 0 where they are not known, and where they are."""
    errors = torch.stack([batch.members[name].point - batch.targets for name in names]).cpu().double()
    errors = errors.where(errors.isfinite(), errors.nanmean(0))  # for those that sit out
    known = errors[0].isfinite()
    return errors.nan_to_num_(0, 0, 0), known
