"""A fitted run on the windows of any table: its scores there, or the forecasts that they come from."""

import warnings

import numpy as np
import pandas as pd
import torch

from dpr.common.checks import check_choice
from dpr.forecaster.dataset import Panel, check_targets
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.scores import Scores, coverage_of, forecasts, mean_errors
from dpr.forecaster.seen_rows import check_unseen
from dpr.tables.splits import Split, split_rows
from dpr.tables.table import Table
from dpr.training.windows import Windows

_MOST_BACKTEST_ROWS = 10_000_000


def evaluate(
    run: Fitted, table: Table, split: str, levels: list[float], batch_size: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the errors in standardised units, and each level's coverage."""
    panel, windows = _windows(run, table, split)
    if not levels:
        return mean_errors(run.mixture, panel, windows, batch_size), {}
    batches, sample = forecasts(run.mixture, panel, windows, batch_size)
    errors = Scores(run.mixture, batches, panel, windows).means()
    return errors, coverage_of(run.mixture, run.intervals, levels, panel, sample)


def backtest(run: Fitted, table: Table, split: str, batch_size: int) -> pd.DataFrame:
    """One row for each series, origin and step that has an actual value."""
    panel, windows = _windows(run, table, split)
    most = max(1, _MOST_BACKTEST_ROWS // (windows.horizon * len(panel.names)))
    if most < len(windows):
        warnings.warn(
            f"a backtest has at most {_MOST_BACKTEST_ROWS:,} rows, so this one is a sample of {most:,} "
            f"of the {len(windows):,} origins",
            stacklevel=3,
        )
    parts = [
        (batch.origins, run.mixture.mix(batch).point, ~batch.targets.isnan())
        for batch in run.mixture.batches(panel, windows, batch_size, most, with_spread=False)
    ]
    origins, points, known = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    restored, frames = panel.scaler.restore(points), []
    for channel, name in enumerate(panel.names):
        series = table.series(name)
        window, step = known[..., channel].numpy().nonzero()
        first = origins.numpy()[window] - (len(table.values) - len(series))  # among the series' own rows
        columns = {
            "origin": series.index[first - 1],
            "time": series.index[first + step],
            "series": np.full(len(step), name, object),
            "actual": series.to_numpy()[first + step],
            "forecast": restored[window, step, channel],
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def _windows(run: Fitted, table: Table, split: str) -> tuple[Panel, Windows]:
    check_choice((*Split._fields, "all"), split=split)
    windows = run.windows(table.values, run.scored_horizon)
    if split != "all":
        sizes = len(table.values), run.lookback, run.scored_horizon
        parts = split_rows(*sizes, run.task.protocol, run.task.name)
        windows = windows.within(getattr(parts, split))
    if split in ("validation", "test"):
        check_unseen(run.seen, windows, table, split, 'pass split="all" to score every row, seen or not')
    check_targets(windows, "these rows")
    return Panel.of(table, table.values, run.channels, run.season), windows
