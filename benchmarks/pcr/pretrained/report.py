"""Print the tables that docs/pcr.md draws on: `python -m benchmarks.pcr.pretrained.report`."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.pcr.pretrained.backbones import BACKBONES

RESULTS = Path(__file__).parents[2] / "results" / "pretrained.jsonl"
METHODS = {"zero_shot": "Zero-shot", "pcr": "PCR", "dpr": "DPR", "head": "Head", "lora": "LoRA"}

Results = dict[tuple[str, str, str], dict[str, Any]]


def read_results() -> Results:
    """By model, data set and method, oldest first."""
    results = map(json.loads, RESULTS.read_text().splitlines() if RESULTS.exists() else [])
    return {(result["model"], result["set"], result["method"]): result for result in results}


def paired(ratios: Sequence[float]) -> str:
    """The geometric mean of one ratio a data set, and Student's 95% interval for it."""
    logs = np.log(ratios)
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    mean, low, high = np.exp(logs.mean() + np.array([0, -margin, margin]))
    return f"{mean:.3f} ({low:.3f} to {high:.3f})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def tables(results: Results, model: str) -> str:
    """Over the data sets that every method has."""
    names = dict.fromkeys(name for _, name, _ in results)
    sets = [name for name in names if all((model, name, method) in results for method in METHODS)]
    adapted = list(METHODS)[1:]
    errors = {"mse": "MSE", "mae": "MAE"} | ({"loss": "Quantile loss"} if "chronos" in model else {})

    def ratio(name: str, method: str, error: str = "mse", base: str = "zero_shot") -> float:
        return results[model, name, method]["test"][error] / results[model, name, base]["test"][error]

    def summary(method: str) -> list[str]:
        seconds, size = (
            statistics.median(results[model, name, method][cost] for name in sets)
            for cost in ("seconds", "bytes")
        )
        ratios = [paired([ratio(name, method, error) for name in sets]) for error in errors]
        return [METHODS[method], *ratios, f"{seconds:.0f}", f"{size / 1000:,.0f}"]

    def by_set(name: str) -> list[str]:
        zero_shot = results[model, name, "zero_shot"]["test"]["mse"]
        return [name, f"{zero_shot:.4f}", *(f"{ratio(name, method) - 1:+.1%}" for method in adapted)]

    return "\n\n".join(
        [
            model,
            table(["Method", *errors.values(), "Fit, s", "Saved, kB"], map(summary, adapted)),
            table(["Test MSE", *METHODS.values()], map(by_set, sets)),
            f"PCR's MSE over LoRA's: {paired([ratio(name, 'pcr', base='lora') for name in sets])}",
        ]
    )


if __name__ == "__main__":
    print("\n\n".join(tables(read_results(), model) for model in BACKBONES))
