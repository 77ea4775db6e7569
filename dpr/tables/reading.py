"""Read a table's cells by its layout. Nothing is guessed here."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dpr.common.messages import counted
from dpr.tables.cells import Cells
from dpr.tables.grid.axis import Axis
from dpr.tables.grid.placement import spread
from dpr.tables.layout import Layout
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.values.sentinels import sentinel_notes, without_sentinels


class Reading(NamedTuple):
    values: np.ndarray  # [steps, series * columns]
    axes: list[Axis]  # one a series
    keys: pd.DataFrame  # one row a series: its id columns
    notes: Notes

    def without_empty_end(self) -> "Reading":
        """A publisher lists the rest of the year before it has the values."""
        if not np.isnan(self.values[-1]).all():
            return self
        empty = int(np.isnan(self.values).all(axis=1)[::-1].argmin())
        note = Note(Kind.LEFT_OUT, f"Left out the last {counted(empty, 'row')}, with no values")
        axes = [axis.without_last(empty) for axis in self.axes]
        return Reading(self.values[: len(self.values) - empty], axes, self.keys, (*self.notes, note))


def read_by_layout(cells: Cells, layout: Layout) -> Reading:
    rows = cells.rows(layout.time)
    series = cells.series(layout.time, layout.ids)
    values, value_notes = cells.values(layout.time, layout.numbers)
    values = without_sentinels(values, layout.sentinels)  # before any is merged
    placement = cells.placement(layout.time, layout.ids, layout.frequency)
    stamps = cells.timeline(layout.time, layout.ids).stamps if layout.time else None
    notes = (
        rows.notes + value_notes + sentinel_notes(layout.sentinels, layout.numbers.columns) + placement.notes
    )
    return Reading(spread(values, placement, layout.frequency, stamps), placement.axes, series.keys, notes)
