"""Find the columns that hold the time, and read them."""

import re
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa

from dpr.common.messages import argument, counted
from dpr.tables import dates
from dpr.tables.frequency import DAY, commonest, distinct, in_order
from dpr.tables.numbers import is_number, numbers_or_nan
from dpr.tables.read_options import ReadOptions, require_columns

DATE_NAME = re.compile(
    r"(?i)(?!.*to.date)(?:.*[ _])?(?:date|datum|fecha|date.?time|time.?stamp|epoch)(?:[ _(].*)?|ds|ts|unix.*"
)
AXIS_NAME = re.compile(
    r"t|ds|(?i:(?:date|time|timestamp|epoch|year|month|week|day|period|quarter|hour|step)"
    r"(?: ?[(\[].*|_idx|_m?s)?)"
)
_COUNTER_NAME = re.compile(r"#|(?i:index|idx|id|no\.?|row)")
_CLOCK_NAME = re.compile(
    r"(?i)(?:time|hour|hr|hh|stunde|heure|hora|uhrzeit|zeit)(?:[ _]?(?:\(.*|of.day|ending|utc))?"
)
_PARTS = {  # what else each part of a time is called, where its numbers go no higher than this
    "year": ("yyyy|yy|yr|jahr|año|ano|anno|année", 2200),
    "month": ("mm|mo|mon|monat|mes|mês|mese|mois", 12),
    "day": ("dd|dy|tag|d[ií]a|giorno|jour", 31),
    "hour": ("hh|hr|stunde|hora|heure", 24),
    "minute": ("mm|mn|min?", 59),
    "second": ("ss|sec", 60),
}


