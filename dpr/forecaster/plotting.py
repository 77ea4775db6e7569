"""A Forecaster's numbers, put on their times for `dpr.plots`. Importing this loads matplotlib."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from dpr.common.messages import counted, listed
from dpr.forecaster import prediction
from dpr.forecaster.fitted import Fitted
from dpr.forecaster.intervals import Levels, checked_levels
from dpr.layer import record_routing
from dpr.plots import experts_figure, forecast_figure, routing_figure, training_figure
from dpr.tables.table import Table

_PANELS = 8
_ROUTING_ROWS = 480  # few enough to tell a day from a night
_ROUTING_SERIES, _ROUTING_WINDOWS = 2**15, 24  # every window costs a forecast of all the channels


def forecast(run: Fitted, table: Table, levels: Levels, show: Sequence[str] | None) -> Figure:
    if show is None:
        show = table.names[:_PANELS]
    elif isinstance(show, str):
        show = [show]
    places = {name: _place(table, name) for name in map(str, show)}
    level = max(checked_levels(levels), default=None)
    arrays, rows_early = prediction.forecast(run, table, checked_levels(level))
    times = {name: table.future(name, len(arrays[0]), rows_early[place]) for name, place in places.items()}
    parts: list[dict[str, Any]] = [
        {name: pd.Series(array[:, place], times[name]) for name, place in places.items()} for array in arrays
    ]
    parts[0] |= {name: None for name in table.names if name not in places}  # counted, but not drawn
    history = {name: table.series(name) for name in places}
    title = _title(run, f"forecast of the next {counted(len(arrays[0]), 'row')}")
    return forecast_figure(history, *parts, level=level, title=title, panels=len(places))


def training(run: Fitted) -> Figure:
    _ = run.network  # raises if nothing was trained
    return training_figure(run.report["epochs"], run.report["best_epoch"], title=_title(run, "training"))


def experts(run: Fitted) -> Figure:
    return experts_figure(run.expert_weights, title=_title(run, "each column's experts"))


@torch.no_grad()
def routing(run: Fitted, table: Table, show: str | None, batch_size: int) -> Figure:
    """Slide a window over the last rows, and show how its newest token is routed by the last DPR layer."""
    name, windows = table.names[0] if show is None else str(show), run.windows(table.values, 0)
    place, series, channels = _place(table, name), table.series(name), len(table.names)
    span = min(len(windows), len(series), _ROUTING_ROWS)
    stride = math.ceil(span / max(_ROUTING_WINDOWS, _ROUTING_SERIES // channels))
    back = torch.arange(-1, -span - 1, -stride).flip(0)
    weights = []
    for indices in (len(windows) + back).to(run.task.device).split(batch_size):
        with record_routing(run.network) as record:
            run.network.eval()(windows.take(indices)[0])
        weights.append(_newest_token(record[-1], len(indices), channels, place).float().cpu())
    frame = pd.DataFrame(torch.cat(weights).numpy(), series.index[back.numpy()])
    title = _title(run, "routing of the newest token, as the window slides")
    return routing_figure(series.iloc[-span:], frame, title=title)


def _newest_token(weights: Tensor, batch: int, channels: int, place: int) -> Tensor:
    """[..., K] -> [B, K]. A model whose tokens mix the channels has one routing for them all."""
    by_channel = weights.shape[:2] == (batch, channels) or len(weights) == batch * channels
    tokens = weights.reshape(batch, channels if by_channel else 1, -1, weights.shape[-1])
    return tokens[:, place if by_channel else 0, -1]


def _title(run: Fitted, subject: str) -> str:
    return f"{run.report['model']}: {subject}"


def _place(table: Table, name: str) -> int:
    if name not in (names := table.names):
        raise ValueError(f"the model has no channel {name!r}; it has {listed(names)}")
    return names.index(name)
