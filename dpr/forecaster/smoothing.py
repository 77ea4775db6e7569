"""ETS and Theta, for all the series of a table at once, and the size of error that they expect.

Both take a classical decomposition's season out of a series, and smooth the rest as ETS(A, Ad, A) does:

    error = value - (level + phi * trend + seasonal)
    level, trend, seasonal = level + phi * trend, phi * trend, seasonal, plus (alpha, beta, gamma) * error

Theta is the case of a fixed trend (Hyndman and Billah, 2003). A series' parameters are the mean of a grid,
weighted by likelihood, which is steadier on few values than the best point. A season or a slope counts only
as far as the series' own history supports it.

The loop over time makes many small calls, so it is in NumPy, where they cost less than in torch.
"""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

FEWEST_VALUES = 4

_ALPHAS = (0.02, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0)
_TRENDS = ((0, 0.9, 0), (0.02, 0.85, 1), (0.02, 0.98, 1), (0.2, 0.85, 1), (0.2, 0.98, 1))
# A row is alpha, beta, gamma, phi, and the share of a fitted slope that the trend starts from.
_ETS = [(a, a * b, (1 - a) * g, phi, share) for a in _ALPHAS for g in (0, 0.25) for b, phi, share in _TRENDS]
_THETA = [(alpha, 0, 0, 1, share) for alpha in _ALPHAS for share in (0.5, 1)]
_CHUNK = 256  # series whose states on the whole grid stay in the cache

_SEASON_DECAY = 0.7  # a season's weight in the decomposition, against the next one's
_SMALLEST_FACTOR = 0.1  # dividing by a smaller seasonal factor would magnify noise
_LARGEST_MISFIT = 0.5  # of the level; factors that leave more unexplained turn a chance peak into a trend
_SPIKE = 10  # times the median change from one row to the next
_STRAY_SLOPE = 3  # the squared t statistic of the slope that one stray value at either end makes

_POWERS = np.array([0, 0.25, 0.5, 0.75, 1])  # of the level, to which errors may be proportional
_LEVEL_FLOOR = 4  # times the mean error and its share of the mean level
_TINY = np.finfo(float).tiny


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
        self._first = skipped + first
        values = shifted_rows(values, first)  # all start in row 0
        rows = np.arange(len(values))
        seen = (rows[:, None] < until - self._first) & ~np.isnan(values)
        adjusted, self._offsets, self._factors = deseasonalise(values, season, seen)
        spikes = _spikes(np.where(seen, adjusted, np.nan))
        adjusted -= spikes

        past = np.where(seen, adjusted, np.nan)[: until - skipped]
        chunks = np.split(past, range(_CHUNK, past.shape[1], _CHUNK), axis=1)
        fits = np.concatenate([_fit(chunk, season) for chunk in chunks], -1)  # [parameters, 2, C]
        self._parameters = np.where(seen.sum(0) >= FEWEST_VALUES, fits, np.nan)
        *self._states, errors = map(np.stack, zip(*smooth(adjusted, season, *self._parameters), strict=True))

        spikes[0] = 0  # nothing forecast the first value, so it shows no error
        errors = (errors + spikes[:, None]) * self._factors[rows % season, None]  # [rows, 2, C]
        self._error_sizes = _ErrorSizes(values, errors, seen, halflife=max(6, season))

    @quietly()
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
        forecasts = forecasts * self._factors[phase] + self._offsets[phase]

        impulse = alpha + beta * damped + gamma * ((steps + 1) % season == 0)
        growth = np.sqrt(1 + np.cumsum(impulse**2, 2) - impulse**2).mean(0)
        growth = growth * np.sqrt(1 + (steps + season) / age)  # the parameters are uncertain too
        return forecasts, growth * self._error_sizes.after(age - 1, forecasts.mean(0))


class _ErrorSizes:
    """The size of a one-step error, as a running mean times a power of the level that is forecast.

    The power is near 1 where a season or growth multiplies the noise, 0.5 for counts, and 0 where noise is
    added. So it is what makes intervals wide at a peak and narrow in a trough.
    """

    def __init__(self, values: np.ndarray, errors: np.ndarray, seen: np.ndarray, halflife: int) -> None:
        sizes = np.abs(errors).mean(1)
        # The noisier a series is, the less a low forecast promises a small error.
        error, mean = sizes.mean(0, where=seen), np.abs(values).mean(0, where=seen)
        self._floor = _LEVEL_FLOOR * error * np.nan_to_num(error / mean) + _TINY
        levels = (values - errors.mean(1)).clip(0) + self._floor
        logs = np.where(seen, np.log(levels), np.nan)
        logs -= np.nanmean(logs, 0)  # so that the totals of all powers are in one unit
        totals = np.stack([np.nansum(sizes * np.exp(-power * logs), 0) for power in _POWERS])
        weights = _likelihoods(totals, seen.sum(0) / 2)  # their root, to be cautious
        self._power = np.where(((values < 0) & seen).any(0), 0, _POWERS @ weights / weights.sum(0))
        known = ~np.isnan(values)
        # A ratio of means, since one large error at a level near zero would swamp a mean of ratios.
        totals, units = (_running_sums(each, known, halflife) for each in (sizes, levels**self._power))
        self._running = (totals / units).mean(1)

    def after(self, rows: np.ndarray, forecast: np.ndarray) -> np.ndarray:
        """For a `forecast` [B, H, C] that is made after each series' `rows` [B, 1, C]."""
        running = self._running[rows, np.arange(len(self._power))]
        return running * (forecast.clip(0) + self._floor) ** self._power


