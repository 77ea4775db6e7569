"""Intervals around a forecast, from the errors that the model made on validation windows.

    half width = activity[window, channel] * typical[step, channel] * quantile[channel](level)

`activity` is how much the window moves, against the channel's validation windows. `typical` is the mean
error, and the quantiles are those of the errors divided by both. A channel with few errors of its own
borrows the shape of the others', and few errors in all widen the interval, as in Student's t.

A mixture has one calibration for all series, new ones too. In place of `activity` it has the error that ETS
and Theta expect for that series and step.

A level p is handled as its depth, -log(1 - p), in which an exponential tail is a straight line.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from dpr.common.messages import argument
from dpr.training.windows import Windows, window_deviation

_DEPTHS = 9.25 * np.linspace(0, 1, 48) ** 1.5  # up to 99.99%
_STEP_GROUPS = 16  # at most; they widen along the horizon, as errors change fastest at its start
_MOST_ERRORS, _LEAST_WINDOWS = 2**23, 8  # bounds the memory that calibrating takes
_SHAPE_PRIOR = 20  # independent errors at which a channel's own shape counts as much as the pooled one
_GROWTH_PRIOR = 60  # more for its growth by step, where a large error would otherwise excuse itself
_SCALE_PRIOR = 2  # in values, for its size: channels differ far more in that
_FLOOR_PRIOR, _FLOOR_WINDOWS = 30, 64  # independent errors again, against a sample of those in training
_USUAL_RATIO, _RATIO_PRIOR, _RATIO_RANGE = 1.4, 15, (1e-3, 10)  # of a mixture's errors to those expected
_OPTIMISM = 1.15  # its validation errors are too small by this, having chosen its weights and epochs
_TINY, _FLAT = 1e-9, 1e-5  # in standardised units; a flat window's movement is its mean's rounding error


Levels = float | Sequence[float] | None


def checked_levels(levels: Any) -> list[float]:
    """None, a level or a list of them, as a list."""
    name, several = argument("level"), isinstance(levels, list | tuple | np.ndarray)
    levels = [] if levels is None else list(levels) if several else [levels]
    for level in levels:
        if isinstance(level, bool) or not isinstance(level, Real):
            raise TypeError(f"{name} is {level!r}, but should be a number")
        if not 1 <= float(level) <= 99.99:
            raise ValueError(f"{name} is {level}, but should be a percentage from 1 to 99.99, such as 80")
    return list(dict.fromkeys(map(float, levels)))


def sample_size(windows: Windows) -> int:
    return max(_LEAST_WINDOWS, _MOST_ERRORS // (windows.horizon * windows.view.shape[-1]))


class Intervals(NamedTuple):
    """A calibration. It holds about 70 numbers a channel, whatever the rows and the horizon."""

    movement: np.ndarray  # [C]: the mean of `window_deviation` over the validation windows
    typical: np.ndarray  # [step groups, C]
    quantiles: np.ndarray  # [depths, C]
    samples: np.ndarray  # [C]: the independent errors that a channel's own errors are worth
    pooled: np.ndarray  # []: the same for all channels together

    @classmethod
    @torch.no_grad()
    def calibrate(cls, model: nn.Module, windows: Windows, batch_size: int) -> Self:
        horizon, most = windows.horizon, sample_size(windows)
        model.eval()
        # The movement first, here and below: a user's model may write to its input.
        pairs = [
            (window_deviation(x).cpu(), (model(x) - y).cpu()) for x, y in windows.sample(batch_size, most)
        ]
        movements, errors = (torch.cat(part) for part in zip(*pairs, strict=True))
        del pairs
        movement = movements.mean((0, 1))
        errors /= _activity(movements, movement)

        # The rows that the targets cover: windows overlap, so there are far fewer values than errors.
        rows = min(len(windows) + horizon - 1, len(errors) * horizon)
        values = rows * (~errors.isnan()).float().mean((0, 1))
        # A channel that is forecast exactly says nothing about the others' errors.
        exact = (values > 0) & (errors.abs().nansum((0, 1)) == 0)
        errors[..., exact] = torch.nan
        values[exact] = 0
        signed = errors / errors.abs().nanmean((0, 1))
        samples = values / _redundancy(signed, dim=1)
        pooled = samples.sum() / _redundancy(signed, dim=2)
        del signed

        typical = _typical(errors.abs_(), values, samples)
        errors /= typical[_step_groups(horizon)]
        quantiles = _borrow(*_quantiles(errors.flatten(0, 1).numpy()), samples, _SHAPE_PRIOR)
        typical[:, exact] = 0
        return cls(*(t.numpy() for t in (movement, typical, quantiles, samples, pooled)))

    @classmethod
    def pooling(cls, ratios: Tensor, samples: float) -> Self:
        """From a mixture's errors over those expected, [B, H, C], worth `samples` independent ones."""
        ratios = ratios.where(ratios.isfinite(), torch.nan).mT.flatten(0, 1)[..., None].cpu()
        groups, count = _step_groups(ratios.shape[1]), torch.tensor([samples])
        sizes = torch.stack([ratios[:, groups == g].clamp(*_RATIO_RANGE).nanmean() for g in groups.unique()])
        typical = _borrow(sizes[:, None].log(), torch.tensor(_USUAL_RATIO).log(), count, _RATIO_PRIOR).exp()
        own = _quantiles((ratios / typical[groups]).flatten(0, 1).numpy())[0]
        quantiles = _borrow(own, torch.from_numpy(_DEPTHS)[:, None], count, _SHAPE_PRIOR)
        quantiles *= _OPTIMISM
        return cls(*(t.numpy() for t in (torch.zeros(1), typical, quantiles, count + _SHAPE_PRIOR, count[0])))

    @torch.no_grad()
    def floored(self, model: nn.Module, training: Windows, batch_size: int) -> Self:
        """Widen a channel whose few validation errors are smaller than its errors in training.

        That is luck, all the more so as training stopped where they were least.
        """
        typical = torch.from_numpy(self.typical)[_step_groups(training.horizon)]
        sums = torch.zeros(2, typical.shape[1])
        for inputs, targets in training.sample(batch_size, _FLOOR_WINDOWS):
            activity = self.activity(inputs)
            ratios = ((model(inputs) - targets).abs_() / activity).cpu() / typical
            sums += torch.stack([ratios.nansum((0, 1)), (~ratios.isnan()).sum((0, 1))])
        excess = (sums[0] / sums[1]).nan_to_num(1, posinf=1).clamp(min=1).numpy()
        return self._replace(typical=self.typical * excess ** (_FLOOR_PRIOR / (_FLOOR_PRIOR + self.samples)))

    @property
    def highest_level(self) -> float:
        """The highest level that there were errors enough to check. Beyond it the tail is a guess."""
        return 100 * float(self.pooled) / (float(self.pooled) + 1)

    def half_widths(self, level: float, horizon: int) -> Tensor:
        """[H, C], for a window of ordinary activity."""
        # For an exponential whose mean is estimated from n values, this depth gives the level exactly.
        count = np.maximum(self.samples, 2).astype(np.float64)
        depth = count * np.expm1(-math.log1p(-level / 100) / count)
        # Past what the errors can show, the tail is continued as an exponential.
        checked = np.minimum(depth, math.log1p(max(float(self.pooled), 3)))
        factor = np.maximum(self._quantile(depth), self._quantile(checked) * depth / checked)
        groups = _step_groups(horizon).clamp(max=len(self.typical) - 1)  # a short table checks fewer steps
        return torch.from_numpy(self.typical * factor).float()[groups]

    def activity(self, inputs: Tensor) -> Tensor:
        """[B, 1, C], by which to multiply `half_widths`."""
        return _activity(window_deviation(inputs), torch.from_numpy(self.movement).to(inputs.device))

    def _quantile(self, depths: np.ndarray) -> np.ndarray:
        """Each channel's quantile, at a depth of its own."""
        places, channels = np.interp(depths, _DEPTHS, np.arange(len(_DEPTHS))), np.arange(len(depths))
        below, above = (self.quantiles[side(places).astype(int), channels] for side in (np.floor, np.ceil))
        return below + places % 1 * (above - below)


