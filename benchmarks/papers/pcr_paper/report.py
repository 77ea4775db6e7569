"""The PCR paper's tables and figures in benchmarks/results/papers/README.md."""

from collections.abc import Callable
from functools import partial

from matplotlib.figure import Figure

from benchmarks.datasets import GALAXIES, SOURCES
from benchmarks.papers.figures import claims_figure
from benchmarks.papers.pcr_paper.claims import CLAIMS
from benchmarks.papers.pcr_paper.experiments import GALAXY, REAL, VARIANTS
from benchmarks.papers.pcr_paper.training import GALAXY_CHANNELS, LOOKBACK
from benchmarks.papers.results import Results
from benchmarks.papers.tables import cells, change, claims_table, group, markdown, mean, spread
from dpr.pcr.galaxy_dataset import exact_errors


def _real(results: Results) -> str:
    rows = []
    for name, variants in VARIANTS.items():
        for data, horizon in cells(REAL):
            runs = {label: variant.on(data, horizon) for label, variant in variants.items()}
            for run, start in group(results, f"{name}, {data}-{horizon}", runs).items():
                mse = spread(results, run, form=".4f"), change(results, run, runs["Frozen"])
                mae = (
                    spread(results, run, "test_mae", ".4f"),
                    change(results, run, runs["Frozen"], "test_mae"),
                )
                rows.append([*start, *mse, *mae, mean(results, run, "alpha", ".2f")])
    return markdown(["On", "Variant", "Seeds", "MSE", "Change", "MAE", "Change", "alpha"], rows)


def _galaxy(results: Results) -> str:
    exact = [
        exact_errors(separation, GALAXY_CHANNELS, LOOKBACK, SOURCES[data].horizons[0])
        for data, separation in GALAXIES.items()
    ]
    rows = [
        ["Exact, one map for all", *(f"{errors['shared_mse']:.3f}" for errors in exact)],
        *([label, *(spread(results, each.on(data)) for data in GALAXIES)] for label, each in GALAXY.items()),
        ["Exact, a map each", *(f"{errors['specific_mse']:.3f}" for errors in exact)],
    ]
    return markdown(["Test MSE", *(f"s = {separation}" for separation in GALAXIES.values())], rows)


BLOCKS: dict[str, Callable[[Results], str]] = {
    "pcr-claims": partial(claims_table, claims=CLAIMS),
    "galaxy": _galaxy,
    "pcr-real": _real,
}
FIGURES: dict[str, Callable[[Results], Figure]] = {"pcr-claims": partial(claims_figure, claims=CLAIMS)}
