"""A weighted mean of members, which is what every run forecasts with. A lone network is a mixture of one.

A member that sits out gives NaN, and the others share its weight. The mean is trimmed, so that one member
cannot carry the forecast away, and the expected error grows where the members disagree.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from dpr.forecaster.baseline_models import fit_ridge
from dpr.forecaster.dataset import LONE_NETWORK, Dataset, Panel
from dpr.forecaster.local_clock import source_rows, source_steps
from dpr.forecaster.members import (
    REPEATING,
    STATISTICAL,
    Context,
    Forecast,
    Learned,
    Member,
    Network,
    last_value,
    suited,
)
from dpr.forecaster.pretrained import PRETRAINED, Pretrained
from dpr.forecaster.smoothing import Smoothers
from dpr.pcr import PCR
from dpr.training import Recipe, train_further
from dpr.training.windows import Windows

MEMBERS = ("dprnet", "ridge", *STATISTICAL)
_TRIM = 0.25  # of the weight, at each end
_DISAGREEMENT = 1.5  # the error to expect, over the members' mean distance from the forecast
_LEAST_WEIGHT = 1e-6  # so that a member without weight still serves a series that the others sit out


class Batch(NamedTuple):
    """Every member's forecast from some origins, in standardised units."""

    origins: Tensor  # [B]
    places: Tensor  # [C], as in `Panel`
    unsteady: Tensor  # [C], as in `Panel`
    members: dict[str, Forecast]
    last_value: Tensor  # [B, H, C]
    spread: Tensor  # [B, H, C]: the error that ETS and Theta expect, for the members that state none
    targets: Tensor  # [B, H, C]


class Mixed(NamedTuple):
    point: Tensor  # [B, H, C]
    spread: Tensor  # [2, B, H, C]: the size of error to expect below, and above
    widths: Tensor | None  # a member's own, as in `Forecast`


@dataclass(frozen=True)
class Mixture:
    members: dict[str, Member]
    weights: Tensor  # [C + 1, members]: a row for each of the run's series, and last the row for any other
    trimmed: bool = True  # False in a run of format 3, whose weights and intervals are for a plain mean

    @classmethod
    def equal(cls, members: dict[str, Member], series: int) -> Self:
        return cls(members, torch.full((series + 1, len(members)), 1 / len(members), dtype=torch.float64))

    @property
    def pooled_weights(self) -> dict[str, float]:
        return dict(zip(self.members, self.weights[-1].tolist(), strict=True))

    @property
    def network(self) -> nn.Module | None:
        return next((member.module for member in self.members.values() if isinstance(member, Network)), None)

    @property
    def pretrained(self) -> Pretrained | None:
        member = self.members.get(PRETRAINED)
        return member if isinstance(member, Pretrained) else None

    def affordable(self, windows: Windows, most: int | None = None) -> int:
        """How many of `windows` `batches` forecasts. A pretrained member is too slow for them all."""
        count = min(len(windows), most or len(windows))
        return min(count, self.pretrained.most_windows) if self.pretrained else count

    def with_network(self, module: nn.Module, **fields: Any) -> Self:
        """Put `module` in the place of the network, and change any other `fields` of that member."""
        members = {
            name: replace(member, module=module, **fields) if isinstance(member, Network) else member
            for name, member in self.members.items()
        }
        return replace(self, members=members)

    def refitted(self) -> Self:
        """With the members that have learned from all rows. A correction holds only for its own backbone."""
        members = dict(self.members)
        for name, member in members.items():
            if isinstance(member, Learned) and member.refitted is not None and not corrects(member.module):
                members[name] = replace(member, module=member.refitted)
        return replace(self, members=members)

    def mix(self, batch: Batch) -> Mixed:
        """Where every member sits out, the forecast is the last value."""
        forecasts = [batch.members[name] for name in self.members]
        points = torch.stack([forecast.point for forecast in forecasts], -1)  # [B, H, C, M]
        shares = points.isfinite() * self._weights_for(batch)
        total = shares.sum(-1, keepdim=True)
        points, shares = points.nan_to_num_(0, 0, 0), shares.div_(total).nan_to_num_()
        spread = batch.spread.expand(2, -1, -1, -1)
        for forecast, share in zip(forecasts, shares.unbind(-1), strict=True):
            if forecast.spread is not None:
                moved = spread + share * (forecast.spread - batch.spread)
                spread = moved.where(batch.spread.isfinite(), forecast.spread).where(share > 0, spread)
        if self.trimmed and len(forecasts) > 1:
            point = _trimmed_mean(points, shares)
            disagreement = (points - point[..., None]).abs_().mul_(shares).sum(-1)
            spread = torch.hypot(spread, _DISAGREEMENT * disagreement)
        else:
            point = (shares * points).sum(-1)
        # A pretrained member comes last, and states better intervals than the recent median.
        widths = next((each.widths for each in reversed(forecasts) if each.widths is not None), None)
        return Mixed(point.where(total[..., 0] > 0, batch.last_value), spread, widths)

    def _weights_for(self, batch: Batch) -> Tensor:
        """[C, M]. Where the past misleads, a member that repeats it serves only if no other does."""
        weights = self.weights[batch.places].clamp(min=_LEAST_WEIGHT)
        repeats = torch.tensor([name in REPEATING for name in self.members])
        return weights.masked_fill(batch.unsteady[:, None] & repeats, _LEAST_WEIGHT**2).to(batch.last_value)

    @torch.no_grad()
    def batches(
        self,
        panel: Panel,
        windows: Windows,
        size: int,
        most: int | None = None,
        rivals: Mapping[str, Member] | None = None,
        with_spread: bool = True,
    ) -> Iterator[Batch]:
        """Forecast the targets of all windows, or of a sample of `most`, with the members and any `rivals`.

        ETS and Theta are fitted to the rows before the first origin, and again for each of `_blocks`. They
        give the spread, which costs more than a small network's forecast. Without it, that is NaN.
        """
        first, members = windows.target_rows.start, {**(rivals or {}), **self.members}
        places, unsteady = torch.from_numpy(panel.places), torch.from_numpy(panel.unsteady)
        for block in _blocks(first + windows.drawn(self.affordable(windows, most)), panel.clock):
            past, past_windows = _on_clock_of(int(block[0]), panel, windows)
            values = past.values[: int(block[-1])]
            smoothers = cache(partial(Smoothers, values, int(block[0]), panel.season or 1))
            for origins in block.split(size):
                inputs, targets = past_windows.take(origins - first)
                context = Context(past, past_windows, origins, inputs, smoothers)
                forecasts = {name: member(context) for name, member in members.items()}
                last = last_value(context).point
                spread = context.smoothed.spread if with_spread else torch.full_like(last, torch.nan)
                batch = Batch(origins, places, unsteady, forecasts, last, spread, targets)
                yield _at_local_times(batch, context)


