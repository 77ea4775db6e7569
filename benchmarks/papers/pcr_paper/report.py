"""The PCR paper's tables and figures in benchmarks/results/papers/README.md."""

from collections.abc import Callable

from matplotlib.figure import Figure

from benchmarks.datasets import GALAXIES, SOURCES
from benchmarks.papers.figures import claims_figure
from benchmarks.papers.pcr_paper.claims import backbone_claims, galaxy_claims, judged_cells
from benchmarks.papers.pcr_paper.experiments import GALAXY, LATENCY, PCR, TIMED, VARIANTS
from benchmarks.papers.pcr_paper.training import LOOKBACK
from benchmarks.papers.results import Results
from benchmarks.papers.tables import cells, change, claims_table, group, markdown, mean, spread
from benchmarks.papers.verdicts import Claim
from dpr.pcr.galaxy_dataset import exact_errors


def claims(results: Results) -> list[Claim]:
    each = (backbone_claims(name, judged_cells(results, name, cells(PCR))) for name in VARIANTS)
    return [*(claim for some in each for claim in some), *galaxy_claims()]


def _claims(results: Results) -> str:
    lines = []
    for name, variants in VARIANTS.items():
        judged = judged_cells(results, name, cells(PCR))
        done = all(results.over_seeds(each.on(*cell)) for each in variants.values() for cell in judged)
        named = ", ".join(f"{data}-{horizon}" for data, horizon in judged) if done else "nothing yet"
        lines.append(f"- {name} is judged on {named}.")
    return "\n".join([*lines, "", claims_table(results, claims(results))])


def _changes(results: Results) -> str:
    rows = []
    for name, variants in VARIANTS.items():
        for data, horizon in cells(PCR):
            frozen, *others = (variant.on(data, horizon) for variant in variants.values())
            if results.over_seeds(frozen):
                changes = (change(results, run, frozen) for run in others)
                rows.append([f"{name}, {data}-{horizon}", spread(results, frozen), *changes])
    return markdown(["On", *VARIANTS["DLinear"]], rows)


def _details(results: Results) -> str:
    rows = []
    for name, variants in VARIANTS.items():
        for data, horizon in cells(PCR):
            runs = {label: variant.on(data, horizon) for label, variant in variants.items()}
            for run, start in group(results, f"{name}, {data}-{horizon}", runs).items():
                rows.append([
                    *start, spread(results, run, form=".4f"), spread(results, run, "test_mae", ".4f"),
                    mean(results, run, "alpha", ".2f"), mean(results, run, "parameters"),
                    mean(results, run, "cpu_seconds"),
                ])  # fmt: skip
    return markdown(["On", "Variant", "Seeds", "MSE", "MAE", "alpha", "Parameters", "Fit, s"], rows)


def _latency(results: Results) -> str:
    rows = []
    for name, variants in TIMED.items():
        for data, horizon in cells(LATENCY):
            runs = [variant.on(data, horizon) for variant in variants.values()]
            if results.over_seeds(runs[0], "latency_ms"):
                times = (spread(results, run, "latency_ms", ".2f") for run in runs)
                rows.append([f"{name}, {data}-{horizon}", mean(results, runs[0], "threads"), *times])
    return markdown(["Milliseconds", "Threads", *TIMED["DLinear"]], rows)


def _galaxy(results: Results) -> str:
    exact = [
        exact_errors(separation, SOURCES[data].channels, LOOKBACK, SOURCES[data].horizons[0])
        for data, separation in GALAXIES.items()
    ]
    rows = [
        ["Exact, one map for all", *(f"{errors['shared_mse']:.3f}" for errors in exact)],
        *([label, *(spread(results, each.on(data)) for data in GALAXIES)] for label, each in GALAXY.items()),
        ["Exact, a map each", *(f"{errors['specific_mse']:.3f}" for errors in exact)],
    ]
    return markdown(["Test MSE", *(f"s = {separation}" for separation in GALAXIES.values())], rows)


BLOCKS: dict[str, Callable[[Results], str]] = {
    "pcr-claims": _claims,
    "pcr-changes": _changes,
    "pcr-details": _details,
    "latency": _latency,
    "galaxy": _galaxy,
}
FIGURES: dict[str, Callable[[Results], Figure]] = {
    "pcr-claims": lambda results: claims_figure(results, claims(results))
}
