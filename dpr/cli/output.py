"""What the commands that make a run write out."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from dpr.cli import emit
from dpr.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dpr.data.table import Table
    from dpr.forecaster import Forecaster


def report(forecaster: "Forecaster", folder: Path) -> None:
    """Print the results of a run that has been saved in `folder`."""
    from dpr.forecaster.summary import results

    emit("\n".join([*results(forecaster.metrics), f"Saved in {printable(folder)}"]))


def draw_pictures(forecaster: "Forecaster", table: "Table", folder: Path, level: float = 80) -> None:
    """Leave the pictures in a run that has been saved. One that cannot be drawn costs only a warning."""
    from dpr.runs import PICTURES

    forecast, training, routing, experts = PICTURES
    drawers: dict[str, Callable[[], Figure]] = {
        forecast: lambda: forecaster.plot_forecast(table, level=level),
        training: forecaster.plot_training,
    }
    if forecaster.metrics["backend"]:
        drawers[routing] = lambda: forecaster.plot_routing(table)
    if "pcr" in forecaster.metrics:
        drawers[experts] = forecaster.plot_experts
    for name, draw in drawers.items():
        try:
            from dpr.plots import figure_saver

            with warnings.catch_warnings(action="ignore", category=UserWarning):  # the summary has said it
                figure_saver(folder / name, overwrite=True)(draw())
        except Exception as error:
            warnings.warn(f"the run is saved, but {name} could not be drawn: {error}", stacklevel=2)
