"""Print the tables that docs/pcr.md draws on: `python -m benchmarks.pcr.pretrained.report`."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.pcr.pretrained.backbones import BACKBONES

RESULTS = Path(__file__).parents[2] / "results" / "pretrained.jsonl"
METHODS = {"zero_shot": "Zero-shot", "pcr": "PCR", "dpr": "DPR", "head": "Head", "lora": "LoRA"}

Results = dict[tuple[str, str, str], dict[str, Any]]


def read_results() -> Results:
    """By model, data set and method, oldest first."""
    results = map(json.loads, RESULTS.read_text().splitlines() if RESULTS.exists() else [])
    return {(result["model"], result["set"], result["method"]): result for result in results}


def mean_ratio(errors: Sequence[float], baseline: Sequence[float]) -> float:
    """Each series counts equally, whatever its units."""
    return float(np.divide(errors, baseline).mean())


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def tables(results: Results, model: str) -> str:
    """Test errors as ratios to those of the zero-shot model at its default context."""

    def ratios(method: str, error: str) -> dict[str, float]:
        baseline = model.removesuffix("-256")
        return {
            name: mean_ratio(result["test"][error], results[baseline, name, "zero_shot"]["test"][error])
            for (its_model, name, its_method), result in results.items()
            if (its_model, its_method) == (model, method)
        }

    def summary(method: str) -> list[str]:
        own = [results[model, name, method] for name in mse[method]]
        cells = [METHODS[method], str(len(own))]
        for values in (mse[method].values(), ratios(method, "loss").values()):
            cells += [f"{of(values):.3f}" for of in (statistics.median, statistics.geometric_mean, max)]
        for cost, factor in {"seconds": 1, "bytes": 1e-3, "seconds_per_row": 1e3}.items():
            cells.append(f"{factor * statistics.median(each.get(cost, 0) for each in own):,.1f}")
        return cells

    mse = {method: found for method in METHODS if (found := ratios(method, "mse"))}
    columns = [f"{error}, {of}" for error in ("MSE", "Loss") for of in ("median", "geometric mean", "worst")]
    summaries = table(["Method", "Sets", *columns, "Fit, s", "Saved, kB", "ms a row"], map(summary, mse))
    by_set = [
        [name, *(f"{each[name]:.3f}" if name in each else "" for each in mse.values())]
        for name in mse.get("zero_shot", ())
    ]
    return "\n\n".join([model, summaries, table(["Test MSE", *(METHODS[method] for method in mse)], by_set)])


if __name__ == "__main__":
    print("\n\n".join(tables(read_results(), model) for model in BACKBONES))
