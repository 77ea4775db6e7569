"""A ridge regression from [B, L, C] to [B, H, C], as a member and as a baseline; and a table's season."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from dpr.training.windows import Scaler, Windows, varies, window_deviation

# Ridge regression has at most 1,025 unknowns a step, which half a million series settle well.
_RIDGE_LAGS, _RIDGE_SERIES, _RIDGE_WINDOWS = 1024, 2**19, 64
_PENALTIES = torch.logspace(-7, 1, 17, dtype=torch.float64)  # times the number of series
_DRAFTS = 3  # quick fits that improve the guesses at missing targets, before the real one
_CALM = 0.5  # is added to a window's deviation, so that a flat window has a unit too
_OUTLIER = 10  # the most of those units by which a target counts
_Moments = tuple[Tensor, Tensor]

_LONGEST_SEASON, _SEASON_ROWS, _SEASON_CHANNELS = 2048, 2**15, 64
_CLEAR_DIP = 0.25  # of the squared change over a lag, below the largest over any shorter one


class Ridge(nn.Module):
    """One linear map with an intercept from a channel's window to its future, shared by all channels.

    A `relative` one maps the differences from the window's last value, so it keeps to a new level.
    """

    def __init__(self, weight: Tensor, penalty: float, relative: bool = False) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.float())  # [lags + 1, H]; the last row is the intercept
        self.penalty, self.relative = penalty, relative

    def forward(self, x: Tensor) -> Tensor:
        (origin, scale), weight = _origin_and_unit(x, self.relative), self.weight.to(x.device)
        lags = ((x[:, 1 - len(weight) :] - origin) / scale).mT.contiguous()
        return nn.functional.linear(lags, weight[:-1].T, weight[-1]).mT * scale + origin


def _origin_and_unit(x: Tensor, relative: bool) -> tuple[Tensor | float, Tensor | float]:
    return (x[:, -1:], window_deviation(x) + _CALM) if relative else (0, 1)


@torch.no_grad()
def fit_ridge(
    training: Windows, validation: Windows, batch_size: int, relative: bool = False, penalty: float = 0
) -> Ridge:
    """Fit on `training`, with the given `penalty`, or else the one with the least MSE on `validation`.

    Missing targets would give each step a Gram matrix of its own. So they take the last fit's forecast
    instead, and the fit is repeated: its fixed point is the fit to the known targets alone.
    """
    guess = Ridge(torch.zeros(2, training.horizon), 0, relative=True)  # it repeats the last value
    most = max(_RIDGE_WINDOWS, _RIDGE_SERIES // training.view.shape[-1])
    drafts = [most // 8] * _DRAFTS if training.has_gaps else []
    for count in [*drafts, most]:
        fitted = _moments(training, guess, batch_size, count, relative)
        checked = _moments(validation, guess, batch_size, count, relative)
        guess = Ridge(*_best_ridge(fitted, checked, penalty), relative)
    return guess


def _moments(windows: Windows, guess: nn.Module, batch_size: int, most: int, relative: bool) -> _Moments:
    """Return the sums of x xᵀ and x yᵀ over the series, where x is the lags and then a 1."""
    lags = min(windows.lookback, _RIDGE_LAGS)
    sums = windows.view.new_zeros(lags + 1, lags + 1 + windows.horizon, dtype=torch.float64)
    for inputs, targets in windows.sample(batch_size, most):
        if windows.has_gaps:
            known = ~targets.isnan()
            targets = targets.where(known, guess(inputs))
        origin, scale = _origin_and_unit(inputs, relative)
        inputs, targets = (inputs[:, -lags:] - origin) / scale, (targets - origin) / scale
        targets = targets.clamp(-_OUTLIER, _OUTLIER) if relative else targets
        rows = torch.cat([inputs, torch.ones_like(inputs[:, :1]), targets], 1).mT
        rows = (rows[known.any(1)] if windows.has_gaps else rows.flatten(0, 1)).double()
        sums.addmm_(rows[:, : lags + 1].T, rows)
    return sums[:, : lags + 1], sums[:, lags + 1 :]


def _best_ridge(training: _Moments, validation: _Moments, given: float) -> tuple[Tensor, float]:
    gram, cross = training
    count = gram[-1, -1].clamp(min=1)
    mean_x, mean_y = gram[-1, :-1] / count, cross[-1] / count
    # Centring takes the intercept out of the penalty, and one eigenbasis then serves every penalty.
    variances, basis = torch.linalg.eigh(gram[:-1, :-1] / count - mean_x.outer(mean_x))
    rotated = basis.T @ (cross[:-1] / count - mean_x.outer(mean_y))

    def solve(penalty: float) -> Tensor:
        slopes = basis @ (rotated / (variances.clamp(min=0) + penalty)[:, None])
        return torch.cat([slopes, (mean_y - mean_x @ slopes)[None]])

    def validation_error(penalty: float) -> float:  # less the targets' squares, which do not depend on it
        weight = solve(penalty)
        return float((weight * (validation[0] @ weight - 2 * validation[1])).sum())

    best = given / float(count) if given else min(_PENALTIES.tolist(), key=validation_error)
    return solve(best), best * float(count)


def find_season(values: np.ndarray) -> int | None:
    """The shortest lag at which [rows, C] clearly comes back to where it was, if there is one."""
    values = values[-_SEASON_ROWS:]
    moving = np.flatnonzero(varies(values))
    if not len(moving):
        return None
    values = values[:, moving[:: math.ceil(len(moving) / _SEASON_CHANNELS)]]
    mean, std = Scaler.fit(values)
    series = ((values - mean) / std).clip(-4, 4)  # or two spikes would make a season
    change = _squared_change(series, min(len(series) // 3, _LONGEST_SEASON))
    # A trend or a random walk only drifts further with the lag, so it has no dip.
    furthest = np.fmax.accumulate(change)
    dip = np.nan_to_num((furthest - change) / (furthest + 1e-6))
    if dip.max(initial=0) < _CLEAR_DIP:
        return None
    first = int(np.argmax(dip >= 0.8 * dip.max()))  # a season's multiples dip as far as it does
    return first + int(dip[first : first * 3 // 2 + 1].argmax())


def _squared_change(series: np.ndarray, longest: int) -> np.ndarray:
    """The mean of (x[t + lag] - x[t])² over the known pairs, for each lag up to `longest`."""
    values, size = np.nan_to_num(series), len(series) + longest
    known, x, squares = (np.fft.rfft(a, size, axis=0) for a in (~np.isnan(series), values, values**2))
    total = np.fft.irfft(2 * (squares * known.conj() - x * x.conj()).real.sum(1), size)[: longest + 1]
    pairs = np.fft.irfft((known * known.conj()).real.sum(1), size)[: longest + 1]
    return total / np.where(pairs > pairs[0] / 10, pairs, np.nan)
