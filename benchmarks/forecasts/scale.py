"""Time and peak memory of the commands, and of a Forecaster's calls, on small, long and wide tables.

A command runs cold, in a process of its own. A table is noisy cycles with 1% of the values missing, and a
fit is one epoch of 96 -> 48 rows. One line of JSON is printed for each case. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

Cost = dict[str, float]

GALAXY = "-m dpr galaxy --separation 0.5 --out galaxy.csv"
FILELESS = {
    "imports": "-c __import__('torch');__import__('pandas')",
    "demo": "-m dpr demo",
    "galaxy-small": f"{GALAXY} --steps 700 --channels 4",
    "galaxy-default": GALAXY,
    "galaxy-long": f"{GALAXY} --steps 5000000 --channels 4",
    "galaxy-wide": f"{GALAXY} --steps 1000 --channels 20000",
}
TABLES = ("dprnet:700x4", "dprnet:40000x4", "dprnet:400x1200", "dlinear:200000x5", "dlinear:800x4000")
COMMANDS = {
    "fit": "-m dpr fit table.csv --lookback 96 --horizon 48 --model {} --epochs 1 --out run",
    "predict": "-m dpr predict run table.csv --level 80",
    "pcr": "-m dpr pcr run table.csv --out corrected",
}


def cold(arguments: str, folder: Path) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        command = [sys.executable, *arguments.split()]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)  # unlike getrusage, this child's peak alone
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    return {"seconds": round(seconds, 2), "peak_mb": round(usage.ru_maxrss / 1024)}


def warm(call: Callable[[], object]) -> Cost:
    """The median of as many calls as start within half a second."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    times: list[float] = []
    while sum(times) < 0.5:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"ms": round(1000 * statistics.median(times), 1), "peak_mb": round(int(peak) / 1024)}


def write_table(folder: Path, rows: int, channels: int) -> None:
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(1)
    values = np.sin(2 * np.pi * np.arange(rows)[:, None] / 24 + rng.uniform(0, 6, channels))
    values += 0.3 * rng.normal(size=values.shape)
    values[rng.random(values.shape) < 0.01] = np.nan
    times = pd.date_range("2000-01-01", periods=rows, freq="h", name="date")
    pd.DataFrame(values.round(3), times).add_prefix("c").to_csv(folder / "table.csv")


def time_calls(folder: Path) -> dict[str, Cost]:
    from dpr import Forecaster, read_table

    warnings.simplefilter("ignore")  # of the missing values
    forecaster, frame = Forecaster.load(folder / "run"), read_table(folder / "table.csv")
    return {
        "load": warm(lambda: Forecaster.load(folder / "run")),
        "save": warm(lambda: forecaster.save(folder / "copy", overwrite=True)),
        "predict": warm(lambda: forecaster.predict(frame, level=80)),
        "evaluate": warm(lambda: forecaster.evaluate(frame)),
    }


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Call it in another process. A child's peak is at least its parent's, so this one must stay small."""
    with multiprocessing.Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(case: str, folder: Path) -> dict[str, Any]:
    if case in FILELESS:
        return cold(FILELESS[case], folder)
    model, _, size = case.partition(":")
    apart(write_table, folder, *map(int, size.split("x")))
    commands = {name: cold(arguments.format(model), folder) for name, arguments in COMMANDS.items()}
    return {"commands": commands, "calls": apart(time_calls, folder)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = f"MODEL:ROWSxCHANNELS, or one of {', '.join(FILELESS)}"
    parser.add_argument("cases", nargs="*", default=[*FILELESS, *TABLES], help=kinds)
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({"case": case} | measure(case, Path(scratch))), flush=True)
