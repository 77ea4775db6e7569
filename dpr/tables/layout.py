"""Look at a table's cells, and decide once what they mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from dpr.common.messages import listed
from dpr.tables.cells import Cells, Names
from dpr.tables.files.text_layout import TextLayout
from dpr.tables.grid.ambiguities import check_merging
from dpr.tables.grid.frequency import Frequency, find_frequency
from dpr.tables.ids import SeriesIds, are_codes, check_no_series_lost, check_spellings, find_ids
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import ReadOptions, require_columns
from dpr.tables.times.columns import find_time_columns, row_labels
from dpr.tables.times.time_format import TimeFormat, find_time_format
from dpr.tables.values.number_format import NO_NUMBERS, NumberFormat, find_number_format
from dpr.tables.values.sentinels import Sentinel, check_no_other_sentinel, find_sentinels, without_sentinels


@dataclass(frozen=True)
class Layout:
    text: TextLayout | None  # the separator, the header and so on; None unless the cells came from text
    time: TimeFormat | None  # None for a table without times
    ids: Names  # () for a wide table
    numbers: NumberFormat
    frequency: Frequency | None  # None for a table without times
    sentinels: tuple[Sentinel, ...]
    notes: Notes  # what was decided

    def remembered(self, given: ReadOptions) -> ReadOptions:
        """`given`, with what holds for later files of the same data, which may be too short to show it."""
        time, step = self.time, self.frequency.step if self.frequency and self.frequency.regular else None
        codes = [sentinel.word for sentinel in self.sentinels if sentinel.never_real]
        # How the file was saved is left open, as the next may differ. Only a decimal comma that the
        # separator does not suggest is kept, lest 1,234 in a short file be taken for a thousand and more.
        unusual_comma = self.text and self.text.decimal == "," and self.text.separator != ";"
        return replace(
            given,
            id=self.ids or given.id,
            columns=self.numbers.columns if self.ids else given.columns,
            missing=(*(given.missing or ()), *codes) if codes else given.missing,
            step=given.step or (step.option if step and step.kind != "number" else None),
            timezone=given.timezone or (time.zone if time else None),
            date_order=given.date_order or (time.date_order if time else None),
            decimal="," if unusual_comma else given.decimal,
        )


def find_layout(
    cells: Cells, options: ReadOptions, channels: Sequence[str] = (), with_sentinels: bool = True
) -> Layout:
    """What `options` leave open is found from the cells. Columns named in `channels` hold values."""
    if cells.text:
        options = replace(options, separator=cells.text.separator, decimal=cells.text.decimal)
    wanted = [name for name in channels if name in cells.labels] or list(options.columns or ())
    time, time_notes = _find_time(cells, wanted, options)
    ids = _find_ids(cells, time, wanted, options)
    if not ids:  # a long table's channels are its series, and not its columns
        options = replace(options, columns=tuple(wanted))
    numbers, number_notes = _find_numbers(cells, time, ids, options)
    frequency, frequency_notes = _find_frequency(cells, time, ids, numbers, options)
    notes = time_notes + number_notes + frequency_notes
    layout = Layout(cells.text, time, ids, numbers, frequency, sentinels=(), notes=notes)
    if with_sentinels and options.missing != ():
        layout = replace(layout, sentinels=_find_sentinels(cells, layout, options))
    if options.aggregate is None:
        _check_merging(cells, layout)
    return layout


def _find_time(cells: Cells, wanted: list[str], options: ReadOptions) -> tuple[TimeFormat | None, Notes]:
    if options.time is None:
        names, notes = find_time_columns(cells.frame, [*wanted, *(options.id or ())])
    else:
        names, notes = require_columns(list(cells.labels), options.time), ()
    if not names:
        return None, notes
    time, format_notes = find_time_format(cells.time_columns(tuple(names)), options)
    return time, notes + format_notes


def _find_ids(cells: Cells, time: TimeFormat | None, wanted: list[str], options: ReadOptions) -> Names:
    rows = cells.rows(time)
    ids = tuple(find_ids(rows.frame, rows.times, wanted, options))
    if ids and rows.times is not None and not options.id:
        check_spellings(cells.series(time, ids), rows.times)
    if len(rows.coarser) and options.id != ():
        check_no_series_lost(rows.frame, rows.coarser, ids)
    return ids


def _find_numbers(
    cells: Cells, time: TimeFormat | None, ids: Names, options: ReadOptions
) -> tuple[NumberFormat, Notes]:
    """The columns that `options` name, or else all that hold series of numbers."""
    rows, series = cells.rows(time), cells.series(time, ids)
    frame = rows.frame.drop(columns=list(ids)) if ids else rows.frame
    notes: Notes = ()
    if not (names := require_columns(frame.columns.tolist(), options.columns or ())):
        if not (names := frame.columns.tolist()):
            raise ValueError(NO_NUMBERS)
        if 0 < len(labels := row_labels(frame, rows.times)) < len(names):
            notes = (Note(Kind.LEFT_OUT, f"Left out {listed(labels)}, numbering or dating the rows"),)
            names = [name for name in names if name not in labels]
    written = cells.written(time, tuple(names), options.missing or ())
    numbers, format_notes = find_number_format(written, rows.times, series.of_row, options)
    notes += format_notes
    if ids and not options.columns and len(numbers.columns) > 1:
        numbers, code_notes = _without_codes(numbers, cells.values(time, numbers)[0], series)
        notes += code_notes
    return numbers, notes


def _without_codes(
    numbers: NumberFormat, values: np.ndarray, series: SeriesIds
) -> tuple[NumberFormat, Notes]:
    """An empty column goes too: in a long table it would change the name of every series."""
    filled, constant = ~np.isnan(values).all(axis=0), are_codes(values, series)
    kept = filled if constant.all() else ~constant
    notes: Notes = ()
    if codes := list(compress(numbers.columns, filled & ~kept)):
        notes = (Note(Kind.LEFT_OUT, f"Left out {listed(codes)}, constant within every series"),)
    return replace(numbers, columns=tuple(compress(numbers.columns, kept)) or numbers.columns), notes


def _find_frequency(
    cells: Cells, time: TimeFormat | None, ids: Names, numbers: NumberFormat, options: ReadOptions
) -> tuple[Frequency | None, Notes]:
    if time is None:
        return None, ()
    values, _ = cells.values(time, numbers)
    return find_frequency(cells.timeline(time, ids), values, numbers.columns, options)


def _find_sentinels(cells: Cells, layout: Layout, options: ReadOptions) -> tuple[Sentinel, ...]:
    values, _ = cells.values(layout.time, layout.numbers)
    placement = cells.placement(layout.time, layout.ids, layout.frequency)
    used = slice(None) if placement.places.min() >= 0 else placement.places >= 0
    sentinels = find_sentinels(values[used], placement.places[used] // len(placement.axes))
    if options.missing is None:
        check_no_other_sentinel(without_sentinels(values[used], sentinels), layout.numbers.columns)
    return sentinels


def _check_merging(cells: Cells, layout: Layout) -> None:
    time, frequency = layout.time, layout.frequency
    if time and frequency and frequency.step and frequency.on_grid:
        timeline = frequency.applied_to(cells.timeline(time, layout.ids))
        values = without_sentinels(cells.values(time, layout.numbers)[0], layout.sentinels)
        check_merging(timeline, frequency.step, values, cells.placement(time, layout.ids, frequency).places)