class Coverage:
    """An observer for `score`, which counts the known targets that lie within each level's interval."""

    def __init__(self, intervals: Intervals, levels: Sequence[float], windows: Windows, counted: Tensor):
        """`counted` [C] says which channels count."""
        device = windows.view.device
        self._intervals, self._counted = intervals, counted.to(device)
        self._widths = {level: intervals.half_widths(level, windows.horizon).to(device) for level in levels}
        self._counts = torch.zeros(len(self._widths) + 1, dtype=torch.int64, device=device)

    def __call__(self, inputs: Tensor, errors: Tensor) -> None:
        self.add(errors, self._intervals.activity(inputs))

    def add(self, errors: Tensor, scale: Tensor) -> None:
        errors = errors / scale.where(self._counted, torch.nan)
        limits: list[Tensor | float] = [*self._widths.values(), math.inf]
        self._counts += torch.stack([(errors <= limit).count_nonzero() for limit in limits])

    def percentages(self) -> dict[str, float]:
        *inside, known = self._counts.tolist()
        return {f"{level:g}": 100 * n / known for level, n in zip(self._widths, inside, strict=True) if known}


def _activity(movement: Tensor, usual: Tensor) -> Tensor:
    # Half of the width is fixed: a calm window can still be followed by a jump.
    return (1 + torch.where(usual > _FLAT, movement / usual, 1)) / 2


