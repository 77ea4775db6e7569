"""Pictures: pandas data in, a matplotlib Figure out. With no pyplot, they need no display."""

from dpr.plots.experts import experts_figure
from dpr.plots.forecast import forecast_figure
from dpr.plots.routing import routing_figure
from dpr.plots.saving import figure_saver
from dpr.plots.series_volatility import VolatilityPanel, volatility_figure
from dpr.plots.training import training_figure

__all__ = [
    "VolatilityPanel",
    "experts_figure",
    "figure_saver",
    "forecast_figure",
    "routing_figure",
    "training_figure",
    "volatility_figure",
]
