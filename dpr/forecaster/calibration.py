"""A mixture's weights and intervals, from its errors on the validation windows."""

import math
from dataclasses import replace

import torch

from dpr.forecaster.baseline_models import find_season
from dpr.forecaster.dataset import Dataset
from dpr.forecaster.intervals import Intervals, relative_errors
from dpr.forecaster.mixture import Batch, Mixture
from dpr.forecaster.pretrained import PRETRAINED
from dpr.training.windows import Windows, varies
from dpr_kernels import sparse_ridge_fit

_EQUAL_PRIOR = 2.0  # independent forecasts at which the errors count as much as equal weights
_PRETRAINED_PRIOR = 10.0  # its weight, against 1 for each other member, before there are errors to go by
_MOST_ERRORS, _FEWEST_WINDOWS = 2**21, 2  # bounds the memory that calibrating takes


def sample_size(windows: Windows) -> int:
    """The most windows to calibrate on."""
    return max(_FEWEST_WINDOWS, _MOST_ERRORS // (windows.horizon * windows.view.shape[-1]))


def calibrate(mixture: Mixture, batches: list[Batch], data: Dataset) -> tuple[Mixture, Intervals]:
    """Solve for the weights, and then the intervals, from `batches` of the validation windows."""
    windows, seen = data.validation, data.values[: data.split.validation.stop]
    # Overlapping windows repeat the same errors, and so in part do a table's series.
    rows = len(windows.target_rows)
    origins = min(rows / windows.horizon, mixture.affordable(windows))
    forecasts = origins * math.sqrt(max(1, windows.count_targets()) / rows)
    # A series that has yet to vary has errors of rounding alone, or a scale from the test rows.
    flat = torch.from_numpy(~varies(seen)).to(data.series.device)
    batches = [batch._replace(targets=batch.targets.masked_fill(flat, torch.nan)) for batch in batches]

    names = list(mixture.members)
    if "seasonal_naive" in names[1:] and len(seen) >= 3 * (data.season or 0) and not find_season(seen):
        names.remove("seasonal_naive")  # there is clearly no season to repeat
    solved = solve_weights(batches, names, forecasts)
    pooled = mixture.weights.new_tensor([solved.get(name, 0) for name in mixture.members])
    mixture = replace(mixture, weights=pooled.repeat(len(data.channels.names) + 1, 1))

    ratios = torch.cat([relative_errors(*mixture.mix(batch), batch.targets) for batch in batches])
    return mixture, Intervals.fit(ratios, forecasts * math.sqrt(windows.horizon))


def solve_weights(batches: list[Batch], names: list[str], forecasts: float) -> dict[str, float]:
    """The weights of the members `names`, from errors that are worth so many independent `forecasts`."""
    errors = torch.stack([torch.cat([b.members[name].point - b.targets for b in batches]) for name in names])
    errors = errors.where(errors.isfinite(), errors.nanmean(0))
    errors /= errors.abs().nanmean((0, 1, 2))  # so that every series counts the same
    errors = errors.nan_to_num(0, 0, 0).flatten(1).cpu().double()
    ridge = _EQUAL_PRIOR / forecasts * float(errors.square().sum(1).mean()) or 1.0
    prior = torch.tensor([_PRETRAINED_PRIOR if name == PRETRAINED else 1.0 for name in names]).double()
    # As further errors to fit, the penalty draws the weights to the prior and not to equal ones.
    penalty = math.sqrt(ridge) * (torch.eye(len(names)) - prior / prior.sum())
    errors = torch.cat([errors, penalty], 1)
    weights = sparse_ridge_fit(errors, torch.zeros_like(errors[0]), len(errors))
    return dict(zip(names, weights.tolist(), strict=True))
