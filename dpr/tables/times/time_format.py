"""How the time is spelled in its columns, and each row's time by that spelling."""

import re
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dpr.common.messages import counted
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import ReadOptions
from dpr.tables.sequences import are_whole
from dpr.tables.times import signs
from dpr.tables.times.date_order import find_date_order
from dpr.tables.times.fiscal_years import FiscalYears, find_fiscal_years
from dpr.tables.times.numeric_dates import find_numeric_form, from_numbers
from dpr.tables.times.written_dates import CLOCK, PERIODS, WrittenDates, from_iso
from dpr.tables.times.zones import find_zone

_COUNT_NAME = re.compile(r"(?i)t|step|index|time\W.*|time_.*|unnamed: 0|")


@dataclass(frozen=True)
class TimeFormat:
    columns: tuple[str, ...]  # a date or its parts, then a time of day or its parts
    numeric_form: str | None = None  # how the first column's numbers stand for dates, if they do
    hhmm: bool = False  # whether the time of day is written 0100 or 1830
    date_order: str | None = None  # where the spelling has a choice of one
    zone: str | None = None
    fiscal: FiscalYears | None = None
    coarser: tuple[str, ...] = ()  # periods, such as years among months, whose rows are not read


class TimedRows(NamedTuple):
    frame: pd.DataFrame  # the rows that have a time, without its columns
    times: pd.Index | None
    coarser: pd.DataFrame  # the rows of coarser periods
    notes: Notes


class TimeColumns:
    """The cells of the time, parsed as far as they can be before their format is known."""

    def __init__(self, columns: list[pd.Series]) -> None:
        self.columns = columns
        self.first = _in_plain_type(columns[0])
        self.numbers = signs.as_numbers(self.first)
        self._parsed: dict[tuple[str | None, bool], tuple[pd.Series, pd.Index | WrittenDates]] = {}

    def day_parts(self, numeric_form: str | None) -> int:
        """How many columns make up the day: one for a whole date, and up to three if the first is a year."""
        return 3 if self.numbers is not None and numeric_form is None else 1

    def parsed(self, form: TimeFormat) -> tuple[pd.Series, pd.Index | WrittenDates]:
        """The cells as one column, and their times; or their text, where it leaves a choice."""
        key = form.numeric_form, form.hhmm
        if key not in self._parsed:
            self._parsed[key] = self._parse(form)
        return self._parsed[key]

    def _parse(self, form: TimeFormat) -> tuple[pd.Series, pd.Index | WrittenDates]:
        first, rest = self.first, self.columns[1:]
        if self.numbers is not None:
            stamps = from_numbers(self.numbers, form.numeric_form) if form.numeric_form else self.numbers
            first = pd.Series(stamps, first.index, name=first.name)
            _check_unread(first.isna().to_numpy(), self.columns[0])
        if not rest and (self.numbers is not None or first.dtype.kind == "M"):
            return first, pd.Index(first)
        text = _joined([first, *rest], self.day_parts(form.numeric_form), form.hhmm).rename(str(first.name))
        if text.isna().all():
            raise ValueError(f"the time column {first.name!r} is empty")
        times = from_iso(text)
        return text, WrittenDates(text) if times is None else times


def find_time_format(cells: TimeColumns, options: ReadOptions) -> tuple[TimeFormat, Notes]:
    numeric_form = None
    if cells.numbers is not None:
        numeric_form = find_numeric_form(cells.numbers, _may_be_serial(str(cells.first.name), cells.numbers))
        if numeric_form is None:
            _check_not_day_first(cells.first, cells.numbers)
    clocks = cells.columns[cells.day_parts(numeric_form) :]
    names = tuple(str(column.name) for column in cells.columns)
    form = TimeFormat(names, numeric_form, any(map(signs.is_hhmm, clocks[:1])), zone=options.timezone)
    _, dates = cells.parsed(form)
    if not isinstance(dates, WrittenDates):
        return form, ()
    if len(names) == 1 and (fiscal := find_fiscal_years(dates.days[:100].tolist())):
        return replace(form, fiscal=fiscal), (Note(Kind.LAYOUT, "Read the times as fiscal years"),)
    order, order_notes = find_date_order(dates, options)
    zone, zone_notes = (options.timezone, ()) if options.timezone else find_zone(dates, order)
    return replace(
        form, date_order=order, zone=zone, coarser=_coarser_periods(dates)
    ), order_notes + zone_notes


