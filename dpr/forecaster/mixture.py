"""A weighted mean of forecasters, and its weights.

ETS, Theta and seasonal naive are fitted to whatever series they are given. DPRNet and the ridge regression
are learned from the run's table. A member that sits out gives NaN, and the others share its weight.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from dpr.forecaster.baseline_models import find_season, fit_ridge
from dpr.forecaster.dataset import Channels, Dataset
from dpr.forecaster.intervals import Coverage
from dpr.forecaster.smoothing import Smoothers
from dpr.training import Recipe, train_further
from dpr.training.scoring import Errors
from dpr.training.windows import Windows
from dpr_kernels import sparse_ridge_fit

MEMBERS = ("dprnet", "ridge", "seasonal_naive", "ets", "theta")
_EQUAL_PRIOR = 2.0  # independent forecasts at which the errors count as much as equal weights
_LEAST_WEIGHT = 1e-6  # so that a member without weight still serves a series that the others sit out


class Batch(NamedTuple):
    """Standardised forecasts from some origins. Each tensor is [B, H, C]."""

    members: dict[str, Tensor]
    last_value: Tensor
    spread: Tensor  # the error that ETS and Theta expect of themselves
    targets: Tensor


@dataclass(frozen=True)
class Mixture:
    weights: dict[str, float]
    learned: dict[str, nn.Module]  # the members that map [B, L, C] to [B, H, C]
    refitted: dict[str, nn.Module]  # the same after learning from all rows, which only `predict` uses
    season: int | None

    @classmethod
    def fit(
        cls, names: Sequence[str], net: nn.Module | None, data: Dataset, recipe: Recipe, epochs: int
    ) -> Self:
        """Join a network that was trained for `epochs` to the other members. `weighted` weighs them."""
        plan, learned, refitted = recipe.schedule(len(data.training), len(data.channels.names)), {}, {}
        every = Windows(data.series, data.training.lookback, data.training.horizon)
        if net is not None:
            learned["dprnet"], refitted["dprnet"] = net, train_further(net, every, recipe, plan, epochs)
        if "ridge" in names and not data.short:
            learned["ridge"] = ridge = fit_ridge(data.training, data.validation, plan.batch_size, True)
            refitted["ridge"] = fit_ridge(every, data.validation, plan.batch_size, True, ridge.penalty)
        weights = {name: 1.0 for name in names if name in learned or name not in ("dprnet", "ridge")}
        seen = data.values[: data.split.validation.stop]
        if len(names) > 1 and len(seen) >= 3 * (data.season or 0) and not find_season(seen):
            weights["seasonal_naive"] = 0  # there is clearly no season to repeat
        return cls(weights, learned, refitted, data.season)

    def mix(self, batch: Batch) -> Tensor:
        """Where every member sits out, the forecast is the last value."""
        forecasts = torch.stack([batch.members[name] for name in self.weights], -1)
        weights = forecasts.new_tensor(list(self.weights.values())).clamp(min=_LEAST_WEIGHT)
        total = (forecasts.isfinite() * weights).sum(-1)
        return ((forecasts.nan_to_num(0, 0, 0) * weights).sum(-1) / total).where(total > 0, batch.last_value)

    @torch.no_grad()
    def batches(
        self, windows: Windows, values: np.ndarray, channels: Channels, size: int, most: int | None = None
    ) -> Iterator[Batch]:
        """Forecast the targets of all windows, or a sample. `values` are `windows.series` in their own units.

        ETS and Theta are fitted to the rows before the first origin, and again when those grow by a third.
        The learned members sit out for the channels that are marked constant.
        """
        series, season, first = windows.series, self.season or 1, windows.target_rows.start
        device, steps = series.device, torch.arange(windows.horizon, device=series.device)
        left = first + windows.drawn(most or len(windows))
        unserved = torch.from_numpy(channels.constant).to(device)
        while len(left):
            near = left <= left[0] * 4 // 3
            block, left = left[near], left[~near]
            smoothers = Smoothers(values[: int(block[-1])], int(block[0]), season)
            for origins in block.split(size):
                inputs, targets = windows.take(origins - first)
                members = {n: net(inputs).masked_fill(unserved, torch.nan) for n, net in self.learned.items()}
                rows = origins[:, None] - season + steps % season
                repeated = series[rows.clamp(min=0)].where(rows[..., None] >= 0, torch.nan)
                members["seasonal_naive"] = repeated + 0 * repeated[:, :1]  # NaN without a whole season
                smoothed, spread = smoothers.forecast(origins.cpu().numpy(), windows.horizon)
                members["ets"], members["theta"] = channels.scaler.standardise(smoothed, device)
                expected = torch.from_numpy(spread / channels.scaler.std).to(targets)
                yield Batch(members, inputs[:, -1:].expand_as(targets), expected, targets)

    def errors(
        self, batches: Iterable[Batch], windows: Windows, coverage: Coverage | None
    ) -> dict[str, Errors]:
        """Of the "mixture", the "last_value", and each member as it would serve alone."""
        sums = {name: Errors(windows) for name in ("mixture", "last_value", *self.weights)}
        for batch in batches:
            alone = {name: f.where(f.isfinite(), batch.last_value) for name, f in batch.members.items()}
            alone |= {"mixture": self.mix(batch), "last_value": batch.last_value}
            for name, errors in sums.items():
                errors.add((alone[name] - batch.targets).abs_(), batch.targets)
            if coverage:
                coverage.add((alone["mixture"] - batch.targets).abs_(), batch.spread)
        return sums

    def weighted(self, batches: list[Batch], forecasts: float) -> Self:
        """Solve for the weights that are not 0, from errors worth so many independent `forecasts`."""
        names = [name for name, weight in self.weights.items() if weight]
        errors = torch.stack([torch.cat([b.members[name] - b.targets for b in batches]) for name in names])
        errors = errors.where(errors.isfinite(), errors.nanmean(0))
        errors /= errors.abs().nanmean((0, 1, 2))  # so that every series counts the same
        errors = errors.nan_to_num(0, 0, 0).flatten(1).cpu().double()
        ridge = _EQUAL_PRIOR / forecasts * float(errors.square().sum(1).mean()) or 1.0
        weights = sparse_ridge_fit(errors, torch.zeros_like(errors[0]), len(errors), ridge)
        return replace(self, weights=self.weights | dict(zip(names, weights.tolist(), strict=True)))
