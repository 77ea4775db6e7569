"""Series under their rolling standard deviation: Figure 8 of the DPR paper."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from dpr.plots.canvas import (
    BLUE,
    VERMILION,
    add_panels,
    draw_line,
    new_figure,
    set_time_axis,
    style_line_axes,
)
from dpr.plots.labels import set_label

_MOST_PANELS = 24


class VolatilityPanel(NamedTuple):
    """One data set in `volatility_figure`: a standardised channel, and its rolling standard deviation."""

    title: str
    caption: str
    series: pd.Series
    deviation: pd.Series


def volatility_figure(panels: Sequence[VolatilityPanel], *, title: str = "") -> Figure:
    """Draw a panel for each data set. A flat deviation means that the local dynamics do not change."""
    if not panels:
        raise ValueError("there is no series to draw")
    shown = panels[:_MOST_PANELS]
    columns = _columns_for(len(shown))
    figure = new_figure(max(10, 5.6 * columns), 1.4 + 2.4 * math.ceil(len(shown) / columns), title)
    for panel, left in zip(shown, add_panels(figure, len(shown), columns), strict=True):
        right = style_line_axes(left.twinx())
        draw_line(left, panel.series, color=BLUE, linewidth=0.6, alpha=0.6)
        draw_line(right, panel.deviation, color=VERMILION, linewidth=0.8, alpha=0.85)
        right.set_ylim(bottom=0)  # or a flat deviation would be stretched until it looked wild
        right.grid(visible=False)
        right.spines["right"].set_visible(True)
        left.tick_params(axis="y", labelcolor=BLUE)
        right.tick_params(axis="y", labelcolor=VERMILION)
        set_time_axis(left, panel.series.index)
        room = 90 if columns == 1 else 50
        set_label(left.set_title("", loc="left", fontsize=10, pad=18), panel.title, room)
        caption = left.annotate("", (0, 1), (0, 5), "axes fraction", "offset points", size=8.5, color="0.3")
        set_label(caption, panel.caption, room + 25)

    hidden = len(panels) - len(shown)
    figure.legend(
        [left.lines[0], right.lines[0]],
        ["standardised channel (left axis)", "rolling standard deviation (right axis)"],
        title=f"{hidden:,} of {len(panels):,} data sets not shown" if hidden else None,
        loc="outside lower center",
        ncols=2,
        frameon=False,
    )
    return figure


def _columns_for(panels: int) -> int:
    if panels <= 2:
        return 1
    return 2 if panels <= 8 else 3
