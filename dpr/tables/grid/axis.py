"""One series' times, given back in the user's form and continued into the future."""

from collections.abc import Hashable
from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpr.common.messages import argument, counted
from dpr.tables.grid.grids import CLOSED, Grid


class IndexForm(NamedTuple):
    """How to make an index like the user's of plain numbers."""

    name: Hashable
    unit: str | None = None  # None for a numbered axis
    zone: tzinfo | None = None
    wall_clock: bool = False  # whether the numbers are the zone's wall clock, and not UTC

    def times(self, stamps: np.ndarray) -> pd.Index:
        if self.unit is None:
            return pd.Index(stamps.round(12), name=self.name)
        times = pd.DatetimeIndex(stamps.astype("M8[us]"), name=self.name)
        if self.zone and self.wall_clock:
            first = np.ones(len(times), bool)  # of an hour that comes twice
            times = times.tz_localize(self.zone, ambiguous=first, nonexistent="shift_forward")
        elif self.zone:
            times = times.tz_localize("UTC").tz_convert(self.zone)
        return times.as_unit("ns") if self.unit == "ns" else times

    def rows_at(self, stamps: np.ndarray) -> str:
        """Such as "2 rows (first 2024-01-31)"."""
        first = str(self.times(stamps[:1])[0]).removesuffix(" 00:00:00")
        return f"{counted(len(stamps), 'row')} ({'at' if len(stamps) == 1 else 'first'} {first})"


@dataclass(frozen=True, eq=False)
class Axis:
    stamps: np.ndarray
    form: IndexForm
    grid: Grid | None  # None where one row does not show the step
    last: int = 0  # the last row's slot on the grid

    @cached_property
    def times(self) -> pd.Index:
        return self.form.times(self.stamps)

    def without_last(self, rows: int) -> "Axis":
        stamps = self.stamps[: max(1, len(self.stamps) - rows)]
        last = self.grid.slots(stamps[-1:])[0] if self.grid else CLOSED
        return Axis(stamps, self.form, self.grid, self.last - rows if last == CLOSED else last)

    def future(self, rows: int, back: int = 0) -> pd.Index:
        if self.grid is None:
            raise ValueError(f"one time does not show the step; give it, as in {argument('step', '1D')}")
        return self.form.times(self.grid.at(self.last - back + np.arange(1, rows + 1)))
