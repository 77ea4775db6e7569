"""How non-stationary a data set is, by the three measures of the DPR paper's Table 7.

Each is taken for every standardised channel x, and averaged:

    adf_p             the p-value of g = 0 in  dx[t] = a + g * x[t-1] + sum_i d[i] * dx[t-i] + noise
    spectral_entropy  -sum(P * log P) / log(bins), where P is each frequency's share of the power
    vov               std(s) / mean(s), where s is the standard deviation in a rolling window of one day
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from statsmodels.tsa.adfvalues import mackinnonp

from dpr.common.checks import check_choice, check_counts
from dpr.common.messages import listed
from dpr.tables.notes import Notes, warn_of_changes
from dpr.tables.read_options import ReadOptions
from dpr.tables.splits import split_rows
from dpr.tables.table import Data, as_table

Summary: TypeAlias = dict[str, Any]  # holds only what JSON can

MEASURES = ("adf_p", "spectral_entropy", "vov")
# The settings that reproduce the paper's table.
_SHORTEST_WINDOW, _LONGEST_WINDOW = 12, 256
_ADF_POINTS, _ADF_LAGS = 2000, 10
_ROUNDING = 1e-10  # of a standardised channel: a residual below it is no noise
_MORE_ROWS_THAN_ANY_FILE = 2**40


class Diagnosis(NamedTuple):
    summary: Summary
    typical: pd.Series  # the standardised channel whose VoV is nearest to the mean
    deviation: pd.Series  # its rolling standard deviation
    reading_notes: Notes


@overload
def diagnose(
    data: Data, *, protocol: str | None = ..., window: int | None = ..., **reading: Any
) -> Summary: ...
@overload
def diagnose(
    data: list[Any] | tuple[Data, ...],
    *,
    protocol: str | None = ...,
    window: int | None = ...,
    **reading: Any,
) -> list[Summary]: ...
def diagnose(
    data: Data | list[Any] | tuple[Data, ...],
    *,
    protocol: str | None = None,
    window: int | None = None,
    **reading: Any,
) -> Summary | list[Summary]:
    """Return `{"adf_p", "spectral_entropy", "vov", ...}` for a pandas, polars or Arrow table, or a file.

    For a list of them, return a list in the same order, in which each also has the paper's rank `"score"`.

    Args:
        protocol: "paper" takes the rows as they stand, and of an ETT file only those that the paper uses.
        window: steps in VoV's rolling window. By default one day's, at least 12 and at most 256.
        reading: the options of `read_table`, such as `missing=-200`.
    """
    options = ReadOptions(**reading)
    several = isinstance(data, list | tuple)
    summaries = []
    for one in data if isinstance(data, list | tuple) else [data]:
        diagnosis = examine(one, protocol, window, options)
        warn_of_changes(diagnosis.reading_notes)
        summaries.append(diagnosis.summary)
    return ranked(summaries) if several else summaries[0]


def ranked(summaries: Sequence[Summary]) -> list[Summary]:
    """Add each data set's ranks among these, 1 for the lowest, and their sum. Ties share the lower rank."""
    ranks = pd.DataFrame(summaries, columns=["spectral_entropy", "vov"]).rank(method="min").astype(int)
    return [
        {**summary, "entropy_rank": entropy, "vov_rank": vov, "score": entropy + vov}
        for summary, (entropy, vov) in zip(summaries, ranks.to_numpy().tolist(), strict=True)
    ]


def examine(data: Data, protocol: str | None, window: int | None, options: ReadOptions) -> Diagnosis:
    """Measure one data set, and pick the channel that stands for it in a picture."""
    check_choice((None, "paper"), protocol=protocol)
    if window is not None:
        check_counts(2, window=window)
    file = str(data) if isinstance(data, str | Path) else None
    table = as_table(data, options=options, as_benchmark=protocol is not None)
    # A benchmark with fixed borders, such as ETT, ends at its test rows. Any other file is taken whole.
    last_row = split_rows(_MORE_ROWS_THAN_ANY_FILE, 1, 1, protocol, file).test.stop
    values, names = table.values[:last_row], table.names

    counts = np.isfinite(values).sum(axis=0)
    window = int(window or _default_window(table.series(names[counts.argmax()]).index, counts.max()))
    needed = 2 * max(window, _SHORTEST_WINDOW)
    if counts.max() < needed:
        raise ValueError(
            f"the longest channel has {counts.max():,} values, but the diagnostics need {needed:,}"
        )

    figures, left_out = _measure_channels(values, names, window, needed)
    means = figures.mean()
    summary: Summary = {
        **{name: None if math.isnan(means[name]) else float(means[name]) for name in MEASURES},
        "file": file,
        "rows": len(values),
        "channels": len(figures),
        "window": window,
        "notes": [*map(str, table.notes), *left_out],
    }
    typical = (figures["vov"] - means["vov"]).abs().idxmin()
    channel, deviation = _with_deviation(table.series(str(typical)).iloc[:last_row], window)
    return Diagnosis(summary, channel, deviation, table.notes)


