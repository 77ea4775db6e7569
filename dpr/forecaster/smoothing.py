"""ETS and Theta, for all the series of a table at once.

Both take a classical decomposition's season out of a series, and smooth the rest as ETS(A, Ad, A) does:

    error = value - (level + phi * trend + seasonal)
    level, trend, seasonal = level + phi * trend, phi * trend, seasonal, plus (alpha, beta, gamma) * error

Theta is the case of a fixed trend (Hyndman and Billah, 2003). A series' parameters are the mean of a grid,
weighted by likelihood, which is steadier on few values than the best point. The loop over time makes many
small calls, so it is in NumPy, where they cost less than in torch.
"""

import contextlib
import warnings
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

_ALPHAS = (0.02, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0)
_TRENDS = ((0, 0.9, 0), (0.02, 0.85, 1), (0.02, 0.98, 1), (0.2, 0.85, 1), (0.2, 0.98, 1))
# A row is alpha, beta, gamma, phi, and the share of a fitted slope that the trend starts from.
_ETS = [(a, a * b, (1 - a) * g, phi, share) for a in _ALPHAS for g in (0, 0.25) for b, phi, share in _TRENDS]
_THETA = [(alpha, 0, 0, 1, share) for alpha in _ALPHAS for share in (0.5, 1)]
_FEWEST_VALUES = 4
_SEASON_DECAY = 0.8  # a season's weight in the decomposition, against the next one's
_CHUNK = 256  # series whose states on the whole grid stay in the cache


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """NumPy warns of a series that has no values, or no change, though NaN is the answer that is wanted."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning), np.errstate(all="ignore"):
        yield


class Smoothers:
    """Fit both to the rows of `values` [rows, C] before `until`, and follow the later rows unchanged."""

    @quietly()
    def __init__(self, values: np.ndarray, until: int, season: int) -> None:
        skipped = max(0, until - fit_rows(season))
        values, self._season = values[skipped:], season
        first = np.isnan(values).argmin(0)
        self._first, values = skipped + first, shifted_rows(values, first)  # all start in row 0
        seen = np.arange(len(values))[:, None] < until - self._first
        adjusted, self._offsets, self._factors = deseasonalise(values, season, seen)
        past = np.where(seen, adjusted, np.nan)[: until - skipped]
        chunks = np.split(past, range(_CHUNK, past.shape[1], _CHUNK), axis=1)
        fits = np.concatenate([_fit(chunk, season) for chunk in chunks], -1)  # [parameters, 2, C]
        self._parameters = np.where((~np.isnan(past)).sum(0) >= _FEWEST_VALUES, fits, np.nan)
        *self._states, errors = map(np.stack, zip(*smooth(adjusted, season, *self._parameters), strict=True))
        self._error_sizes = _running_size(np.abs(errors).mean(1), ~np.isnan(adjusted), max(6, season))

    def forecast(self, origins: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
        """Both forecasts from the rows before each origin, [2, B, H, C], and their expected error."""
        season, steps, series = self._season, np.arange(horizon)[:, None], np.arange(len(self._first))
        alpha, beta, gamma, phi = self._parameters[:4, :, None, None]
        level, trend, seasonal = (state.swapaxes(0, 1) for state in self._states)
        age = (origins[:, None, None] - self._first).clip(1)  # [B, 1, C]
        damped, same_phase = np.cumsum(phi ** (steps + 1), 2), age - season + steps % season
        forecasts = level[:, age - 1, series] + damped * trend[:, age - 1, series]
        forecasts += seasonal[:, same_phase.clip(0), series] * (same_phase >= 0)
        phase = (age + steps) % season, series
        impulse = alpha + beta * damped + gamma * ((steps + 1) % season == 0)
        growth = np.sqrt(1 + np.cumsum(impulse**2, 2) - impulse**2).mean(0)
        growth = growth * np.sqrt(1 + (steps + season) / age)  # the parameters are uncertain too
        spread = growth * self._error_sizes[age - 1, series]
        return forecasts * self._factors[phase] + self._offsets[phase], spread


def fit_rows(season: int) -> int:
    return max(400, 6 * season)


def shifted_rows(values: np.ndarray, by: np.ndarray, length: int = 0) -> np.ndarray:
    """Move each channel of [rows, C] up `by` rows, or down if that is negative, and fill with NaN."""
    rows = np.arange(length or len(values))[:, None] + by
    inside = (rows >= 0) & (rows < len(values))
    return np.where(inside, np.take_along_axis(values, rows * inside, 0), np.nan)


def smooth(values: np.ndarray, season: int, *parameters: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield each row's level, trend, seasonal state and error. A missing value has no error."""
    alpha, beta, gamma, phi, level, trend = parameters
    seasonal, known = [np.zeros_like(level)] * season, ~np.isnan(values)
    for row, value in enumerate(np.nan_to_num(values)):
        trend = phi * trend
        level = level + trend
        error = (value - level - seasonal[row % season]) * known[row]
        level, trend = level + alpha * error, trend + beta * error
        seasonal[row % season] = seasonal[row % season] + gamma * error
        yield level, trend, seasonal[row % season], error


