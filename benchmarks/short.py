"""Compare the defaults for short tables with those for long ones, without any table's test rows.

    python -m benchmarks.short DATA_DIR > benchmarks/results/short.json

Each table loses its test rows, and what is left is split again. A figure is the MAE on the last of those
parts, over seasonal naive's.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from statsmodels.datasets import co2, elec_equip, elnino, macrodata, sunspots

from dpr import Forecaster, read_table
from dpr.tables.splits import split_rows


def tables(folder: Path) -> Iterator[tuple[str, pd.DataFrame, int]]:
    """Each table's name, rows and horizon."""
    sea = elnino.load_pandas().data.iloc[:15, 1:].to_numpy().ravel()
    yield "airline", read_table(folder / "wild/airline-passengers.csv"), 12
    yield "US economy", macrodata.load_pandas().data[["realgdp", "realcons", "cpi", "unemp", "m1"]], 8
    yield "CO2", co2.load_pandas().data.resample("MS").mean().iloc[:240], 12
    yield "yearly sunspots", sunspots.load_pandas().data[["SUNACTIVITY"]], 10
    yield "electrical equipment", elec_equip.load_pandas().data, 12
    yield "El Nino", pd.DataFrame({"sea": sea}), 6
    yield "ETTh1", read_table(folder / "ETTh1.csv").iloc[:400], 24
    yield "COVID19", read_table(folder / "COVID19.csv").iloc[300:480], 7
    yield "traffic", read_table(folder / "many_channel/traffic_17544x20.txt.gz").iloc[:500, :2], 24


def compare(table: pd.DataFrame, horizon: int, seeds: int) -> dict[str, float]:
    seen = table.iloc[: split_rows(len(table), 1, horizon, None, None).validation.stop]
    longest = min(96, (len(seen) - 3 * horizon) // 3)

    def error(lookback: int | None, rate: float | None) -> float:
        fits = (
            Forecaster(horizon, lookback, "dprnet", seed=seed, learning_rate=rate) for seed in range(seeds)
        )
        metrics = [forecaster.fit(seen, progress=False).metrics for forecaster in fits]
        return statistics.mean(m["test"]["mae"] / m["baselines"]["seasonal_naive"]["mae"] for m in metrics)

    return {
        "defaults": error(None, None),
        "rate 1e-3": error(None, 1e-3),
        "long look-back": error(longest, None),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="holds ETTh1.csv and the others")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    rows = {name: compare(table, horizon, args.seeds) for name, table, horizon in tables(args.folder)}
    means = {key: statistics.geometric_mean(row[key] for row in rows.values()) for key in rows["airline"]}
    print(json.dumps(rows | {"geometric mean": means}, indent=1))
