"""Dates as people write them.

Arrow reads ISO 8601. Any other text is cut into its day and its clock, and each distinct piece is read once:
pandas' own guess of a format goes by one cell, and knows no two-digit years, periods or 18.00.00.
"""

import re
from datetime import date, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|ust|tember|ober|ember|e|y|t)?"
CLOCK = r"(?:\d\d?[:.]\d\d(?:[:.]\d\d(?:[.,]\d+)?)? ?(?:[ap]m)?|\d\d? ?[ap]m)"
_WEEKDAY = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+"
_SHAPES = (
    r"\d{4}[-/年]\d\d?(?!\d)|\d\d?[-/]\d{4}$|\d{8}[t ]\d\d",
    r"(?!\d+\.\d{3}\b)\d{1,4}[-/.] ?\d\d?[-/.] ?\d\d?(?:\d\d)?(?!\d)",
    r"\d{4}\W?[qwm]\d\d?\b|q\d\W?\d{4}$",
    rf"{MONTH}\W+\d|\d{{1,4}}(?:st|nd|rd|th)?\W*{MONTH}(?![a-z])",
)
_DATE = re.compile(rf"(?:{_WEEKDAY}|{CLOCK},? )?(?:{'|'.join(_SHAPES)})", re.IGNORECASE)
PERIODS = {  # the finest first
    "month": rf"\d{{4}}(?:[-/]|\W?m)\d\d?|\d\d?[-/]\d{{4}}|\d{{4}}\W*{MONTH}|{MONTH}\W+\d{{4}}",
    "quarter": r"\d{4}\W?q\d|q\d\W?\d{4}",
    "year": r"(?:1[6-9]|20)\d\d",
}
# Rarer spellings, and how to make "day clock" of them.
_REWRITES = {
    r"(\d) - \d.*$": r"\1",  # an interval goes by its start
    r"(:\d\d(?: ?[ap]m)?) (?:[a-z]{1,2}[sd]t|[cew]et|[ecmp]t)\b": r"\1",  # CST names several zones
    rf"^(\D.*) ({CLOCK}) (\d{{4}})$": r"\1 \3 \2",
    r"^(\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?),? (.{6,})$": r"\2 \1",
    r"^(\d{8}|\d+[-/.]\d\d?[-/.]\d+)[t ](\d\d)(\d\d)": r"\1 \2:\3",
    r"( \d\d:\d\d)(\d\d)": r"\1:\2",
}
_OFFSET = r"(?:z|utc|gmt|(?:utc|gmt)?[-+][01]\d(?::?[0-5]\d)?)"
_AFTER_DAY = rf"(?:t|,? +|_){CLOCK} ?{_OFFSET}?$"
_CLOCK_PARTS = r"(?P<h>\d+)[:.]?(?P<min>\d*)[:.]?(?P<s>[\d.,]*) ?(?P<half>[ap]m|) ?(?P<offset>.*)"
# How to make "2024 1 31", "31 jan 2024" or "2024 w5 1" of a day.
_DAY_REWRITES = {
    _WEEKDAY: "",
    r"(\d)(?:st|nd|rd|th)": r"\1",
    MONTH: r" \1 ",
    r"^(\d{4})(\d\d)(\d\d)$": r"\1 \2 \3",
    r"[-/., 年月日]+": " ",
    r"^ | $": "",
    r"^(\d{4}) ?m(\d)": r"\1 \2",
    r"^(\d{4}) ?(w\d\d?)$": r"\1 \2 1",
    r"^(q\d) ?(\d{4})$": r"\2 \1",
    **{rf"^(\d{{4}}) ?q{quarter + 1}$": rf"\1 {3 * quarter + 1}" for quarter in range(4)},
}
_IN_ANY_ORDER = (
    *("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%b %d %y"),
    *("%Y %m", "%m %Y", "%b %Y", "%Y %b", "%G w%V %u", "%b %y"),
)
_ORDERS = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d", "%y %b %d"),
}
_FIELDS = {"%Y": r"\d{4}", "%G": r"\d{4}", "%b": "[a-z]{3}", "%y": r"\d\d"}  # the others have a digit or two


def is_date(text: str) -> bool:
    return bool(_DATE.match(text))


def is_year(text: str) -> bool:
    return bool(re.fullmatch(PERIODS["year"], text))


def is_period(text: str) -> bool:
    """A month or a quarter."""
    return bool(re.fullmatch(f"{PERIODS['month']}|{PERIODS['quarter']}", text.lower()))


