"""Time the kernel against PyTorch, then fit and plot a forecast. Needs no file and no network."""

import argparse
import itertools
import os
from pathlib import Path

from dpr.cli.terminal import emit
from dpr.common.atomic_files import check_folder
from dpr.common.messages import printable

_HORIZON, _LOOKBACK = 52, 104  # weeks: one year, from the two before it
_LEVEL = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("runs"), help="folder for the plot (runs)"
    )


def run(args: argparse.Namespace) -> int:
    check_folder(args.out, f"the plot in {args.out}")
    from dpr.bench import quick_comparison

    emit("1. The fused DPR op against PyTorch\n")
    emit(quick_comparison())
    emit("\n2. DPRNet forecasts a year of weekly CO2 at Mauna Loa\n")
    _forecast_co2(_unused_path(args.out))
    return 0


def _forecast_co2(picture: Path) -> None:
    from statsmodels.datasets import co2

    from dpr.forecaster import Forecaster
    from dpr.plots import figure_saver, forecast_figure

    save = figure_saver(picture)
    series = co2.load_pandas().data["co2"].rename("CO2 (ppm)")
    past, last_year = series.iloc[:-_HORIZON], series.iloc[-_HORIZON:]
    forecaster = Forecaster(_HORIZON, _LOOKBACK, "dprnet").fit(past.to_frame())
    predicted = forecaster.predict(past.to_frame(), level=_LEVEL)
    forecast, lower, upper = (column for _, column in predicted.items())

    error = (forecast - last_year).abs().mean()
    naive = abs(past.to_numpy()[-_HORIZON:] - last_year.to_numpy()).mean()
    emit(f"Mean absolute error in {last_year.index[-1].year}, which the model never saw: {error:.2f} ppm")
    emit(f"The same for repeating the year before: {naive:.2f} ppm")
    emit(f"DPR ran on back end {forecaster.metrics['backend']}")
    title = "Weekly CO2 at Mauna Loa: DPRNet's forecast of a year that it never saw"
    observed, ahead, low, high = ({series.name: part} for part in (series, forecast, lower, upper))
    save(forecast_figure(observed, ahead, low, high, level=_LEVEL, title=title))
    emit(f"Saved the plot as {printable(picture)}")


def _unused_path(folder: Path) -> Path:
    names = itertools.chain(["demo.png"], (f"demo-{number}.png" for number in itertools.count(2)))
    return next(folder / name for name in names if not os.path.lexists(folder / name))
