"""The forecast after a table's last row, in its units, and what the user should know of it."""

import warnings
from itertools import compress

import numpy as np
import torch

from dpr.common.messages import listed
from dpr.forecaster import summary
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.intervals import check_level
from dpr.tables.table import Table
from dpr.training.windows import varies


@torch.no_grad()
def forecast(run: Fitted, table: Table, level: float | None, device: torch.device) -> list[np.ndarray]:
    """Return the forecast [H, C], and with a level its lower and upper bounds."""
    values, lookback, intervals = table.values, run.lookback, run.intervals
    recent = _recent(values, lookback)
    windows = run.windows(recent, 0, device)
    inputs, _ = windows.take(torch.tensor([len(windows) - 1], device=device))
    shifted, activity = intervals.shifted(inputs)[0], intervals.activity(inputs)[0].cpu()
    scaled = run.model(inputs)[0]
    if not scaled.isfinite().all():
        raise RuntimeError("the model's forecast from these rows is not finite")

    missing = np.isnan(recent)
    empty, stale, gappy = missing.all(0), missing[-lookback:].all(0), missing[-lookback:].any(0)
    remarks = {
        "with no value at all, so not forecast": empty,
        f"with no value in the last {lookback:,} rows, so forecast from an older one": stale & ~empty,
        f"with missing values in the last {lookback:,} rows, which were filled": gappy & ~stale,
        summary.level_shift(lookback): shifted & ~run.channels.constant,
    }
    for remark, chosen in remarks.items():
        if chosen.any():
            warnings.warn(f"columns {remark}: {listed(list(compress(table.names, chosen)))}", stacklevel=4)

    middle = run.channels.scaler.restore(scaled)
    middle[:, empty] = np.nan
    parts = [middle]
    if level is not None:
        check_level(level)
        if level > intervals.highest_level:
            warnings.warn(summary.too_few_errors(intervals.highest_level), stacklevel=4)
        width = (intervals.half_widths(level, len(middle)) * activity).double().numpy()
        width *= run.channels.scaler.std
        constant = np.flatnonzero(run.channels.constant)
        width[:, constant[varies(values[:, constant])]] = np.nan  # no error was ever seen there
        parts += [middle - width, middle + width]
    floor = np.where(_stops_at_zero(values, middle), 0, -np.inf)
    return [np.maximum(part, floor) for part in parts]


def _recent(values: np.ndarray, lookback: int) -> np.ndarray:
    """The look-back, and as many rows before it as the filling of its gaps reads."""
    start = first = max(0, len(values) - lookback)
    while start and np.isnan(values[start : first + 1]).all(0).any():
        start = max(0, 2 * start - len(values))
    return values[start:]


def _stops_at_zero(values: np.ndarray, forecast: np.ndarray) -> np.ndarray:
    """The channels that are never negative, but for those on their way through zero, as a balance may be."""
    falling = (forecast < 0).any(0) & ~(values[:-1] == 0).any(0)
    return ~(values < 0).any(0) & ~falling
