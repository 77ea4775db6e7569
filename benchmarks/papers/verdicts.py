"""The one rule by which a paper's claim is judged. benchmarks/results/papers/README.md states it."""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from benchmarks.papers.plan import SEEDS, Run
from benchmarks.papers.results import Results


class Claim(NamedTuple):
    """That the first run of each pair has a lower `figure` than the second, which may be a fixed number."""

    text: str
    pairs: Sequence[tuple[Run, Run | float]]
    paper: float | None = None  # the paper's ratio of the first to the second, if it gives one
    figure: str = "test_mse"


class Finding(NamedTuple):
    seeds: int
    ratio: float | None
    interval: tuple[float, float] | None  # 95%

    @property
    def decided(self) -> bool:
        return self.verdict in ("holds", "does not hold")

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "one seed" if self.seeds else "not run"
        low, high = self.interval
        return "holds" if high < 1 else "does not hold" if low > 1 else "within noise"


def judge(claim: Claim, results: Results) -> Finding:
    """Each seed that has all the claim's runs gives one ratio. Pairs share runs, so they are no sample."""

    def figures(side: Run | float) -> dict[int, float]:
        return results.over_seeds(side, claim.figure) if isinstance(side, Run) else dict.fromkeys(SEEDS, side)

    pairs = [(figures(first), figures(second)) for first, second in claim.pairs]
    seeds = [seed for seed in SEEDS if all(seed in first and seed in second for first, second in pairs)]
    logs = [math.log(geometric_mean(first[seed] / second[seed] for first, second in pairs)) for seed in seeds]
    if len(logs) < 2:
        return Finding(len(logs), math.exp(logs[0]) if logs else None, None)
    mean, half = fmean(logs), stdtrit(len(logs) - 1, 0.975) * stdev(logs) / math.sqrt(len(logs))
    return Finding(len(logs), math.exp(mean), (math.exp(mean - half), math.exp(mean + half)))


def lowest(results: Results, runs: Sequence[Run], figure: str) -> Run | None:
    """The run whose `figure` has the lowest mean over the seeds that all have, if they share any."""
    figures = {run: results.over_seeds(run, figure) for run in runs}
    seeds = [seed for seed in SEEDS if all(seed in found for found in figures.values())]
    return min(runs, key=lambda run: fmean(figures[run][seed] for seed in seeds)) if seeds else None
