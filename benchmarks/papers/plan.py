"""Runs, the experiments that list them, and the order in which they are done."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.datasets import SOURCES

SEEDS = (0, 1, 2)
Record = dict[str, Any]


class Variant(NamedTuple):
    """What is trained. The options are JSON, and leave out defaults, so that equal runs have equal keys."""

    model: str
    options: Mapping[str, Any] = {}

    def but(self, **options: Any) -> "Variant":
        return Variant(self.model, {**self.options, **options})

    def on(self, data: str, horizon: int | None = None, seed: int = 0) -> "Run":
        """The horizon is by default the data set's first."""
        return Run(data, horizon or SOURCES[data].horizons[0], self.model, dict(self.options), seed)


@dataclass(frozen=True)
class Run:
    data: str
    horizon: int
    model: str
    options: dict[str, Any] = field(hash=False)
    seed: int

    @property
    def key(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @property
    def digest(self) -> str:
        """A name for the run's files."""
        return hashlib.sha256(self.key.encode()).hexdigest()[:16]

    def __str__(self) -> str:
        options = f" {json.dumps(self.options)}" if self.options else ""
        return f"{self.model}{options} on {self.data}-{self.horizon}, seed {self.seed}"


class Setup(NamedTuple):
    data: Path
    scratch: Path  # for locks and checkpoints; git ignores it
    download: bool = False  # whether a data set that is absent may be downloaded
    full_size: bool = False  # whether models have the papers' sizes, and not those that a CPU can train


@dataclass(frozen=True)
class Experiment:
    """`stages` are its standard part, the most valuable first, and `grid` is all that the paper ran."""

    name: str
    title: str
    perform: Callable[[Run, Setup], Record]
    stages: Sequence[Sequence[Run]]
    grid: Sequence[Run]

    @property
    def standard(self) -> list[Run]:
        return [run for stage in self.stages for run in stage]


def cross(
    variants: Iterable[Variant],
    sets: Iterable[str],
    seeds: Iterable[int] = SEEDS,
    horizons: slice | Sequence[int] = slice(1),
) -> list[Run]:
    """Every combination. A slice picks from each data set's own horizons."""
    return [
        variant.on(data, horizon, seed)
        for data, seed, variant in itertools.product(sets, seeds, variants)
        for horizon in (SOURCES[data].horizons[horizons] if isinstance(horizons, slice) else horizons)
    ]


def queue(experiments: Sequence[Experiment], whole_grid: bool = False) -> dict[Run, Experiment]:
    """Each run once: stage by stage, and small data sets first."""
    stages = [[each.grid] if whole_grid else each.stages for each in experiments]
    ordered: dict[Run, Experiment] = {}
    for stage in itertools.zip_longest(*stages, fillvalue=()):
        jobs = [(run, each) for each, runs in zip(experiments, stage, strict=True) for run in runs]
        for run, each in sorted(jobs, key=lambda job: SOURCES[job[0].data].size):
            ordered.setdefault(run, each)
    return ordered
