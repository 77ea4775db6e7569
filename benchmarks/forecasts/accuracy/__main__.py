"""Score the forecasts that `forecast.py` kept: a JSON line for each table and method, then each method."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


def score(case: dict[str, Any], deciles: np.ndarray) -> dict[str, float]:
    """Both errors are divided by that of the seasonal naive forecast in each series' past."""
    horizon, season, shares = case["horizon"], case["season"], np.arange(1, 10) / 10
    ends = range(-case["origins"] * horizon, 0, horizon)
    actual = np.array([[values[end:][:horizon] for values in case["series"]] for end in ends])
    pasts = [[np.array(values[:end]) for values in case["series"]] for end in ends]
    naive = np.array([[np.abs(past[season:] - past[:-season]).mean() for past in row] for row in pasts])
    errors = (actual[..., None] - deciles) / naive[..., None, None]
    return {
        "mase": np.abs(errors[..., 4]).mean(),
        "quantile_loss": 2 * np.maximum(shares * errors, (shares - 1) * errors).mean(),
        "coverage_80": 100 * ((errors[..., 0] >= 0) & (errors[..., -1] <= 0)).mean(),
    }


def overall(rows: pd.DataFrame, rival: str) -> pd.DataFrame:
    """Each method's geometric mean ratios to the `rival`'s figures, and the range of its coverage."""
    figures = rows.set_index(["method", "table"])[["mase", "quantile_loss"]]
    ratios = figures.div(figures.loc[rival], level="table")
    means = (
        ratios.apply(np.log).groupby("method").mean(skipna=False).apply(np.exp).add_suffix(f"_over_{rival}")
    )
    coverage = rows.groupby("method")["coverage_80"].agg(["min", "mean", "max"]).add_prefix("coverage_80_")
    totals = rows.groupby("method").agg(tables=("table", "size"), fit_seconds=("fit_seconds", "sum"))
    return pd.concat([totals, means, coverage], axis="columns").reset_index()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--rival", default="AutoTheta", help="the method that the others are divided by")
    args = parser.parse_args()
    results = []
    for file in sorted(args.tables.glob("*.json")):
        case = json.loads(file.read_text())
        for result in sorted(args.tables.glob(f"*/{file.stem}.npz")):
            with np.load(result) as saved:
                scores = score(case, saved["deciles"]) | {"fit_seconds": float(saved["fit_seconds"])}
            results.append({"table": case["name"], "method": result.parent.name} | scores)
    rows = pd.DataFrame(results)
    for part in (rows, overall(rows, args.rival)):
        print(part.to_json(orient="records", lines=True, double_precision=4), end="")


if __name__ == "__main__":
    main()
