"""A file or a DataFrame, taken apart into times and numbers; and a forecast, put back in its form."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dpr.common.messages import listed
from dpr.tables.cells import Cells, load_cells
from dpr.tables.cells import Data as Data
from dpr.tables.grid.axis import Axis
from dpr.tables.ids import channel_names
from dpr.tables.layout import Layout, find_layout
from dpr.tables.notes import Kind, Note, Notes, warn_of_changes
from dpr.tables.read_options import ReadOptions
from dpr.tables.reading import Reading, read_by_layout
from dpr.tables.times.fiscal_years import FiscalYears
from dpr.tables.values.number_format import NO_NUMBERS

_DETECT = ReadOptions()


class _Long(NamedTuple):
    keys: pd.DataFrame  # one row a series: its id columns
    labels: list[Hashable]  # the columns of values
    column: np.ndarray  # for each channel, which of those it is

    def stacked(
        self, values: np.ndarray, series: np.ndarray, lengths: np.ndarray, extras: list[str], time: Hashable
    ) -> pd.DataFrame:
        """One series under another, each with its last `lengths` rows. `series` is each channel's."""
        present_series, series = np.unique(series, return_inverse=True)
        present_columns, column = np.unique(self.column, return_inverse=True)
        rows, _, parts = values.shape
        by_series = np.full((len(present_series), rows, len(present_columns), parts), np.nan)
        by_series[series, :, column] = values.swapaxes(0, 1)
        stacked = by_series[np.arange(rows) >= rows - lengths[:, None]].reshape(lengths.sum(), -1)
        header = _with_extras([self.labels[each] for each in present_columns], extras, [time, *self.keys])
        ids = self.keys.iloc[present_series.repeat(lengths)].reset_index(drop=True)
        return pd.concat([ids, pd.DataFrame(stacked, columns=header)], axis="columns")


@dataclass(frozen=True, eq=False)
class Table:
    """A channel is a column of a wide table, or a series of a long one ("series/column" if it has several).

    Series that cover different times are aligned at their last rows.
    """

    values: np.ndarray  # [rows, channels] in float64: one row a step, oldest first, NaN where missing
    columns: pd.Index
    step: str | None  # in words, such as "1 hour"
    season: int | None  # the steps in the calendar's cycle
    week: int | None  # the steps in a week, where the season is a day
    notes: Notes
    options: ReadOptions  # those given, and those settled that hold for later files of the same data
    timed: bool
    _axes: list[Axis]  # one a series
    _series: np.ndarray  # for each channel, its series
    _long: _Long | None
    _fiscal: FiscalYears | None

    @property
    def names(self) -> list[str]:
        return list(self._positions)

    @cached_property
    def times(self) -> pd.Index | None:
        """None without times, and where a long table's series cover different ones."""
        first, *others = (self._axes[series] for series in np.unique(self._series))
        shared = all(np.array_equal(first.stamps, axis.stamps) for axis in others)
        return first.times if self.timed and shared and len(first.stamps) == len(self.values) else None

    @property
    def has_time_zone(self) -> bool:
        return self._axes[0].form.zone is not None

    def series(self, name: str) -> pd.Series:
        """One channel, on its own times."""
        times = self._axis(name).times
        return pd.Series(self.values[-len(times) :, self._positions[name]], times, name=name)

    def future(self, name: str, steps: int, back: int = 0) -> pd.Index:
        """The times of the `steps` rows after a channel's last, or from so many rows further `back`."""
        return self._axis(name).future(steps, back)

    def forecast_frame(
        self, values: np.ndarray, extras: Mapping[str, Any] = {}, back: int = 0
    ) -> pd.DataFrame:
        """Label a forecast [H, C]. The extra "lo-80" of the column "load" follows it, as "load-lo-80"."""
        stacked = np.stack([values, *extras.values()], axis=-1)
        future = {series: self._axes[series].future(len(values), back) for series in set(self._series)}
        return self._frame(stacked, list(extras), future)

    def from_first_value(self) -> "Table":
        rows = len(self.values) - int(np.isnan(self.values).all(axis=1).argmin())
        axes = [replace(axis, stamps=axis.stamps[-rows:]) for axis in self._axes]
        return replace(self, values=self.values[-rows:], _axes=axes)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {str(column): position for position, column in enumerate(self.columns)}

    def _axis(self, name: str) -> Axis:
        return self._axes[self._series[self._positions[name]]]

    def _frame(self, values: np.ndarray, extras: list[str], times: dict[int, pd.Index]) -> pd.DataFrame:
        """`values` is [rows, channels, 1 + extras]. Each series takes as many last rows as it has times."""
        if self._fiscal:
            times = {series: self._fiscal.written(years) for series, years in times.items()}
        first, *others = (times[series] for series in sorted(times))
        if self._long is None:
            header = _with_extras(self.columns.tolist(), extras, [first.name]) if extras else self.columns
            return pd.DataFrame(values.reshape(len(values), -1), first, header)
        lengths = np.array([len(times[series]) for series in sorted(times)])
        frame = self._long.stacked(values, self._series, lengths, extras, first.name)
        return frame.set_axis(first.append(others))

    def _select(self, names: Sequence[str]) -> "Table":
        channels = np.array([self._positions[name] for name in names if name in self._positions], int)
        if np.array_equal(channels, np.arange(len(self.columns))):
            return self
        rows = max((len(self._axes[series].stamps) for series in set(self._series[channels])), default=0)
        return replace(
            self,
            values=np.ascontiguousarray(self.values[-rows:, channels]),
            columns=self.columns[channels],
            _series=self._series[channels],
            _long=self._long and self._long._replace(column=self._long.column[channels]),
        )


