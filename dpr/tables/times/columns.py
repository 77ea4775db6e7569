"""Which columns hold the time. Each rule knows one kind of table, and the first that applies decides."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from dpr.common.messages import argument
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.sequences import in_order
from dpr.tables.times import signs
from dpr.tables.times.fiscal_years import find_fiscal_years
from dpr.tables.times.numeric_dates import find_numeric_form
from dpr.tables.times.signs import AXIS_NAME, CLOCK_NAME, DATE_NAME
from dpr.tables.values.number_format import numbers_or_nan

_COLUMNS_SEEN = 64
_PARTS = {  # what else each part of a time is called, where its numbers go no higher than this
    "year": ("yyyy|yy|yr|jahr|año|ano|anno|année", 2200),
    "month": ("mm|mo|mon|monat|mes|mês|mese|mois", 12),
    "day": ("dd|dy|tag|d[ií]a|giorno|jour", 31),
    "hour": ("hh|hr|stunde|hora|heure", 24),
    "minute": ("mm|mn|min?", 59),
    "second": ("ss|sec", 60),
}


def find_time_columns(whole: pd.DataFrame, others: Sequence[str]) -> tuple[list[str], Notes]:
    """No columns if the table has no time. `others` are known to hold something else."""
    frame = whole.drop(columns=list(others), errors="ignore") if others else whole
    for rule in (_written_dates, _date_parts, _named_date, _named_axis, _fiscal_years):
        if names := rule(frame):
            _check_copies(frame, names[0])
            return names, ()

    # What is left has neither the name nor the spelling of a time, so a note says what was taken.
    several = whole.shape[1] > 1
    first = whole.iloc[:, 0] if several and whole.columns[0] in frame else None
    if first is not None:
        _check_not_recurring_years(first, whole.columns)
    if not (names := _numeric_dates(frame) if several else []):
        _check_no_unreadable_times(frame)
        if first is None or not _counts_rows(first):
            return [], ()
        names = [whole.columns[0]]
    fact = f"Took {repr(names[0]) if names[0] else 'the first column'} for the time"
    return names, (Note(Kind.LAYOUT, fact, f"see {argument('time', [])}"),)


def row_labels(frame: pd.DataFrame, times: pd.Index | None) -> list[str]:
    """The columns that are no series: a first that counts the rows, and any that gives the time again."""
    labels = frame.columns[:1].tolist() if signs.is_row_counter(frame.iloc[:, 0]) else []
    names = frame.columns[:_COLUMNS_SEEN]
    named = [name for name in names if DATE_NAME.fullmatch(name) or "decimal" in name.lower()]
    if not named or not isinstance(times, pd.DatetimeIndex):
        return labels
    with np.errstate(invalid="ignore"):  # a constant has no correlation
        fit = frame[named].select_dtypes("number").corrwith(pd.Series(times.asi8, frame.index))
    return [*labels, *fit.index[fit > 0.9999]]


def _not_numeric(frame: pd.DataFrame) -> list[str]:
    return frame.columns[[dtype.kind not in "biuf" for dtype in frame.dtypes]][:_COLUMNS_SEEN].tolist()


def _written_dates(frame: pd.DataFrame) -> list[str]:
    """The first column of dates that is not much coarser than the rest."""
    dated = [name for name in _not_numeric(frame) if signs.holds_dates(frame[name])]
    if len(dated) > 1:
        # 18.00.00 is no date.
        dated = [name for name in dated if not signs.holds_clocks(frame[name])] or dated
        counts = frame[dated].nunique()
        was_the_index = dated[0] == frame.columns[0] and frame[dated[0]].dtype.kind == "M"
        too_few = 1 if was_the_index else counts.max() / 2
        dated = counts.index[counts > too_few].tolist() or dated
    return _with_clock(frame, dated[0]) if dated else []


def _date_parts(frame: pd.DataFrame) -> list[str]:
    """A year and a month, a day and so on, as far as they are there; or a year and a quarter or week."""
    names, parts = frame.columns.tolist(), list[str]()
    for full, (short, most) in _PARTS.items():
        found = [name for name in names if name.lower() == full]
        for name in filter(re.compile(f"(?i)#?({short})").fullmatch, names):
            if name not in parts and np.isin(numbers_or_nan(frame[name][:500]), range(most + 1)).mean() > 0.9:
                found.append(name)
        if not found:
            break
        parts.append(found[0])
    if len(parts) == 1:
        parts += [name for name in names if name.lower() in ("quarter", "week")][:1]
    return parts if len(parts) > 1 else []


def _named_date(frame: pd.DataFrame) -> list[str]:
    """A column such as "date", unless it holds numbers that are no dates."""
    for name in filter(DATE_NAME.fullmatch, frame.columns):
        numbers = signs.as_numbers(frame[name])
        if frame[name].notna().any() and (numbers is None or find_numeric_form(numbers, True)):
            return _with_clock(frame, name)
    return []


def _named_axis(frame: pd.DataFrame) -> list[str]:
    """Durations, or numbers under a name such as "t" or "year"."""
    for name in [*filter(DATE_NAME.fullmatch, frame.columns), *frame.columns[:3]]:
        if frame[name].dtype.kind == "m" or (AXIS_NAME.fullmatch(name) and signs.runs_as_time(frame[name])):
            return [name]
    return []


def _fiscal_years(frame: pd.DataFrame) -> list[str]:
    for name in _not_numeric(frame):
        if find_fiscal_years(sorted(set(signs.sample(frame[name])))):
            return [name]
    return []


def _numeric_dates(frame: pd.DataFrame) -> list[str]:
    for name in frame.columns[:_COLUMNS_SEEN]:
        if signs.holds_numeric_dates(frame[name]):
            is_a_day = len(signs.sample(frame[name])[0]) == len("20240131")
            return _with_clock(frame, name) if is_a_day else [name]
    return []


def _counts_rows(first: pd.Series) -> bool:
    numbers = signs.as_numbers(first)
    if numbers is None or len(numbers) < 3 or not in_order(numbers):
        return False
    counts_without_header = first.name == "1" and numbers[0] in (0, 1) and (abs(np.diff(numbers)) == 1).all()
    return signs.is_row_counter(first) or bool(counts_without_header)


def _with_clock(frame: pd.DataFrame, date: str) -> list[str]:
    """`date`, and the column with the time of day if `date` has none."""
    if any(re.search(r":(?!00)|[ T](?!00)\d\d?[:.]\d\d", cell) for cell in signs.sample(frame[date])):
        return [date]
    names = frame.columns.tolist()
    following = names[names.index(date) + 1 :][:1]
    for name in [*filter(CLOCK_NAME.fullmatch, names), *following]:
        if name == date or not signs.holds_clocks(frame[name]):
            continue
        plainly_a_clock = name.lower() == "time" and frame[name].dtype.kind not in "iuf"
        if plainly_a_clock or frame[date].duplicated().mean() > 0.3:
            return [date, name]
    return [date]


def _check_no_unreadable_times(frame: pd.DataFrame) -> None:
    """The rows' order is no stand-in for times that cannot be read: the newest may come first."""
    for name in _not_numeric(frame):
        if signs.looks_like_times(frame[name]):
            raise signs.unreadable_time(frame[name].dropna())


def _check_not_recurring_years(first: pd.Series, names: pd.Index) -> None:
    numbers = signs.as_numbers(first)
    if numbers is None or len(numbers) < 3 or not 1500 < numbers.min() < numbers.max() < 2200:
        return
    if in_order(numbers) and set(abs(np.diff(numbers))) == {0, 1}:
        raise ValueError(
            f"column {first.name!r} looks like years, with several rows for each. Say which columns make up "
            f"the time and which to forecast, as in {argument('time', list(names[:2]))} and "
            f"{argument('columns', 'NAME')}; or give {argument('time', [])}"
        )


def _check_copies(frame: pd.DataFrame, name: str) -> None:
    """Tables that were pasted side by side repeat the time's name, and need not share their times."""
    for copy in filter(re.compile(rf"{re.escape(name)}\.\d+").fullmatch, frame.columns):
        times = frame[copy].dropna().astype(str)
        if len(rows := times.index[times != frame[name][times.index].astype(str)]):
            raise ValueError(
                f"two columns are named {name!r}, and differ in row {rows[0] + 1}. Choose one and its "
                f"series, as in {argument('time', copy)} and {argument('columns', ['A', 'B'])}"
            )
