"""Intervals around a forecast, from the errors that the model made on validation windows.

    half width = spread[side, window, step, series] * typical[step] * quantile(level)

`spread` is the size of error that the members expect. `typical` is the mean of the errors over their spread,
and the quantiles are those of the errors divided by both. One calibration serves all series, new ones too.
Few errors widen the interval, as in Student's t. An interval that a member states itself is averaged in, as
it has the shape of that series' errors, such as the long upper tail of one that is mostly zero.

A level p is handled as its depth, -log(1 - p), in which an exponential tail is a straight line.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dpr.common.messages import argument

STATED_LEVELS = (20, 40, 60, 80)  # of the intervals that a member may state itself

_DEPTHS = 9.25 * np.linspace(0, 1, 48) ** 1.5  # up to 99.99%
_STEP_GROUPS = 16  # at most; they widen along the horizon, as errors change fastest at its start
_SHAPE_PRIOR = 20  # independent errors at which their own shape counts as much as an exponential's
_GROWTH_PRIOR = 40  # more for how they grow by step, as each step has only a few of them
_USUAL_RATIO, _RATIO_PRIOR, _RATIO_RANGE = 1.4, 15, (1e-3, 10)  # of the errors to their spread
_REACH = 3  # standard errors; the usual ratio says nothing of a table whose own is further away
_OPTIMISM = 1.15  # few errors are too small by this, having chosen the weights and epochs
_OPTIMISM_PRIOR = 1000  # independent errors at which half of that is left

Levels = float | Sequence[float] | None


def checked_levels(levels: Any) -> list[float]:
    """None, a level or a list of them, as a list."""
    if levels is None:
        return []
    if not isinstance(levels, list | tuple | np.ndarray):
        levels = [levels]
    name = argument("level")
    for level in levels:
        if isinstance(level, bool) or not isinstance(level, Real):
            raise TypeError(f"{name} is {level!r}, but should be a number")
        if not 1 <= float(level) <= 99.99:
            raise ValueError(f"{name} is {level}, but should be a percentage from 1 to 99.99, such as 80")
    return list(dict.fromkeys(map(float, levels)))


def relative_errors(point: Tensor, spread: Tensor, targets: Tensor) -> Tensor:
    """Each error's size, over the spread on its side."""
    below, above = spread
    return (targets - point).abs_() / below.where(targets < point, above)


