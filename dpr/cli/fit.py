"""Train a forecaster on a CSV file, and score it on the file's last rows.

The file has a header, one row a time step (oldest first), one column a series, and no missing values.
"""

import argparse
from pathlib import Path

from dpr.cli import note
from dpr.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="a CSV file, which may be gzipped")
    add("--horizon", metavar="H", type=int, required=True, help="rows to forecast")
    add("--out", metavar="RUN", type=Path, required=True, help="folder for the model and metrics.json")
    add("--lookback", metavar="L", type=int, help="rows a forecast is made from (96; fewer in a short file)")
    add("--model", metavar="NAME", default="dprnet", help="the model (dprnet)")
    add("--d-model", metavar="D", type=int, help="the model's width (64; the paper's is 256)")
    add("--protocol", choices=("paper", "tslib"), help="split a benchmark as these do (otherwise 7:1:2)")
    add("--epochs", metavar="N", type=int, help="the most passes over the data; training may stop sooner")
    add("--seed", metavar="S", type=int, default=0, help="the random seed (0)")
    add("--device", help="cpu, cuda or cuda:N (a GPU where there is one)")
    add("--backend", default="auto", help="DPR's back end: auto, reference, cpu, triton or cuda")
    add("--overwrite", action="store_true", help="replace a run that is already in RUN")


def run(args: argparse.Namespace) -> int:
    from dpr.data.files import read_csv
    from dpr.data.table import listed
    from dpr.forecaster import Forecaster
    from dpr.runs import check_destination

    forecaster = Forecaster(
        args.horizon,
        args.lookback,
        args.model,
        model_options={} if args.d_model is None else {"d_model": args.d_model},
        protocol=args.protocol,
        seed=args.seed,
        device=args.device,
        backend=args.backend,
        epochs=args.epochs,
    )
    check_destination(args.out, args.overwrite)
    frame = read_csv(args.file)
    forecaster.fit(frame, name=args.file.name)
    forecaster.save(args.out, overwrite=args.overwrite)

    metrics, columns = forecaster.metrics, forecaster.columns
    note(f"Read {len(frame):,} rows, and fitted on {listed(columns)}")
    note(
        f"{args.model}, {forecaster.lookback} -> {args.horizon} rows, {metrics['parameters']:,} parameters; "
        f"kept epoch {metrics['best_epoch']} of {len(metrics['epochs'])}, {metrics['seconds']:.0f} s"
    )
    if metrics["backend"]:
        note(f"DPR ran on back end {metrics['backend']}; mean |gamma*m| is {metrics['mean_modulation']:.3g}")
    for part in ("validation", "test"):
        scores = metrics[part]
        errors = f"MSE {scores['mse']:.4f}  MAE {scores['mae']:.4f}"
        print(f"{part:<10}  {errors}  over {scores['windows']:,} windows, in standardised units")
    print(f"Saved in {printable(args.out)}")
    return 0
