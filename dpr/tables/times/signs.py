"""What a column's name or a few of its cells show: that it holds dates, times of day or a count of steps."""

import re

import numpy as np
import pandas as pd

from dpr.common.messages import argument
from dpr.tables.sequences import are_whole, commonest, distinct, in_order
from dpr.tables.times.numeric_dates import find_numeric_form, from_numbers
from dpr.tables.times.step import DAY
from dpr.tables.times.written_dates import CLOCK, MONTH, is_date, is_period, is_year
from dpr.tables.values.number_format import numbers_or_nan
from dpr.tables.values.numbers import is_number

DATE_NAME = re.compile(
    r"(?i)(?!.*to.date)(?:.*[ _])?(?:date|datum|fecha|date.?time|time.?stamp|epoch)(?:[ _(].*)?|ds|ts|unix.*"
)
AXIS_NAME = re.compile(
    r"t|ds|(?i:(?:date|time|timestamp|epoch|year|month|week|day|period|quarter|hour|step)"
    r"(?: ?[(\[].*|_idx|_m?s)?)"
)
CLOCK_NAME = re.compile(
    r"(?i)(?:time|hour|hr|hh|hhmm|hrmn|stunde|heure|hora|uhrzeit|zeit)(?:[ _]?(?:\(.*|of.day|ending|utc))?"
)
_OTHER_TIME_NAME = re.compile(
    r"(?i)(?:.*[ _])?(?:year|month|week|quarter|period)|p[eé]riod[eo]|zeitraum|jahr|monat|quartal|woche"
    r"|ann[eé]e|mois|semaine|trimestre|a[ñn]o|m[eê]s|mese|semana|дата|время|месяц|日[付期時]|年月日?|[时時][间間]|날짜|일자"
)
_COUNTER_NAME = re.compile(r"#|(?i:index|idx|id|no\.?|row)")
_TIME_OF_DAY = r"([01]?\d|2[0-4]):\d\d.*"
# A spreadsheet's 24:00 arrives as a span of one day, or as the first day of its calendar.
_END_OF_DAY = r"^(?:1 days?,?|1900-01-01)(?: 0?0:00:00)?$"
_TIME_SHAPES = (  # of times that may be in no spelling that can be read
    r"(?:\D{0,12}|\d\d?\D{1,12})(?:19|20)\d\d(?:\D.{0,16})?",  # FY2011, janvier 2024
    r"\D{0,4}\d{1,4}[^\d:,]{1,2}\d\d?[^\d:,]{1,2}\d\d?(?:\D.{0,10})?",  # H31.4.1
    r"\d\d[-/.]\d\d\.?|(?:fy|q[1-4]|wk?|week|kw)\W{0,2}\d\d?",  # 31/12, FY11, Week 5
    rf"{MONTH}\b.{{0,8}}",
    _TIME_OF_DAY,
)
_LIKE_A_TIME = re.compile("|".join(_TIME_SHAPES), re.IGNORECASE)


