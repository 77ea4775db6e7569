"""Run the papers' experiments, and write their pages. benchmarks/results/papers/README.md has the details."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.datasets import SOURCES
from benchmarks.papers.catalogue import EXPERIMENTS
from benchmarks.papers.page import write_pages, write_report
from benchmarks.papers.plan import SEEDS, queue
from benchmarks.papers.results import FOLDER, Results
from benchmarks.papers.worker import work


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    folder = arguments.results / "full-size" if arguments.full_size else arguments.results
    done = Results(folder)
    if arguments.command == "report":
        if not done:
            print(f"There are no results in {folder}.", file=sys.stderr)
            return 1
        print("Wrote", write_pages(done) if folder.resolve() == FOLDER else write_report(done, folder))
        return 0
    chosen = [EXPERIMENTS[name] for name in arguments.experiments or EXPERIMENTS]
    runs = queue(chosen, whole_grid=arguments.command == "grid")
    sets, seeds = arguments.sets or SOURCES, arguments.seeds or SEEDS
    runs = {run: each for run, each in runs.items() if run.data in sets and run.seed in seeds}
    waiting = [run for run in runs if run not in done]
    print(f"{len(waiting):,} of {len(runs):,} runs are still to do.", flush=True)
    if arguments.list:
        print(*waiting, sep="\n")
        return 0
    if failed := work(
        runs, folder, arguments.data, download=arguments.download, full_size=arguments.full_size
    ):
        print(f"{len(failed):,} runs failed. The same command tries them again.", file=sys.stderr)
    return 1 if failed else 0


def _experiment(name: str) -> str:
    if name not in EXPERIMENTS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(EXPERIMENTS)}")
    return name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    standard = commands.add_parser("run", help="run the standard part, the most valuable runs first")
    grid = commands.add_parser("grid", help="run the paper's whole grid: all its data sets and horizons")
    report = commands.add_parser(
        "report", help="write the tables and figures; by default into the committed pages"
    )
    for command in (standard, grid):
        names = f"any of {', '.join(EXPERIMENTS)}; by default all"
        command.add_argument("experiments", nargs="*", type=_experiment, help=names)
        command.add_argument(
            "--data", type=Path, default=Path("runs/data"), help="the data's folder (%(default)s)"
        )
        command.add_argument("--download", action="store_true", help="download absent data sets into it")
        command.add_argument(
            "--sets", nargs="+", choices=SOURCES, metavar="NAME", help="only these data sets"
        )
        command.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, help="only these seeds")
        command.add_argument("--list", action="store_true", help="list the runs still to do, and do none")
    for command in (standard, grid, report):
        command.add_argument("--results", type=Path, default=FOLDER, help="the raw results' folder")
        command.add_argument(
            "--full-size",
            action="store_true",
            help="the papers' model sizes; results go to RESULTS/full-size",
        )
    return parser


if __name__ == "__main__":
    sys.exit(main())
