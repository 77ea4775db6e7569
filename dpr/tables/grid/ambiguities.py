"""Rows that can be read in two ways. Each is refused, with the option that settles it."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from dpr.common.messages import argument
from dpr.tables.grid.grids import CLOSED, Fit, find_grid
from dpr.tables.grid.spacing import find_step
from dpr.tables.grid.timeline import Timeline
from dpr.tables.sequences import are_whole
from dpr.tables.times.step import HOUR, Step

_COUNT_NAME = re.compile(r"(?i).*(?:units|qty|quantity|sales|sold|orders|demand|\bcount\b).*")
_SMALL = 20  # the median of small counts is no higher


def check_repeated_times(timeline: Timeline, values: np.ndarray) -> None:
    """A few times may recur, as an hour does when clocks go back. Many mean that series are mixed."""
    rows = timeline.longest[0]
    times = timeline.stamps[rows]
    at = np.flatnonzero(np.diff(times) == 0)
    one, other = values[rows[at]], values[rows[at + 1]]
    at = at[((one != other) & ~np.isnan(one - other)).any(axis=1)]
    if len(at) <= max(1, len(rows) / 10):
        return
    if timeline.dated and len(at) <= len(rows) / 3 and np.ptp(times[at]) < HOUR:
        return
    raise ValueError(
        f"{timeline.form.rows_at(times[at])} repeat a time with other values. "
        f"If a column names several series, give {argument('id', 'NAME')}. If more columns make up the time, "
        f"give {argument('time', ['A', 'B'])}, or if none do, {argument('time', [])}. "
        f"To merge the rows of each time, give {_either('aggregate', 'sum', 'mean')}"
    )


def counts_without_zero(values: np.ndarray, names: Sequence[str]) -> str | None:
    """A column of small counts that is never zero: one so named, or the first if all columns are such."""
    for column, name in enumerate(names):
        if _COUNT_NAME.fullmatch(name) and _are_small_counts(values[:, column], lowest=_SMALL):
            return name
    return names[0] if all(_are_small_counts(column, lowest=3) for column in values.T) else None


def _are_small_counts(column: np.ndarray, lowest: int) -> bool:
    if not are_whole(column) or (column == 0).any():
        return False
    positive = column[column > 0]  # a few returns may be booked as negative sales
    mostly_positive = len(positive) > 0.9 * np.count_nonzero(~np.isnan(column))
    return bool(mostly_positive and positive.min() <= lowest and np.median(positive) <= _SMALL)


def check_few_absent_rows(timeline: Timeline, step: Step, counts: str) -> None:
    """An extract of sales has no row for a step without any. A sensor's outages are few and long."""
    fit = find_grid(step, timeline.distinct_stamps)
    rows = np.concatenate(timeline.rows)
    slots = fit.slots(timeline.stamps[rows])
    rows, slots = rows[slots != CLOSED], slots[slots != CLOSED]
    apart = np.diff(slots)[np.diff(timeline.series.of_row[rows]) == 0]
    absent = np.sum(apart[apart > 1] - 1)
    if np.sum(apart > 1) >= 3 and absent >= 0.1 * apart.sum():
        raise ValueError(
            f"column {counts!r} holds small counts but never a zero, and {absent:,} steps of {step.words} "
            f"have no row. If nothing was counted then, give {argument('absent', 'zero')}; "
            f"if it is not known, {argument('absent', 'missing')}"
        )


def check_no_finer_series(timeline: Timeline, fits: Sequence[Fit], step: Step) -> None:
    """A daily series among weekly ones is not merged into weeks unasked."""
    for series, fit in enumerate(fits):
        if fit.binned and len(rows := timeline.rows[series]) > 3:
            own, regular = find_step([timeline.distinct_wall(rows)], timeline.dated)
            if own and regular and own.duration < step.duration and len(fits) > 1:
                raise ValueError(
                    f"the step is {step.words}, but that of the series {timeline.series.name(series)!r} is "
                    f"{own.words}. Forecast it apart from the others, or to merge its rows, give "
                    f"{_either('aggregate', 'sum', 'mean')}"
                )


def check_merging(timeline: Timeline, step: Step, values: np.ndarray, places: np.ndarray) -> None:
    """Whole numbers may be amounts, which add up, or levels, which do not. Rows that share a place merge."""
    if not are_whole(values):
        return
    rows = np.flatnonzero(places >= 0)
    rows = rows[np.bincount(places[rows])[places[rows]] > 1]
    if not len(rows):
        return
    if timeline.dated and timeline.form.zone is None:
        rows = rows[~_in_a_clock_change(timeline.stamps[rows], places[rows], step)]
    merged = pd.DataFrame(values[rows], rows).assign(place=places[rows], time=timeline.stamps[rows])
    merged = merged.drop_duplicates().drop(columns="time")
    if (clash := (merged.groupby("place").transform("count") > 1).any(axis="columns")).any():
        found = timeline.form.rows_at(timeline.stamps[merged.index[clash]])
        raise ValueError(
            f"{found} share a step of {step.words} with another, and hold whole numbers. "
            f"If those are amounts that add up, give {argument('aggregate', 'sum')}; "
            f"if they are levels, {argument('aggregate', 'mean')}"
        )


def _in_a_clock_change(stamps: np.ndarray, places: np.ndarray, step: Step) -> np.ndarray:
    """Two rows with one time, on a night when clocks somewhere may have gone back."""
    times = pd.DatetimeIndex(stamps.astype("M8[us]"))
    at_night = (times.hour <= 3) | (times.hour == 23)
    in_season = times.month.isin([2, 3, 4, 9, 10, 11])
    same_time = pd.Series(stamps).groupby(places).transform("nunique").to_numpy() == 1
    return at_night & in_season & same_time & (np.bincount(places)[places] == 2) & (step.duration <= HOUR)


def _either(name: str, one: str, other: str) -> str:
    return f"{argument(name, one)} or {argument(name, other)}"
