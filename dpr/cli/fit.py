"""Train a forecaster on a file, and score it on the file's last rows against simpler ones.

The file is CSV, TSV, Parquet or Excel, wide or long, and may have missing values.
"""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from dpr.cli.csv_output import as_csv, check_output
from dpr.cli.save_run import save_run
from dpr.cli.table_flags import LEVELS, add_read_flags, read_options
from dpr.cli.terminal import note
from dpr.common.atomic_files import write_csv

_RECIPE = {
    "epochs": (int, "the most passes over the data; training may stop sooner"),
    "patience": (int, "stop after this many epochs with no better validation error"),
    "batch_size": (int, "windows a step"),
    "learning_rate": (float, "Adam's"),
    "averaging": (float, "the decay of the weights' running average"),
    "orthogonal_weight": (float, "the weight of the loss that keeps DPR's patterns distinct"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="the table to learn from")
    add("--horizon", metavar="H", type=int, required=True, help="rows to forecast")
    add("--out", metavar="RUN", type=Path, required=True, help="folder for the model, metrics and pictures")
    add("--lookback", metavar="L", type=int, help="rows a forecast is made from (chosen to suit the file)")
    add("--level", help="the pictured interval's level, in %% (80); several as 80,95", **LEVELS)
    add("--protocol", choices=("paper", "tslib"), help="split a benchmark as these do (otherwise 7:1:2)")
    add("--backtest", metavar="CSV", type=Path, help="write the test rows' forecasts and actual values here")
    add("--resume", action="store_true", help="go on with a run that was stopped")
    add("--overwrite", action="store_true", help="replace a run in RUN, and the backtest's file")
    add("--no-plots", action="store_true", help="leave no pictures in RUN")

    add = parser.add_argument_group("the model").add_argument
    models = (
        "auto (default) mixes dprnet, ridge, ets, theta, seasonal_naive, weekly_naive, seasonal_median and "
        "recent_median; or name one of those, or pretrained, dlinear, patchtst or itransformer"
    )
    add("--model", metavar="NAME", default="auto", help=models)
    add("--pretrained", metavar="NAME", help="add a Chronos model, such as amazon/chronos-2, or its folder")
    add("--pretrained-windows", metavar="N", type=int, help="the most windows of each part to run it on")
    add("--adapter", action="store_true", help="attach DPR to patchtst or itransformer")
    add("--d-model", metavar="D", type=int, help="the model's width")
    several: dict[str, Any] = {"type": _option, "action": "append", "default": []}
    add(
        "--option", metavar="NAME=VALUE", help="any other option of the model, such as dropout=0.2", **several
    )

    add = parser.add_argument_group("training").add_argument
    for name, (kind, text) in _RECIPE.items():
        add(f"--{name.replace('_', '-')}", metavar="N" if kind is int else "X", type=kind, help=text)
    add("--seed", metavar="S", type=int, default=0, help="the random seed (0)")
    add("--device", help="cpu, cuda or cuda:N (a GPU where there is one)")
    add("--backend", default="auto", help="DPR's back end: auto, reference, cpu, triton or cuda")
    add_read_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.backtest:
        others = {"the table to learn from": args.file, "one of the run's files": args.out / "series.csv"}
        check_output(args.backtest, "the backtest", others, args.overwrite)
    from dpr.forecaster import Forecaster
    from dpr.forecaster.networks import choose_device
    from dpr.forecaster.run_format import checkpoint_in
    from dpr.forecaster.run_writer import lock_run_folder
    from dpr.tables.table import as_table
    from dpr.training import is_leader, processes

    lock = lock_run_folder(args.out, args.overwrite, args.resume) if is_leader() else contextlib.nullcontext()
    with lock as writer:
        with processes(choose_device(args.device)) as device:
            forecaster = Forecaster(args.horizon, args.lookback, args.model, device=device, **_settings(args))
            table = as_table(args.file, options=read_options(args), as_benchmark=args.protocol is not None)
            resume = writer is not None and writer.resuming
            if resume:
                note("Resuming from the checkpoint")
            elif writer and args.resume:
                note("No checkpoint to resume from; starting anew")
            checkpoint = checkpoint_in(args.out)
            try:
                forecaster.fit(
                    table, name=args.file.name, level=args.level, checkpoint=checkpoint, resume=resume
                )
            except TypeError as error:  # how a model refuses an option's value of the wrong kind
                raise ValueError(error) from error
        if writer:
            save_run(forecaster, writer, None if args.no_plots else table, args.level or 80)
        if writer and args.backtest:
            text = as_csv(forecaster.backtest(table).set_index("origin"))
            write_csv(args.backtest, [text.encode()], args.overwrite)
    return 0


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    names = (*_RECIPE, "pretrained", "pretrained_windows", "adapter", "protocol", "seed", "backend")
    given = {name: getattr(args, name) for name in names}
    width = {} if args.d_model is None else {"d_model": args.d_model}
    return {k: v for k, v in given.items() if v is not None} | {"model_options": dict(args.option) | width}


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    with contextlib.suppress(ValueError):
        return name.replace("-", "_"), json.loads(value.lower().replace("none", "null"))
    raise argparse.ArgumentTypeError(
        f"{text!r} should be like dropout=0.2, residual=true or kernel_sizes=[3,7]"
    )
