"""Pictures of forecasts. They are drawn without pyplot, so they need no display and leave no state."""

import pandas as pd
from matplotlib.figure import Figure

from dpr.text import printable


def forecast_figure(actual: pd.Series, forecast: pd.Series, title: str) -> Figure:
    """Draw one series, and a forecast that may overlap its end. The series' name labels the axis."""
    figure = Figure(figsize=(9, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot(actual.index, actual.to_numpy(), color="0.25", linewidth=1.2, label="observed")
    axes.plot(forecast.index, forecast.to_numpy(), color="tab:orange", linewidth=2, label="forecast")
    axes.axvspan(forecast.index[0], forecast.index[-1], color="tab:orange", alpha=0.08, linewidth=0)
    # Without parse_math=False, a name with two dollar signs would be typeset as a formula.
    axes.set_title(printable(title), loc="left", parse_math=False)
    axes.set_ylabel(printable(actual.name), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="upper left")
    return figure