def _step_groups(horizon: int) -> Tensor:
    """Each step's group, counted from 0."""
    share = np.log1p(np.arange(horizon) / 4) / math.log1p(horizon / 4)
    return torch.from_numpy(np.unique((share * _STEP_GROUPS).astype(int), return_inverse=True)[1])


def _redundancy(errors: Tensor, dim: int) -> Tensor:
    """How many errors along `dim` are worth one independent error: 1 if unrelated, all if they agree."""
    return (errors.nansum(dim).square().sum() / errors.square().nansum()).nan_to_num(1).clamp(min=1)


def _typical(errors: Tensor, values: Tensor, samples: Tensor) -> Tensor:
    """The mean of absolute errors [windows, H, C] in each group of steps, [groups, C]."""
    groups = _step_groups(errors.shape[1])
    sums, counts = (
        errors.new_zeros(int(groups[-1]) + 1, errors.shape[2]).index_add_(0, groups, by_step)
        for by_step in (errors.nansum(0), (~errors.isnan()).sum(0).float())
    )
    size = sums.sum(0) / counts.sum(0)
    shape = sums / counts / size
    # With few windows the growth along the horizon is mostly chance, so it is flattened too.
    windows = len(errors) * (values > 0).sum()
    pooled_shape = _borrow(shape.nanmean(1, keepdim=True), torch.ones(()), windows, _SHAPE_PRIOR)
    share = (len(errors) + groups.bincount() - 1) / (len(errors) + len(groups) - 1)  # of the targets' rows
    shape = _borrow(shape, pooled_shape, share[:, None] * samples, _GROWTH_PRIOR)
    size = _borrow(size.log(), size.log().nanmedian().nan_to_num(), values, _SCALE_PRIOR).exp()
    return (size * shape).clamp(min=_TINY)


def _quantiles(ratios: np.ndarray) -> tuple[Tensor, Tensor]:
    """The quantiles of [errors, C] at each depth: each channel's own, and those of all together."""
    levels = -np.expm1(-_DEPTHS)

    def of_rows(rows: np.ndarray) -> Tensor:
        rows = np.sort(rows)  # NaN goes last
        places = np.ceil(((~np.isnan(rows)).sum(1, keepdims=True) - 1) * levels).astype(int)
        return torch.from_numpy(np.take_along_axis(rows, places.clip(min=0), 1).T.copy())

    return of_rows(ratios.T), of_rows(ratios.reshape(1, -1)).nan_to_num()


def _borrow(own: Tensor, pooled: Tensor, count: Tensor, prior: float) -> Tensor:
    """Go from `pooled` towards `own` as `count` outgrows `prior`."""
    return pooled + count / (count + prior) * (own - pooled).nan_to_num()
