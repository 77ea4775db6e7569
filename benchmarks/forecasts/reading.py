"""Time and peak memory of reading a CSV file, beside `pandas.read_csv` with each of its engines.

    python -m benchmarks.forecasts.reading FOLDER > benchmarks/results/reading.jsonl

The files, 0.5 GB in all, are written to FOLDER unless they are there. pandas is told the separator, the
marks and the encoding; it checks nothing, and its default engine leaves dates as text.
"""

import argparse
import json
import multiprocessing
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dpr.tables.table import as_table

EUROPEAN = {"sep": ";", "decimal": ",", "encoding": "cp1252"}


class File(NamedTuple):
    times: int
    columns: int
    series: int = 1
    dialect: dict[str, Any] = {}  # noqa: RUF012


FILES = {
    "small": File(17_420, 7),
    "narrow": File(1_800_000, 4),
    "wide": File(2250, 5000),
    "long": File(2880, 1, series=1000),
    "european": File(1_030_000, 9, dialect=EUROPEAN),
    "european-thousands": File(200_000, 9, dialect=EUROPEAN | {"thousands": "."}),
}


def write(path: Path, file: File) -> None:
    generator = np.random.default_rng(0)
    seconds = np.tile(946_684_800 + 60 * np.arange(file.times), file.series)
    columns = {"date": pa.array(seconds, pa.timestamp("s"))}
    if file.series > 1:
        columns["id"] = pa.array([f"s{n:04}" for n in range(file.series)]).take(
            np.arange(file.series).repeat(file.times)
        )
    if file.dialect:
        columns["date"] = pc.strftime(columns["date"], "%d.%m.%Y %H:%M")
    for number in range(file.columns):
        mean = 5000 if "thousands" in file.dialect else 500
        cells = pa.array(generator.normal(mean, 200, len(seconds)).round(4))
        if file.dialect:
            cells = pc.replace_substring(cells.cast(pa.string()), ".", ",")
        if "thousands" in file.dialect:
            cells = pc.utf8_replace_slice(cells, 1, 1, ".")
        columns[f"Fühler {number} °C" if file.dialect else f"c{number}"] = cells
    separator = file.dialect.get("sep", ",")
    with path.open("wb") as stream:
        stream.write(f"{separator.join(columns)}\n".encode(file.dialect.get("encoding", "ascii")))
        options = csv.WriteOptions(include_header=False, delimiter=separator, quoting_style="none")
        csv.write_csv(pa.table(columns), stream, options)


def measure(read: Callable[[], Any], repeats: int) -> dict[str, float]:
    """The best time, and how far the peak of resident memory rose. Needs a process of its own."""
    before, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for _ in range(repeats):
        start = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - start)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"seconds": round(min(seconds), 4), "peak_mb": round(kilobytes * 1024 / 1e6)}


def alone(function: Callable[..., Any], *args: object) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, args)


def prepared(folder: Path, name: str) -> Path:
    if not (path := folder / f"{name}.csv").exists():
        alone(write, path, FILES[name])
    with path.open("rb") as file:
        while file.read(1 << 20):  # into the page cache
            pass
    return path


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where the files are, or are to be written")
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.files:
        path = prepared(args.folder, name)
        dialect, size = FILES[name].dialect, path.stat().st_size
        readers = {"dpr": partial(as_table, path), "pandas": partial(pd.read_csv, path, **dialect)}
        if "thousands" not in dialect:  # that engine has no such option
            readers["pandas_pyarrow"] = partial(pd.read_csv, path, engine="pyarrow", **dialect)
        results = {key: alone(measure, read, 9 if size < 1e7 else 1) for key, read in readers.items()}
        print(json.dumps({"file": name, "megabytes": round(size / 1e6, 1), **results}), flush=True)


if __name__ == "__main__":
    main()