def sample(column: pd.Series) -> list[str]:
    """Up to 20 cells from all over. They are fetched singly, as a strided slice copies a chunked column."""
    spread = (column.iat[row] for row in range(0, len(column), len(column) // 20 + 1))
    cells = [cell for cell in spread if pd.isna(cell) is not True] or column.dropna().iloc[:20].tolist()
    return [str(cell).strip() for cell in cells]


def is_typed(column: pd.Series) -> bool:
    """Whether its type is a number's or a time's, and so it holds no text."""
    return column.dtype.kind in "biufcmM"


def holds_dates(column: pd.Series) -> bool:
    if is_typed(column):
        return column.dtype.kind == "M"
    cells = sample(column)
    dates = sum(map(is_date, cells))
    if any(map(is_period, cells)):  # years may be stacked with them
        dates += sum(map(is_year, cells))
    return 2 * dates > len(cells)


def as_numbers(column: pd.Series) -> np.ndarray | None:
    """The column as numbers, if most of it is."""
    if column.dtype.kind in "iuf":
        numbers = column.to_numpy(float, na_value=np.nan)
    elif 2 * sum(map(is_number, cells := sample(column))) > len(cells) and not any(map(is_period, cells)):
        numbers = numbers_or_nan(column)
    else:
        return None
    finite = np.isfinite(numbers)
    return np.where(finite, numbers, np.nan) if finite.any() else None


def is_hhmm(column: pd.Series) -> bool:
    """1830 for 18:30, or 0100 for one o'clock."""
    if column.dtype.kind not in "iuf" and not all(map(str.isdecimal, sample(column))):
        return False
    numbers = as_numbers(column.drop_duplicates())
    return numbers is not None and 100 <= np.nanmax(numbers) <= 2400 and not (numbers % 100 >= 60).any()


def as_clocks(text: pd.Series) -> pd.Series:
    return text.str.replace(_END_OF_DAY, "24:00", regex=True).str.removeprefix("0 days ")


def holds_clocks(column: pd.Series) -> bool:
    """Under a clock's name, 18 and 18.00 are times of day too."""
    pattern = _TIME_OF_DAY
    if CLOCK_NAME.fullmatch(str(column.name)):
        if is_hhmm(column):
            return True
        pattern = rf"(?=([01]?\d|2[0-4])\b)(\d+(\.0)?|{CLOCK}.*)"
    cells = sample(column)
    return any(cells) and all(re.fullmatch(f"{_END_OF_DAY}|(?:0 days )?{pattern}", cell) for cell in cells)


def is_row_counter(column: pd.Series) -> bool:
    if column.name in ("", "Unnamed: 0"):
        return True
    named = _COUNTER_NAME.fullmatch(str(column.name)) and column.dtype.kind in "iuf"
    return bool(named and (column.diff().dropna().abs() == 1).all())


def holds_numeric_dates(column: pd.Series) -> bool:
    """Whether a column of any name counts years, or holds numbers such as 20240131 that run as dates do."""
    if (first := as_numbers(column.iloc[:20])) is None or np.nanmin(first) < 1500:
        return False
    early = pd.Series(as_numbers(column.iloc[:100_000])).dropna().to_numpy(float)
    if len(each := np.unique(early)) < 3:
        return False
    if each[-1] < 2200 and are_whole(each):
        gap, share = commonest(np.diff(distinct(early)))
        return abs(gap) in (1, 5, 10) and share > 0.7
    # A spreadsheet's days are like any other count, so must be recent, and neither recur nor number the rows.
    serial = len(each) == len(early) and early[0] > 35_000 and column.name and not is_row_counter(column)
    if (form := find_numeric_form(each, bool(serial))) is None:
        return False
    if each[-1] < 2200:  # 2024.01
        return in_order(early, 0.9)
    apart = np.diff(from_numbers(each, form).dropna().as_unit("us").asi8)
    even = commonest(apart)[1] > 0.7 or (each[0] > 1e5 and not (apart % DAY).any())
    many_full_dates = len(each) > 60 and 1e7 < each[0] < 3e7  # 20240131 is no chance, even unsorted
    return even and (in_order(early, 0.9) or many_full_dates)


def runs_as_time(column: pd.Series) -> bool:
    """Whether a column with a time's name runs as a time does, and is no duration or other measure."""
    if (numbers := as_numbers(column)) is None:
        return False
    known, name = numbers[~np.isnan(numbers)], str(column.name).lower()
    in_any_order = 1500 < known.min() < known.max() < 2200 if name == "year" else name in ("date", "ds")
    if len(known) == 1 or (in_any_order and are_whole(known)):
        return True
    short_series_stacked = np.mean(np.diff(known) == 1) > 0.7
    if in_order(known, 0.9) or short_series_stacked:
        return True
    shuffled_count = len(known) >= 8 and bool((np.diff(np.sort(known)) == 1).all())
    return shuffled_count or (find_numeric_form(known, False) or "").startswith(("%Y", "year"))


def has_time_name(column: pd.Series) -> bool:
    return any(name.fullmatch(str(column.name)) for name in (AXIS_NAME, CLOCK_NAME, _OTHER_TIME_NAME))


def looks_like_times(column: pd.Series) -> bool:
    """Whether a column of text is meant as times, by its name or by its cells, readable or not."""
    if is_typed(column) or not (cells := sample(column)):
        return False
    words = [cell for cell in cells if not is_number(cell)]
    if not has_time_name(column):
        words = [cell for cell in words if _LIKE_A_TIME.fullmatch(cell)]
    return 2 * len(words) > len(cells) and column.nunique() > 1


def unreadable_time(cells: pd.Series) -> ValueError:
    """The refusal of a time column, which shows the first of `cells`."""
    cell = str(cells.iloc[0])[:40]
    found = f"the time column {cells.name!r} holds {cell!r} in row {cells.index[0] + 1}"
    garbled = (
        "" if cell.isascii() else f"If that is garbled, name the encoding: {argument('encoding', 'gbk')}. "
    )
    return ValueError(
        f"{found}, but should hold dates like 2024-01-31 18:00. {garbled}Otherwise, {time_advice()}"
    )


def time_advice() -> str:
    another, none = argument("time", "NAME"), argument("time", [])
    return f"give {another} for another column, or {none} if the rows are oldest first, one a step"
