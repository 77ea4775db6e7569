"""Compare DPRNet training recipes on validation data. The test rows are dropped as soon as they are read.

    python benchmarks/recipe.py DATA_DIR [--sets ...] [--variants ...] [--seeds ...]

Runs on one thread, adds each run that is not there yet to results/recipe.jsonl, then prints every
variant's validation errors as a change from the base's, paired by seed.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from dpr import DPRNet
from dpr.common.seeding import seeded
from dpr.tables.splits import default_lookback, split_rows
from dpr.tables.table import as_table
from dpr.training import Recipe, train
from dpr.training.scoring import DPRWatch, score
from dpr.training.windows import Scaler, Windows

RESULTS = Path(__file__).parent / "results" / "recipe.jsonl"
HORIZONS = {"national_illness": 24, "COVID19": 7, "Sunspots": 12, "NABCPU": 24, "VIX": 96, "ETTh1": 96}

# The paper's block and initial values, narrow and without dropout. `Forecaster` uses "no-residual+dropout".
BASE_MODEL: dict[str, Any] = {"d_model": 64, "dropout": 0.0, "residual": True, "gamma": 0.0, "tau": 1.0}
BASE_RECIPE: dict[str, Any] = {"learning_rate": 1e-3, "averaging": 0.995, "patience": 3}
VARIANTS: dict[str, dict[str, Any]] = {
    "base": {},
    "no-residual": {"residual": False},
    "warm-start": {"gamma": 0.1, "tau": 2.0},
    "rate-4e-3": {"learning_rate": 4e-3},
    "width-128": {"d_model": 128},
    "dropout": {"dropout": 0.1},
    "no-dpr": {"use_dpr": False},
}


def run(folder: Path, name: str, variant: str, seed: int) -> dict[str, Any]:
    device, horizon = torch.device("cpu"), HORIZONS[name]
    values = as_table(folder / f"{name}.csv", as_they_stand=True).values
    lookback = default_lookback(len(values), horizon, "paper", name)
    split = split_rows(len(values), lookback, horizon, "paper", name)
    series = Scaler.fit(values[split.train]).standardise(values[: split.validation.stop], device)
    training, validation = (Windows(series[part], lookback, horizon) for part in split[:2])

    options = BASE_MODEL | BASE_RECIPE
    for change in variant.split("+"):
        options |= VARIANTS[change]
    recipe = Recipe(**{key: options.pop(key) for key in BASE_RECIPE})
    started = time.process_time()
    with seeded(seed, device):
        model = DPRNet(lookback, horizon, values.shape[1], **options)
        history = train(model, training, validation, recipe)
    seconds = time.process_time() - started
    with DPRWatch(model) as watch:
        scores = score(model, validation, 64)
    return {
        "set": name,
        "variant": variant,
        "seed": seed,
        **scores,
        **watch.summary(),
        "cpu_seconds": round(seconds, 1),
        "best_epoch": history.best_epoch,
        "mae_by_epoch": [round(epoch["validation_mae"], 4) for epoch in history.epochs],
    }


def finished() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


def report() -> None:
    runs = pd.DataFrame(finished()).set_index(["variant", "set", "seed"])
    for error in ("mae", "mse"):
        by_variant = runs[error].unstack("variant")
        change = 100 * (by_variant.div(by_variant["base"], axis="index") - 1)
        table = change.groupby("set").mean().T.drop("base")
        table["mean"] = table.mean(axis="columns", skipna=False)
        print(f"\nValidation {error.upper()}, % above the base's\n{table.round(2).to_string()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="holds ETTh1.csv and the others")
    parser.add_argument("--sets", nargs="*", choices=HORIZONS, default=list(HORIZONS))
    parser.add_argument("--variants", nargs="*", default=list(VARIANTS), help="names, or several joined by +")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0])
    args = parser.parse_args()
    torch.set_num_threads(1)
    done = {(record["set"], record["variant"], record["seed"]) for record in finished()}
    for key in itertools.product(args.sets, args.variants, args.seeds):
        if key not in done:
            record = run(args.folder, *key)
            with RESULTS.open("a") as file:
                print(json.dumps(record), file=file)
            print(f"{key}: MSE {record['mse']:.4f}, MAE {record['mae']:.4f}, {record['cpu_seconds']} s")
    report()
