"""The columns that name the series of a long table, and each row's series."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise, product

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from dpr.common.messages import argument, listed
from dpr.tables.read_options import ReadOptions, require_columns
from dpr.tables.sequences import are_whole, distinct
from dpr.tables.times import signs

SERIES_NAME = re.compile(r"(?i)(?:unique|series|item)_id|series")
_ID_NAME = re.compile(r"(?i)(?:.*[ _])?id|series|item|store|sku|symbol|ticker|station|sensor|variable")
_FREQUENCY_NAME = re.compile(r"(?i)freq|period|interval")
_PART_OF_TIME = re.compile(r"(?i)(?:.*[ _])?(?:month|quarter|week|period)")


@dataclass(frozen=True, eq=False)
class SeriesIds:
    keys: pd.DataFrame  # one row a series, in the order that they appear; no columns for a wide table
    of_row: np.ndarray

    def rows(self) -> list[np.ndarray]:
        """Each series' rows, in the table's order."""
        by_series, ends = np.argsort(self.of_row, kind="stable"), np.bincount(self.of_row).cumsum().tolist()
        return [by_series[start:end] for start, end in pairwise([0, *ends])]

    def name(self, series: int) -> str:
        return channel_names(self.keys.iloc[[series]])[0]


def find_ids(
    frame: pd.DataFrame, times: pd.Index | None, values: Sequence[str], options: ReadOptions
) -> list[str]:
    """`frame` is without the time, and the columns `values` are known to be no ids."""
    names = [name for name in frame.columns[:64] if name not in values]
    # A run that was fitted on a long table also takes the same series side by side.
    side_by_side = values and set(values) <= set(frame.columns) and not set(options.id or ()) & set(names)
    if options.id is not None and not side_by_side:
        return require_columns(frame.columns.tolist(), options.id)
    if frame.shape[1] < 2:
        return []
    if options.aggregate == "sum":  # rows may repeat a time, so amounts that tell them apart prove nothing
        names = [name for name in names if _ID_NAME.fullmatch(name) or not signs.is_typed(frame[name])]
    if times is not None and not times.is_unique and (ids := _ids_of_shared_times(frame, times, names)):
        _check_no_part_of_time(frame[ids], times)
        return ids
    return [name for name in names if _names_series(frame[name], times)][:1]


def group_series(ids: pd.DataFrame) -> SeriesIds:
    """An id is the same with spaces around it, or with its accents encoded in another way."""
    if ids.shape[1] == 0:
        return SeriesIds(pd.DataFrame(), np.zeros(len(ids), int))
    if (unnamed := ids.isna().all(axis="columns")).any():
        raise ValueError(f"row {ids.index[unnamed][0] + 1} names no series in {listed(ids.columns.tolist())}")
    columns = {name: _usual_spellings(column) for name, column in ids.items()}
    series = _combined(codes for codes, _ in columns.values())
    firsts = _first_rows(series)
    keys = {
        name: usual.iloc[codes[firsts]].reset_index(drop=True) for name, (codes, usual) in columns.items()
    }
    return SeriesIds(pd.DataFrame(keys), series)


def check_spellings(series: SeriesIds, times: pd.Index) -> None:
    """North, NORTH and "North." may be one series, typed unevenly, unless they have a time in common."""
    names = channel_names(series.keys)
    alike = _codes(pd.Series([unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names]))
    if not (twins := np.bincount(alike)[alike] > 1).any():
        return
    rows = pd.DataFrame({"name": alike[series.of_row], "time": times})[twins[series.of_row]]
    if (apart := twins & ~np.isin(alike, rows["name"][rows.duplicated()])).any():
        found = f"the series {listed(names[alike == alike[apart][0]].tolist())} are named nearly alike"
        advice = f"If they are one, spell it one way; if not, give {argument('id', list(series.keys))}"
        raise ValueError(f"{found}, and share no time. {advice}")


def check_no_series_lost(kept: pd.DataFrame, coarser: pd.DataFrame, ids: Sequence[str]) -> None:
    """Leaving out the rows of coarser periods must not take a quarterly series from among monthly ones."""
    if not ids:  # one series is left, and a column of text may name it
        text = [
            name for name in kept if not signs.is_typed(kept[name]) and not _FREQUENCY_NAME.search(str(name))
        ]
        ids = [str(name) for name in text if kept[name].nunique() == 1 and kept[name].notna().all()]
    if ids and len(named := coarser[list(ids)].dropna(how="all")):
        before, after = (channel_names(group_series(rows).keys) for rows in (named, kept[list(ids)]))
        if lost := before.difference(after).tolist():
            raise ValueError(
                f"the series {listed(lost)} have longer periods than the rest; forecast them apart"
            )


def channel_names(keys: pd.DataFrame, columns: Sequence[str] = ()) -> pd.Index:
    parts = ([str(key).strip() for key in column.tolist()] for _, column in keys.items())
    series = list(map("/".join, zip(*parts, strict=True)))
    names = pd.Index(series if len(columns) < 2 else map("/".join, product(series, columns)))
    if names.has_duplicates:
        raise ValueError(f"more than one series is named {names[names.duplicated()][0]!r}")
    return names


def are_codes(values: np.ndarray, series: SeriesIds) -> np.ndarray:
    """Which columns are constant within every series, as a unit's code is."""
    constant = np.ones(values.shape[1], bool)
    for rows in (slice(1000), slice(None)):  # the first rows usually settle it
        groups = pd.DataFrame(values[rows][:, constant]).groupby(series.of_row[rows])
        constant[constant] = ~(groups.min() < groups.max()).any().to_numpy(bool)
        if not constant.any():
            break
    return constant


