"""The members of a mixture. Each is a callable that takes a `Context` and returns a `Forecast`.

Axes: B origins, L look-back steps, H horizon steps, C series. Tensors are in standardised units.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpr.forecaster.dataset import Panel
from dpr.forecaster.smoothing import Smoothers
from dpr.training.windows import Windows


class Forecast(NamedTuple):
    point: Tensor  # [B, H, C], and NaN where the member sits out
    spread: Tensor | None = None  # [2, B, H, C]: the size of error that it expects below, and above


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
    smoothers: Smoothers

    @cached_property
    def smoothed(self) -> Smoothed:
        forecasts, spread = self.smoothers.forecast(self.origins.cpu().numpy(), self.windows.horizon)
        ets, theta = self.panel.scaler.standardise(forecasts, self.inputs.device)
        return Smoothed(ets, theta, torch.from_numpy(spread / self.panel.scaler.std).to(self.inputs))


Member = Callable[[Context], Forecast]


def last_value(context: Context) -> Forecast:
    return Forecast(context.inputs[:, -1:].expand(-1, context.windows.horizon, -1))


def seasonal_naive(context: Context) -> Forecast:
    return repeat_cycle(context, context.panel.season or 1)


def repeat_cycle(context: Context, length: int) -> Forecast:
    """Repeat the last `length` values, for the series that have a whole cycle."""
    steps = torch.arange(context.windows.horizon, device=context.origins.device)
    rows = context.origins[:, None] - length + steps % length
    repeated = context.windows.series[rows.clamp(min=0)]
    has_whole_cycle = (rows[:, :1, None] >= 0) & repeated[:, :1].isfinite()
    return Forecast(repeated.where(has_whole_cycle, torch.nan))


def ets(context: Context) -> Forecast:
    return Forecast(context.smoothed.ets)


def theta(context: Context) -> Forecast:
    return Forecast(context.smoothed.theta)


# These are fitted to whatever series they are given, so a run holds only their names.
STATISTICAL: dict[str, Member] = {"seasonal_naive": seasonal_naive, "ets": ets, "theta": theta}
BASELINES: dict[str, Member] = {"last_value": last_value, "seasonal_naive": seasonal_naive}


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