def _measure_channels(
    values: np.ndarray, names: list[str], window: int, needed: int
) -> tuple[pd.DataFrame, list[str]]:
    """A row of figures for each channel that can be measured, and remarks on the others."""
    measured, short, constant = {}, [], []
    for name, column in zip(names, values.T, strict=True):
        if np.isfinite(column).sum() < needed:
            short.append(name)
        elif (channel := _standardised(column)) is None:
            constant.append(name)
        else:
            measured[name] = _measure(channel, window)
    if not measured:
        raise ValueError(f"there is nothing to measure, as these channels never change: {listed(constant)}")

    figures = pd.DataFrame.from_dict(measured, orient="index", columns=list(MEASURES))
    left_out = {
        f"left out, with fewer than {needed:,} values": short,
        "left out, as constant": constant,
        "left out of the ADF test, having no noise": list(figures.index[figures["adf_p"].isna()]),
    }
    return figures, [f"{reason}: {listed(channels)}" for reason, channels in left_out.items() if channels]


def _default_window(times: pd.Index, values: int) -> int:
    steps_per_day = 0
    if isinstance(times, pd.DatetimeIndex) and len(times := times.unique()) > 1:
        seconds_apart = np.diff(times.to_numpy("M8[us]")) / np.timedelta64(1, "s")
        steps_per_day = round(24 * 60 * 60 / np.median(seconds_apart))
    # In a file of a few windows the deviation would have no room to vary.
    return max(_SHORTEST_WINDOW, min(steps_per_day, _LONGEST_WINDOW, values // 4))


def _standardised(column: np.ndarray) -> np.ndarray | None:
    """Zero mean and unit variance, or None for a channel that changes only in its last bits."""
    # A power of two scales exactly, and keeps the squares of 1e-200 and 1e200 in range.
    scaled = np.ldexp(column, -math.frexp(np.nanmax(np.abs(column)))[1])
    observed = scaled[~np.isnan(scaled)]
    if np.ptp(observed) <= np.finfo(np.float64).eps:
        return None
    shifted = observed - observed[0]  # exact on a huge offset, where the mean is not
    return (scaled - observed[0] - shifted.mean()) / shifted.std()


def _measure(channel: np.ndarray, window: int) -> tuple[float, float, float]:
    # A filled gap would pass for a calm spell, so gaps are filled only for the spectrum, which needs it.
    rows = np.flatnonzero(~np.isnan(channel))
    observed = channel[rows]
    deviation = rolling_deviation(observed, window)
    vov = deviation.std() / deviation.mean()
    return adf_p_value(observed), spectral_entropy(_bridged(rows, observed, window)), vov


def _bridged(rows: np.ndarray, observed: np.ndarray, window: int) -> np.ndarray:
    """Gaps shorter than the window become straight lines, and longer ones are cut out."""
    steps = np.diff(rows, prepend=rows[0])
    places = np.where(steps > window, 1, steps).cumsum()
    return np.interp(np.arange(places[-1] + 1), places, observed)


def _with_deviation(series: pd.Series, window: int) -> tuple[pd.Series, pd.Series]:
    channel = _standardised(series.to_numpy())
    assert channel is not None
    rows = np.flatnonzero(~np.isnan(channel))
    deviation = np.full(len(channel), np.nan)
    deviation[rows[window - 1 :]] = rolling_deviation(channel[rows], window)
    return pd.Series(channel, series.index, name=series.name), pd.Series(deviation, series.index)


def rolling_deviation(x: np.ndarray, window: int) -> np.ndarray:
    """The population standard deviation of each full window, in linear time.

    Cut x into blocks of one window. A window is then the end of one block and the start of the next. Its sums
    run outward from that border, about the value there, so they hold only its own values: neither an offset
    nor an earlier spike can cancel.
    """
    blocks = np.pad(x, (0, window - len(x) % window)).reshape(-1, window)
    border = blocks[:-1, -1:]
    before, after = blocks[:-1] - border, blocks[1:] - border

    def means(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        sums = before[:, ::-1].cumsum(axis=1)[:, ::-1]
        sums[:, 1:] += after[:, :-1].cumsum(axis=1)
        return sums.ravel()[: len(x) - window + 1] / window

    return np.sqrt(np.maximum(means(before**2, after**2) - means(before, after) ** 2, 0))


def spectral_entropy(x: np.ndarray) -> float:
    power = np.abs(np.fft.rfft(x)[1:]) ** 2
    shares = power / power.sum()
    shares = shares[shares > 0]
    return abs(float(shares @ np.log(shares))) / math.log(len(power))


def adf_p_value(x: np.ndarray) -> float:
    """The test with a constant and fixed lags on thinned, standardised x; NaN if its past gives x exactly."""
    x = x[:: max(1, len(x) // _ADF_POINTS)][:_ADF_POINTS]
    lags = min(_ADF_LAGS, len(x) // 10)  # a short series has too few values for ten
    changes = sliding_window_view(np.diff(x), lags + 1)
    others = np.column_stack([np.ones(len(changes)), changes[:, :-1]])
    pair = np.column_stack([x[lags:-1], changes[:, -1]])
    # With the other terms projected out of both, g and its error come from a line through the origin.
    solution, _, rank, _ = np.linalg.lstsq(others, pair, rcond=None)
    level, change = (pair - others @ solution).T
    if level.std() < _ROUNDING:
        return math.nan
    g = level @ change / (level @ level)
    noise = change - g * level
    if noise.std() < _ROUNDING:
        return math.nan
    error = math.sqrt(noise @ noise / (len(noise) - rank - 1) / (level @ level))
    return float(mackinnonp(g / error, regression="c"))
