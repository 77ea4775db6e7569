"""What PCR gains, and what it costs. Results are added to results/pcr.jsonl.

    python -m benchmarks.pcr galaxy --separation 1 --seeds 0 1 2 [--experts 8 --k 4] [--routings global]
    python -m benchmarks.pcr real DATA_DIR [--sets Weather ...]
    python -m benchmarks.pcr scale --channels 512 --steps 12000
    python -m benchmarks.pcr latency

The backbone is the least-squares DLinear of the training windows.
"""

import argparse
import resource
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.pcr.tasks import SETS, Task, batches, least_squares_dlinear, mse, record
from dpr import PCR, PatchTST
from dpr.bench.timing import median_seconds
from dpr.pcr import galaxy_dataset


def fit_and_test(pcr: PCR, task: Task, most: int | None, **options: Any) -> dict[str, Any]:
    frozen = mse(pcr, task.test, most)
    report = pcr.fit(batches(task.training, most), batches(task.validation, most), **options)
    validation = [each["validation_mse"] for each in report["rounds"]]
    return {
        **{name: pcr.options[name] for name in ("routing", "experts", "k")},
        **{name: report[name] for name in ("alpha", "best_round", "frozen_validation_mse")},
        "validation_mses": validation,
        "most_windows": most,
        "frozen_test_mse": frozen,
        "test_mse": mse(pcr, task.test, most),
    }


def galaxy_gaps(args: argparse.Namespace) -> None:
    exact = galaxy_dataset.exact_errors(args.separation)
    for seed in args.seeds:
        task = Task.galaxy(args.separation, seed=seed)
        backbone = least_squares_dlinear(task)
        for routing in args.routings:
            pcr = PCR(backbone, experts=args.experts, k=args.k, routing=routing)
            result = fit_and_test(pcr, task, args.windows, seed=seed)
            if args.separation:
                gain = result["frozen_test_mse"] - result["test_mse"]
                result["gap_closed"] = gain / (exact["shared_mse"] - exact["specific_mse"])
            record("galaxy", separation=args.separation, seed=seed, **result, **exact)


def real_sets(args: argparse.Namespace) -> None:
    for name in args.sets:
        task = Task.real(args.folder, name)
        result = fit_and_test(PCR(least_squares_dlinear(task)), task, args.windows)
        record("real", set=name, sizes=task.sizes, **result)


def scale(args: argparse.Namespace) -> None:
    def peak_mb() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # Linux counts in kB

    task = Task.galaxy(1, args.channels, args.steps)
    pcr = PCR(least_squares_dlinear(task))
    before, started = peak_mb(), time.perf_counter()
    report = pcr.fit(batches(task.training, args.windows), batches(task.validation, args.windows))
    record(
        "scale",
        channels=args.channels,
        steps=args.steps,
        most_windows=args.windows,
        seconds=time.perf_counter() - started,
        peak_mb_before_fit=before,
        peak_mb=peak_mb(),
        **{name: report[name] for name in ("frozen_validation_mse", "validation_mse")},
    )


@torch.no_grad()
def latency(_: argparse.Namespace) -> None:
    """PatchTST at the paper's size, untrained: the values of its weights do not change its time."""
    for windows, channels in ((1, 1), (1, 21), (32, 7)):
        backbone, x = PatchTST(96, 96, channels).eval(), torch.randn(windows, 96, channels)
        pcr, noise = PCR(backbone), [tuple(torch.randn(2, 128 // channels + 1, 96, channels))]
        pcr.fit(noise, noise, rounds=1, max_features=32)
        pcr.backbone = backbone  # copies lie differently in the caches
        calls = {"frozen": partial(backbone, x), "pcr": partial(pcr, x)}
        seconds = median_seconds(calls, torch.device("cpu"), 1.0)
        added = seconds["pcr"] / seconds["frozen"] - 1
        record("latency", windows=windows, channels=channels, seconds=seconds, added=added)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    add = {}
    for name, run in {"galaxy": galaxy_gaps, "real": real_sets, "scale": scale, "latency": latency}.items():
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        command.add_argument("--windows", type=int, help="use at most this many windows of each split")
        add[name] = command.add_argument
    add["galaxy"]("--separation", type=float, default=1.0)
    add["galaxy"]("--seeds", nargs="+", type=int, default=[0])
    add["galaxy"]("--experts", type=int, default=4)
    add["galaxy"]("--k", type=int, default=2)
    add["galaxy"]("--routings", nargs="+", default=["persistent"])
    add["real"]("folder", type=Path)
    add["real"]("--sets", nargs="+", choices=SETS, default=list(SETS))
    add["scale"]("--channels", type=int, default=512)
    add["scale"]("--steps", type=int, default=12_000)
    arguments = parser.parse_args()
    arguments.run(arguments)
