"""Forecast the rows after a file's last, with a run that `dpr fit` made.

The forecast is CSV on standard output: the time first, and then the file's columns in their own units.
"""

import argparse
import warnings
from pathlib import Path

from dpr.cli.csv_output import as_csv, check_output
from dpr.cli.table_flags import LEVELS, add_read_flags, read_keywords
from dpr.cli.terminal import emit, note
from dpr.common import atomic_files
from dpr.common.messages import listed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", type=Path, help="the run's folder")
    add("file", metavar="FILE", type=Path, help="the series to forecast, read as `dpr fit` read its own")
    add("--level", help="add an interval that should hold P%% of the values; several as 80,95", **LEVELS)
    add("--out", metavar="CSV", type=Path, help="write it to this file instead; gzipped if it ends in .gz")
    add("--plot", metavar="PNG", type=Path, help="also draw it; SVG and PDF work too")
    add("--show", metavar="NAME", action="append", help="a column to draw; may be repeated (the first eight)")
    add("--overwrite", action="store_true", help="replace the files that --out and --plot name")
    add("--pretrained", metavar="NAME", help="the run's pretrained model, if it has moved or is not here yet")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (cpu: one forecast is too small for a GPU)")
    add_read_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.show and not args.plot:
        raise ValueError("--show chooses what to draw, so it needs --plot")
    if args.out:
        others = {"the table to forecast from": args.file, "the plot's name too": args.plot}
        check_output(args.out, "the forecast", others, args.overwrite)
    if args.plot:
        from dpr.plots import figure_saver

        save = figure_saver(args.plot, overwrite=args.overwrite)
    from dpr.forecaster import Forecaster, summary
    from dpr.tables.notes import TableWarning

    forecaster = Forecaster.load(args.run, pretrained=args.pretrained, device=args.device)
    with warnings.catch_warnings(action="ignore", category=TableWarning):  # every note is printed
        table = forecaster.read_for_forecast(args.file, **read_keywords(args))
    for remark in table.notes:  # first, as they may explain a refusal
        note(remark)
    text = as_csv(forecaster.predict(table, level=args.level))
    if args.plot:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # `predict` has given them
            save(forecaster.plot_forecast(table, level=args.level, show=args.show))

    metrics = forecaster.metrics
    if left_out := metrics["data"]["left_out"]:
        note(f"Not forecast, since they had too few values to fit on: {listed(left_out)}")
    if args.level and (held := metrics["intervals"]["coverage"]):
        asked = [f"{level:g}" for level in args.level]
        note(summary.coverage({level: held[level] for level in asked} if set(asked) <= set(held) else held))
    if args.out:
        atomic_files.write_csv(args.out, [text.encode()], args.overwrite)
    else:
        emit(text, end="")
    return 0
