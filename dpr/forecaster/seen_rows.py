"""The rows that a model has learned from. No table's test rows may be among them.

Test rows count as unseen only where that can be shown. A table that starts with the fit's own rows is known
by their checksum. In any other table, each series' test rows have to come after its last learned time.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from torch import Tensor

from dpr.common.messages import listed
from dpr.forecaster.dataset import Dataset
from dpr.tables.table import Table
from dpr.training.windows import Windows

_OWN_TABLE = "give the table that the run was last fitted on, with any newer rows at its end"


@dataclass(frozen=True)
class Seen:
    """The table of one fit. Its series are the first `channels` of the run's."""

    training: int  # the rows that trained the model
    before_test: int  # those, and the rows that validated it
    channels: int
    checksum: str  # of the standardised rows before the test rows
    time_kind: str | None = None  # as `_time_kind` gives it; None if the times are unknown
    last_trained: Sequence[float | None] = ()  # each series' time, as a number; None if it had no value
    last_validated: Sequence[float | None] = ()

    @classmethod
    def of(cls, data: Dataset) -> Self:
        ends, names = (data.split.train.stop, data.split.validation.stop), data.channels.names
        kind, checksum = _time_kind(data.table), _checksum(data.series[: ends[1]])
        if kind is None:
            return cls(*ends, len(names), checksum)
        trained, validated = (
            [max(_span(data.table, name, range(end)), default=None) for name in names] for end in ends
        )
        return cls(*ends, len(names), checksum, kind, trained, validated)

    def is_start_of(self, series: Tensor) -> bool:
        return _checksum(series[: self.before_test, : self.channels]) == self.checksum


def check_unseen(fits: Sequence[Seen], windows: Windows, table: Table, part: str, advice: str) -> None:
    """Raise unless the targets of `windows`, the "test" or "validation" `part` of `table`, are unseen."""
    for seen in fits:
        if problem := _problem(seen, windows, table, part):
            raise ValueError(f"{problem}, or {advice}")


def _problem(seen: Seen, windows: Windows, table: Table, part: str) -> str | None:
    """Why the rows cannot be scored, and which table to give instead."""
    scored = windows.target_rows
    if seen.is_start_of(windows.series):
        learned = seen.before_test if part == "test" else seen.training
        if scored.start >= learned:
            return None
        return (
            f"rows {scored.start + 1:,} to {min(learned, scored.stop):,} would be scored as {part} rows, "
            f"but the model has learned from them; {_OWN_TABLE}"
        )
    unknown = f"the model may have learned from the {part} rows: the table does not start with the run's rows"
    if seen.time_kind is None:
        return f"{unknown}, and the run holds no times to compare; {_OWN_TABLE}"
    if (kind := _time_kind(table)) != seen.time_kind:
        return f"{unknown}, and it has {kind or 'no times'} where the run has {seen.time_kind}; {_OWN_TABLE}"
    last_times = seen.last_validated if part == "test" else seen.last_trained
    too_early = [
        name
        for name, last in zip(table.names, last_times, strict=False)  # any further series are new to this fit
        if last is not None and min(_span(table, name, scored), default=np.inf) <= last
    ]
    if too_early:
        return (
            f"the {part} rows of {listed(too_early)} are not later than those that the model learned from; "
            "give a table in which those series go on for longer"
        )
    return None


def _checksum(rows: Tensor) -> str:
    return hashlib.sha256(rows.cpu().contiguous().numpy().data).hexdigest()


def _time_kind(table: Table) -> str | None:
    """Only times of one kind can be compared."""
    if not table.timed:
        return None
    times = table.series(table.names[0]).index
    if not isinstance(times, pd.DatetimeIndex):
        return "numbers for times"
    return "dates with a time zone" if times.tz else "dates without a time zone"


def _span(table: Table, name: str, rows: range) -> list[float]:
    """The first and last times, as numbers, at which a series has a value within the table's `rows`."""
    series = table.series(name)
    filled = np.flatnonzero(~np.isnan(series.to_numpy()))
    padding = len(table.values) - len(series)
    filled = filled[(filled >= rows.start - padding) & (filled < rows.stop - padding)]
    times = [series.index[row] for row in (*filled[:1], *filled[-1:])]
    return [time.timestamp() if isinstance(time, pd.Timestamp) else float(time) for time in times]
