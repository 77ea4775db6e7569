"""A table's cells under their column names, and what they parse to under each part of a layout."""

from collections.abc import Callable, Hashable
from functools import wraps
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import pandas as pd

from dpr.tables.files.load import from_arrow, read_file
from dpr.tables.files.text_layout import TextLayout
from dpr.tables.frames import flatten, row_numbering, unique_names
from dpr.tables.grid.frequency import Frequency
from dpr.tables.grid.placement import Placement, place_by_number, place_by_time
from dpr.tables.grid.timeline import Timeline, make_timeline
from dpr.tables.ids import SeriesIds, group_series
from dpr.tables.notes import Notes
from dpr.tables.read_options import ReadOptions, check_cells
from dpr.tables.times.time_format import TimeColumns, TimedRows, TimeFormat, read_times
from dpr.tables.times.zones import in_zone
from dpr.tables.values.number_format import NumberFormat, WrittenColumns, read_numbers


class ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Data = pd.DataFrame | pd.Series | ArrowTable | str | Path
Names = tuple[str, ...]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _cached(method: _Method) -> _Method:
    """Keep a method's results on its instance. `functools.cache` would keep every table alive."""

    @wraps(method)
    def cached(self: "Cells", *parts: Hashable) -> Any:
        key = method.__name__, *parts
        if key not in self._results:
            self._results[key] = method(self, *parts)
        return self._results[key]

    return cast(_Method, cached)


class Cells:
    """No method guesses. Each keeps its result, so what was parsed to find a layout is not parsed again."""

    def __init__(
        self, frame: pd.DataFrame, options: ReadOptions, text: TextLayout | None = None, notes: Notes = ()
    ) -> None:
        if frame.empty:
            raise ValueError("the data has no rows" if len(frame) == 0 else "the data has no columns")
        check_cells(*frame.shape)
        flat, form_notes = flatten(frame, options)
        self.labels, name_notes = unique_names(flat.columns.tolist())
        self.frame = flat.set_axis(list(self.labels), axis="columns")
        self.frame.index = pd.RangeIndex(len(flat))
        self.frame.attrs = {}  # pandas copies them at every operation
        self.numbering = range(len(flat)) if text else row_numbering(flat.index)
        self.text = text
        self.notes = notes + form_notes + name_notes
        self._results: dict[Hashable, Any] = {}

    @_cached
    def time_columns(self, names: Names) -> TimeColumns:
        return TimeColumns([self.frame[name] for name in names])

    @_cached
    def rows(self, time: TimeFormat | None) -> TimedRows:
        if time is None:
            return TimedRows(self.frame, None, self.frame.iloc[:0], ())
        return read_times(self.frame, self.time_columns(time.columns), time)

    @_cached
    def series(self, time: TimeFormat | None, ids: Names) -> SeriesIds:
        return group_series(self.rows(time).frame[list(ids)])

    @_cached
    def written(self, time: TimeFormat | None, names: Names, missing: Names) -> WrittenColumns:
        return WrittenColumns(self.rows(time).frame, names, missing)

    @_cached
    def values(self, time: TimeFormat | None, numbers: NumberFormat) -> tuple[np.ndarray, Notes]:
        written = self.written(time, numbers.examined, numbers.missing)
        return read_numbers(self.rows(time).frame, written, numbers)

    @_cached
    def timeline(self, time: TimeFormat, ids: Names) -> Timeline:
        times, series = self.rows(time).times, self.series(time, ids)
        assert times is not None
        if time.zone and isinstance(times, pd.DatetimeIndex):
            times = in_zone(times, series.of_row, time.zone)
        return make_timeline(times, series)

    @_cached
    def placement(self, time: TimeFormat | None, ids: Names, frequency: Frequency | None) -> Placement:
        if time is None or frequency is None:
            return place_by_number(self.series(time, ids), range(0) if ids else self.numbering)
        return place_by_time(self.timeline(time, ids), frequency)


def load_cells(data: Data, options: ReadOptions) -> Cells:
    if isinstance(data, str | Path):
        frame, text, notes = read_file(data, options)
        return Cells(frame, options, text, notes)
    if not isinstance(data, pd.Series) and not hasattr(data, "__arrow_c_stream__"):
        accepted = "a pandas DataFrame, a polars or Arrow table, or a path"
        raise TypeError(f"the data is a {type(data).__name__}, but should be {accepted}")
    table: Any = data
    if hasattr(type(table), "to_frame"):  # a Series of pandas or polars
        table = table.to_frame()
    return Cells(table if isinstance(table, pd.DataFrame) else from_arrow(table), options)
