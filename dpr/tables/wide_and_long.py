"""The forms that a table comes in: wide, long, or with its times across the header."""

import re
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import product

import numpy as np
import pandas as pd
from pandas.api.types import is_hashable, is_string_dtype

from dpr.common.messages import argument, listed
from dpr.tables.dates import is_date
from dpr.tables.frequency import distinct
from dpr.tables.read_options import ReadOptions, require_columns
from dpr.tables.time_columns import AXIS_NAME, DATE_NAME, holds_dates, holds_numeric_dates

_ID_NAME = re.compile(r"(?i)(?:.*[ _])?id|series|item|store|sku|symbol|ticker|station|sensor|variable")
_SERIES_NAME = re.compile(r"(?i)(?:unique|series|item)_id|series")
_ROLES = (AXIS_NAME, DATE_NAME, _SERIES_NAME)


def flatten_frame(frame: pd.DataFrame, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    """With times down the rows, and with an index that says anything turned into columns."""
    objects = (frame.iloc[:, at] for at, dtype in enumerate(frame.dtypes) if dtype == "object")
    if nested := [each.name for each in objects if not all(map(is_hashable, each.dropna().iloc[:20]))]:
        frame = frame.astype(dict.fromkeys(nested, str))  # lists are left out, as text is
    if frame.columns.nlevels > 1:
        frame = frame.set_axis(["/".join(map(str, label)).strip("/") for label in frame.columns], axis=1)
    index, name = frame.index, str(frame.index.name)
    has_role = name in (*(options.time or ()), *(options.id or ())) or any(r.fullmatch(name) for r in _ROLES)
    numeric = index.nlevels == 1 and index.dtype.kind in "iuf"
    if numeric and options.time is None and holds_numeric_dates(index[:100_000].to_series()):
        has_role |= not any(AXIS_NAME.fullmatch(str(key)) or holds_dates(each) for key, each in frame.items())
    if has_role or not numeric:
        levels = index.to_frame(index=False).set_axis([name or "" for name in index.names], axis=1)
        rest = frame.loc[:, [label not in levels.columns for label in frame.columns]]  # keep a repeat once
        frame = pd.concat([levels, rest.reset_index(drop=True)], axis=1)
    if frame.iloc[:, -1].dtype.kind in "OU" and (again := frame.iloc[:, -1].isin(frame.columns[-1:])).any():
        named = frame[again].astype(str) == frame.columns.astype(str)  # files that were joined, with headers
        frame = frame[~again] if (named | frame[again].isna()).all(axis=None) else frame
    if options.time == ():
        return frame

    labels = [str(label).lower() for label in frame.columns]
    months = "".join(label[:3] for label in labels[1:13])
    if months == "janfebmaraprmayjunjulaugsepoctnovdec" and labels[0] in ("year", ""):
        notes.append("Read the columns January to December as one monthly series.")
        stacked = frame.iloc[:, :13].set_axis(["year", *range(1, 13)], axis=1).melt("year", var_name="month")
        return stacked.sort_values(["year", "month"], ignore_index=True)

    across = np.array([is_date(label) or bool(re.fullmatch(r"(18|19|20)\d\d", label)) for label in labels])
    if across.sum() < 8 or across.mean() < 0.6:
        return frame
    keys = frame.loc[:, ~across].dropna(axis=1, how="all")
    if any(holds_dates(column) or AXIS_NAME.fullmatch(str(label)) for label, column in keys.items()):
        return frame
    keys = keys.loc[:, [dtype.kind not in "fb" for dtype in keys.dtypes]].astype("string").fillna("")
    unique = [column for _, column in keys.items() if column.is_unique]
    rows = enumerate(zip(*unique[:1], strict=True) if unique else keys.to_numpy(), 1)
    names = ["/".join(filter(None, row)) or str(number) for number, row in rows]
    notes.append(
        f"The header holds the times, so each row was taken as a series; see {argument('time', [])}."
    )
    return flatten_frame(frame.loc[:, across].T.set_axis(names, axis=1).rename_axis("time"), options, notes)


def find_id(
    frame: pd.DataFrame, times: pd.Index | None, values: Sequence[str], given: Sequence[str] | None
) -> list[str]:
    """The columns that name a long table's series. `frame` is without the time."""
    names = [name for name in frame.columns[:64] if name not in values]
    # A run that was fitted on a long table also takes the same series side by side.
    side_by_side = values and set(values) <= set(frame.columns) and not set(given or ()) & set(names)
    if given is not None and not side_by_side:
        return require_columns(frame.columns.tolist(), given)
    if frame.shape[1] < 2:
        return []
    ids = [] if times is None or times.is_unique else _ids_of_shared_times(frame, times, names)
    return ids or [name for name in names if _names_series(frame[name], times)][:1]


def _names_series(column: pd.Series, times: pd.Index | None) -> bool:
    """Whether a column names series that share few times: by its name, or as each starts the time anew."""
    surely, maybe = (bool(pattern.fullmatch(str(column.name))) for pattern in (_SERIES_NAME, _ID_NAME))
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

    def repeats(keys: list[str]) -> int:
        pairs = _series(codes[key] for key in keys) * len(frame) + moments if keys else None
        return shared if pairs is None else len(frame) - len(distinct(np.sort(pairs)))

    def rank(name: str) -> int:
        return 0 if _ID_NAME.fullmatch(name) else 1 if frame[name].dtype.kind not in "biuf" else 2

    whole = [name for name in names if frame[name].dtype.kind != "f" or not (frame[name][:100] % 1).any()]
    codes = {name: _codes(frame[name]) for name in sorted(whole, key=rank)[:12]}
    keys = [name for name in codes if rank(name) == 0 or codes[name].max() < most][: frame.shape[1] - 1]
    allowed = max(repeats(keys), len(frame) // 100)
    for name in keys[::-1]:
        if repeats(fewer := [key for key in keys if key != name]) <= allowed:
            keys = fewer
    if 2 * allowed > shared or (any(map(rank, keys)) and _series(codes[key] for key in keys).max() >= most):
        return []
    return [name for name in names if name in keys]


def _codes(column: pd.Series) -> np.ndarray:
    return pd.factorize(column, use_na_sentinel=False)[0]


def _series(codes: Iterable[np.ndarray]) -> np.ndarray:
    """Number each combination of some columns' codes, in the order that they appear."""
    return reduce(lambda series, more: pd.factorize(series * len(more) + more)[0], codes)


def group_series(ids: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Each series' ids in the order that they appear, and each row's series."""
    if ids.shape[1] == 0:
        return ids, np.zeros(len(ids), int)
    if (unnamed := ids.isna().all(axis="columns")).any():
        raise ValueError(f"row {ids.index[unnamed][0] + 1} names no series in {listed(ids.columns.tolist())}")
    ids = ids.apply(lambda key: key.str.strip() if is_string_dtype(key) and key.dtype != "category" else key)
    series = _series(_codes(column) for _, column in ids.items())
    keys = ids[~pd.Index(series).duplicated()].reset_index(drop=True)
    # An empty row is enough to turn the id 7 into 7.0.
    return keys.apply(lambda key: key.convert_dtypes() if key.dtype.kind == "f" else key), series


def check_spellings(keys: pd.DataFrame, series: np.ndarray, times: pd.Index) -> None:
    """North, NORTH and "North." may be one series, typed unevenly, unless they have a time in common."""
    names = pd.Series(channel_names(keys))
    alike = _codes(names.str.normalize("NFKC").str.casefold().str.rstrip("."))
    if (twins := np.bincount(alike)[alike] > 1).any():
        rows = pd.DataFrame({"name": alike[series], "time": times})[twins[series]]
        if (apart := twins & ~np.isin(alike, rows["name"][rows.duplicated()])).any():
            found = f"the series {listed(names[alike == alike[apart][0]].tolist())} are named nearly alike"
            advice = f"If they are one, spell it one way; if not, give {argument('id', list(keys))}"
            raise ValueError(f"{found}, and share no time. {advice}")


def channel_names(keys: pd.DataFrame, columns: Sequence[str] = ()) -> pd.Index:
    series = ["/".join(map(str, key)) for key in keys.itertuples(index=False)]
    names = pd.Index(series if len(columns) < 2 else map("/".join, product(series, columns)))
    if names.has_duplicates:
        raise ValueError(f"more than one series is named {names[names.duplicated()][0]!r}")
    return names