def _names_series(column: pd.Series, times: pd.Index | None) -> bool:
    """Whether a column names series that share few times: by its name, or as each starts the time anew."""
    surely, maybe = (bool(pattern.fullmatch(str(column.name))) for pattern in (SERIES_NAME, _ID_NAME))
    if column.dtype.kind not in "OU" and not surely:
        return False
    if not maybe and column.iloc[:1000].nunique() > 900:  # spares a pass over a column of written numbers
        return False
    codes, ids = pd.factorize(column)
    if not (1 if surely else 2) <= len(ids) <= len(column) / 2:
        return False
    changes = np.diff(codes) != 0
    if surely or times is None or changes.sum() >= len(ids):
        return maybe
    # The rows come in blocks. If the time runs on through them as it does within, they are one series.
    gaps = np.asarray(times[1:] - times[:-1]).astype(float)
    anew = np.mean(gaps[changes] * np.sign(np.median(gaps)) <= 0) > 0.5
    return bool(anew or (maybe and abs(gaps[changes]).min() > abs(gaps[~changes]).max()))


def _ids_of_shared_times(frame: pd.DataFrame, times: pd.Index, names: list[str]) -> list[str]:
    """The fewest columns that tell apart the rows of each time, if they make a fairly full table."""
    moments, distinct_times = pd.factorize(times)
    if (shared := len(times) - len(distinct_times)) <= len(times) / 10:
        return []
    most = 2 * np.bincount(moments).max()  # far more series than share any one time would be values
    codes = {name: _codes(frame[name]) for name in _likeliest_ids(frame, names)}

    def repeats(keys: list[str]) -> int:
        if not keys:
            return shared
        pairs = _combined(codes[key] for key in keys) * len(frame) + moments
        return len(frame) - len(distinct(np.sort(pairs)))

    keys = [name for name in codes if _ID_NAME.fullmatch(name) or codes[name].max() < most]
    keys = keys[: frame.shape[1] - 1]
    allowed = max(repeats(keys), len(frame) // 100)
    for name in reversed(keys):
        if repeats(fewer := [key for key in keys if key != name]) <= allowed:
            keys = fewer
    if 2 * allowed > shared:
        return []
    if not all(map(_ID_NAME.fullmatch, keys)) and _combined(codes[key] for key in keys).max() >= most:
        return []
    return [name for name in names if name in keys]


def _likeliest_ids(frame: pd.DataFrame, names: list[str]) -> list[str]:
    """Those with an id's name, then text, then whole numbers."""

    def is_measured(column: pd.Series) -> bool:
        return column.dtype.kind == "f" and not are_whole(column[:100].to_numpy(float, na_value=np.nan))

    def rank(name: str) -> tuple[bool, bool]:
        unnamed = not _ID_NAME.fullmatch(name)
        return unnamed, unnamed and frame[name].dtype.kind in "biuf"

    return sorted((name for name in names if not is_measured(frame[name])), key=rank)[:12]


def _check_no_part_of_time(ids: pd.DataFrame, times: pd.Index) -> None:
    """Hours or months in a spelling that cannot be read would each become a series."""
    for name, column in ids.items():
        named = signs.CLOCK_NAME.fullmatch(str(name)) or _PART_OF_TIME.fullmatch(str(name))
        if named or signs.holds_clocks(column):
            raise ValueError(
                f"column {name!r} looks like part of the time, but {str(column.iloc[0])[:40]!r} cannot be "
                f"read with {times.name!r}. Write the whole time in one column; or if it names series, give "
                f"{argument('id', list(ids))}"
            )


def _usual_spellings(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each row's id as a number, and how each id is most often written."""
    codes = _codes(column)
    spellings = column.iloc[_first_rows(codes)].reset_index(drop=True)
    if column.dtype.kind == "f":  # an empty row is enough to turn the id 7 into 7.0
        return codes, spellings.convert_dtypes()
    plain = [
        unicodedata.normalize("NFC", each).strip() if isinstance(each, str) else each for each in spellings
    ]
    same = _codes(pd.Series(plain, dtype=object))
    if same.max() + 1 < len(same):
        commonest = pd.Series(np.bincount(codes)).groupby(same).idxmax()
        codes, spellings = same[codes], spellings.iloc[commonest.to_numpy()]
    if is_string_dtype(spellings) and spellings.dtype != "category":
        spellings = spellings.str.strip(" \t\r\n")  # other spaces stay, so that a forecast joins back
    return codes, spellings


def _codes(column: pd.Series) -> np.ndarray:
    return pd.factorize(column, use_na_sentinel=False)[0]


def _combined(codes: Iterable[np.ndarray]) -> np.ndarray:
    """Number each combination of some columns' codes, in the order that they appear."""
    return reduce(lambda series, more: pd.factorize(series * len(more) + more)[0], codes)


def _first_rows(codes: np.ndarray) -> np.ndarray:
    """Where each code first occurs, for codes that are numbered in the order that they appear."""
    return np.searchsorted(np.maximum.accumulate(codes), np.arange(codes.max() + 1))
