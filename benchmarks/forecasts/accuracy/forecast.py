"""Forecast the deciles of a folder of tables by one method, and keep them in a subfolder.

This file imports only what its method needs, so it runs under another release, or beside statsforecast,
which needs an older pandas. Tables that are already forecast are skipped.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

LEVELS = [20, 40, 60, 80]
DECILES = [f"lo-{level}" for level in LEVELS[::-1]] + ["mean"] + [f"hi-{level}" for level in LEVELS]
CHRONOS = "amazon/chronos-2"

Series = list[np.ndarray]
Predict = Callable[[Series], np.ndarray]  # gives [series, horizon, deciles]


def fit_ours(case: dict[str, Any], series: Series, **options: Any) -> Predict:
    from dpr import Forecaster

    def table(series: Series) -> pd.DataFrame:
        columns = {
            f"s{number}": pd.Series(values, range(-len(values), 0)) for number, values in enumerate(series)
        }
        frame = pd.DataFrame(columns).sort_index()  # the series end together
        return frame.set_axis(times[: len(frame)])

    def predict(series: Series) -> np.ndarray:
        frame = forecaster.predict(table(series), level=LEVELS)
        suffixes = ["" if decile == "mean" else f"-{decile}" for decile in DECILES]
        return np.stack([frame[[name + suffix for suffix in suffixes]] for name in forecaster.columns])

    times = pd.date_range("1900-01-01", periods=max(map(len, case["series"])), freq=case["frequency"])
    forecaster = Forecaster(case["horizon"], **options).fit(table(series), progress=False)
    return predict


def fit_chronos(case: dict[str, Any], _: Series) -> Predict:
    from chronos import Chronos2Pipeline

    def predict(series: Series) -> np.ndarray:
        deciles, _ = pipeline.predict_quantiles(series, case["horizon"], [n / 10 for n in range(1, 10)])
        return np.concatenate(deciles)

    pipeline = Chronos2Pipeline.from_pretrained(CHRONOS, use_kernels=False)
    return predict


def fit_statsforecast(name: str, case: dict[str, Any], _: Series) -> Predict:
    from statsforecast import models  # type: ignore[import-not-found]

    def predict(series: Series) -> np.ndarray:
        model = getattr(models, name)(season_length=case["season"])
        forecasts = [model.forecast(values, case["horizon"], level=LEVELS) for values in series]
        return np.array([np.stack([each[decile] for decile in DECILES], -1) for each in forecasts])

    return predict


METHODS: dict[str, Callable[[dict[str, Any], Series], Predict]] = {
    "default": fit_ours,
    "pretrained": partial(fit_ours, pretrained=CHRONOS),
    "Chronos-2": fit_chronos,
    "AutoTheta": partial(fit_statsforecast, "AutoTheta"),
    "AutoETS": partial(fit_statsforecast, "AutoETS"),
}


def forecast(case: dict[str, Any], method: str) -> dict[str, Any]:
    """The deciles, [origins, series, horizon, 9], and the CPU time of fitting."""
    ends = range(-case["origins"] * case["horizon"], 0, case["horizon"])
    deciles, seconds = [], 0.0
    for table in [[values] for values in case["series"]] if case["singly"] else [case["series"]]:
        pasts = [[np.array(values[:end]) for values in table] for end in ends]
        started = time.process_time()
        predict = METHODS[method](case, pasts[0])
        seconds += time.process_time() - started
        deciles.append([predict(past) for past in pasts])
    return {"deciles": np.concatenate(deciles, 1), "fit_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--label", help="the subfolder's name, if not the method's")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    folder = args.tables / (args.label or args.method)
    folder.mkdir(exist_ok=True)
    for file in sorted(args.tables.glob("*.json")):
        if not (result := folder / f"{file.stem}.npz").exists():
            np.savez(result, **forecast(json.loads(file.read_text()), args.method))


if __name__ == "__main__":
    main()
