"""What the pictures share: colours, panels, axes of times and of values, and long lines."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, MaxNLocator

from dpr.plots.labels import set_label

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREY = "#0072B2", "#D55E00", "0.25"
COLUMNS = 1500  # more than the pixels across any panel

# For ticks that are years, months, days, hours, minutes or seconds apart. Unlike matplotlib's own, these
# never show a day as a bare number.
_DATE_FORMATS: dict[str, Any] = {
    "formats": ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%S.%f"],
    "zero_formats": ["", "%Y", "%b %d", "%b %d", "%H:%M", "%H:%M"],
    "offset_formats": ["", "%Y", "%Y", "%Y-%m-%d", "%Y-%m-%d", "%Y-%m-%d %H:%M"],
}


def new_figure(width: float, height: float, title: str) -> Figure:
    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    if title:
        set_label(figure.suptitle("", x=0.01, ha="left"), title, room=int(9 * width))
    return figure


def add_panels(figure: Figure, count: int, columns: int) -> list[Axes]:
    """Add `count` panels for lines, row by row."""
    grid = figure.add_gridspec(math.ceil(count / columns), columns)
    return [style_line_axes(figure.add_subplot(grid[place])) for place in range(count)]


def style_line_axes(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.tick_params(labelsize=9)
    axes.margins(x=0.01)
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))
    axes.yaxis.set_major_formatter(_WholeValues())
    return axes


def set_time_axis(axes: Axes, times: pd.Index) -> None:
    """Label the x axis for the `positions` of times like these."""
    if isinstance(times, pd.DatetimeIndex | pd.PeriodIndex):
        zone = getattr(times, "tz", None) or "UTC"
        locator = _SpacedDates(zone, minticks=3, maxticks=8)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, zone, **_DATE_FORMATS))
        axes.xaxis.get_offset_text().set_fontsize(9)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(_WholeValues(thousands=""))  # they may be years
    if isinstance(times, pd.TimedeltaIndex):
        axes.set_xlabel("seconds")


def positions(times: pd.Index) -> np.ndarray:
    """Where times lie on the x axis."""
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if isinstance(times, pd.DatetimeIndex):
        # In UTC, so that a line does not turn back when the clocks do.
        return date2num((times.tz_convert(None) if times.tz else times).to_numpy())
    if isinstance(times, pd.TimedeltaIndex):
        times = times.total_seconds()
    if not pd.api.types.is_numeric_dtype(times):
        raise ValueError(f"the index holds {times.inferred_type} values, but should hold times or numbers")
    return times.to_numpy(np.float64)


def numbers(data: pd.Series | pd.DataFrame) -> np.ndarray:
    return data.to_numpy(np.float64, na_value=np.nan)


def draw_line(axes: Axes, series: pd.Series, **style: Any) -> None:
    """Draw a series of any length. Missing values leave a gap."""
    values = numbers(series)
    rows = _extreme_rows(values)
    present = np.pad(np.isfinite(values[rows]), 1)
    alone = present[1:-1] & ~present[:-2] & ~present[2:]  # a line would not show these at all
    dots = {"marker": "o", "markersize": 3, "markevery": alone.tolist()} if alone.any() else {}
    axes.plot(positions(series.index[rows]), values[rows], **dots, **style)


def _extreme_rows(values: np.ndarray) -> np.ndarray:
    """The rows of the lowest and highest value in each column of pixels: the same picture, spikes and all."""
    size = math.ceil(len(values) / COLUMNS)
    if size <= 2:
        return np.arange(len(values))
    columns = np.pad(values, (0, -len(values) % size), constant_values=np.nan).reshape(-1, size)
    missing = np.isnan(columns)
    lowest = np.where(missing, np.inf, columns).argmin(1)
    highest = np.where(missing, -np.inf, columns).argmax(1)
    starts = np.arange(0, len(values), size)
    return np.union1d(starts + lowest, starts + highest)


class _SpacedDates(AutoDateLocator):
    """Drops a tick that crowds the next, as the 31st does the 1st."""

    def __call__(self) -> list[float]:
        ticks = np.asarray(super().__call__())
        gaps = np.diff(ticks)
        has_room = gaps > 0.6 * gaps.max(initial=0)
        return [*ticks[:-1][has_room], *ticks[-1:]]


class _WholeValues(Formatter):
    """Each tick shows its whole value, where matplotlib would put "1e-9+1e12" in a corner."""

    def __init__(self, thousands: str = ",") -> None:
        self.thousands = thousands

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.12g}"

    def format_ticks(self, values: Sequence[float]) -> list[str]:
        if len(values) < 2 or values[0] == values[1]:
            return [self(value) for value in values]
        # The powers of ten of the last and the first digit to show. Ticks are 1, 2 or 5 times the former
        # apart, and the factors make up for rounding.
        last = math.floor(math.log10(1.1 * abs(values[1] - values[0])))
        first = math.floor(math.log10(1.000001 * max(map(abs, values))))
        if -6 < last < 6:
            labels = [f"{value:z{self.thousands}.{max(0, -last)}f}" for value in values]
        else:
            labels = [f"{value:.{max(0, first - last)}e}" if value else "0" for value in values]
        return [self.fix_minus(label) for label in labels]
