"""The PCR paper's experiments, as tables of variants. `training` explains the options."""

from benchmarks.datasets import GALAXIES, PCR_SETS
from benchmarks.papers.pcr_paper.training import train
from benchmarks.papers.plan import SEEDS, Experiment, Variant, cross

BACKBONES = {"DLinear": "dlinear", "PatchTST": "patchtst"}
# The data sets of the standard part, on which each backbone's claims are judged.
SETS = {"DLinear": ("ETTh1", "Weather", "Electricity203"), "PatchTST": ("ETTh1", "Electricity203")}


def corrections(frozen: Variant) -> dict[str, Variant]:
    return {
        "Frozen": frozen,
        "Global": frozen.but(pcr={"routing": "global"}),
        "Random": frozen.but(pcr={"routing": "random"}),
        "Input": frozen.but(pcr={"routing": "input"}),
        "Grouped": frozen.but(pcr={"routing": "grouped"}),
        "Persistent ID": frozen.but(pcr={}),
        "PCR-K4": frozen.but(pcr={"experts": 8, "k": 4}),
        "Our defaults": frozen.but(pcr={}, per_series=True),
    }


VARIANTS = {name: corrections(Variant(model)) for name, model in BACKBONES.items()}
GALAXY = corrections(Variant("least-squares"))


def _galaxy() -> Experiment:
    stages = [cross(GALAXY.values(), GALAXIES, [seed]) for seed in SEEDS]
    return Experiment("galaxy", "PCR's routings on GalaxyTS", train, stages, cross(GALAXY.values(), GALAXIES))


def _real() -> Experiment:
    stages = [
        [run for name, sets in SETS.items() for run in cross(VARIANTS[name].values(), sets, [seed])]
        for seed in SEEDS
    ]
    every = [variant for variants in VARIANTS.values() for variant in variants.values()]
    grid = cross(every, PCR_SETS, SEEDS, [96, 720])
    return Experiment("pcr", "PCR's routings on real data", train, stages, grid)


REAL = _real()
EXPERIMENTS = (_galaxy(), REAL)