class Intervals(NamedTuple):
    """A calibration. It holds about 70 numbers, whatever the table and the horizon."""

    typical: np.ndarray  # [step groups]
    quantiles: np.ndarray  # [depths]
    samples: np.ndarray  # []: the independent errors that it rests on

    @classmethod
    def fit(cls, ratios: Tensor, samples: float) -> Self:
        """From `relative_errors` [B, H, C] that are worth so many independent `samples`."""
        ratios = ratios.where(ratios.isfinite(), torch.nan).cpu()
        groups, count = step_groups(ratios.shape[1]), torch.tensor(samples)
        bounded = ratios.clamp(*_RATIO_RANGE)
        size = bounded.nanmean().nan_to_num(_USUAL_RATIO).log()
        by_group = torch.stack([bounded[:, groups == group].nanmean() for group in groups.unique()])
        growth = by_group.log() - size
        reach = _REACH / math.sqrt(samples)
        usual = torch.tensor(_USUAL_RATIO).log().clamp(size - reach, size + reach)
        size = _borrow(size, usual, count, _RATIO_PRIOR)
        typical = (size + _borrow(growth, torch.zeros(()), count, _GROWTH_PRIOR)).exp()
        own = _quantiles((ratios / typical[groups, None]).numpy())
        optimism = _borrow(torch.ones(()), torch.tensor(_OPTIMISM), count, _OPTIMISM_PRIOR)
        quantiles = optimism * _borrow(own, torch.from_numpy(_DEPTHS), count, _SHAPE_PRIOR)
        return cls(typical.numpy(), quantiles.numpy(), count.numpy())

    @property
    def highest_level(self) -> float:
        """The highest level that there were errors enough to check. Beyond it the tail is a guess."""
        return 100 * float(self.samples) / (float(self.samples) + 1)

    def factors(self, level: float, horizon: int) -> Tensor:
        """[H, 1], by which to multiply the spread."""
        # For an exponential whose mean is estimated from n values, this depth gives the level exactly.
        count = float(self.samples) + _SHAPE_PRIOR
        depth = count * math.expm1(-math.log1p(-level / 100) / count)
        # Past what the errors can show, the tail is continued as an exponential.
        checked = min(depth, math.log1p(max(float(self.samples), 3)))
        at_depth, at_checked = np.interp([depth, checked], _DEPTHS, self.quantiles)
        quantile = max(at_depth, at_checked * depth / checked)
        groups = step_groups(horizon).clamp(max=len(self.typical) - 1)  # a short table checks fewer steps
        return torch.from_numpy(self.typical * quantile).float()[groups, None]

    def widths(self, spread: Tensor, level: float, stated: Tensor | None) -> Tensor:
        """[2, B, H, C]: the interval's reach below and above. A member's `stated` widths count half."""
        widths = spread * self.factors(level, spread.shape[2]).to(spread)
        return widths if stated is None else torch.stack([widths, _at_level(stated, level)]).nanmean(0)

    def bounds(
        self, point: Tensor, spread: Tensor, level: float, stated: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the interval."""
        below, above = self.widths(spread, level, stated)
        return point - below, point + above


class Coverage:
    """Counts the known targets that lie within each level's interval."""

    def __init__(self, intervals: Intervals, levels: Sequence[float], counted: Tensor) -> None:
        """`counted` [C] says which series count."""
        self._intervals, self._counted = intervals, counted
        self._inside, self._known = dict.fromkeys(levels, 0), 0

    def add(self, point: Tensor, spread: Tensor, targets: Tensor, stated: Tensor | None = None) -> None:
        known = ~relative_errors(point, spread, targets).isnan() & self._counted.to(point.device)
        self._known += int(known.count_nonzero())
        errors = (targets - point).where(known, torch.nan)
        for level in self._inside:
            below, above = self._intervals.widths(spread, level, stated)
            self._inside[level] += int(((-below <= errors) & (errors <= above)).count_nonzero())

    def percentages(self) -> dict[str, float]:
        return {f"{level:g}": 100 * n / self._known for level, n in self._inside.items() if self._known}


def step_groups(horizon: int) -> Tensor:
    """Each step's group, counted from 0."""
    share = np.log1p(np.arange(horizon) / 4) / math.log1p(horizon / 4)
    return torch.from_numpy(np.unique((share * _STEP_GROUPS).astype(int), return_inverse=True)[1])


def _at_level(stated: Tensor, level: float) -> Tensor:
    """Interpolate widths at `STATED_LEVELS`, and continue the highest as an exponential tail."""
    depths, depth = -np.log1p(-np.array([0, *STATED_LEVELS]) / 100), -math.log1p(-level / 100)
    if depth >= depths[-1]:
        return stated[-1] * depth / depths[-1]
    shares = [np.interp(depth, depths, unit) for unit in np.eye(len(depths))[1:]]
    return torch.tensordot(stated.new_tensor(shares), stated, dims=1)


def _quantiles(ratios: np.ndarray) -> Tensor:
    """At each depth, of the ratios that are known."""
    known = ratios[~np.isnan(ratios)]
    return torch.from_numpy(np.quantile(known if len(known) else [0.0], -np.expm1(-_DEPTHS), method="higher"))


def _borrow(own: Tensor, pooled: Tensor, count: Tensor, prior: float) -> Tensor:
    """Go from `pooled` towards `own` as `count` outgrows `prior`."""
    return pooled + count / (count + prior) * (own - pooled).nan_to_num()
