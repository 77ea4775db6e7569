"""Forecast the rows after a file's last, with a run that `dpr fit` made.

The forecast is CSV on standard output: the time first, and then the file's columns in their own units.
"""

import argparse
import csv
import functools
import io
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from dpr.cli.table_flags import LEVELS, add_read_flags, read_keywords
from dpr.cli.terminal import emit, note
from dpr.common import atomic_files
from dpr.common.messages import as_cell, listed

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", type=Path, help="the run's folder")
    add(
        "file",
        metavar="FILE",
        type=Path,
        help="the series to forecast, read as `dpr fit` read its own",
    )
    add("--level", help="add an interval that should hold P%% of the values; several as 80,95", **LEVELS)
    add("--out", metavar="CSV", type=Path, help="write it to this file instead; gzipped if it ends in .gz")
    add("--plot", metavar="PNG", type=Path, help="also draw it; SVG and PDF work too")
    add("--show", metavar="NAME", action="append", help="a column to draw; may be repeated (the first eight)")
    add("--overwrite", action="store_true", help="replace the files that --out and --plot name")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (cpu: one forecast is too small for a GPU)")
    add_read_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.show and not args.plot:
        raise ValueError("--show chooses what to draw, so it needs --plot")
    if args.out:
        _check_out(args)
    if args.plot:
        from dpr.plots import figure_saver

        save = figure_saver(args.plot, overwrite=args.overwrite)
    from dpr.forecaster import Forecaster, summary

    forecaster = Forecaster.load(args.run, device=args.device)
    table = forecaster.read_for_forecast(args.file, **read_keywords(args))
    for remark in table.notes:  # first, as they may explain a refusal
        note(remark)
    text = _as_csv(forecaster.predict(table, level=args.level))
    if args.plot:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # `predict` has given them
            save(forecaster.plot_forecast(table, level=args.level, show=args.show))

    if left_out := forecaster.metrics["data"]["left_out"]:
        note(f"Not forecast, since they had too few values to fit on: {listed(left_out)}")
    if args.level and (held := forecaster.metrics["intervals"]["coverage"]):
        asked = [f"{level:g}" for level in args.level]
        note(summary.coverage({level: held[level] for level in asked} if set(asked) <= set(held) else held))
    if args.out:
        atomic_files.write_csv(args.out, [text.encode()], args.overwrite)
    else:
        emit(text, end="")
    return 0


def _check_out(args: argparse.Namespace) -> None:
    for other, role in ((args.file, "the table to forecast from"), (args.plot, "the plot's name too")):
        if other and _same_file(other, args.out):
            raise ValueError(f"{args.out} is {role}; choose another name for the forecast")
    atomic_files.check_csv(args.out, "the forecast", args.overwrite)


def _same_file(one: Path, other: Path) -> bool:
    """Paths alone would miss a hard link, and another spelling on a disk that ignores case."""
    if one.exists() and other.exists():
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def _as_csv(forecast: "pd.DataFrame") -> str:
    """Numbers keep all their digits. Names, which a long table has in its cells too, stay text."""
    ids = max((place + 1 for place, dtype in enumerate(forecast.dtypes) if dtype.kind != "f"), default=0)
    names = forecast.iloc[:, :ids].astype(object).map(functools.cache(as_cell), na_action="ignore")
    labels = zip(forecast.index.astype(str), names.to_numpy(object, na_value=""), strict=True)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(map(as_cell, [forecast.index.name or "time", *forecast]))
    starter = csv.writer(text, lineterminator=",")
    for (time, cells), line in zip(labels, _as_lines(forecast.iloc[:, ids:].to_numpy()), strict=True):
        starter.writerow([time, *cells])
        text.write(f"{line}\n")
    return text.getvalue()


def _as_lines(numbers: "np.ndarray") -> list[str]:
    """Each row with commas, and NaN as nothing. Arrow spells floats several times as fast as Python."""
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = pa.array(numbers.ravel(), from_pandas=True).cast(pa.string()).fill_null("")
    rows = pa.ListArray.from_arrays(range(0, numbers.size + 1, numbers.shape[1]), cells)
    return pc.binary_join(rows, ",").to_pylist()