def _sample(column: pd.Series) -> list[str]:
    cells = column.iloc[:: len(column) // 20 + 1].dropna()
    return [str(cell).strip() for cell in (cells if len(cells) else column.dropna().iloc[:20])]


def holds_dates(column: pd.Series) -> bool:
    if column.dtype.kind in "biufcmM":
        return column.dtype.kind == "M"
    return 2 * sum(map(dates.is_date, cells := _sample(column))) > len(cells)


def _is_hhmm(column: pd.Series) -> bool:
    """1830 for 18:30."""
    return column.dtype.kind in "iuf" and 100 <= column.max() <= 2400 and not (column % 100 >= 60).any()


def _clocks(text: pd.Series) -> pd.Series:
    """A spreadsheet's 24:00 arrives as a span of one day, or as the first day of its calendar."""
    text = text.str.replace(r"^(?:1 days?,?|1900-01-01)(?: 0?0:00:00)?$", "24:00", regex=True)
    return text.str.removeprefix("0 days ")


def _holds_clocks(column: pd.Series) -> bool:
    named = bool(_CLOCK_NAME.fullmatch(str(column.name)))
    clock = rf"(?=([01]?\d|2[0-4])\b)(\d+(\.0)?|{dates.CLOCK}.*)" if named else r"([01]?\d|2[0-4]):\d\d.*"
    cells = _clocks(pd.Series(_sample(column), dtype="string")).tolist()
    return (named and _is_hhmm(column)) or (any(cells) and all(re.fullmatch(clock, cell) for cell in cells))


def _numbers(column: pd.Series) -> np.ndarray | None:
    """The column as numbers, if most of it is."""
    if column.dtype.kind in "iuf":
        numbers = column.to_numpy(float, na_value=np.nan)
    elif 2 * sum(map(is_number, cells := _sample(column))) > len(cells):
        numbers = numbers_or_nan(column)
    else:
        return None
    return np.where(np.isfinite(numbers), numbers, np.nan) if np.isfinite(numbers).any() else None


def _is_row_counter(column: pd.Series) -> bool:
    named = _COUNTER_NAME.fullmatch(str(column.name)) and column.dtype.kind in "iuf"
    return column.name in ("", "Unnamed: 0") or bool(named and (column.diff().dropna().abs() == 1).all())


def row_labels(frame: pd.DataFrame, times: pd.Index | None) -> list[str]:
    """The columns that are no series: a first that counts the rows, and any that gives the time again."""
    labels = frame.columns[:1].tolist() if _is_row_counter(frame.iloc[:, 0]) else []
    named = [name for name in frame.columns[:64] if DATE_NAME.fullmatch(name) or "decimal" in name.lower()]
    if not named or not isinstance(times, pd.DatetimeIndex):
        return labels
    with np.errstate(invalid="ignore"):  # a constant has no correlation
        fit = frame[named].select_dtypes("number").corrwith(pd.Series(times.asi8, frame.index))
    return [*labels, *fit.index[fit > 0.9999]]


def take_times(
    frame: pd.DataFrame, values: list[str], options: ReadOptions, notes: list[str]
) -> tuple[pd.DataFrame, dates.Dates | None]:
    """Part the time from the other columns, and leave out rows that have none. `values` are not the time."""
    chosen = _time_columns(frame, values, notes) if options.time is None else options.time
    if not (names := require_columns(frame.columns.tolist(), chosen)):
        return frame, None
    read = _read([frame[name] for name in names], options, notes)
    times = read.times.rename((names[0] if len(names) == 1 and not names[0].isdecimal() else "time") or None)
    frame = frame.drop(columns=names)
    if (lacking := np.asarray(times.isna())).any():
        rows = frame[lacking].dropna(how="all").index + 1
        if len(rows) > max(3, len(frame) / 10) or lacking.all():
            where = f"{counted(lacking.sum(), 'row')}, first in row {lacking.argmax() + 1}"
            raise ValueError(
                f"the column {times.name!r} has no time in {where}; fill it, or {_time_advice()}"
            )
        if len(rows):
            notes.append(f"Left out {counted(len(rows), 'row')} with no time (first row {rows[0]}).")
        frame, times = frame[~lacking], times.dropna()
    return frame, read._replace(times=times)


def _time_columns(whole: pd.DataFrame, values: list[str], notes: list[str]) -> list[str]:
    frame = whole.drop(columns=values, errors="ignore") if values else whole
    names = frame.columns.tolist()
    others = [name for name, dtype in zip(names, frame.dtypes, strict=True) if dtype.kind not in "biuf"][:64]
    dated = [name for name in others if holds_dates(frame[name])]
    dated = [name for name in dated if not _holds_clocks(frame[name])] or dated  # 18.00.00 looks like a date
    if len(dated) > 1:  # the first that is not much coarser than the rest, or else than a constant
        counts = frame[dated].nunique()
        enough = 1 if dated[0] == names[0] and frame[dated[0]].dtype.kind == "M" else counts.max() / 2
        dated = counts.index[counts > enough].tolist() or dated
    if dated:
        return [dated[0], *_clock_column(frame, dated[0])]

    if len(parts := _part_columns(frame, names)) > 1:
        return parts
    for name in filter(DATE_NAME.fullmatch, names):
        numbers = _numbers(frame[name])
        if frame[name].notna().any() and (numbers is None or dates.from_numbers(numbers, True) is not None):
            return [name, *_clock_column(frame, name)]
    for name in [*filter(DATE_NAME.fullmatch, names), *names[:3]]:
        if frame[name].dtype.kind == "m" or (AXIS_NAME.fullmatch(name) and _is_axis(frame[name])):
            return [name]
    counter = whole.shape[1] > 1 and whole.columns[0] in names and _counts_rows(whole)
    found = [name for name in names[:64] if whole.shape[1] > 1 and holds_numeric_dates(frame[name])]
    if not found and not counter:
        return []
    name = (found or names)[0]
    notes.append(
        f"Took {repr(name) if name else 'the first column'} for the time; see {argument('time', [])}."
    )
    return [name, *_clock_column(frame, name)] if len(_sample(frame[name])[0]) == 8 else [name]


def _part_columns(frame: pd.DataFrame, names: list[str]) -> list[str]:
    """A year and a month, a day and so on, as far as they are there; or a year and a quarter or week."""
    parts: list[str] = []
    for full, (short, most) in _PARTS.items():
        maybe = [n for n in filter(re.compile(f"(?i)#?({short})").fullmatch, names) if n not in parts]
        fits = [
            name for name in maybe if np.isin(numbers_or_nan(frame[name][:500]), range(most + 1)).mean() > 0.9
        ]
        if not (named := [name for name in names if name.lower() == full] + fits):
            break
        parts.append(named[0])
    others = [name for name in names if name.lower() in ("quarter", "week")]
    return parts + others[:1] if len(parts) == 1 else parts


def holds_numeric_dates(column: pd.Series) -> bool:
    """Whether a column of any name counts years, or holds numbers such as 20240131 that run as dates do."""
    if (early := _numbers(column.iloc[:20])) is None or np.nanmin(early) < 1500:
        return False
    early = pd.Series(_numbers(column.iloc[:100_000])).dropna().to_numpy(float)
    if len(each := np.unique(early)) > 2 and each[-1] < 2200:
        gap, share = commonest(np.diff(distinct(early)))
        return abs(gap) in (1, 5, 10) and share > 0.7 and not (each % 1).any()
    # A spreadsheet's days are like any other count, so must be recent, and neither recur nor number the rows.
    serial = len(each) == len(early) and early[0] > 35_000 and not _is_row_counter(column) and column.name
    if len(each) < 3 or (times := dates.from_numbers(each, bool(serial))) is None:
        return False
    apart = np.diff(times.dropna().as_unit("us").asi8)
    even = commonest(apart)[1] > 0.7 or (each[0] > 1e5 and not (apart % DAY).any())
    return even and (in_order(early, 0.9) or (len(each) > 60 and 1e7 < each[0] < 3e7))  # 20240131, unsorted


def _is_axis(column: pd.Series) -> bool:
    """Whether a column with a time's name runs as a time does, and is no duration or other measure."""
    if (numbers := _numbers(column)) is None:
        return False
    gaps, name = np.diff(known := numbers[~np.isnan(numbers)]), str(column.name).lower()
    sure = 1500 < known.min() < known.max() < 2200 if name == "year" else name in ("date", "ds")
    if not len(gaps) or (sure and not (known % 1).any()):  # in any order
        return True
    return bool(in_order(known, 0.9) or np.mean(gaps == 1) > 0.7)  # or short series, one under another


def _counts_rows(frame: pd.DataFrame) -> bool:
    """Any other first column is the time only if it counts rows. Years that recur need more columns."""
    numbers = _numbers(column := frame.iloc[:, 0])
    if numbers is None or len(numbers) < 3 or not in_order(numbers):
        return False
    gaps = set(np.unique(abs(np.diff(numbers))))
    if 1500 < numbers.min() < numbers.max() < 2200 and gaps == {0, 1}:
        raise ValueError(
            f"column {column.name!r} looks like years, with several rows for each. Say which columns make up "
            f"the time and which to forecast, as in {argument('time', list(frame.columns[:2]))} and "
            f"{argument('columns', 'NAME')}; or give {argument('time', [])}"
        )
    return _is_row_counter(column) or (column.name == "1" and numbers[0] in (0, 1) and gaps == {1})


def _clock_column(frame: pd.DataFrame, date: str) -> list[str]:
    """A column with the time of day, where `date` has none."""
    if any(re.search(r":(?!00)|[ T](?!00)\d\d?[:.]\d\d", cell) for cell in _sample(frame[date])):
        return []
    names = frame.columns.tolist()
    for name in [*filter(_CLOCK_NAME.fullmatch, names), *names[names.index(date) + 1 :][:1]]:
        plainly = name.lower() == "time" and frame[name].dtype.kind not in "iuf"
        if name != date and _holds_clocks(frame[name]) and (plainly or frame[date].duplicated().mean() > 0.3):
            return [name]
    return []


def _read(columns: list[pd.Series], options: ReadOptions, notes: list[str]) -> dates.Dates:
    """The times, which are missing in rows that are not data."""
    first, *rest = columns
    if isinstance(first.dtype, pd.PeriodDtype):
        first = first.dt.to_timestamp()
    elif first.dtype.kind == "m":
        first = first.dt.total_seconds()
    elif first.dtype.kind == "M" and isinstance(first.dtype, pd.ArrowDtype):
        first = pa.array(first).to_pandas(date_as_object=False).set_axis(first.index).rename(first.name)
    if (numbers := _numbers(first)) is not None:
        # A count of seconds can lie among a spreadsheet's days. Those have a date's name, or a fraction.
        name = "t" if str(first.name).lower() == "time" and not (numbers % 1 > 0).any() else str(first.name)
        counts = re.fullmatch(r"(?i)t|step|index|time\W.*|time_.*|unnamed: 0|", name)
        stamps = dates.from_numbers(numbers, serial=not counts)
        first = pd.Series(numbers if stamps is None else stamps, first.index, name=first.name)
        _check_read(first.isna().to_numpy(), columns[0])
    if not rest and (numbers is not None or first.dtype.kind == "M"):
        return dates.Dates(pd.Index(first))

    day_parts = 3 if first.dtype.kind == "f" else 1  # a year, or a whole date
    texts = list(map(_text, [first.dt.strftime("%Y-%m-%d") if first.dtype.kind == "M" else first, *rest]))
    if rest and (label := str(rest[0].name).lower()) in ("quarter", "week"):
        texts[1] = label[0] + texts[1].str.lstrip("QqWw")
    text = reduce(lambda day, part: day + "-" + part, texts[:day_parts])
    if texts[day_parts:]:
        clock = reduce(lambda clock, part: clock + ":" + part.str.zfill(2), map(_clocks, texts[day_parts:]))
        if _is_hhmm(columns[day_parts]):
            clock = clock.str.zfill(4).str.replace(r"(\d\d)$", r":\1", regex=True)
        text = text + " " + clock.str.replace(r"^(\d+)$", r"\1:00", regex=True)
    if text.isna().all():
        raise ValueError(f"the time column {first.name!r} is empty")
    read = dates.from_text(text, options, notes)
    _check_read(np.asarray(read.times.isna()), text.rename(str(first.name)))
    return read


def _text(column: pd.Series) -> pd.Series:
    text = column.astype("string[pyarrow]").str.strip()
    return text.str.removesuffix(".0") if column.dtype.kind == "f" else text


def _check_read(unread: np.ndarray, column: pd.Series) -> None:
    """A row such as "Total" or "16:00" is not data. One that is spelled nearly as the dates is a mistake."""
    cells, dated = column[unread].dropna().astype(str), str(column.iloc[unread.argmin()])
    foreign = rf"total|^{dates.CLOCK}[ a-z]*$" + ("" if re.search("(?i)[a-z]{3}", dated) else "|[a-z]{3}")
    digits = cells.str.count(r"\d") > sum(map(str.isdigit, dated.removesuffix(".0"))) / 2
    mistaken = digits & ~cells.str.contains(foreign, case=False)
    if len(wrong := cells if unread.mean() > 0.5 else cells[mistaken]):
        found = f"the time column {column.name!r} holds {wrong.iloc[0][:40]!r} in row {wrong.index[0] + 1}"
        raise ValueError(
            f"{found}, but should hold dates like 2024-01-31 18:00. For another, {_time_advice()}"
        )


def _time_advice() -> str:
    return f"give {argument('time', 'NAME')} or {argument('time', [])}"
