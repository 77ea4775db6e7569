"""Correct a finished run's frozen model with PCR: shared experts, and sparse weights for each column.

The result is a run like any other, for `dpr predict`.
"""

import argparse
import warnings
from pathlib import Path

from dpr.cli.save_run import save_run
from dpr.cli.table_flags import add_read_flags, read_keywords
from dpr.cli.terminal import note

_OPTIONS = ("experts", "rank", "k", "routing", "joint", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", type=Path, help="the folder of a run")
    add("file", metavar="FILE", type=Path, help="the table that the run was fitted on, or a longer one")
    add("--out", metavar="RUN2", type=Path, required=True, help="folder for the corrected run")
    add("--add-channels", action="store_true", help="keep RUN's experts, and solve for FILE's new columns")
    add("--overwrite", action="store_true", help="replace a run that is already in RUN2")
    add("--no-plots", action="store_true", help="leave no pictures in RUN2")
    add("--pretrained", metavar="NAME", help="RUN's pretrained model, if it has moved or is not here yet")
    add("--device", help="cpu, cuda or cuda:N (a GPU where there is one)")

    add = parser.add_argument_group("the experts").add_argument
    add("--experts", metavar="E", type=int, help="how many there are (4)")
    add("--rank", metavar="R", type=int, help="the rank of each (16)")
    add("--k", metavar="K", type=int, help="the most that one column uses (2)")
    add(
        "--routing",
        metavar="NAME",
        help="persistent (default), global, random, input, identity-input, grouped",
    )
    add("--joint", action="store_true", default=None, help="go on to train the model too, with the experts")
    add("--seed", metavar="S", type=int, help="the random seed (the run's)")
    add_read_flags(parser)


def run(args: argparse.Namespace) -> int:
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    if args.add_channels and options:
        raise ValueError(f"--add-channels keeps the run's experts, so it takes no --{next(iter(options))}")
    from dpr.forecaster import Forecaster, summary
    from dpr.forecaster.run_writer import lock_run_folder
    from dpr.tables.notes import TableWarning

    frozen = Forecaster.load(args.run, pretrained=args.pretrained, device=args.device)
    with lock_run_folder(args.out, args.overwrite) as writer:
        with warnings.catch_warnings(action="ignore", category=TableWarning):  # every note is printed
            table = frozen.read(args.file, new_columns=args.add_channels, **read_keywords(args))
        corrected = frozen.add_channels(table) if args.add_channels else frozen.fit_pcr(table, **options)
        for line in summary.what_was_read(corrected.metrics["data"], corrected.columns):
            note(line)
        save_run(corrected, writer, None if args.no_plots else corrected.read(table))
    return 0
