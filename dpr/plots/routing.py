"""Which response patterns DPR chose as a series went by: Figure 7 (c, d) of the DPR paper."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dpr.plots.canvas import (
    COLUMNS,
    GREY,
    draw_line,
    new_figure,
    numbers,
    positions,
    set_time_axis,
    style_line_axes,
)
from dpr.plots.labels import set_label


def routing_figure(series: pd.Series, weights: pd.DataFrame, *, title: str = "") -> Figure:
    """Draw a channel above its routing `weights`, [times, patterns], which may have fewer times than it."""
    if series.empty or weights.empty:
        raise ValueError("the series or its routing weights are empty")
    figure = new_figure(10, 5.5, title)
    above, below = figure.subplots(2, sharex=True)
    draw_line(style_line_axes(above), series, color=GREY, linewidth=1)
    if series.name is not None:
        set_label(above.set_title("", loc="left", fontsize=10), series.name, room=80)

    # Times that share a column of pixels are averaged, so that none is skipped.
    starts = np.arange(0, len(weights), math.ceil(len(weights) / COLUMNS))
    borders = np.append(starts, len(weights))
    means = np.add.reduceat(numbers(weights), starts) / np.diff(borders)[:, None]
    edges = _edges(positions(weights.index), positions(series.index[[0, -1]]))[borders]
    patterns = np.arange(weights.shape[1] + 1) + 0.5
    mesh = below.pcolormesh(edges, patterns, means.T, cmap="viridis", rasterized=True)
    figure.colorbar(mesh, ax=below, label="routing weight", pad=0.01, format="%.4g")
    below.set(ylabel="pattern", ylim=(patterns[-1], patterns[0]))
    below.yaxis.set_major_locator(MaxNLocator(9, integer=True, min_n_ticks=1))
    below.margins(x=0.01)
    below.tick_params(labelsize=9)
    set_time_axis(below, series.index)
    return figure


def _edges(times: np.ndarray, span: np.ndarray) -> np.ndarray:
    """Cells meet halfway between their times. A single one takes the whole span."""
    if len(times) == 1:
        return span
    padded = np.pad(times, 1, mode="reflect", reflect_type="odd")
    return (padded[:-1] + padded[1:]) / 2
