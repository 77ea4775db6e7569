"""A table's time axis: find it, check its order, and continue it."""

import re
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

# A column of numbers is a channel, unless it comes first and has one of these names, or none.
_TIME_NAME = re.compile(r"t|(?i:date|datetime|ds|index|step|time|timestamp|year)|Unnamed: 0|")
_DATE = re.compile(r"\d{4}[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d")


def is_date(text: str) -> bool:
    return bool(_DATE.match(text.strip()))


def find_times(frame: pd.DataFrame) -> tuple[pd.Index | None, pd.DataFrame]:
    """Return the times, from a column or else the index, and the other columns."""
    for position, name in enumerate(frame.columns):
        column = frame.iloc[:, position]
        named = position == 0 and frame.shape[1] > 1 and _has_time_name(name)
        if named or _holds_dates(column):
            return _parse(pd.Index(column), name), frame.drop(columns=[name])
    index = frame.index
    if is_numeric_dtype(index) and not _has_time_name(index.name):
        return None, frame
    return _parse(index, index.name), frame


def _has_time_name(name: Hashable) -> bool:
    return isinstance(name, str) and bool(_TIME_NAME.fullmatch(name))


def _holds_dates(column: pd.Series) -> bool:
    return not is_numeric_dtype(column) and any(is_date(str(value)) for value in column.dropna().head(1))


def _parse(raw: pd.Index, name: Hashable) -> pd.Index:
    if isinstance(raw, pd.PeriodIndex):
        times: pd.Index = raw.to_timestamp()
    elif is_numeric_dtype(raw) or is_datetime64_any_dtype(raw):
        times = raw
    else:
        # Year first only: whether 01/02/2020 is in January cannot be told from the text.
        text = raw.astype(str).str.strip()
        times = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        if not times.hasnans and pd.Timestamp(text[0]).tz is None:
            times = times.tz_localize(None)
    if times.hasnans:
        row = int(times.isna().argmax())
        found = "is empty" if pd.isna(raw[row]) else f"holds {str(raw[row])[:40]!r}"
        where = "the index" if name is None else f"the time column {name!r}"
        raise ValueError(f"{where} {found} in row {row + 1}, but should hold dates like 2024-01-31 18:00")
    return times.rename(name)


def check_order(times: pd.Index, allow_repeats: bool) -> None:
    if not times.is_monotonic_increasing:
        if times.is_monotonic_decreasing:
            raise ValueError("the rows run from newest to oldest; sort them by time, oldest first")
        row = int((times[1:] < times[:-1]).argmax()) + 1
        raise ValueError(
            f"the rows are not in time order: row {row + 1} ({times[row]}) is before "
            f"row {row} ({times[row - 1]}); sort them, and give each series a column of its own"
        )
    if not allow_repeats and times.has_duplicates:
        row = int(times.duplicated().argmax())
        raise ValueError(f"the time {times[row]} is repeated in row {row + 1}; each time should have one row")


def step_of(times: pd.Index) -> Any:
    """Return the step from one row to the next. Warn if the rows do not all keep to it."""
    if len(times) < 2:
        raise ValueError("one row does not show the time step; give at least two")
    if isinstance(times, pd.DatetimeIndex) and (frequency := pd.DatetimeIndex(times, freq="infer").freq):
        return frequency
    gaps = pd.Series(times[1:] - times[:-1])
    step = gaps.mode().iloc[-1]
    if not np.allclose(gaps / step, 1):
        warnings.warn(
            f"the times are unevenly spaced ({gaps.min()} to {gaps.max()} apart); "
            "each row is taken as one step",
            stacklevel=3,
        )
    if isinstance(times, pd.DatetimeIndex) and step == pd.Timedelta(days=1) and times.day_of_week.max() < 5:
        return pd.offsets.BusinessDay()
    return step


def future(times: pd.Index, steps: int) -> pd.Index:
    step = step_of(times)
    return pd.Index([times[-1] + step * ahead for ahead in range(1, steps + 1)], name=times.name)