def read_times(frame: pd.DataFrame, cells: TimeColumns, form: TimeFormat) -> TimedRows:
    """Part the time from the other columns, and leave out the rows that have none."""
    text, parsed = cells.parsed(form)
    frame = frame.drop(columns=list(form.columns))
    coarser, notes = frame.iloc[:0], Notes()
    if isinstance(parsed, WrittenDates):
        times = form.fiscal.read(text) if form.fiscal else parsed.times(form.date_order)
        if form.coarser:
            skipped = np.any([parsed.rows_that_are(period) for period in form.coarser], axis=0)
            fact = f"Left out {counted(skipped.sum(), 'row')} of {'s and '.join(form.coarser)}s"
            notes = (Note(Kind.DROPPED, f"{fact}, and read the finer periods"),)
            coarser, frame, text, times = frame[skipped], frame[~skipped], text[~skipped], times[~skipped]
        _check_unread(np.asarray(times.isna()), text)
    else:
        times = parsed
    has_own_name = len(form.columns) == 1 and not form.columns[0].isdecimal()
    times = times.rename((form.columns[0] or None) if has_own_name else "time")
    if (lacking := np.asarray(times.isna())).any():
        notes += _note_rows_without_time(frame, lacking, times.name)
        frame, times = frame[~lacking], times.dropna()
    return TimedRows(frame, times, coarser, notes)


def _note_rows_without_time(frame: pd.DataFrame, lacking: np.ndarray, name: object) -> Notes:
    rows = frame[lacking].dropna(how="all").index + 1
    if len(rows) > max(3, len(frame) / 10) or lacking.all():
        where = f"{counted(lacking.sum(), 'row')}, first in row {frame.index[lacking][0] + 1}"
        raise ValueError(f"the column {name!r} has no time in {where}; fill it, or {signs.time_advice()}")
    if rows.empty:
        return ()
    return (Note(Kind.DROPPED, f"Left out {counted(len(rows), 'row')} with no time (first row {rows[0]})"),)


def _in_plain_type(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    if column.dtype.kind == "M" and isinstance(column.dtype, pd.ArrowDtype):
        return pa.array(column).to_pandas(date_as_object=False).set_axis(column.index).rename(column.name)
    return column


def _may_be_serial(name: str, numbers: np.ndarray) -> bool:
    """A count of seconds can lie among a spreadsheet's days. Those have a date's name, or a fraction."""
    if name.lower() == "time":
        return not are_whole(numbers)
    return not _COUNT_NAME.fullmatch(name)


def _joined(columns: list[pd.Series], day_parts: int, hhmm: bool) -> pd.Series:
    """One text such as "2024-1-31 18:00" or "2024-q1" for each row."""
    first, *rest = columns
    texts = list(map(_as_text, [first.dt.strftime("%Y-%m-%d") if first.dtype.kind == "M" else first, *rest]))
    if rest and (label := str(rest[0].name).lower()) in ("quarter", "week"):
        texts[1] = label[0] + texts[1].str.lstrip("QqWw")
    day = reduce(lambda day, part: day + "-" + part, texts[:day_parts])
    if not (parts := list(map(signs.as_clocks, texts[day_parts:]))):
        return day
    if hhmm:
        parts[0] = parts[0].str.zfill(4).str.replace(r"(\d\d)$", r":\1", regex=True)
    clock = reduce(lambda clock, part: clock + ":" + part.str.zfill(2), parts)
    return day + " " + clock.str.replace(r"^(\d+)$", r"\1:00", regex=True)


def _as_text(column: pd.Series) -> pd.Series:
    text = column.astype("string[pyarrow]").str.strip()
    return text.str.removesuffix(".0") if column.dtype.kind == "f" else text


def _coarser_periods(dates: WrittenDates) -> tuple[str, ...]:
    """Of years, quarters and months in one column, all but the finest."""
    counts = {period: dates.days_that_are(period).sum() for period in PERIODS}
    present = [period for period, count in counts.items() if count]
    if 2 * sum(counts.values()) <= len(dates.days) or counts[present[0]] < 3:
        return ()
    return tuple(present[1:])


def _check_not_day_first(column: pd.Series, numbers: np.ndarray) -> None:
    """As a number, 31012024 would come after 1022024."""
    years = numbers % 10_000
    if (
        np.nanmin(numbers) > 1e6
        and np.nanmax(numbers) < 32e6
        and 1900 < np.nanmin(years) <= np.nanmax(years) < 2100
    ):
        raise signs.unreadable_time(column.dropna())


def _check_unread(unread: np.ndarray, column: pd.Series) -> None:
    """A row such as "Total" or "16:00" is not data. One that is spelled nearly as the dates is a mistake."""
    wrong = column[unread].dropna().astype(str)
    if len(wrong) and unread.mean() <= 0.5:
        example = str(column.iloc[unread.argmin()]).removesuffix(".0")
        not_data = rf"total|^{CLOCK}[ a-z]*$"
        if not re.search("(?i)[a-z]{3}", example):
            not_data += "|[a-z]{3}"
        enough_digits = wrong.str.count(r"\d") > sum(map(str.isdigit, example)) / 2
        wrong = wrong[enough_digits & ~wrong.str.contains(not_data, case=False)]
    if len(wrong):
        raise signs.unreadable_time(wrong)
