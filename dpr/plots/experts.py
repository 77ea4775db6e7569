"""Which channels use which of PCR's experts."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dpr.plots.canvas import new_figure, numbers
from dpr.plots.labels import set_label

_MOST_NAMES = 40  # rows of text that fit on a page
_MOST_EXPERTS_WITH_FIGURES = 12  # beyond it a cell is narrower than "0.25"


def experts_figure(weights: pd.DataFrame, *, title: str = "") -> Figure:
    """Draw `weights`, [channels, experts]: a few channels by name, and many grouped by their mixture."""
    if weights.empty:
        raise ValueError("there are no weights to draw")
    values = numbers(weights)
    channels, experts = values.shape
    named = channels <= _MOST_NAMES
    if not named:
        values = _by_mixture(values)

    figure = new_figure(9, max(2.4, 1.4 + 0.26 * channels) if named else 7, title)
    axes = figure.subplots()
    extent = (0.5, experts + 0.5, channels, 0)
    # Rows that share a pixel are averaged. Wide columns keep that filter from blurring the experts too.
    pixels = np.repeat(values, 1 if named else max(1, 256 // experts), axis=1)
    smoothing = "nearest" if channels <= 600 else "antialiased"
    image = axes.imshow(pixels, "Blues", vmin=0, aspect="auto", extent=extent, interpolation=smoothing)
    figure.colorbar(image, label="weight", pad=0.02)
    axes.set_xlabel("expert")
    axes.xaxis.set_major_locator(MaxNLocator(17, integer=True, min_n_ticks=1))
    axes.tick_params(length=0, labelsize=9)
    if named:
        _label_channels(axes, weights.index, values)
    else:
        _label_groups(axes, values)
    return figure


def _by_mixture(values: np.ndarray) -> np.ndarray:
    """Sort the rows by their heaviest expert, then their second, then the heaviest's weight."""
    heaviest = np.argsort(-values, axis=1, kind="stable")[:, :2]
    return values[np.lexsort((-values.max(axis=1), *heaviest.T[::-1]))]


def _label_channels(axes: Axes, names: pd.Index, values: np.ndarray) -> None:
    rows = np.arange(len(names)) + 0.5
    axes.set_yticks(rows, [""] * len(names))
    labels = axes.get_yticklabels()
    for label, name in zip(labels, names, strict=True):
        set_label(label, name, room=36)
    axes.set_yticks(rows, [label.get_text() for label in labels])  # or drawing would blank them again
    if values.shape[1] <= _MOST_EXPERTS_WITH_FIGURES:
        for row, expert in np.argwhere(values >= 0.005):
            weight = values[row, expert]
            colour = "white" if weight > 0.6 * values.max() else "black"
            axes.text(expert + 1, rows[row], f"{weight:.2f}", color=colour, ha="center", va="center", size=9)


def _label_groups(axes: Axes, values: np.ndarray) -> None:
    experts, starts, sizes = np.unique(values.argmax(axis=1), return_index=True, return_counts=True)
    for start in starts[1:]:
        axes.axhline(start, color="0.4", linewidth=0.5)
    fits_label = sizes * _MOST_NAMES >= len(values)
    groups = zip(experts[fits_label], sizes[fits_label], strict=True)
    labels = [f"expert {expert + 1}: {size:,}" for expert, size in groups]
    axes.set_yticks((starts + sizes / 2)[fits_label], labels)
    axes.set_ylabel(f"{len(values):,} channels, grouped by their heaviest expert")
