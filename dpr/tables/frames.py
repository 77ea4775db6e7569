"""Bring a DataFrame into one form: a flat header, no index that says anything, and times down the rows."""

import re
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_hashable

from dpr.common.messages import argument, listed
from dpr.tables.ids import SERIES_NAME
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import ReadOptions
from dpr.tables.times.signs import AXIS_NAME, DATE_NAME, holds_dates, holds_numeric_dates
from dpr.tables.times.written_dates import is_date

_YEAR = re.compile(r"(18|19|20)\d\d")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


def flatten(frame: pd.DataFrame, options: ReadOptions) -> tuple[pd.DataFrame, Notes]:
    if frame.columns.nlevels > 1:
        frame = frame.set_axis(["/".join(map(str, label)).strip("/") for label in frame.columns], axis=1)
    frame = _without_repeated_headers(_index_as_columns(_lists_as_text(frame), options))
    if options.time == ():
        return frame, ()
    labels = [str(label).lower() for label in frame.columns.tolist()]
    if labels[0] in ("year", "") and [label[:3] for label in labels[1:13]] == _MONTHS:
        months = frame.iloc[:, :13].set_axis(["year", *range(1, 13)], axis=1).melt("year", var_name="month")
        note = Note(Kind.LAYOUT, "Read the columns January to December as one monthly series")
        return months.sort_values(["year", "month"], ignore_index=True), (note,)
    if (transposed := _transposed(frame, labels)) is not None:
        fact = "The header holds the times, so each row was taken as a series"
        return _index_as_columns(transposed, options), (
            Note(Kind.LAYOUT, fact, f"see {argument('time', [])}"),
        )
    return frame, ()


def unique_names(labels: Sequence[Hashable]) -> tuple[dict[str, Hashable], Notes]:
    """A name for each column, with its label. As in pandas, a second "flag" becomes "flag.1"."""
    taken, repeats = set(map(str, labels)), dict[str, int]()
    named: dict[str, Hashable] = {}
    for label in labels:
        name = first = str(label)
        if first in named:
            while name in taken:
                repeats[first] = repeats.get(first, 0) + 1
                name = label = f"{first}.{repeats[first]}"
            taken.add(name)
        named[name] = label
    if not repeats:
        return named, ()
    return named, (Note(Kind.LAYOUT, f"Numbered the columns that repeat a name: {listed(list(repeats))}"),)


def row_numbering(index: pd.Index) -> range:
    """The numbers of an index that rises evenly, as after `iloc[20:]`. Any other counts from zero."""
    if index.nlevels == 1 and index.dtype.kind in "iu" and not index.hasnans:
        gaps = np.diff(index.to_numpy(np.int64))
        step = int(gaps[0]) if len(gaps) else 1
        if step > 0 and (gaps == step).all():
            return range(int(index[0]), int(index[-1]) + 1, step)
    return range(len(index))


def _lists_as_text(frame: pd.DataFrame) -> pd.DataFrame:
    objects = (frame.iloc[:, at] for at, dtype in enumerate(frame.dtypes) if dtype == "object")
    nested = [column.name for column in objects if not all(map(is_hashable, column.dropna().iloc[:20]))]
    return frame.astype(dict.fromkeys(nested, str)) if nested else frame


def _index_as_columns(frame: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    index = frame.index
    if index.nlevels == 1 and index.dtype.kind in "iuf" and not _numeric_index_has_a_role(frame, options):
        return frame
    levels = index.to_frame(index=False).set_axis([name or "" for name in index.names], axis=1)
    rest = frame.loc[:, ~frame.columns.isin(levels.columns)]  # keep a repeat once
    return pd.concat([levels, rest.reset_index(drop=True)], axis=1)


def _numeric_index_has_a_role(frame: pd.DataFrame, options: ReadOptions) -> bool:
    name = str(frame.index.name)
    if name in (*(options.time or ()), *(options.id or ())):
        return True
    if any(role.fullmatch(name) for role in (AXIS_NAME, DATE_NAME, SERIES_NAME)):
        return True
    return (
        options.time is None
        and holds_numeric_dates(frame.index[:100_000].to_series())
        and not _has_time(frame)
    )


def _has_time(frame: pd.DataFrame) -> bool:
    return any(AXIS_NAME.fullmatch(str(label)) or holds_dates(column) for label, column in frame.items())


def _without_repeated_headers(frame: pd.DataFrame) -> pd.DataFrame:
    """Files that were joined keep their headers."""
    last = frame.iloc[:, -1]
    if last.dtype.kind not in "OU" or not (again := last.isin(frame.columns[-1:])).any():
        return frame
    is_name = frame[again].astype(str) == frame.columns.astype(str)
    return frame[~again] if (is_name | frame[again].isna()).all(axis=None) else frame


def _transposed(frame: pd.DataFrame, labels: list[str]) -> pd.DataFrame | None:
    """If the header holds the times, the table with each row as a column."""
    across = np.array([is_date(label) or bool(_YEAR.fullmatch(label)) for label in labels])
    if across.sum() < 8 or across.mean() < 0.6:
        return None
    keys = frame.loc[:, ~across].dropna(axis=1, how="all")
    if _has_time(keys):
        return None
    keys = keys.loc[:, [dtype.kind not in "fb" for dtype in keys.dtypes]].astype("string").fillna("")
    unique = [position for position, (_, column) in enumerate(keys.items()) if column.is_unique]
    rows = (keys.iloc[:, unique[:1]] if unique else keys).to_numpy()
    names = ["/".join(filter(None, row)) or str(number) for number, row in enumerate(rows, 1)]
    return frame.loc[:, across].T.set_axis(names, axis=1).rename_axis("time")
