"""The time and peak memory of whole commands from a cold start, on made-up daily sales.

Options that this script does not know, such as `--pretrained amazon/chronos-2`, go to `dpr fit`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

COMMANDS = {
    "fit": "fit table.csv --horizon 14 --out run",
    "predict": "predict run table.csv --level 80",
    "pcr": "pcr run table.csv --out corrected",
}


def write_table(path: Path, rows: int, series: int) -> None:
    """Counts with a weekly cycle, around a level that wanders."""
    rng = np.random.default_rng(0)
    cycle = 1 + 0.3 * np.sin(2 * np.pi * np.arange(rows)[:, None] / 7 + rng.uniform(0, 2 * np.pi, series))
    level = rng.uniform(20, 200, series) * np.exp(rng.normal(0, 0.01, (rows, series)).cumsum(0))
    days = pd.date_range("2000-01-01", periods=rows, name="day")
    pd.DataFrame(rng.poisson(level * cycle), days).add_prefix("item ").to_csv(path)


def measure(arguments: list[str], folder: str) -> dict[str, float]:
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        command = [sys.executable, "-m", "dpr", *arguments]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)  # unlike getrusage, this child's peak alone
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss / 1024),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--sizes", nargs="+", default=["400x1", "400x100"], help="ROWSxSERIES")
    parser.add_argument("--commands", nargs="+", default=list(COMMANDS), choices=COMMANDS)
    args, fit_options = parser.parse_known_args()
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_table(Path(folder, "table.csv"), *map(int, size.split("x")))
            costs = {
                name: measure(COMMANDS[name].split() + (fit_options if name == "fit" else []), folder)
                for name in args.commands
            }
        print(json.dumps({"size": size, "fit_options": fit_options, **costs}), flush=True)


if __name__ == "__main__":
    main()
