"""The members of a mixture. Each is a callable that takes a `Context` and returns a `Forecast`.

Axes: B origins, L look-back steps, H horizon steps, C series. Tensors are in standardised units.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpr.forecaster.dataset import Panel
from dpr.forecaster.smoothing import FEWEST_VALUES, Smoothers
from dpr.training.windows import Windows

MEDIAN_CYCLES = 4
_LEVEL_FADING = 0.7  # a season
_LAST_VALUE_FADING = 0.85  # a step
_RECENT_ROWS = 12  # at least
_IDLE_SHARE = 0.2  # of an intermittent series' rows, at least
DECILES = [n / 10 for n in range(1, 10)]  # the median, and the ends of the intervals at `STATED_LEVELS`


class Forecast(NamedTuple):
    point: Tensor  # [B, H, C], and NaN where the member sits out
    spread: Tensor | None = None  # [2, B, H, C]: the size of error that it expects below, and above
    widths: Tensor | None = None  # [levels, 2, B, H, C]: those of its own intervals, at `STATED_LEVELS`


class Smoothed(NamedTuple):
    ets: Tensor
    theta: Tensor
    spread: Tensor  # the size of error that the two expect


@dataclass(frozen=True)
class Context:
    """A batch of forecasts to make. A member may read only the rows before each origin."""

    panel: Panel
    windows: Windows  # its `series` are the panel's values, standardised
    origins: Tensor  # [B]: the first row of each forecast
    inputs: Tensor  # [B, L, C]: the look-back, with its gaps filled
    smoothers: Callable[[], Smoothers]  # they are fitted only if something needs them

    @cached_property
    def smoothed(self) -> Smoothed:
        forecasts, spread = self.smoothers().forecast(self.origins.cpu().numpy(), self.windows.horizon)
        ets, theta = self.panel.scaler.standardise(forecasts, self.inputs.device)
        return Smoothed(ets, theta, torch.from_numpy(spread / self.panel.scaler.std).to(self.inputs))


Member = Callable[[Context], Forecast]


def last_value(context: Context) -> Forecast:
    return Forecast(context.inputs[:, -1:].expand(-1, context.windows.horizon, -1))


def seasonal_naive(context: Context) -> Forecast:
    return repeat_cycle(context, context.panel.season or 1)


def weekly_naive(context: Context) -> Forecast:
    return repeat_cycle(context, max(context.panel.cycles, default=1))


def repeat_cycle(context: Context, length: int) -> Forecast:
    """Repeat the last `length` values, for the series that have a whole cycle."""
    repeated = _earlier(context, _steps(context) % length - length)
    return Forecast(repeated.where(repeated[:, :1].isfinite(), torch.nan))


def seasonal_median(context: Context) -> Forecast:
    """The median of the last few of the longest cycle, moved to the recent level and to the last value."""
    length, season = max(context.panel.cycles, default=1), context.panel.season or 1
    steps = _steps(context)
    lags = length * torch.arange(1, MEDIAN_CYCLES + 1, device=steps.device)[:, None]
    usual = _median(_earlier(context, steps[:length] - lags))[:, steps % length]

    last_season = torch.arange(-season, 0, device=steps.device)
    was_usual = _median(_earlier(context, last_season - lags))
    level = _median((_earlier(context, last_season) - was_usual)[:, :, None]).nan_to_num()
    distance = context.inputs[:, -1:] - was_usual[:, -1:] - level
    ahead = steps[:, None] + 1
    return Forecast(usual + level * _LEVEL_FADING ** (ahead / season) + distance * _LAST_VALUE_FADING**ahead)


def recent_median(context: Context) -> Forecast:
    """The median of the last season. For an intermittent series, its recent deciles are an interval too."""
    season, horizon = context.panel.season or 1, context.windows.horizon
    count = max(_RECENT_ROWS, season)
    recent = _earlier(context, torch.arange(-2 * count, 0, device=context.origins.device))  # [B, rows, C]
    enough = recent[:, count:].isfinite().sum(1, keepdim=True) >= FEWEST_VALUES
    median = _median(recent[:, count:, None]).where(enough, torch.nan)
    stating = _intermittent(recent, season) & ~torch.from_numpy(context.panel.unsteady).to(recent.device)
    if not stating.any():
        return Forecast(median.expand(-1, horizon, -1))
    deciles = recent.new_full((len(DECILES), *stating.shape), torch.nan)
    deciles[:, stating] = recent.mT[stating].nanquantile(recent.new_tensor(DECILES), 1)
    widths = widths_of(deciles[:, :, None]).expand(-1, -1, -1, horizon, -1)
    return Forecast(median.expand(-1, horizon, -1), widths=widths)


def _intermittent(values: Tensor, season: int) -> Tensor:
    """[B, C]: often at its lowest value, at times that neither the last row nor the last season foretells."""
    lowest = values.nan_to_num(torch.inf).amin(1, keepdim=True)
    often_lowest = (values == lowest).sum(1) >= _IDLE_SHARE * values.shape[1]
    scatter = (values - values.nanmedian(1, keepdim=True).values).abs().nanmean(1)
    by_row, by_season = ((values[:, lag:] - values[:, :-lag]).abs().nanmean(1) for lag in (1, season))
    return often_lowest & (torch.minimum(by_row, by_season) > scatter)


def widths_of(deciles: Tensor) -> Tensor:
    """From `DECILES` [9, ...] to a `Forecast`'s widths. Where they cross, the outer ones hold."""
    below, median, above = deciles.split([4, 1, 4])
    outermost_first = torch.stack([median - below, above.flip(0) - median], 1)
    return outermost_first.clamp(min=0).cummin(0).values.flip(0)