def _with_extras(labels: list[Hashable], extras: list[str], others: list[Hashable]) -> pd.Index:
    taken, result = set(map(str, [*labels, *others])), []
    for label in labels:
        result.append(label)
        for extra in extras:
            name = f"{label}-{extra}"
            while name in taken:
                name += "_"
            taken.add(name)
            result.append(name)
    return pd.Index(result)


def read_table(path: str | Path, **options: Any) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet or Excel file as `dpr fit` does: numbers, one row a step, indexed by time.

    docs/files.md lists the options. A long table stays long. `frame.attrs["notes"]` says what was done.
    Whatever changed the data, such as a value replaced or rows merged, is also a `TableWarning`.
    """
    given = ReadOptions(**options)
    table = as_table(path, options=given)
    times = {series: table._axes[series].times for series in set(table._series)}
    frame = table._frame(table.values[..., None], [], times)
    if not table.timed:
        frame = frame.reset_index(drop=True) if table._long else frame.rename_axis(None)
    # What the frame cannot show, and what a run needs for more files like this one.
    kept = replace(table.options, columns=None, step=given.step if given.step == "rows" else None)
    frame.attrs = {"notes": list(map(str, table.notes)), "read_options": asdict(kept)}
    warn_of_changes(table.notes)
    return frame


def as_table(
    data: Data | Table,
    names: Sequence[str] | None = None,
    *,
    options: ReadOptions = _DETECT,
    as_benchmark: bool = False,
) -> Table:
    """Take those of `names` that are there, in that order, or else every column of numbers but the time.

    In a benchmark, each row is one step, and -9999 is a number like any other.
    """
    if isinstance(data, Table):
        return data if names is None else data._select(names)
    given = applied = options
    if isinstance(data, pd.DataFrame | pd.Series):
        given, applied = _with_options_of(data, options)
    if as_benchmark:
        applied = replace(applied, step="rows")
    cells = load_cells(data, applied)
    layout = find_layout(cells, applied, names or (), with_sentinels=not as_benchmark)
    reading = read_by_layout(cells, layout)
    if layout.time and not as_benchmark:
        reading = reading.without_empty_end()
    table = _labelled(reading, cells, layout, given)
    return _without_empty_channels(table) if names is None else table._select(names)


def _with_options_of(data: pd.DataFrame | pd.Series, given: ReadOptions) -> tuple[ReadOptions, ReadOptions]:
    """The options with those that `read_table` left, and the same without columns that the frame has lost."""
    kept = data.attrs.get("read_options", {})
    options = ReadOptions(**kept | {key: value for key, value in asdict(given).items() if value is not None})
    columns = data.columns if isinstance(data, pd.DataFrame) else [data.name]
    present = set(map(str, [*columns, *data.index.names]))
    lost_time = (kept or isinstance(data.index, pd.DatetimeIndex)) and set(options.time or ()) - present
    lost_ids = kept and set(options.id or ()) - present
    return options, replace(
        options, time=None if lost_time else options.time, id=None if lost_ids else options.id
    )


def _labelled(reading: Reading, cells: Cells, layout: Layout, given: ReadOptions) -> Table:
    columns, frequency = layout.numbers.columns, layout.frequency
    labels = [cells.labels[name] for name in columns]
    series, column = np.divmod(np.arange(len(reading.axes) * len(columns)), len(columns))
    words = season = week = None
    if frequency and (step := frequency.step):
        words, season = (step.words, step.season) if frequency.regular else (f"about {step.words}", None)
        week = step.week if frequency.regular else None
    table = Table(
        values=reading.values,
        columns=channel_names(reading.keys, columns) if layout.ids else pd.Index(labels),
        step=words,
        season=season,
        week=week,
        notes=cells.notes + layout.notes + reading.notes,
        options=layout.remembered(given),
        timed=layout.time is not None,
        _axes=reading.axes,
        _series=series,
        _long=_Long(reading.keys.rename(columns=cells.labels), labels, column) if layout.ids else None,
        _fiscal=layout.time.fiscal if layout.time else None,
    )
    if not layout.ids:
        return table
    facts = [f"Read {len(reading.axes):,} series, named by {listed(layout.ids)}"]
    if table.timed and table.times is None:
        facts.append("The series cover different times, and each goes on from its own last")
    return replace(table, notes=(*table.notes, *(Note(Kind.LAYOUT, fact) for fact in facts)))


def _without_empty_channels(table: Table) -> Table:
    empty = np.isnan(table.values[-1])  # the last row spares a pass over most channels
    empty[empty] = np.isnan(table.values[:, empty]).all(axis=0)
    if not empty.any():
        return table
    if empty.all():
        raise ValueError(NO_NUMBERS)
    note = Note(Kind.LEFT_OUT, f"Left out {listed(table.columns[empty].tolist())}, with no values")
    return replace(table._select(list(compress(table.names, ~empty))), notes=(*table.notes, note))
