"""The CPU time of a whole, cold `dpr fit` with the default mixture, and with DPRNet alone."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

# The series, rows, frequency, season and horizon.
CASES = ((1, 144, "MS", 12, 12), (1, 3000, "h", 24, 24), (50, 400, "D", 7, 14), (5000, 72, "MS", 12, 12))


def write_table(file: Path, series: int, rows: int, frequency: str, season: int) -> None:
    rng = np.random.default_rng(0)
    cycles = np.sin(2 * np.pi * np.arange(rows)[:, None] / season + rng.uniform(0, 6, series))
    steps, noise = rng.normal(size=(2, rows, series))
    times = pd.date_range("2000-01-01", periods=rows, freq=frequency, name="date")
    pd.DataFrame(100 + 10 * cycles + steps.cumsum(0) + 3 * noise, times).add_prefix("s").round(2).to_csv(file)


def cpu_seconds(arguments: list[str], folder: str, source: Path | None) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, path = used(), {"PYTHONPATH": str(source.resolve())} if source else {}
    command = [sys.executable, "-m", "dpr", "fit", "table.csv", "--out=run", "--overwrite", *arguments]
    subprocess.run(command, cwd=folder, env=os.environ | path, capture_output=True, check=True)
    return round(used() - before, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a built checkout to run DPRNet from, if not this one")
    args = parser.parse_args()
    for series, rows, frequency, season, horizon in CASES:
        with tempfile.TemporaryDirectory() as folder:
            write_table(Path(folder, "table.csv"), series, rows, frequency, season)
            dprnet = cpu_seconds([f"--horizon={horizon}", "--model=dprnet"], folder, args.baseline)
            auto = cpu_seconds([f"--horizon={horizon}"], folder, None)
        case = {"series": series, "rows": rows, "frequency": frequency, "horizon": horizon}
        seconds = {"dprnet": dprnet, "auto": auto}
        print(json.dumps(case | {"cpu_seconds": seconds, "ratio": round(auto / dprnet, 2)}), flush=True)


if __name__ == "__main__":
    main()