def _steps(context: Context) -> Tensor:
    return torch.arange(context.windows.horizon, device=context.origins.device)


def _earlier(context: Context, offsets: Tensor) -> Tensor:
    """[B, *offsets.shape, C]: the values at negative `offsets` from each origin, and NaN before the table."""
    rows = context.origins.view(-1, *[1] * offsets.dim()) + offsets
    return context.windows.series[rows.clamp(min=0)].where(rows[..., None] >= 0, torch.nan)


def _median(values: Tensor) -> Tensor:
    """Over axis 1. Of two middle values, `nanmedian` alone would take the lower."""
    return (values.nanmedian(1).values - (-values).nanmedian(1).values) / 2


def ets(context: Context) -> Forecast:
    return Forecast(context.smoothed.ets)


def theta(context: Context) -> Forecast:
    return Forecast(context.smoothed.theta)


# These are fitted to whatever series they are given, so a run holds only their names.
STATISTICAL: dict[str, Member] = {
    member.__name__: member
    for member in (seasonal_naive, weekly_naive, seasonal_median, recent_median, ets, theta)
}
BASELINES: dict[str, Member] = {
    member.__name__: member for member in (last_value, seasonal_naive, weekly_naive)
}
# These take the level of the past for that of the future.
REPEATING = ("seasonal_naive", "weekly_naive", "seasonal_median", "recent_median")


def suited(members: Mapping[str, Member], panel: Panel) -> dict[str, Member]:
    """Those of `members` whose cycle the panel has."""
    has_cycle = {"weekly_naive": panel.week, "seasonal_median": panel.season}
    return {name: member for name, member in members.items() if has_cycle.get(name, True)}


@dataclass(frozen=True)
class Learned:
    """A module that maps [B, L, C] to [B, H, C], and that was learned from the run's table."""

    module: nn.Module
    refitted: nn.Module | None = None  # the same after learning from all rows, which only `predict` uses

    def __call__(self, context: Context) -> Forecast:
        return Forecast(_without_unsteady(self.module(context.inputs), context))


@dataclass(frozen=True)
class Network(Learned):
    """A learned member with a place for each of the run's series. It sits out for any other."""

    width: int = 0  # the number of places
    alone: bool = False  # whether it is the only member, so that it may not sit out by giving NaN
    fixed_spread: Tensor | None = None  # [H, C]; only a run of format 2 or 3 has one

    def __call__(self, context: Context) -> Forecast:
        inputs, places = context.inputs, torch.from_numpy(context.panel.places)
        # The extra place, -1, takes the series that have none. A user's module may write to this copy.
        wide = inputs.new_zeros(*inputs.shape[:2], self.width + 1)
        wide[..., places] = inputs
        output = self.module(wide[..., :-1].contiguous())
        if self.alone and not output.isfinite().all():
            raise RuntimeError("the model's forecast from these rows is not finite")
        point = _without_unsteady(nn.functional.pad(output, (0, 1), value=torch.nan)[..., places], context)
        if self.fixed_spread is None:
            return Forecast(point)
        return Forecast(point, self.fixed_spread.to(point).expand(2, *point.shape))


def _without_unsteady(point: Tensor, context: Context) -> Tensor:
    return point.masked_fill(torch.from_numpy(context.panel.unsteady).to(point.device), torch.nan)
