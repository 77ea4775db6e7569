"""The DPR paper's experiments, as tables of variants. `training` explains the options.

The standard part has five stages, so that a run that is cut short has done what matters most:
0. one seed of everything at the first horizon;
1. the other seeds of DPRNet, and of whatever takes seconds;
2. one seed of DPRNet at the small sets' other horizons, and the other seeds of the backbones;
3. the large sets;
4. the rest.
"""

from benchmarks.datasets import DPR_SETS
from benchmarks.papers.dpr_paper.hosts import BASELINES, HOSTS
from benchmarks.papers.dpr_paper.training import PAPER_WIDTH, time_steps, train
from benchmarks.papers.plan import SEEDS, Experiment, Variant, cross

FIRST, OTHERS = SEEDS[:1], SEEDS[1:]
ALL, LATER = slice(None), slice(1, None)
SMALL_SETS = ("ILI", "COVID19", "VIX", "NABCPU", "Sunspots", "Exchange")
LARGE_SETS = ("ETTm1", "ETTm2", "Weather")
HOST_SETS = ("ILI", "COVID19")
SCALED_HOSTS = ("PatchTST", "TimesNet", "TimeFilter")

DPRNET = Variant("dprnet")
PLAIN = DPRNET.but(dpr=False)
MIXTURES = {f"MoE, top-{k}": PLAIN.but(moe=k) for k in (1, 2, 4)}
LAYERS = {"DPR": DPRNET, "No DPR": PLAIN, **MIXTURES}
TIMED = {label: variant.but(d_model=PAPER_WIDTH) for label, variant in LAYERS.items()}
CURVES = {"Fused": DPRNET.but(curve=True), "Reference": DPRNET.but(curve=True, backend="reference")}


def bare(model: str) -> Variant:
    return Variant(model, {"dpr": False})


def ablations(model: str) -> dict[str, Variant]:
    full = Variant(model)
    return {
        "No DPR": bare(model),
        "DPR": full,
        "Kernel size 1": full.but(dpr={"kernel_sizes": [1]}),
        "No orthogonality loss": full.but(orthogonal_weight=0),
        "Random gamma": full.but(dpr={"gamma": "random"}),
        "Hard top-2 routing": full.but(dpr={"top_k": 2}),
    }


def scalings(model: str) -> dict[str, Variant]:
    base = bare(model)
    return {
        "No DPR": base,
        "DPR": Variant(model),
        "Twice as wide": base.but(wider=2),
        "Twice as deep": base.but(deeper=2),
        "Twice as wide and deep": base.but(wider=2, deeper=2),
        "Widened to DPR's parameters": base.but(matched=True),
    }


def settings(model: str, whole: bool = False) -> dict[str, Variant]:
    """The values that the paper's text names, or the `whole` sweep of its authors' code."""
    full, own = Variant(model), [1] if model == "PatchTST" else [3, 7]
    patterns, weights = ((4, 16, 32), (0, 1e-3, 1e-2, 1e-1)) if whole else ((4, 16), (0, 1e-3))
    kernels = [[1], [3], [5], [7], [3, 7]] if whole else [[1], [3, 7]]
    return {
        "Defaults": full,
        **{f"K = {k}": full.but(dpr={"num_patterns": k}) for k in patterns},
        **{f"Orthogonality weight {w:g}": full.but(orthogonal_weight=w) for w in weights},
        **{f"Kernel sizes {k}": full.but(dpr={"kernel_sizes": k}) for k in kernels if k != own},
    }


def searched(model: str) -> list[Variant]:
    """The nine settings among which the paper chooses an adapter's."""
    full = Variant(model)
    sizes = [full, *(full.but(dpr={"num_patterns": k}) for k in (4, 16))]
    return [*sizes, *(size.but(orthogonal_weight=w) for size in sizes for w in (0, 1e-3))]


