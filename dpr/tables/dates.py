"""From cells to timestamps: dates as people write them, and as numbers.

Arrow reads ISO 8601. Any other text is cut into its day and its clock, and each distinct piece is read once:
pandas' own guess of a format goes by one cell, and knows no two-digit years, periods or 18.00.00.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timezone
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpr.common.messages import argument
from dpr.tables.frequency import DAY, in_order, parse_step
from dpr.tables.read_options import ReadOptions

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|ust|tember|ober|ember|e|y|t)?"
_WEEKDAY = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+"
CLOCK = r"(?:\d\d?[:.]\d\d(?:[:.]\d\d(?:[.,]\d+)?)? ?(?:[ap]m)?|\d\d? ?[ap]m)"
_SHAPES = (
    r"\d{4}[-/年]\d\d?(?!\d)|\d\d?[-/]\d{4}$|\d{8}[t ]\d\d",
    r"(?!\d+\.\d{3}\b)\d{1,4}[-/.] ?\d\d?[-/.] ?\d\d?(?:\d\d)?(?!\d)",
    r"\d{4}\W?[qwm]\d\d?\b|q\d\W?\d{4}$",
    rf"{_MONTH}\W+\d|\d{{1,4}}(?:st|nd|rd|th)?\W*{_MONTH}(?![a-z])",
)
_DATE = re.compile(rf"(?:{_WEEKDAY}|{CLOCK},? )?(?:{'|'.join(_SHAPES)})", re.IGNORECASE)
# Rarer spellings, and how to make "day clock" of them.
_REWRITES = {
    r"(\d) - \d.*$": r"\1",  # an interval goes by its start
    r"(:\d\d(?: ?[ap]m)?) (?:[a-z]{1,2}[sd]t|[cew]et|[ecmp]t)\b": r"\1",  # CST names several zones
    rf"^(\D.*) ({CLOCK}) (\d{{4}})$": r"\1 \3 \2",
    r"^(\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?),? (.{6,})$": r"\2 \1",
    r"^(\d{8}|\d{4}-\d\d-\d\d)[t ](\d\d)(\d\d)": r"\1 \2:\3",
    r"( \d\d:\d\d)(\d\d)": r"\1:\2",
}
_OFFSET = r"(?:z|utc|gmt|(?:utc|gmt)?[-+][01]\d(?::?[0-5]\d)?)"
_AFTER_DAY = rf"(?:t|,? +|_){CLOCK} ?{_OFFSET}?$"
_CLOCK_PARTS = r"(?P<h>\d+)[:.]?(?P<min>\d*)[:.]?(?P<s>[\d.,]*) ?(?P<half>[ap]m|) ?(?P<offset>.*)"
# How to make "2024 1 31", "31 jan 2024" or "2024 w5 1" of a day.
_DAY_REWRITES = {
    _WEEKDAY: "",
    r"(\d)(?:st|nd|rd|th)": r"\1",
    _MONTH: r" \1 ",
    r"^(\d{4})(\d\d)(\d\d)$": r"\1 \2 \3",
    r"[-/., 年月日]+": " ",
    r"^ | $": "",
    r"^(\d{4}) ?m(\d)": r"\1 \2",
    r"^(\d{4}) ?(w\d\d?)$": r"\1 \2 1",
    r"^(q\d) ?(\d{4})$": r"\2 \1",
    **{rf"^(\d{{4}}) ?q{quarter + 1}$": rf"\1 {3 * quarter + 1}" for quarter in range(4)},
}
_PLAIN = "%Y %m %d,%d %b %Y,%b %d %Y,%Y %b %d,%b %d %y,%Y %m,%m %Y,%b %Y,%Y %b,%G w%V %u,%b %y"
_ORDERS = {"dmy": "%d %m %Y,%d %m %y,%d %b %y", "mdy": "%m %d %Y,%m %d %y", "ymd": "%y %m %d,%y %b %d"}
_FIELDS = {"%Y": r"\d{4}", "%G": r"\d{4}", "%b": "[a-z]{3}", "%y": r"\d\d"}  # the others have a digit or two
_COMPACT = {  # dates without separators, and the range of the numbers that they make
    **{"%Y%m": (18e4, 22e4), "%y%m%d": (1e5, 1e6), "%G%V%u": (18e4, 22e4), "%Y%j": (19e5, 21e5)},
    **{"%Y%m%d%H%M%S"[:size]: (18 * 10**size, 22 * 10**size) for size in (6, 8, 10, 12)},
}
# One zone for each common rule of daylight saving. Offsets that match one say when they will next change.
_ZONES = (
    *(f"Europe/{city}" for city in ("London", "Paris", "Athens")),
    *(f"America/{city}" for city in ("Halifax", "New_York", "Chicago", "Denver", "Los_Angeles", "Anchorage")),
    *("Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland", "America/Santiago", "Asia/Jerusalem"),
)


class Dates(NamedTuple):
    times: pd.Index  # missing where the text is no date
    order: str | None = None  # where the spelling has a choice of one
    zone: str | None = None  # where the offsets show one


def is_date(text: str) -> bool:
    return bool(_DATE.match(text))


def from_text(text: pd.Series, options: ReadOptions, notes: list[str]) -> Dates:
    """Read stripped texts, given in the file's order. At least one must be there."""
    cells = pa.table([pa.array(text)], ["cell"])["cell"]
    if re.fullmatch(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?", text.loc[text.first_valid_index()]):
        with suppress(pa.ArrowInvalid):
            return Dates(pd.DatetimeIndex(cells.cast(pa.timestamp("us")).to_numpy()))
    encoded = cells.dictionary_encode().combine_chunks()
    read, codes = _from_distinct(encoded.dictionary, options, notes), encoded.indices.fill_null(-1).to_numpy()
    return read._replace(times=read.times[codes].where(codes >= 0))


def _cut(text: pa.Array) -> tuple[pa.DictionaryArray, pa.DictionaryArray]:
    """Each text's day, and what follows it. A pattern that captured both would take four times as long."""
    text = pc.utf8_lower(text)
    for space in "\u00a0\u202f":
        text = pc.replace_substring(text, space, " ")
    for pattern, plain in _REWRITES.items():
        if re.search(pattern, text[len(text) // 2].as_py()):
            text = pc.replace_substring_regex(text, pattern, plain)
    days, clocks = pc.replace_substring_regex(text, _AFTER_DAY, ""), text
    for length in (lengths := pc.utf8_length(days)).unique().to_pylist():
        clocks = pc.if_else(pc.equal(lengths, length), pc.utf8_slice_codeunits(text, length), clocks)
    return days.dictionary_encode(), clocks.dictionary_encode()


def _from_distinct(text: pa.Array, options: ReadOptions, notes: list[str]) -> Dates:
    days, clocks = _cut(text)
    midnights, order = _days(pd.Index(days.dictionary.to_pandas()), options, notes)
    parts = pd.Series(pd.arrays.ArrowExtensionArray(clocks.dictionary)).str.extract(_CLOCK_PARTS).fillna("")
    clock, (offset, offsets) = clocks.indices.to_numpy(), pd.factorize(parts["offset"])
    wall = midnights[days.indices.to_numpy()] + _since_midnight(parts)[clock]
    if not any(offsets):
        return Dates(wall, order)
    ahead = pd.to_timedelta(list(map(_offset_minutes, offsets)), "min").as_unit("us")[offset[clock]]
    times = (wall - ahead).tz_localize("UTC")
    if options.timezone or not (known := times.notna()).any():
        return Dates(times, order)
    for zone in _ZONES if ahead[known].nunique() > 1 else ():
        if (times[known].tz_convert(zone).tz_localize(None) == wall[known]).all():
            notes.append(f"The offsets change as in {zone}; see {argument('timezone', zone)}.")
            return Dates(times.tz_convert(zone), order, zone)
    return Dates(times.tz_convert(timezone(ahead[int(times.argmax())])), order)


def _since_midnight(parts: pd.DataFrame) -> np.ndarray:
    fields = (parts[unit].str.replace(",", ".").replace("", "0") for unit in ("h", "min", "s"))
    hour, minute, second = (field.astype("float64[pyarrow]").to_numpy(float) for field in fields)
    am, pm = ((parts["half"] == half).to_numpy(bool) for half in ("am", "pm"))
    valid = (hour <= np.where(am | pm, 12, 24)) & (minute < 60) & (second < 61)
    seconds = 3600 * np.where(am | pm, hour % 12 + 12 * pm, hour) + 60 * minute + second
    return np.where(valid, np.round(1e6 * seconds).astype("m8[us]"), np.timedelta64("NaT", "us"))


def _offset_minutes(offset: str) -> float:
    if match := re.search(r"([-+])(\d\d):?(\d\d)?", offset):
        return int(match[1] + "1") * (60 * int(match[2]) + int(match[3] or 0))
    return 0 if offset else np.nan


def _days(written: pd.Index, options: ReadOptions, notes: list[str]) -> tuple[pd.DatetimeIndex, str | None]:
    """Try each order of day, month and year. Of those that read the most, take the one with even steps."""
    text = written
    for pattern, plain in _DAY_REWRITES.items():
        text = text.str.replace(pattern, plain, regex=True)
    sure = _read(text, _PLAIN, np.full(len(text), np.datetime64("NaT", "us")))
    readings = {order: _read(text, formats, sure.copy()) for order, formats in _ORDERS.items()}
    fewest = min(np.isnat(days).sum() for days in readings.values())
    readings = {order: days for order, days in readings.items() if np.isnat(days).sum() == fewest}
    first, *others = map(pd.DatetimeIndex, readings.values())
    if others and all(map(first.equals, others)):
        return first, None
    choice = _likeliest(readings, written[0], options) if others else list(readings)
    if len(choice) > 1:
        one, other = (readings[order].astype("M8[D]") for order in choice[:2])
        at = int((one.view(int) != other.view(int)).argmax())
        flags = " or ".join(argument("date_order", order) for order in choice)
        raise ValueError(f"the date {written[at]!r} may be {one[at]} or {other[at]}; say which with {flags}")
    if others and options.date_order != choice[0]:
        notes.append(f"Took the order of dates that gives even steps: {argument('date_order', choice[0])}.")
    days = pd.DatetimeIndex(readings[choice[0]])
    _check_not_swapped(days, written)
    return days, choice[0]


def _check_not_swapped(days: pd.DatetimeIndex, written: pd.Index) -> None:
    """A spreadsheet set to another country swaps day and month where it can, and leaves the other dates."""
    swapped = pd.DataFrame({"year": days.year, "month": days.day, "day": days.month})
    mended = pd.Index(pd.to_datetime(swapped, errors="coerce").fillna(pd.Series(days)))
    if len(days) > 12 and in_order(mended.dropna().to_numpy()) and not in_order(days.dropna().to_numpy()):
        some = f"in some, such as {written[(days != mended) & days.notna()][0]!r}"
        raise ValueError(
            f"the dates are in order only if day and month are swapped {some}; write all one way"
        )


def _read(text: pd.Index, formats: str, days: np.ndarray) -> np.ndarray:
    """Fill in `days`, each by the first format that fits it."""
    for form in formats.split(","):
        shape = re.sub("%.", lambda field: _FIELDS.get(field[0], r"\d\d?"), form)
        if (fits := np.isnat(days) & text.str.fullmatch(shape)).any():
            found = pd.to_datetime(text[fits], format=form, errors="coerce")
            if "%y" in form:  # the last such year that is not decades away
                found = found.where(found.year <= date.today().year + 10, found - pd.DateOffset(years=100))
            # Jan 24 may be a day without its year. Those do not run in order when they are read as months.
            if form != "%b %y" or 2 * np.sum(abs(found[1:] - found[:-1]).days < 360) >= len(found):
                days[fits] = found
    return days


def _likeliest(readings: dict[str, np.ndarray], example: str, options: ReadOptions) -> list[str]:
    """Narrow the orders by one sign after another. A sign that fits none is passed over."""
    days = {order: each[~np.isnat(each)].view(np.int64) for order, each in readings.items()}
    gaps = {order: np.diff(np.unique(each)) if np.ptp(each) else np.ones(1) for order, each in days.items()}
    evenness = {order: np.median(each) / each.mean() for order, each in gaps.items()}
    step = parse_step(options.step)
    signs: list[Callable[[str], object]] = [
        # A run's step outranks its order, which a file from elsewhere need not share.
        lambda order: step and 0.7 < np.median(gaps[order]) / max(step.duration, DAY) < 1.5,
        lambda order: order == options.date_order,
        lambda order: in_order(days[order]),
        lambda order: 2 * evenness[order] > max(evenness.values()),
        lambda order: order != "ymd" or not re.search("[.a-z]", example),  # 24.01.31 is not written
    ]
    choice = list(readings)
    for sign in signs:
        choice = list(filter(sign, choice)) or choice
    return choice


def from_numbers(numbers: np.ndarray, serial: bool) -> pd.DatetimeIndex | None:
    """Read 20240131, 202401, Unix times and, if `serial`, a spreadsheet's days. None for other numbers."""
    low, high = np.nanmin(numbers), np.nanmax(numbers)
    known = ~np.isnan(numbers)
    for form, (least, most) in _COMPACT.items():
        if least <= low and high < most and not (numbers[known] % 1).any():
            digits = pd.Index(np.where(known, numbers, 0).astype(np.int64)).astype(str)
            times = pd.to_datetime(digits + "1" if "%u" in form else digits, format=form, errors="coerce")
            if np.sum(times.notna()) >= 0.9 * known.sum():
                return times
    for per_second in (1, 1e3, 1e6, 1e9):  # from 1979 to 2096
        if 3e8 < np.nanmedian(numbers) / per_second < 4e9 and high / per_second < 9e9:
            return pd.DatetimeIndex(np.round(numbers * (1e6 / per_second)).astype("M8[us]"))
    apart = np.median(np.diff(np.unique(numbers[known]))) if high > low else 0
    calendar = apart < 8 or apart == 14 or any(0.9 < apart / days < 1.03 for days in (30.5, 91, 183, 365))
    if serial and calendar and low > 10_000 and high < 80_000:  # 1927 to 2119
        return pd.DatetimeIndex(np.round((numbers - 25_569) * 86_400).astype("M8[s]")).as_unit("us")
    return None


def in_zone(times: pd.DatetimeIndex, series: np.ndarray, zone: str) -> pd.Index:
    """Times as the zone's clocks show them. An hour that a series has twice is told apart by its order."""
    try:
        place = ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"{argument('timezone')} is {zone!r}, but should be a name like 'Europe/Paris'"
        ) from None
    if times.tz:
        return times.tz_convert(place)
    newest_first = (times[1:] < times[:-1]).mean() > 0.5 if len(times) > 1 else False
    rows = pd.DataFrame({"series": series, "time": times})
    second = rows.duplicated(keep="last" if newest_first else "first")
    local = times.tz_localize(place, ambiguous=~second.to_numpy(), nonexistent="NaT")
    if local.hasnans:
        raise ValueError(f"the time {times[local.isna()][0]} does not exist in {zone}, whose clocks skip it")
    return local
