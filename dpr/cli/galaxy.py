"""Write GalaxyTS, a synthetic benchmark on which the gain from treating channels apart is known.

Prints JSON with the least MSE that one linear map for all channels can reach (shared_mse), and the least
with a map for each channel (specific_mse). The file has a column a channel, and no times.
"""

import argparse
import json
from pathlib import Path

from dpr.cli.terminal import emit, note
from dpr.common import atomic_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--separation", metavar="S", type=float, required=True, help="from 0 (channels alike) to 1")
    add("--out", metavar="FILE", type=Path, required=True, help="the CSV file; gzipped if it ends in .gz")
    add("--channels", metavar="C", type=int, default=512, help="columns (512)")
    add("--steps", metavar="T", type=int, default=12_000, help="rows (12000)")
    add("--seed", metavar="N", type=int, default=0, help="the random seed (0)")
    add("--lookback", metavar="L", type=int, default=96, help="the look-back that the MSEs are for (96)")
    add("--horizon", metavar="H", type=int, default=96, help="the horizon that the MSEs are for (96)")
    add("--overwrite", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> int:
    from dpr.pcr import galaxy_dataset

    out: Path = args.out
    atomic_files.check_csv(out, "the series", args.overwrite)
    errors = galaxy_dataset.exact_errors(args.separation, args.channels, args.lookback, args.horizon)
    series = galaxy_dataset.generate(args.separation, args.channels, args.steps, args.seed)
    atomic_files.write_csv(out, galaxy_dataset.as_csv(series), args.overwrite)

    note(f"Wrote {args.steps:,} rows of {args.channels:,} channels to {out}")
    settings = ("separation", "channels", "steps", "seed", "lookback", "horizon")
    csv_is_on_stdout = atomic_files.descriptor_of(out) == 1
    show = note if csv_is_on_stdout else emit
    show(json.dumps(errors | {name: getattr(args, name) for name in settings}))
    return 0
