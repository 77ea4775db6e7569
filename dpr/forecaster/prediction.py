"""The forecast after a table's last row, in its units, and what the user should know of it."""

import warnings
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from dpr.common.messages import listed
from dpr.forecaster import summary
from dpr.forecaster.dataset import Channels
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.level_shifts import level_shifted
from dpr.forecaster.mixture import Mixture
from dpr.forecaster.networks import at_places
from dpr.forecaster.smoothing import fit_rows, quietly, shifted_rows
from dpr.tables.table import Table
from dpr.training.windows import Scaler, Windows, varies

_SHRUNK = 0.01  # of the run's deviation; the learned members' least errors would swamp such a series

# The forecast, the factor of its intervals' widths, and which series each warning is about.
_Forecast = tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]


def frame(run: Fitted, table: Table, levels: list[float], device: torch.device) -> pd.DataFrame:
    """The forecast on its times. Where series end at different rows, each has blanks outside its own."""
    parts, late = forecast(run, table, levels, device)
    back = int(late.max())
    parts = [shifted_rows(part, late - back, len(part) + back) for part in parts]
    labels = [f"{side}-{level:g}" for level in levels for side in ("lo", "hi")]
    rows = table.forecast_frame(parts[0], dict(zip(labels, parts[1:], strict=True)), back)
    return rows[rows.select_dtypes(float).notna().any(axis=1).to_numpy()] if back else rows


@torch.no_grad()
def forecast(
    run: Fitted, table: Table, levels: list[float], device: torch.device
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the forecast [H, C] and each level's bounds, and the rows [C] by which a series ends early."""
    values, missing = table.values, np.isnan(table.values)
    late = missing[::-1].argmin(0) * bool(run.mixture)
    if run.mixture:
        rows = fit_rows(run.mixture.season or 1) + run.lookback
        aligned = shifted_rows(values[-rows - late.max() :], -late)[-rows:]
        middle, scale, remarks = _by_mixture(run, table.names, aligned, device)
    else:
        middle, scale, remarks = _by_network(run, values, device)
    empty = missing.all(0)
    for remark, chosen in ({"with no value at all, so not forecast": empty} | remarks).items():
        if chosen.any():
            warnings.warn(f"columns {remark}: {listed(list(compress(table.names, chosen)))}", stacklevel=5)
    if max(levels, default=0) > run.intervals.highest_level:
        warnings.warn(summary.too_few_errors(run.intervals.highest_level), stacklevel=5)

    middle[:, empty] = np.nan
    parts = [middle]
    for level in levels:
        width = run.intervals.half_widths(level, len(middle)).double().numpy() * scale
        width = np.maximum.accumulate(width) if run.mixture else width
        parts += [middle - width, middle + width]
    floor = np.where(_stops_at_zero(values, middle), 0, -np.inf)
    return [np.maximum(part, floor) for part in parts], late


def _by_network(run: Fitted, values: np.ndarray, device: torch.device) -> _Forecast:
    lookback, (_, scaler, constant) = run.lookback, run.channels
    first = max(0, len(values) - lookback)  # a gap there is filled from the last value before it
    recent = values[first - np.isnan(values[first::-1]).argmin(0).max() :]
    windows = run.windows(recent, 0, device)
    inputs, _ = windows.take(torch.tensor([len(windows) - 1], device=device))
    scale = run.intervals.activity(inputs)[0].cpu().numpy() * scaler.std
    scale[:, constant & varies(values)] = np.nan  # no error was ever seen there
    scaled = run.model(inputs)[0]
    if not scaled.isfinite().all():
        raise RuntimeError("the model's forecast from these rows is not finite")
    missing, shifted = np.isnan(recent), level_shifted(values, lookback, run.metrics["data"]["season"])
    empty, stale, gappy = missing.all(0), missing[-lookback:].all(0), missing[-lookback:].any(0)
    remarks = {
        f"with no value in the last {lookback:,} rows, so forecast from an older one": stale & ~empty,
        f"with missing values in the last {lookback:,} rows, which were filled": gappy & ~stale,
        summary.level_shift(lookback): shifted & ~constant,
    }
    return scaler.restore(scaled), scale, remarks


@quietly()
def _by_mixture(run: Fitted, names: list[str], values: np.ndarray, device: torch.device) -> _Forecast:
    """Forecast any series. The learned members sit out after a level shift."""
    mixture = cast(Mixture, run.mixture)
    lookback, horizon, (known, scaler, constant) = run.lookback, run.metrics["horizon"], run.channels
    unserved = ~varies(values) | level_shifted(values, lookback, mixture.season)
    values = np.pad(values, [(max(0, lookback - len(values)), horizon), (0, 0)], constant_values=np.nan)
    places = pd.Index(known).get_indexer(pd.Index(names))
    new, own = places < 0, Scaler.fit(values)
    unscaled = new | constant[places] | (own.std < _SHRUNK * scaler.std[places])
    scaler = Scaler(*np.where(unscaled, own, np.array(scaler)[:, places]))
    learned: dict[str, Any] = mixture.learned | mixture.refitted
    if network := learned.get("dprnet"):
        learned["dprnet"] = partial(at_places, network, np.where(unscaled, -1, places).tolist(), len(known))
    windows = Windows(scaler.standardise(values, device), lookback, horizon)
    last = windows.within(slice(len(windows) - 1, len(values)))
    (batch,) = replace(mixture, learned=learned).batches(last, values, Channels(names, scaler, unserved), 1)
    remarks = {"that the run was not fitted on, so forecast without its network": new & bool(network)}
    return scaler.restore(mixture.mix(batch)[0]), batch.spread[0].cpu().numpy() * scaler.std, remarks


def _stops_at_zero(values: np.ndarray, forecast: np.ndarray) -> np.ndarray:
    """The channels that are never negative, but for fractions on their way through zero, as a balance is."""
    falling = (forecast < 0).any(0) & ~(values[:-1] == 0).any(0) & (values > np.floor(values)).any(0)
    return ~(values < 0).any(0) & ~falling