def deseasonalise(values: np.ndarray, season: int, seen: np.ndarray | bool = True) -> tuple[np.ndarray, ...]:
    """`values` without the season of those `seen`, and its offsets and factors, [season, C] each."""
    past, phases = np.where(seen, values, np.nan), np.arange(len(values)) % season
    filled = pd.DataFrame(past).ffill(limit_area="inside").to_numpy()
    padded = np.pad(filled, [(season // 2, season // 2), (0, 0)], constant_values=np.nan)
    taps = np.ones(season) if season % 2 else np.convolve(np.ones(season), [0.5, 0.5])
    trend = sliding_window_view(padded, len(taps), axis=0) @ taps / season
    offsets, unexplained = _phase_means(past - trend, season)
    shares, unexplained_share = _phase_means(past / trend - 1, season)
    fits = np.nansum((unexplained_share * trend) ** 2, 0) < 1.1 * np.nansum(unexplained**2, 0)
    multiplies = fits & (np.nanmin(past, 0) > 0) & (shares.min(0) > -0.9)  # a tiny factor magnifies noise
    offsets, factors = np.where(multiplies, 0, offsets), np.where(multiplies, 1 + shares, 1)
    return (values - offsets[phases]) / factors[phases], offsets, factors


def _phase_means(values: np.ndarray, season: int) -> tuple[np.ndarray, np.ndarray]:
    """Each phase's mean, shrunk towards 0 as far as chance explains it (James-Stein), and what is left."""
    cycles = np.pad(values, [(0, -len(values) % season), (0, 0)], constant_values=np.nan)
    cycles = cycles.reshape(-1, season, values.shape[1])
    known = ~np.isnan(cycles)
    weights = known * _SEASON_DECAY ** known[::-1].cumsum(0)[::-1]
    means = np.nansum(weights * cycles, 0) / weights.sum(0)
    means = np.nan_to_num(means - np.nanmean(means, 0))
    rest = (cycles - means).reshape(-1, values.shape[1])[: len(values)]
    noise = np.nansum(rest**2, 0) / (known.sum((0, 1)) - season).clip(0)
    chance = (season - 1) * noise / (known.sum(0) * means**2).sum(0)
    return means * np.nan_to_num(1 - chance).clip(0, 1), rest


def _fit(values: np.ndarray, season: int) -> np.ndarray:
    """The arguments of `smooth` for ETS and for Theta, [6, 2, C]."""
    start, (intercept, early_slope) = np.nanmean(values[:3], 0), _line(values[: max(10, season)])
    count, fits = (~np.isnan(values)).sum(0), []
    for grid, level, slope in (
        (_ETS, intercept - early_slope, early_slope),
        (_THETA, start, _line(values)[1]),
    ):
        *rates, share = np.array([row for row in grid if season > 1 or not row[2]]).T[..., None]
        points = np.stack(np.broadcast_arrays(*rates, np.where(share > 0, level, start), share * slope))
        squares = sum(error**2 for *_, error in smooth(values, season, *points)) + np.finfo(float).tiny
        weights = (squares.min(0) / squares) ** (count / 4)  # the root of the likelihood, to be cautious
        fits.append((weights * points).sum(1) / weights.sum(0))
    return np.stack(fits, 1)


def _running_size(errors: np.ndarray, known: np.ndarray, halflife: int) -> np.ndarray:
    """The mean of two exponentially weighted means of `errors`: a quick one, and one ten times as slow."""
    decay = 0.5 ** (1 / (halflife * np.array([[1], [10]])))
    steps = zip(np.where(known[:, None], decay, 1), errors[:, None] * (1 - decay), strict=True)
    _, *sums = accumulate(steps, lambda total, step: step[0] * total + step[1], initial=0)
    return (np.array(sums) / (1 - decay ** known.cumsum(0)[:, None])).mean(1)


def _line(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The intercept and slope of each channel's least-squares line."""
    rows = np.arange(len(values))[:, None] + 0 * values
    centred, mean = rows - np.nanmean(rows, 0), np.nanmean(values, 0)
    slope = np.nan_to_num(np.nansum(centred * (values - mean), 0) / np.nansum(centred**2, 0))
    return mean - slope * np.nanmean(rows, 0), slope
