"""The forecast after a table's last row, in its units, and what the user should know of it."""

import warnings
from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd

from dpr.common.messages import listed
from dpr.forecaster import summary
from dpr.forecaster.dataset import Panel
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.level_shifts import level_shifted
from dpr.forecaster.local_clock import forecast_clock
from dpr.forecaster.members import MEDIAN_CYCLES
from dpr.forecaster.smoothing import FEWEST_VALUES, fit_rows, quietly, shifted_rows
from dpr.tables.table import Table
from dpr.training.windows import Scaler, Windows, varies

_SHRUNK = 0.01  # of the run's deviation; the learned members' least errors would swamp such a series

_Remarks = dict[str, np.ndarray]  # each warning, and the series [C] that it is about


def frame(run: Fitted, table: Table, levels: list[float]) -> pd.DataFrame:
    """The forecast on its times. Where series end at different rows, each has blanks outside its own."""
    parts, rows_early = forecast(run, table, levels)
    back = int(rows_early.max())
    parts = [shifted_rows(part, rows_early - back, len(part) + back) for part in parts]
    labels = [f"{side}-{level:g}" for level in levels for side in ("lo", "hi")]
    rows = table.forecast_frame(parts[0], dict(zip(labels, parts[1:], strict=True)), back)
    return rows[rows.select_dtypes(float).notna().any(axis=1).to_numpy()] if back else rows