def fit_rows(season: int) -> int:
    return max(400, 6 * season)


def shifted_rows(values: np.ndarray, by: np.ndarray, length: int = 0) -> np.ndarray:
    """Move each channel of [rows, C] up `by` rows, or down if that is negative, and fill with NaN."""
    rows = np.arange(length or len(values))[:, None] + by
    inside = (rows >= 0) & (rows < len(values))
    return np.where(inside, np.take_along_axis(values, rows.clip(0, len(values) - 1), 0), np.nan)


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
    multiplies = (
        (np.nansum((unexplained_share * trend) ** 2, 0) < 1.1 * np.nansum(unexplained**2, 0))
        & (np.nanmean(unexplained_share**2, 0) < _LARGEST_MISFIT**2)
        & (1 + shares.min(0) > _SMALLEST_FACTOR)
        & (np.nanmin(past, 0) > 0)
    )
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


def _spikes(values: np.ndarray) -> np.ndarray:
    """By how much a lone value stands far out from its neighbours, and elsewhere 0.

    The newest value is never a spike, as it may start a new level. Nor are the peaks of a series that
    mostly stands still, which are all that it has.
    """
    if len(values) < FEWEST_VALUES:
        return np.zeros_like(values)
    before, middle, after = values[:-2], values[1:-1], values[2:]
    medians = middle.clip(np.minimum(before, after), np.maximum(before, after))
    excess = values - np.concatenate([medians[:1], medians, values[-1:]])
    changes = np.sort(np.abs(np.diff(values, axis=0)), 0)  # NaN goes last
    lower_median = ((~np.isnan(changes)).sum(0, keepdims=True) - 1) // 2
    usual = np.take_along_axis(changes, lower_median, 0)
    return np.where((usual > 0) & (np.abs(excess) > _SPIKE * usual), excess, 0)


def _fit(values: np.ndarray, season: int) -> np.ndarray:
    """The arguments of `smooth` for ETS and for Theta, [6, 2, C]."""
    start, (intercept, early_slope) = np.nanmean(values[:3], 0), _line(values[: max(10, season)])
    count, fits = (~np.isnan(values)).sum(0), []
    for grid, level, slope in (
        (_ETS, intercept - early_slope, early_slope),
        (_THETA, start, _line(values)[1]),
    ):
        points = [point for point in grid if season > 1 or point[2] == 0]  # gamma needs a season
        *rates, share = np.array(points).T[..., None]
        candidates = np.stack(np.broadcast_arrays(*rates, np.where(share > 0, level, start), share * slope))
        totals = sum(np.abs(error) for *_, error in smooth(values, season, *candidates))
        weights = _likelihoods(np.asarray(totals), count)
        fits.append((weights * candidates).sum(1) / weights.sum(0))
    return np.stack(fits, 1)


def _likelihoods(totals: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Relative to the best, of candidates whose `count` Laplace errors have such `totals` [N, C]."""
    totals = totals + _TINY
    return (totals.min(0) / totals) ** count


def _running_sums(values: np.ndarray, known: np.ndarray, halflife: int) -> np.ndarray:
    """[rows, 2, C]: two exponentially weighted sums of `values`, a quick one and one ten times as slow."""
    decay = np.where(known[:, None], 0.5 ** (1 / (halflife * np.array([[1], [10]]))), 1)
    sums = np.where(known, values, 0)[:, None].repeat(2, 1)
    for row in range(1, len(sums)):
        sums[row] += decay[row] * sums[row - 1]
    return sums


def _line(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The intercept and slope of each channel's least-squares line, with a doubtful slope shrunk to 0."""
    rows = np.where(np.isnan(values), np.nan, np.arange(len(values))[:, None])
    centred, mean = rows - np.nanmean(rows, 0), np.nanmean(values, 0)
    span = np.nansum(centred**2, 0)
    slope = np.nan_to_num(np.nansum(centred * (values - mean), 0) / span)
    noise = np.nansum((values - mean - slope * centred) ** 2, 0) / ((~np.isnan(values)).sum(0) - 2)
    t_squared = slope**2 * span / noise
    slope *= np.nan_to_num(1 - _STRAY_SLOPE / t_squared).clip(0, 1)
    return mean - slope * np.nanmean(rows, 0), slope
