"""The PCR paper's experiments, as tables of variants. `training` explains the options.

The stages of the standard part are done together with the DPR paper's of the same number:
0. one seed of everything at a horizon of 96;
1. the other seeds of whatever is cheap;
2. those of the transformers;
3. those of the large sets and of GalaxyTS;
4. nothing, so that the DPR paper's part ends first;
5. and 6. a horizon of 720.
"""

from collections.abc import Iterable, Sequence

from benchmarks.datasets import GALAXIES, MANY_CHANNEL_SETS, PCR_SETS
from benchmarks.papers.pcr_paper.latency import time_window
from benchmarks.papers.pcr_paper.training import train
from benchmarks.papers.plan import SEEDS, Experiment, Run, Variant, cross

FIRST, OTHERS = SEEDS[:1], SEEDS[1:]
BACKBONES = {"DLinear": "dlinear", "PatchTST": "patchtst", "ITransformer": "itransformer"}
TRANSFORMERS = ("PatchTST", "ITransformer")
RIVALS = ("MoLE", "CCM", "VE")
SMALL_SETS, LONG_SETS = ("ETTh1", "Electricity203"), ("ETTh1", "ETTm1", "Weather")


def corrections(frozen: Variant) -> dict[str, Variant]:
    return {
        "Frozen": frozen,
        "Global": frozen.but(pcr={"routing": "global"}),
        "Random": frozen.but(pcr={"routing": "random"}),
        "Input": frozen.but(pcr={"routing": "input"}),
        "Identity + input": frozen.but(pcr={"routing": "identity-input"}),
        "Grouped": frozen.but(pcr={"routing": "grouped"}),
        "Persistent ID": frozen.but(pcr={}),
        "Dense ID": frozen.but(pcr={"k": 4}),
        "PCR-K4": frozen.but(pcr={"experts": 8, "k": 4}),
        "Joint": frozen.but(pcr={"joint": True}),
        **{name: frozen.but(rival=name) for name in RIVALS},
    }


VARIANTS = {name: corrections(Variant(model)) for name, model in BACKBONES.items()}
TIMED = {
    name: {label: variants[label].but(timed=True) for label in ("Frozen", "PCR-K4", *RIVALS)}
    for name, variants in VARIANTS.items()
}
# An epoch of GalaxyTS is four million series, which is plenty for one linear map.
GALAXY = {
    label: variant
    for label, variant in corrections(Variant("dlinear", {"epochs": 1})).items()
    if label not in ("Dense ID", "Joint", *RIVALS)
}


def _runs(
    backbones: Iterable[str], sets: Iterable[str], seeds: Iterable[int], horizons: Sequence[int] = (96,)
) -> list[Run]:
    return cross(
        [variant for name in backbones for variant in VARIANTS[name].values()], sets, seeds, horizons
    )


def _pcr() -> Experiment:
    linear, sets = ["DLinear"], (*LONG_SETS, *MANY_CHANNEL_SETS)
    stages = [
        _runs(linear, sets, FIRST) + _runs(TRANSFORMERS, SMALL_SETS, FIRST),
        _runs(linear, SMALL_SETS, OTHERS),
        _runs(TRANSFORMERS, SMALL_SETS, OTHERS),
        _runs(linear, [data for data in sets if data not in SMALL_SETS], OTHERS),
        [],
        _runs(linear, LONG_SETS, FIRST, [720]),
        _runs(linear, LONG_SETS, OTHERS, [720]),
    ]
    title = "PCR's routings and sizes, the joint fit, MoLE, CCM and VE"
    return Experiment("pcr", title, train, stages, _runs(BACKBONES, PCR_SETS, SEEDS, [96, 720]))


def _galaxy() -> Experiment:
    first, others = (cross(GALAXY.values(), GALAXIES, seeds) for seeds in (FIRST, OTHERS))
    return Experiment("galaxy", "PCR on GalaxyTS", train, [first, [], [], others], first + others)


def _latency() -> Experiment:
    timed = [variant for variants in TIMED.values() for variant in variants.values()]
    title, grid = "One window's time with PCR-K4, MoLE, CCM and VE", cross(timed, PCR_SETS, SEEDS, [96, 720])
    return Experiment("latency", title, time_window, [cross(timed, SMALL_SETS, SEEDS, [96])], grid)


PCR, LATENCY = _pcr(), _latency()
EXPERIMENTS = (PCR, _galaxy(), LATENCY)