def _dprnet() -> Experiment:
    pair = DPRNET, PLAIN
    stages = [
        cross(pair, [*SMALL_SETS, "ETTh1"], FIRST),
        cross(pair, [*SMALL_SETS, "ETTh1"], OTHERS),
        cross(pair, SMALL_SETS, FIRST, LATER),
        cross([DPRNET], ["ETTh1"], FIRST, LATER) + cross([DPRNET], LARGE_SETS, FIRST),
        cross([PLAIN], ["ETTh1"], FIRST, LATER)
        + cross([PLAIN], LARGE_SETS, FIRST)
        + cross(pair, SMALL_SETS, OTHERS, LATER),
    ]
    return Experiment(
        "dprnet", "DPRNet with and without DPR", train, stages, cross(pair, DPR_SETS, SEEDS, ALL)
    )


def _baselines() -> Experiment:
    models = [DPRNET, *map(bare, BASELINES)]
    stages = [cross(models, HOST_SETS, FIRST), [], cross(models, HOST_SETS, OTHERS)]
    title = "DPRNet against eight baselines"
    return Experiment("baselines", title, train, stages, cross(models, DPR_SETS, SEEDS, ALL))


def _search() -> Experiment:
    settings = {host: [bare(host), *searched(host)] for host in HOSTS}
    every = [variant for some in settings.values() for variant in some]
    stages = [[], [], [], [], cross(settings["PatchTST"], ["ILI"])]
    title = "The adapter's K and orthogonality weight, chosen on validation"
    return Experiment("search", title, train, stages, cross(every, DPR_SETS, SEEDS, ALL))


def _adapter() -> Experiment:
    pairs = [variant for host in HOSTS for variant in (bare(host), Variant(host))]
    stages = [cross(pairs, HOST_SETS, FIRST), [], cross(pairs, HOST_SETS, OTHERS)]
    title = "Seven backbones with and without the adapter"
    return Experiment("adapter", title, train, stages, cross(pairs, DPR_SETS, SEEDS, ALL))


def _ablation() -> Experiment:
    host, own = (list(ablations(model).values()) for model in ("Crossformer", "dprnet"))
    stages = [
        cross(host + own, ["ILI"], FIRST) + cross(own, ["Exchange"], FIRST),
        cross(own, ["ILI"], OTHERS),
        cross(host, ["ILI"], OTHERS),
        [],
        cross(own, ["Exchange"], OTHERS),
    ]
    return Experiment(
        "ablation", "DPR's parts", train, stages, cross(host + own, ["ILI", "Exchange", "ETTh1"])
    )


def _moe() -> Experiment:
    layers, sets = LAYERS.values(), ["ILI", "ETTh1"]
    stages = [cross(layers, sets, FIRST), cross(layers, ["ILI"], OTHERS), [], [], cross(layers, sets, OTHERS)]
    return Experiment("moe", "DPR against a mixture of experts", train, stages, cross(layers, sets))


def _scaling() -> Experiment:
    sizes, sets = scalings("PatchTST").values(), ["ILI", "Exchange"]
    stages = [cross(sizes, sets, FIRST), cross(sizes, ["ILI"], OTHERS), [], [], cross(sizes, sets, OTHERS)]
    every = [variant for host in SCALED_HOSTS for variant in scalings(host).values()]
    title = "The adapter against a larger backbone"
    return Experiment("scaling", title, train, stages, cross(every, [*sets, "ETTh1"]))


def _sensitivity() -> Experiment:
    patch, crossed = (list(settings(host).values()) for host in ("PatchTST", "Crossformer"))
    stages = [
        cross(patch + crossed, ["ILI"], FIRST),
        cross(patch, ["ILI"], OTHERS),
        cross(crossed, ["ILI"], OTHERS),
    ]
    every = [variant for host in ("PatchTST", "Crossformer") for variant in settings(host, True).values()]
    title = "K, the orthogonality weight and the kernel sizes"
    return Experiment("sensitivity", title, train, stages, cross(every, ["ILI"], SEEDS, ALL))


_CURVES, _TIMINGS = cross(CURVES.values(), ["ILI"]), cross(TIMED.values(), ["ETTh1"])
EXPERIMENTS = (
    _dprnet(),
    Experiment(
        "fused", "The fused op's loss curve and the reference's", train, [_CURVES[:2], _CURVES[2:]], _CURVES
    ),
    _moe(),
    _scaling(),
    _baselines(),
    _adapter(),
    _search(),
    _ablation(),
    _sensitivity(),
    Experiment("speed", "A step's time with DPR and with MoE", time_steps, [_TIMINGS], _TIMINGS),
)
