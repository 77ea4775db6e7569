"""Find the columns that hold the time, and read them."""

import re
from functools import reduce
from itertools import takewhile

import numpy as np
import pandas as pd
import pyarrow as pa

from dpr.data import dates
from dpr.data.numbers import is_number, loosely
from dpr.data.options import ReadOptions, counted, require, spelled
from dpr.data.steps import DAY, commonest

DATE_NAME = re.compile(
    r"(?i)(?!.*to.date)(?:.*[ _])?(?:date|datum|fecha|date.?time|time.?stamp|epoch)(?:[ _(].*)?|ds|ts|unix.*"
)
AXIS_NAME = re.compile(
    r"t|ds|(?i:(?:date|time|timestamp|epoch|year|month|week|day|period|quarter|hour|step)"
    r"(?: ?[(\[].*|_idx|_m?s)?)"
)
_COUNTER_NAME = re.compile(r"#|(?i:index|idx|id|no\.?|row)")
_CLOCK_NAME = re.compile(r"(?i)(?:time|hour|hr|heure|hora|uhrzeit|zeit)(?:[ _]?(?:\(.*|of.day|ending|utc))?")
_PARTS = ("year", "month", "day", "hour", "minute", "second")
_OTHERWISE = f"{spelled('time', 'NAME')} or {spelled('time')}"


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


def _holds_clocks(column: pd.Series) -> bool:
    named = bool(_CLOCK_NAME.fullmatch(str(column.name)))
    clock = rf"(?=([01]?\d|2[0-4])\b)(\d+(\.0)?|{dates.CLOCK}.*)" if named else r"([01]?\d|2[0-4]):\d\d.*"
    cells = _sample(column)
    return (named and _is_hhmm(column)) or (any(cells) and all(re.fullmatch(clock, cell) for cell in cells))


def _numbers(column: pd.Series) -> np.ndarray | None:
    """The column as numbers, if most of it is."""
    if column.dtype.kind in "iuf":
        numbers = column.to_numpy(float, na_value=np.nan)
    elif 2 * sum(map(is_number, cells := _sample(column))) > len(cells):
        numbers = loosely(column)
    else:
        return None
    return np.where(np.isfinite(numbers), numbers, np.nan) if np.isfinite(numbers).any() else None


def is_row_counter(column: pd.Series) -> bool:
    named = _COUNTER_NAME.fullmatch(str(column.name)) and column.dtype.kind in "iuf"
    return column.name in ("", "Unnamed: 0") or bool(named and (column.diff().dropna().abs() == 1).all())


def take_times(
    frame: pd.DataFrame, values: list[str], options: ReadOptions, notes: list[str]
) -> tuple[pd.DataFrame, dates.Dates | None]:
    """Part the time from the other columns, and leave out rows that have none. `values` are not the time."""
    if options.time is None:
        names = _time_columns(frame.drop(columns=values, errors="ignore") if values else frame, notes)
    else:
        names = require(frame.columns.tolist(), options.time)
    if not names:
        return frame, None
    read = _read([frame[name] for name in names], options, notes)
    times = read.times.rename((names[0] if len(names) == 1 and not names[0].isdecimal() else "time") or None)
    frame = frame.drop(columns=names)
    if (lacking := np.asarray(times.isna())).any():
        rows = frame[lacking].dropna(how="all").index + 1
        if len(rows) > max(3, len(frame) / 10) or lacking.all():
            raise ValueError(
                f"the time column {times.name!r} has no time in {counted(lacking.sum(), 'row')}, first "
                f"in row {lacking.argmax() + 1}; fill it, or give {_OTHERWISE}"
            )
        if len(rows):
            notes.append(f"Left out {counted(len(rows), 'row')} with no time (first row {rows[0]}).")
        frame, times = frame[~lacking], times.dropna()
    return frame, read._replace(times=times)


def _time_columns(frame: pd.DataFrame, notes: list[str]) -> list[str]:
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

    lower = {name.lower(): name for name in names}
    parts = list(takewhile(bool, (lower.get(part, "") for part in _PARTS)))
    if len(parts) == 1:
        parts += [lower[part] for part in ("quarter", "week") if part in lower][:1]
    if len(parts) > 1:
        return parts
    for name in filter(DATE_NAME.fullmatch, names):
        numbers = _numbers(frame[name])
        if frame[name].notna().any() and (numbers is None or dates.from_numbers(numbers, True) is not None):
            return [name, *_clock_column(frame, name)]
    for name in [*filter(DATE_NAME.fullmatch, names), *names[:3]]:
        if frame[name].dtype.kind == "m" or (AXIS_NAME.fullmatch(name) and _is_axis(frame[name])):
            return [name]
    if len(names) > 1 and _is_unnamed_axis(frame):
        notes.append(f"Took the first column, {names[0]!r}, for the time; see {spelled('time')}.")
        return names[:1]
    return []


def _is_axis(column: pd.Series) -> bool:
    """Whether a column with a time's name runs as a time does, and is no duration or other measure."""
    if (numbers := _numbers(column)) is None:
        return False
    gaps, name = np.diff(known := numbers[~np.isnan(numbers)]), str(column.name).lower()
    sure = 1500 < known.min() < known.max() < 2200 if name == "year" else name in ("date", "ds")
    if not len(gaps) or (sure and not (known % 1).any()):  # in any order
        return True
    one_way = gaps.any() and max(np.mean(gaps >= 0), np.mean(gaps <= 0)) >= 0.9
    return bool(one_way or np.mean(gaps == 1) > 0.7)  # or short series, one under another


def _is_unnamed_axis(frame: pd.DataFrame) -> bool:
    """Any other first column is the time only if it counts rows, years, or evenly spaced dates."""
    column = frame.iloc[:, 0]
    if (numbers := _numbers(column)) is None or len(numbers) < 3:
        return False
    gaps = np.diff(numbers if numbers[0] < numbers[-1] else numbers[::-1])
    if not (gaps >= 0).all() or not gaps.any():
        return False
    if 1500 < numbers.min() < numbers.max() < 2200 and set(gaps) <= {0, 1}:
        if gaps.all():
            return True
        raise ValueError(
            f"column {column.name!r} looks like years, with several rows for each. Say which columns make up "
            f"the time and which to forecast, as in {spelled('time', *frame.columns[:2])} and "
            f"{spelled('columns', 'NAME')}; or give {spelled('time')}"
        )
    if (times := dates.from_numbers(numbers, serial=False)) is not None and gaps.all():
        apart = np.abs(np.diff(times.as_unit("us").asi8))
        return commonest(apart)[1] > 0.7 or not (apart % DAY).any()
    return is_row_counter(column) or (column.name == "1" and numbers[0] in (0, 1) and set(gaps) == {1})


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
        clock = reduce(lambda clock, part: clock + ":" + part.str.zfill(2), texts[day_parts:])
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
    """Words such as "Total" mark a row that is not data. Digits that are no date are a mistake."""
    cells = column[unread].dropna().astype(str)
    mistaken = cells.str.contains(r"\d") & ~cells.str.contains("total", case=False)
    if len(wrong := cells if unread.mean() > 0.5 else cells[mistaken]):
        raise ValueError(
            f"the time column {column.name!r} holds {wrong.iloc[0][:40]!r} in row {wrong.index[0] + 1}, "
            f"but should hold dates like 2024-01-31 18:00. To choose another, give {_OTHERWISE}"
        )
