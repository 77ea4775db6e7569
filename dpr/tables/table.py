"""A file or a DataFrame, taken apart into times and numbers; and a forecast, put back in its form."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from dpr.common.messages import counted, listed
from dpr.tables.dates import in_zone
from dpr.tables.files import from_arrow, read_file
from dpr.tables.notes import Kind, Note, Notes, warn_of_changes
from dpr.tables.numbers import is_marker, is_number, to_numbers
from dpr.tables.read_options import ReadOptions, check_cells, require_columns
from dpr.tables.sentinels import clear_sentinels
from dpr.tables.time_columns import row_labels, take_times
from dpr.tables.time_grid import Axis, place_on_grid
from dpr.tables.wide_and_long import channel_names, check_spellings, find_id, flatten_frame, group_series

_DETECT = ReadOptions()
_NO_NUMBERS = "the data has no column of numbers to forecast"
_ACCEPTED = "a pandas DataFrame, a polars or Arrow table, or a path"


class ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Data = pd.DataFrame | pd.Series | ArrowTable | str | Path
_Names = Sequence[str] | None


class _Long(NamedTuple):
    keys: pd.DataFrame  # one row a series: its id columns
    labels: list[Hashable]  # the columns of values
    column: np.ndarray  # for each channel, which of those it is


@dataclass(frozen=True, eq=False)
class Table:
    """A channel is a column of a wide table, or a series of a long one ("series/column" if it has several).

    Series that cover different times are aligned at their last rows.
    """

    values: np.ndarray  # [rows, channels] in float64: one row a step, oldest first, NaN where missing
    columns: pd.Index
    step: str | None  # in words, such as "1 hour"
    season: int | None  # the steps in the calendar's cycle
    notes: Notes  # what was left out, sorted, inserted or merged
    options: ReadOptions  # those given, and those settled that hold for later files of the same data
    timed: bool
    _axes: list[Axis]  # one a series
    _series: np.ndarray  # for each channel, its series
    _long: _Long | None

    @property
    def names(self) -> list[str]:
        return list(self._positions)

    @cached_property
    def times(self) -> pd.Index | None:
        """None without times, and where a long table's series cover different ones."""
        first, *others = (self._axes[series] for series in np.unique(self._series))
        shared = all(np.array_equal(first.stamps, axis.stamps) for axis in others)
        return first.times if self.timed and shared and len(first.stamps) == len(self.values) else None

    def series(self, name: str) -> pd.Series:
        """One channel, on its own times."""
        times = self._axis(name).times
        return pd.Series(self.values[-len(times) :, self._positions[name]], times, name=name)

    def future(self, name: str, steps: int, back: int = 0) -> pd.Index:
        """The times of the `steps` rows after a channel's last, or from so many rows further `back`."""
        return self._axis(name).future(steps, back)

    def local_times(self, name: str, steps: int = 0) -> pd.DatetimeIndex | None:
        """What local clocks show at a channel's rows, and at `steps` more. None without a time zone."""
        times = self._axis(name).times
        if not isinstance(times, pd.DatetimeIndex) or times.tz is None:
            return None
        whole = times.append(self.future(name, steps)) if steps else times
        return pd.DatetimeIndex(whole).tz_localize(None)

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
        first, *others = (times[series] for series in sorted(times))
        if self._long is None:
            header = _with_extras(self.columns.tolist(), extras, [first.name]) if extras else self.columns
            return pd.DataFrame(values.reshape(len(values), -1), first, header)
        keys, labels, column = self._long
        present, series = np.unique(self._series, return_inverse=True)
        used, column = np.unique(column, return_inverse=True)
        cube = np.full((len(present), len(values), len(used), values.shape[2]), np.nan)
        cube[series, :, column] = values.swapaxes(0, 1)
        lengths = np.array([len(times[each]) for each in present])
        rows = cube[np.arange(len(values)) >= len(values) - lengths[:, None]]
        header = _with_extras([labels[each] for each in used], extras, [first.name, *keys])
        ids = keys.iloc[present.repeat(lengths)].reset_index(drop=True)
        frame = pd.concat([ids, pd.DataFrame(rows.reshape(len(rows), -1), columns=header)], axis="columns")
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

    docs/files.md lists the options. A long table stays long. `frame.attrs["notes"]` says what was
    left out, sorted, inserted or merged.
    """
    given = ReadOptions(**options)
    table = as_table(path, options=given)
    frame = table._frame(table.values[..., None], [], {s: table._axes[s].times for s in set(table._series)})
    # What the frame cannot show, and what a run needs for more files like this one.
    kept = replace(table.options, columns=None, step=given.step if given.step == "rows" else None)
    frame = frame if table.timed else frame.reset_index(drop=True)
    frame.attrs = {"notes": list(map(str, table.notes)), "read_options": asdict(kept)}
    warn_of_changes(table.notes)
    return frame


def as_table(
    data: Data | Table, names: _Names = None, *, options: ReadOptions = _DETECT, as_benchmark: bool = False
) -> Table:
    """Take those of `names` that are there, in that order, or else every column of numbers but the time.

    `as_benchmark` is for benchmarks: each row is one step, and only `options` make a number missing.
    """
    if isinstance(data, Table):
        return data if names is None else data._select(names)
    notes: list[str] = []
    if isinstance(data, str | Path):
        frame, found = read_file(data, options, notes)
        # How the file was saved is left open, as the next may differ. Only a decimal comma that the
        # separator does not suggest is kept, lest 1,234 in a short file be taken for a thousand and more.
        if found.decimal == "," and found.separator != ";":
            options = replace(options, decimal=",")
    elif hasattr(data, "__arrow_c_stream__") or isinstance(data, pd.Series):
        whole: Any = data
        whole = whole.to_frame() if hasattr(type(whole), "to_frame") else whole  # a Series of either library
        frame = whole if isinstance(whole, pd.DataFrame) else from_arrow(whole)
        options, found = _frame_options(frame, options)
    else:
        raise TypeError(f"the data is a {type(data).__name__}, but should be {_ACCEPTED}")
    if frame.empty:
        raise ValueError("the data has no rows" if len(frame) == 0 else "the data has no columns")
    check_cells(*frame.shape)
    table = _tabulate(flatten_frame(frame, found, notes), names, options, found, as_benchmark, notes)
    if names is not None:
        table = table._select(names)
    elif (empty := np.isnan(table.values).all(axis=0)).any():
        if empty.all():
            raise ValueError(_NO_NUMBERS)
        notes.append(f"Left out {listed(table.columns[empty].tolist())}, with no values.")
        table = table._select(list(compress(table.names, ~empty)))
    return replace(table, notes=tuple(map(_typed, notes)))


def _typed(text: str) -> Note:
    fact, _, option = text.removesuffix(".").partition("; see ")
    kinds = {
        "Took half|Took .* for a missing": Kind.REPLACED,
        "Left out .*(no time|far from|outside the|between two)": Kind.DROPPED,
        "Averaged": Kind.MERGED,
        "Moved|Closed": Kind.MOVED,
        "Inserted": Kind.INSERTED,
        "Sorted": Kind.SORTED,
        "Left out": Kind.LEFT_OUT,
    }
    kind = next((kind for start, kind in kinds.items() if re.match(start, fact)), Kind.LAYOUT)
    return Note(kind, fact, option and f"see {option}")


def _frame_options(frame: pd.DataFrame, given: ReadOptions) -> tuple[ReadOptions, ReadOptions]:
    """The options with those that `read_table` left, and the same without columns that the frame has lost."""
    kept = frame.attrs.get("read_options", {})
    options = ReadOptions(**kept | {key: value for key, value in asdict(given).items() if value is not None})
    present = set(map(str, [*frame.columns, *frame.index.names]))
    lost_time = (kept or isinstance(frame.index, pd.DatetimeIndex)) and set(options.time or ()) - present
    lost_ids = kept and set(options.id or ()) - present
    time, ids = None if lost_time else options.time, None if lost_ids else options.id
    return options, replace(options, time=time, id=ids)


def _tabulate(
    frame: pd.DataFrame, names: _Names, kept: ReadOptions, options: ReadOptions, raw: bool, notes: list[str]
) -> Table:
    """Read `frame` by `options`. What holds for later files of the same data is added to `kept`."""
    labels: dict[str, Hashable] = {str(label): label for label in frame.columns}
    frame = frame.set_axis(frame.columns.map(str), axis="columns")
    frame.index, frame.attrs = pd.RangeIndex(len(frame)), {}  # pandas copies attrs at every operation
    if frame.columns.has_duplicates:
        raise ValueError(f"more than one column is named {frame.columns[frame.columns.duplicated()][0]!r}")
    wanted = [name for name in names or () if name in labels] or list(options.columns or ())
    frame, dates = take_times(frame, wanted, options, notes)
    times, order, zone = dates or (None, None, None)
    ids = find_id(frame, times, wanted, options.id)
    keys, series = group_series(frame[ids])
    if ids and times is not None and not options.id:
        check_spellings(keys, series, times)
    wanted = require_columns(frame.columns.tolist(), (options.columns or ()) if ids else wanted)
    frame = frame.drop(columns=ids) if ids else frame
    columns, values = _values(frame, times, series, replace(options, columns=tuple(wanted)), notes)
    if ids and not wanted and (filled := ~np.isnan(values).all(axis=0)).any():
        columns, values = list(compress(columns, filled)), values[:, filled]  # it would rename every series

    if isinstance(times, pd.DatetimeIndex) and options.timezone:
        times = in_zone(times, series, options.timezone)
    if raw:
        options = replace(options, step="rows", missing=())
    axes, places, step, regular = place_on_grid(times, values, series, options, notes)
    lengths = np.array([len(axis.stamps) for axis in axes])
    used, places = places >= 0, places + (lengths.max() - lengths)[series]  # all series end together
    if not used.all():
        values, series, places = values[used], series[used], places[used]
    sentinels = clear_sentinels(values, places, columns, options, notes)  # before any is averaged
    values = _spread(values, places * len(axes) + series, int(lengths.max()), len(axes))
    if times is not None and not raw and np.isnan(values[-1]).all():
        empty = int(np.isnan(values).all(axis=1)[::-1].argmin())
        values, axes = values[: len(values) - empty], [axis.without_last(empty) for axis in axes]
        notes.append(f"Left out the last {counted(empty, 'row')}, with no values.")
    kept = replace(
        kept,
        id=tuple(ids) or kept.id,
        columns=tuple(columns) if ids else kept.columns,
        missing=(*(kept.missing or ()), *sentinels) or kept.missing,
        step=kept.step or (step.option if step and regular and step.kind != "number" else None),
        timezone=kept.timezone or zone,
        date_order=kept.date_order or order,
    )
    header, channels = [labels[name] for name in columns], np.arange(len(axes) * len(columns))
    table = Table(
        values=values,
        columns=channel_names(keys, columns) if ids else pd.Index(header),
        step=None if step is None else step.words if regular else f"about {step.words}",
        season=step.season if step and regular else None,
        notes=(),
        options=kept,
        timed=times is not None,
        _axes=axes,
        _series=channels // len(columns),
        _long=_Long(keys.rename(columns=labels), header, channels % len(columns)) if ids else None,
    )
    if ids:
        notes.append(f"Read {len(axes):,} series, named by {listed(ids)}.")
        if times is not None and table.times is None:
            notes.append("The series cover different times, and each goes on from its own last.")
    return table


def _spread(values: np.ndarray, places: np.ndarray, rows: int, series: int) -> np.ndarray:
    """Put each row at its place among `rows` steps of so many `series`, and average those that share one."""
    check_cells(rows, series * values.shape[1])
    if np.array_equal(places, np.arange(rows * series)):
        return np.ascontiguousarray(values).reshape(rows, -1)
    spread = np.full((rows * series, values.shape[1]), np.nan)
    spread[places] = values
    if (shared := np.bincount(places)[places] > 1).any():
        means = pd.DataFrame(values[shared]).groupby(places[shared]).mean()
        spread[means.index] = means
    return spread.reshape(rows, -1)


def _values(
    frame: pd.DataFrame, times: pd.Index | None, series: np.ndarray, options: ReadOptions, notes: list[str]
) -> tuple[list[str], np.ndarray]:
    """The columns that `options` name, or else all that hold numbers, and those numbers."""
    if wanted := list(options.columns or ()):
        frame = frame[wanted]
    elif frame.shape[1] == 0:
        raise ValueError(_NO_NUMBERS)
    elif len(labels := row_labels(frame, times)) not in (0, frame.shape[1]):
        notes.append(f"Left out {listed(labels)}, numbering or dating the rows.")
        frame = frame.drop(columns=labels)
    values, text = to_numbers(frame, times, series, options, notes)
    if text.any() and (wanted or text.all()):
        column = frame.iloc[:, int(text.argmax())].dropna().astype(str)
        cell = next((cell for cell in column if not is_marker(cell) and not is_number(cell)), "")
        cause = "" if wanted else f"{_NO_NUMBERS}: "
        raise ValueError(f"{cause}column {column.name!r} holds text, such as {cell[:40]!r}")
    if text.any():
        notes.append(f"Left out {listed(frame.columns[text].tolist())}, holding text and not numbers.")
        values = values[:, ~text]
    return frame.columns[~text].tolist(), values
