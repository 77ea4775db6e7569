"""A forecast after the history that it continues."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dpr.common.checks import check_counts
from dpr.plots.canvas import (
    GREY,
    VERMILION,
    add_panels,
    draw_line,
    new_figure,
    numbers,
    positions,
    set_time_axis,
)
from dpr.plots.labels import set_label

# Either gives a series for a name. In a mapping each channel has times of its own.
Channels = pd.DataFrame | Mapping[Any, pd.Series]


def forecast_figure(
    history: Channels,
    forecast: Channels,
    lower: Channels | None = None,
    upper: Channels | None = None,
    *,
    level: float | None = None,
    title: str = "",
    panels: int = 8,
    context: int | None = None,
) -> Figure:
    """Draw the first `panels` channels of `forecast`, a panel each; no other channel is looked at.

    `lower` and `upper` bound an interval of `level` per cent. Of the history, the `context` rows before the
    forecast are drawn (four horizons, and at least 96), and those that the forecast overlaps.
    """
    check_counts(panels=panels, context=1 if context is None else context)
    if (lower is None) != (upper is None):
        raise ValueError("an interval needs both lower and upper")
    names = list(itertools.islice(forecast, panels))
    if not names or any(forecast[name].empty for name in names):
        raise ValueError("the forecast is empty")

    columns = 1 if len(names) <= 3 else 2
    figure = new_figure(8 + 2 * columns, 1.8 + 2.1 * math.ceil(len(names) / columns), title)
    for name, axes in zip(names, add_panels(figure, len(names), columns), strict=True):
        _draw_channel(axes, history[name], forecast[name], context)
        if lower is not None and upper is not None:
            _draw_interval(axes, lower[name], upper[name], level)
        set_label(axes.set_title("", loc="left", fontsize=10), name, room=90 // columns)

    hidden = len(forecast.keys()) - len(names)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        title=f"{hidden:,} of {hidden + len(names):,} channels not shown" if hidden else None,
        loc="outside lower center",
        ncols=3,
        frameon=False,
    )
    return figure


def _draw_channel(axes: Axes, history: pd.Series, forecast: pd.Series, context: int | None) -> None:
    ahead = positions(forecast.index)
    times = positions(history.index)
    first = times.searchsorted(ahead[0]) - (context or max(96, 4 * len(forecast)))
    shown = history.iloc[max(0, first) : times.searchsorted(ahead[-1], side="right")]
    draw_line(axes, shown, color=GREY, linewidth=1, label="observed")
    draw_line(axes, forecast, color=VERMILION, linewidth=1.6, label="forecast")
    axes.axvline(ahead[0], color="0.6", linewidth=0.8, linestyle=":", zorder=1)
    set_time_axis(axes, forecast.index)


def _draw_interval(axes: Axes, lower: pd.Series, upper: pd.Series, level: float | None) -> None:
    band = positions(lower.index), numbers(lower), numbers(upper)
    label = "interval" if level is None else f"{level:g}% interval"
    if len(lower) == 1:  # an area would have no width
        axes.vlines(*band, color=VERMILION, alpha=0.25, linewidth=6, label=label)
    else:
        axes.fill_between(*band, color=VERMILION, alpha=0.2, linewidth=0, label=label)
