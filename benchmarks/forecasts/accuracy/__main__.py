"""Fit the default forecaster on the tables that `rivals.py` wrote, and score it beside the rivals.

One line of JSON is printed for each table, then one each for those tuned on, the others, and all.
"""

import argparse
import json
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dpr import Forecaster

RIVALS = ("AutoETS", "AutoTheta")


def long_table(series: list[list[float]], frequency: str, held_back: int) -> pd.DataFrame:
    """The series end together, and lack their last `held_back` values."""
    times = pd.date_range(end="2020-01-01", periods=max(map(len, series)), freq=frequency)
    frames = [
        pd.DataFrame({"unique_id": f"s{number:04}", "ds": times[-len(values) :], "y": values})[:-held_back]
        for number, values in enumerate(series)
    ]
    return pd.concat(frames, ignore_index=True)


def forecasts(case: dict[str, Any], series: list[list[float]], model: str) -> Iterator[np.ndarray]:
    """From each origin, the forecast and its 80% bounds, [series, horizon, 3]."""
    horizon, forecaster = case["horizon"], None
    for left in range(case["origins"], 0, -1):
        table = long_table(series, case["frequency"], left * horizon)
        forecaster = forecaster or Forecaster(horizon, model=model).fit(table, progress=False)
        yield forecaster.predict(table, level=80).iloc[:, -3:].to_numpy().reshape(len(series), horizon, 3)


def score(case: dict[str, Any], model: str) -> dict[str, Any]:
    started, horizon, season = time.process_time(), case["horizon"], case["season"]
    tables = [[values] for values in case["series"]] if case["singly"] else [case["series"]]
    ours = np.concatenate([list(forecasts(case, series, model)) for series in tables], 1)
    ends = range(-case["origins"] * horizon, 0, horizon)
    actual = np.array([[values[end:][:horizon] for values in case["series"]] for end in ends])
    pasts = [[np.array(values[:end]) for values in case["series"]] for end in ends]
    naive = np.array([[np.abs(past[season:] - past[:-season]).mean() for past in row] for row in pasts])
    points = {model: ours[..., 0]} | case["rivals"]
    mase = {name: (np.abs(actual - point).mean(-1) / naive).mean() for name, point in points.items()}
    return {
        "table": case["name"],
        "tuned_on": case["tuned_on"],
        "series": len(case["series"]),
        "horizon": horizon,
        "origins": case["origins"],
        "mase": {name: round(value, 4) for name, value in mase.items()},
        "over_theta": round(mase[model] / mase["AutoTheta"], 4),
        "over_best": round(mase[model] / min(mase[name] for name in RIVALS), 4),
        "not_forecast": int(np.isnan(ours).any((0, 2, 3)).sum()),
        "coverage_80": round(100 * ((ours[..., 1] <= actual) & (actual <= ours[..., 2])).mean(), 1),
        "cpu_seconds": round(time.process_time() - started, 1),
    }


def overall(name: str, rows: pd.DataFrame) -> dict[str, Any]:
    return {
        "tables": f"{len(rows)} {name}",
        "over_theta": round(np.exp(np.log(rows["over_theta"]).mean()), 3),
        "worst_over_best": round(rows["over_best"].max(), 3),
        "not_forecast": int(rows["not_forecast"].sum()),
        "coverage_80": round(rows["coverage_80"].mean(), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="the folder that rivals.py wrote")
    parser.add_argument("--model", default="auto")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    results = []
    for file in sorted(args.tables.glob("*.json")):
        results.append(score(json.loads(file.read_text()), args.model))
        print(json.dumps(results[-1]), flush=True)
    rows = pd.DataFrame(results)
    for name, chosen in (
        ("tuned on", rows[rows["tuned_on"]]),
        ("held out", rows[~rows["tuned_on"]]),
        ("in all", rows),
    ):
        print(json.dumps(overall(name, chosen)))


if __name__ == "__main__":
    main()
