"""Cycles follow the local clock, though rows are evenly spaced in UTC.

A table's `clock` is the number of rows by which local time is ahead, at each row. Before a forecast, the
rows from before the clocks changed are moved, so that 07:00 yesterday is one day of rows before 07:00 today.
After it, each step reads the forecast for its own local time.
"""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dpr.tables.table import Table


def table_clock(table: Table, names: list[str]) -> np.ndarray | None:
    """[rows, C], or [rows, 1] where the series share their times. None if the clocks never change."""
    if not table.has_time_zone:
        return None
    times = [table.series(name).index for name in names] if table.times is None else [table.times]
    clock = np.stack([_rows_ahead(each, len(table.values)) for each in times], 1)
    return clock if clock.any() else None


def forecast_clock(table: Table, rows_early: np.ndarray, rows: int, horizon: int) -> np.ndarray | None:
    """[rows + horizon, C]: around each series' last value, which is `rows_early` before its last row."""
    if not table.has_time_zone:
        return None
    clocks: dict[tuple[object, ...], np.ndarray] = {}
    columns = []
    for name, early in zip(table.names, rows_early, strict=True):
        times = table.series(name).index if table.times is None else table.times
        key = len(times), times[-1], early
        if key not in clocks:
            past = times[: len(times) - early][-rows:]
            clocks[key] = _rows_ahead(past.append(table.future(name, horizon, early)), rows + horizon)
        columns.append(clocks[key])
    return np.stack(columns, 1) if any(clock.any() for clock in clocks.values()) else None


def source_rows(clock: np.ndarray, origin: int) -> np.ndarray:
    """For each row, the one to put in its place, so that the past is on the clock that holds at `origin`."""
    rows = np.arange(len(clock))[:, None]
    moved = (rows + clock[origin - 1] - clock).clip(0, origin - 1)
    return np.where(rows < origin, moved, rows)


def source_steps(clock: np.ndarray, origins: Tensor, horizon: int) -> Tensor:
    """[B, H, C or 1]: for each step, the one that is for its local time. That may be outside the horizon."""
    ahead, steps = torch.from_numpy(clock).to(origins.device), torch.arange(horizon, device=origins.device)
    return steps[:, None] + ahead[origins[:, None] + steps] - ahead[origins - 1, None]


def _rows_ahead(index: pd.Index, rows: int) -> np.ndarray:
    """The clock of so many `rows`, of which the last have the times in `index`. It starts at 0."""
    times = pd.DatetimeIndex(index)
    utc, local = times.tz_convert(None).to_numpy(), times.tz_localize(None).to_numpy()
    steps = np.unique(np.diff(utc))
    if len(steps) != 1:  # rows that are uneven in UTC, as days are, are on the local clock already
        return np.zeros(rows, int)
    offsets = local - utc
    ahead = ((offsets - offsets[0]) / steps[0]).astype(int)
    return np.pad(ahead, (rows - len(ahead), 0))