def _trimmed_mean(points: Tensor, shares: Tensor) -> Tensor:
    """The weighted mean over the last axis, without the lowest and the highest `_TRIM` of the weight."""
    points, order = points.sort(-1)
    below = shares.gather(-1, order).cumsum_(-1).sub_(_TRIM).clamp_(0, 1 - 2 * _TRIM)
    kept = below.diff(dim=-1, prepend=torch.zeros_like(below[..., :1]))
    return kept.mul_(points).sum(-1) / (1 - 2 * _TRIM)


def _blocks(origins: Tensor, clock: np.ndarray | None) -> Iterator[Tensor]:
    """Split `origins` where the history has grown by a third, or the clocks have changed."""
    while len(origins):
        near = origins <= origins[0] * 4 // 3
        if clock is not None:
            ahead = torch.from_numpy(clock).to(origins.device)[origins - 1]
            near &= (ahead == ahead[0]).all(1).cummin(0).values
        yield origins[near]
        origins = origins[~near]


def _on_clock_of(origin: int, panel: Panel, windows: Windows) -> tuple[Panel, Windows]:
    """The same series, with the rows before `origin` moved to the local clock that holds there."""
    if panel.clock is None:
        return panel, windows
    rows = source_rows(panel.clock, origin)
    values = np.take_along_axis(panel.values, rows[: len(panel.values)], 0)
    series = windows.series.take_along_dim(torch.from_numpy(rows).to(windows.series.device), 0)
    covered = slice(windows.target_rows.start - windows.lookback, windows.target_rows.stop)
    return replace(panel, values=values), Windows(series, windows.lookback, windows.horizon).within(covered)


def _at_local_times(batch: Batch, context: Context) -> Batch:
    """Move the forecasts of the steps that come after the clocks change.

    When they go forward, the last step needs a forecast past the horizon. It takes the nearest one, plus the
    change between the same two times in an earlier cycle.
    """
    panel, series, horizon = context.panel, context.windows.series, context.windows.horizon
    if panel.clock is None:
        return batch
    wanted = source_steps(panel.clock, batch.origins, horizon).expand_as(batch.targets)
    steps = wanted.clamp(0, horizon - 1)
    cycle = max(panel.cycles, default=1)
    earlier = batch.origins[:, None, None] - (wanted.clamp(min=0) // cycle + 1) * cycle
    channels = torch.arange(series.shape[1], device=series.device)
    there, nearest = (
        series[(earlier + each).clamp(0, len(series) - 1), channels] for each in (wanted, steps)
    )
    change = (there - nearest).nan_to_num() if panel.cycles else 0

    def moved(forecast: Forecast) -> Forecast:
        sizes = (None if each is None else each.gather(-2, steps.expand_as(each)) for each in forecast[1:])
        return Forecast(forecast.point.gather(1, steps) + change, *sizes)

    members = {name: moved(forecast) for name, forecast in batch.members.items()}
    return batch._replace(members=members, spread=batch.spread.gather(1, steps))


def corrects(module: nn.Module | None) -> bool:
    """Whether `module` is a PCR that changes its backbone's forecast."""
    return isinstance(module, PCR) and bool(module.alpha or module.report["joint"])


def fit_members(data: Dataset, network: nn.Module | None, recipe: Recipe, epochs: int) -> dict[str, Member]:
    """The task's members, given its `network` that was trained for `epochs`. A short table learns none."""
    names, width = data.task.members, len(data.channels.names)
    if network is not None and data.task.lone_network:
        return {LONE_NETWORK: Network(network, width=width, alone=True)}
    members: dict[str, Member] = {}
    plan = recipe.schedule(len(data.training), width)
    every = Windows(data.series, data.training.lookback, data.training.horizon)
    if network is not None:
        members["dprnet"] = Network(network, train_further(network, every, recipe, plan, epochs), width)
    if "ridge" in names and not data.short:
        ridge = fit_ridge(data.training, data.validation, plan.batch_size, relative=True)
        refitted = fit_ridge(every, data.validation, plan.batch_size, relative=True, penalty=ridge.penalty)
        members["ridge"] = Learned(ridge, refitted)
    statistical = {name: STATISTICAL[name] for name in names if name in STATISTICAL}
    return members | (statistical if len(names) == 1 else suited(statistical, data.panel))
