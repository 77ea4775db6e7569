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
    """Save the run and print its results. Then draw its pictures, if there is a table to draw them from."""
    from dpr.forecaster.summary import results

    writer.write(*forecaster.stored())
    emit("\n".join([*results(forecaster.metrics), f"Saved in {printable(writer.folder)}"]))
    if pictured is not None:
        _draw_pictures(forecaster, pictured, writer, level)


def _draw_pictures(forecaster: "Forecaster", table: "Table", writer: "RunWriter", level: "Levels") -> None:
    """One that cannot be drawn costs only a warning."""
    from dpr.forecaster.run_writer import PICTURES, pictures_for

    forecast, training, routing, experts = PICTURES
    drawers: dict[str, Callable[[], Figure]] = {
        forecast: lambda: forecaster.plot_forecast(table, level=level),
        training: forecaster.plot_training,
        routing: lambda: forecaster.plot_routing(table),
        experts: forecaster.plot_experts,
    }
    for name in pictures_for(forecaster.metrics):
        try:
            from dpr.plots.saving import figure_bytes

            with warnings.catch_warnings(action="ignore", category=UserWarning):  # the summary has said it
                writer.add_file(name, figure_bytes(drawers[name]()))
        except Exception as error:
            warnings.warn(f"the run is saved, but {name} could not be drawn: {error}", stacklevel=2)
