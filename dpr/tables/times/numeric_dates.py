"""Dates as numbers: 20240131, 202401, 2024.01, Unix times and a spreadsheet's serial days."""

import numpy as np
import pandas as pd

from dpr.tables.sequences import are_whole

SERIAL = "serial"
_SERIAL_1970 = 25_569
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_AFTER_THE_POINT = {"year.month": (12, 100), "year.quarter": (4, 10)}  # periods in a year, and their scale
_COMPACT = {  # dates without separators, and the range of the numbers that they make
    "%Y%m": (18e4, 22e4),
    "%y%m%d": (1e5, 1e6),
    "%G%V": (18e4, 22e4),
    "%Y%j": (19e5, 21e5),
    "%Y%m%d": (18e6, 22e6),
    "%Y%m%d%H": (18e8, 22e8),
    "%Y%m%d%H%M": (18e10, 22e10),
    "%Y%m%d%H%M%S": (18e12, 22e12),
}


def find_numeric_form(numbers: np.ndarray, may_be_serial: bool) -> str | None:
    """A format for `strptime`, a Unix time's unit or another form above. None if they are no dates."""
    known = numbers[~np.isnan(numbers)]
    low, high = known.min(), known.max()
    for form, (least, most) in _COMPACT.items():
        if least <= low and high < most and are_whole(known):
            sample = np.random.default_rng(0).choice(known, 2000) if len(known) > 2000 else known
            if np.mean(from_numbers(sample, form).notna()) >= 0.9:
                return form
    for form, (periods, scale) in _AFTER_THE_POINT.items() if 1500 < low <= high < 2200 else ():
        found = np.unique(np.round(known % 1 * scale, 6))
        if len(found) >= 4 and np.isin(found, range(1, periods + 1)).all():
            return form
    middle = np.median(known)
    for unit, per_second in _PER_SECOND.items():
        if 3e8 < middle / per_second < 4e9 and high / per_second < 9e9:  # from 1979 to 2096
            return unit
    if not (may_be_serial and low > 10_000 and high < 80_000):  # from 1927 to 2119
        return None
    apart = np.median(np.diff(np.unique(known))) if high > low else 0
    months_apart = any(0.9 < apart / days < 1.03 for days in (30.5, 91, 183, 365))
    return SERIAL if apart < 8 or apart == 14 or months_apart else None


def from_numbers(numbers: np.ndarray, form: str) -> pd.DatetimeIndex:
    if form == SERIAL:
        return pd.DatetimeIndex(np.round((numbers - _SERIAL_1970) * 86_400).astype("M8[s]")).as_unit("us")
    if form in _PER_SECOND:
        return pd.DatetimeIndex(np.round(numbers * (1e6 / _PER_SECOND[form])).astype("M8[us]"))
    if form in _AFTER_THE_POINT:
        periods, scale = _AFTER_THE_POINT[form]
        first_month = (np.round(numbers % 1 * scale) - 1) * 12 / periods
        return pd.DatetimeIndex(
            (12 * (np.floor(numbers) - 1970) + first_month).astype("M8[M]").astype("M8[us]")
        )
    codes, each = pd.factorize(np.nan_to_num(numbers).astype(np.int64))
    digits = pd.Index(each).astype(str)
    if form == "%G%V":  # a week needs its day
        digits, form = digits + "1", "%G%V%u"
    return pd.DatetimeIndex(pd.to_datetime(digits, format=form, errors="coerce"))[codes]