def from_iso(text: pd.Series) -> pd.DatetimeIndex | None:
    """The fast path: None unless every text is an ISO 8601 date or time without an offset."""
    if not re.fullmatch(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?", text.loc[text.first_valid_index()]):
        return None
    try:
        return pd.DatetimeIndex(_as_arrow(text).cast(pa.timestamp("us")).to_numpy())
    except pa.ArrowInvalid:
        return None


class WrittenDates:
    """Stripped texts, with every way in which their days can be read. At least one text must be there."""

    def __init__(self, text: pd.Series) -> None:
        encoded = _as_arrow(text).dictionary_encode().combine_chunks()
        days, clocks = _cut(encoded.dictionary)
        self._text_of_row = encoded.indices.fill_null(-1).to_numpy()
        self._day_of_text = days.indices.to_numpy()
        self.days = pd.Index(days.dictionary.to_pandas())  # as written, in lower case and the file's order
        self.texts_per_day = len(self._day_of_text) / len(self.days)
        self.readings = _readings(self.days)  # their midnights in each order that reads the most of them

        parts = (
            pd.Series(pd.arrays.ArrowExtensionArray(clocks.dictionary)).str.extract(_CLOCK_PARTS).fillna("")
        )
        clock_of_text = clocks.indices.to_numpy()
        self._since_midnight = _since_midnight(parts)[clock_of_text]
        offset_of_clock, offsets = pd.factorize(parts["offset"])
        self.offsets: pd.TimedeltaIndex | None = None  # each text's, from UTC
        if any(offsets):
            ahead = pd.to_timedelta(list(map(_offset_minutes, offsets)), "min").as_unit("us")
            self.offsets = ahead[offset_of_clock[clock_of_text]]

    def wall_clock(self, order: str | None) -> pd.DatetimeIndex:
        """Each distinct text's time, without its offset. `order` is None where all orders agree."""
        midnights = self.readings[order or next(iter(self.readings))]
        return pd.DatetimeIndex(midnights[self._day_of_text] + self._since_midnight)

    def times(self, order: str | None) -> pd.DatetimeIndex:
        """Each row's time, or NaT. Times with offsets are all given at the latest one's."""
        times = self.wall_clock(order)
        if self.offsets is not None:
            times = (times - self.offsets).tz_localize("UTC")
            if times.notna().any():
                times = times.tz_convert(timezone(self.offsets[int(times.argmax())]))
        return pd.DatetimeIndex(times[self._text_of_row].where(self._text_of_row >= 0))

    def days_that_are(self, period: str) -> np.ndarray:
        return np.asarray(self.days.str.fullmatch(PERIODS[period]), bool)

    def rows_that_are(self, period: str) -> np.ndarray:
        return self.days_that_are(period)[self._day_of_text][self._text_of_row] & (self._text_of_row >= 0)


def _as_arrow(text: pd.Series) -> pa.ChunkedArray:
    return pa.table([pa.array(text)], ["cell"])["cell"]


def _cut(text: pa.Array) -> tuple[pa.DictionaryArray, pa.DictionaryArray]:
    """Each text's day, and what follows it. A pattern that captured both would take four times as long."""
    text = pc.utf8_lower(text)
    for space in "\u00a0\u202f":
        text = pc.replace_substring(text, space, " ")
    for pattern, plain in _REWRITES.items():
        if re.search(pattern, text[len(text) // 2].as_py()):
            text = pc.replace_substring_regex(text, pattern, plain)
    days, clocks = pc.replace_substring_regex(text, _AFTER_DAY, ""), text
    lengths = pc.utf8_length(days)
    for length in lengths.unique().to_pylist():
        clocks = pc.if_else(pc.equal(lengths, length), pc.utf8_slice_codeunits(text, length), clocks)
    return days.dictionary_encode(), clocks.dictionary_encode()


def _since_midnight(parts: pd.DataFrame) -> np.ndarray:
    fields = (parts[unit].str.replace(",", ".").replace("", "0") for unit in ("h", "min", "s"))
    hour, minute, second = (field.astype("float64[pyarrow]").to_numpy(float) for field in fields)
    am, pm = ((parts["half"] == half).to_numpy(bool) for half in ("am", "pm"))
    valid = (hour <= np.where(am | pm, 12, 24)) & (minute < 60) & (second < 61)
    hour = np.select([am, pm], [hour % 12, hour % 12 + 12], hour)
    microseconds = np.round(1e6 * (3600 * hour + 60 * minute + second))
    return np.where(valid, microseconds.astype("m8[us]"), np.timedelta64("NaT", "us"))


def _offset_minutes(offset: str) -> float:
    if match := re.search(r"([-+])(\d\d):?(\d\d)?", offset):
        minutes = 60 * int(match[2]) + int(match[3] or 0)
        return -minutes if match[1] == "-" else minutes
    return 0 if offset else np.nan


def _readings(days: pd.Index) -> dict[str, np.ndarray]:
    for pattern, plain in _DAY_REWRITES.items():
        days = days.str.replace(pattern, plain, regex=True)
    sure = _read(days, _IN_ANY_ORDER, np.full(len(days), np.datetime64("NaT", "us")))
    readings = {order: _read(days, formats, sure) for order, formats in _ORDERS.items()}
    fewest_unread = min(np.isnat(each).sum() for each in readings.values())
    return {order: each for order, each in readings.items() if np.isnat(each).sum() == fewest_unread}


def _read(text: pd.Index, formats: tuple[str, ...], known: np.ndarray) -> np.ndarray:
    """The days that are `known`, and each of the others by the first format that fits it."""
    days = known.copy()
    for form in formats:
        shape = re.sub("%.", lambda field: _FIELDS.get(field[0], r"\d\d?"), form)
        if not (fits := np.isnat(days) & text.str.fullmatch(shape)).any():
            continue
        found = pd.to_datetime(text[fits], format=form, errors="coerce")
        if "%y" in form:  # the last such year that is not decades away
            found = found.where(found.year <= date.today().year + 10, found - pd.DateOffset(years=100))
        # Jan 24 may be a day without its year. Read as months, those jump by a year from row to row.
        if form != "%b %y" or 2 * np.sum(abs(found[1:] - found[:-1]).days < 360) >= len(found):
            days[fits] = found
    return days