def forecast(run: Fitted, table: Table, levels: list[float]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the forecast [H, C] and each level's bounds, and the rows [C] by which a series ends early."""
    missing = np.isnan(table.values)
    empty = missing.all(0)
    if run.task.lone_network:
        rows_early = np.zeros(len(empty), int)
        panel, remarks = _panel_at_last_row(run, table)
    else:
        rows_early = missing[::-1].argmin(0)
        panel, remarks = _panel_at_last_values(run, table, rows_early)
    _warn(run, table, {"with no value at all, so not forecast": empty} | remarks, rows_early, levels)

    horizon, (mixture, intervals) = run.task.horizon, run.refitted()
    panel = replace(panel, clock=forecast_clock(table, rows_early, len(panel.values), horizon))
    padded = np.pad(panel.values, [(0, horizon), (0, 0)], constant_values=np.nan)
    windows = Windows(panel.scaler.standardise(padded, run.task.device), run.lookback, horizon)
    (batch,) = mixture.batches(panel, windows.within(slice(len(windows) - 1, len(padded))), 1)
    point, spread, widths = mixture.mix(batch)
    bounds = [bound for level in levels for bound in intervals.bounds(point, spread, level, widths)]
    parts = [np.where(empty, np.nan, panel.scaler.restore(part[0])) for part in (point, *bounds)]
    floor = np.where(_stops_at_zero(table.values, parts[0]), 0, -np.inf)
    return [np.maximum(part, floor) for part in parts], rows_early


def _panel_at_last_row(run: Fitted, table: Table) -> tuple[Panel, _Remarks]:
    """For a lone network, which forecasts the run's series together, whatever state they are in."""
    values, lookback = table.values, run.lookback
    if len(values) < lookback:
        raise ValueError(f"the data has {len(values):,} rows, but a forecast needs the last {lookback:,}")
    first = max(0, len(values) - _recent_rows(run, table))
    longest_gap = np.isnan(values[first::-1]).argmin(0).max()  # it is filled from the value before it
    recent = values[first - longest_gap :]
    missing, shifted = np.isnan(recent), level_shifted(values, lookback, run.season)
    empty, stale, gappy = missing.all(0), missing[-lookback:].all(0), missing[-lookback:].any(0)
    remarks = {
        f"with no value in the last {lookback:,} rows, so forecast from an older one": stale & ~empty,
        f"with missing values in the last {lookback:,} rows, which were filled": gappy & ~stale,
        summary.level_shift(lookback): shifted & ~run.channels.constant,
    }
    return Panel.of(table, recent, run.channels, run.season), remarks


@quietly()
def _panel_at_last_values(run: Fitted, table: Table, rows_early: np.ndarray) -> tuple[Panel, _Remarks]:
    """Any series, each moved to end at its own last value. One that has changed its scale counts as new."""
    known, scaler, constant = run.channels
    places = pd.Index(known).get_indexer(pd.Index(table.names))
    new, counts = places < 0, (~np.isnan(table.values)).sum(0)
    if 0 < counts[~new].max(initial=0) < FEWEST_VALUES:
        raise ValueError(
            f"each of the run's series has under {FEWEST_VALUES} values in the data; a run does not keep "
            "their history, so give the earlier rows as well as the new ones"
        )
    pretrained = run.mixture.pretrained
    rows = max(_recent_rows(run, table), pretrained.context_length if pretrained else 0)
    values = shifted_rows(table.values[-rows - rows_early.max() :], -rows_early)[-rows:]
    recent = values[-_recent_rows(run, table) :]
    unsteady = ~varies(recent) | (counts < FEWEST_VALUES) | level_shifted(recent, run.lookback, run.season)
    values = np.pad(values, [(max(0, run.lookback - len(values)), 0), (0, 0)], constant_values=np.nan)
    own = Scaler.fit(recent)
    rescaled = new | constant[places] | (own.std < _SHRUNK * scaler.std[places])
    scaler = Scaler(*np.where(rescaled, own, np.array(scaler)[:, places]))
    places = np.where(rescaled, -1, places)
    panel = Panel(table.names, values, scaler, run.season, places, unsteady, table.week, clock=None)
    if run.mixture.network is None:
        return panel, {}
    return panel, {"that the run was not fitted on, so forecast without its network": new}


def _recent_rows(run: Fitted, table: Table) -> int:
    """All that the members need, except a pretrained one."""
    season = run.season or 1
    return max(fit_rows(season), MEDIAN_CYCLES * (table.week or 0) + season) + run.lookback


def _warn(run: Fitted, table: Table, remarks: _Remarks, rows_early: np.ndarray, levels: list[float]) -> None:
    messages = [
        f"columns {remark}: {listed(list(compress(table.names, chosen)))}"
        for remark, chosen in remarks.items()
        if chosen.any()
    ]
    if (ended := _end_early(table, rows_early)).any():
        messages.append(_ended_warning(table, ended))
    if max(levels, default=0) > (highest := run.refitted()[1].highest_level):
        messages.append(summary.too_few_errors(highest))
    for message in messages:
        warnings.warn(message, stacklevel=5)


def _end_early(table: Table, rows_early: np.ndarray) -> np.ndarray:
    """[C]: whether a series' last value comes before another's."""
    if not table.timed or table.times is not None:
        return rows_early > rows_early.min()
    ends = pd.Index(
        [table.series(name).index[-1 - n] for name, n in zip(table.names, rows_early, strict=True)]
    )
    return ends < ends.max()


def _ended_warning(table: Table, ended: np.ndarray) -> str:
    """Another column of the same id that goes on for longer may be a plan, such as of promotions."""
    names = list(compress(table.names, ended))
    message = f"columns that end before the table does, so their forecast starts in the past: {listed(names)}"
    ended_ids = {_id_of(name, table) for name in names}
    longer = compress(table.names, ~ended & ~np.isnan(table.values).all(0))
    if plans := [name for name in longer if _id_of(name, table) in ended_ids]:
        message += (
            ". Each is forecast from its own values alone, "
            f"so a plan in the later rows of {listed(plans)} would be ignored"
        )
    return message


def _id_of(name: str, table: Table) -> str | None:
    """A long table's channel is named by its id, or else "id/column". A wide table has no ids."""
    if not (table.options.id and table.options.columns):
        return None
    return min((name.removesuffix(f"/{column}") for column in table.options.columns), key=len)


def _stops_at_zero(values: np.ndarray, forecast: np.ndarray) -> np.ndarray:
    """The channels that are never negative, but for fractions on their way through zero, as a balance is."""
    falling = (forecast < 0).any(0) & ~(values[:-1] == 0).any(0) & (values > np.floor(values)).any(0)
    return ~(values < 0).any(0) & ~falling
