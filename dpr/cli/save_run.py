"""What the commands that make a run write out."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from dpr.cli.terminal import emit
from dpr.common.messages import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dpr.forecaster import Forecaster
    from dpr.forecaster.intervals import Levels
    from dpr.forecaster.run_writer import RunWriter
    from dpr.tables.table import Table


def save_run(
    forecaster: "Forecaster", writer: "RunWriter", pictured: "Table | None", level: "Levels" = 80
) -> None:
    """Save the run, with pictures if there is a table to draw them from, and print its results."""
    from dpr.forecaster.summary import results

    record, tensors, reports = forecaster.stored()
    if pictured is not None:
        reports |= _pictures(forecaster, pictured, level)
    writer.write(record, tensors, reports)
    emit("\n".join([*results(forecaster.metrics), f"Saved in {printable(writer.folder)}"]))


def _pictures(forecaster: "Forecaster", table: "Table", level: "Levels") -> dict[str, bytes]:
    """Those that apply, by their file names. One that cannot be drawn costs only a warning."""
    from dpr.forecaster.run_writer import PICTURES

    forecast, training, routing, experts = PICTURES
    metrics = forecaster.metrics
    drawers: dict[str, Callable[[], Figure]] = {
        forecast: lambda: forecaster.plot_forecast(table, level=level)
    }
    if metrics["epochs"]:
        drawers[training] = forecaster.plot_training
    if metrics["backend"]:
        drawers[routing] = lambda: forecaster.plot_routing(table)
    if "pcr" in metrics:
        drawers[experts] = forecaster.plot_experts
    pictures = {}
    for name, draw in drawers.items():
        try:
            from dpr.plots.saving import figure_bytes

            with warnings.catch_warnings(action="ignore", category=UserWarning):  # `predict` gives them
                pictures[name] = figure_bytes(draw())
        except Exception as error:
            warnings.warn(f"{name} could not be drawn: {error}", stacklevel=2)
    return pictures
