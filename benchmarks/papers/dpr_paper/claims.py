"""What the DPR paper claims, with the test MSEs that it gives. A claim is tested at the first horizon."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean

from benchmarks.papers.dpr_paper.experiments import (
    DPRNET,
    HOST_SETS,
    MIXTURES,
    PLAIN,
    TIMED,
    ablations,
    bare,
    scalings,
    settings,
)
from benchmarks.papers.plan import Variant
from benchmarks.papers.verdicts import Claim

# Table 10: DPRNet at each horizon of the standard part.
DPRNET_MSE = {
    "ILI": (2.970, 3.349, 2.841, 2.692),
    "COVID19": (0.327, 0.440, 0.813, 1.637),
    "VIX": (0.935, 1.193, 1.174, 1.130),
    "NABCPU": (1.130, 1.146, 1.197, 1.297),
    "Sunspots": (0.264, 0.489, 1.078, 1.141),
    "Exchange": (0.101, 0.203, 0.389, 1.068),
    "ETTh1": (0.383, 0.442, 0.484, 0.484),
    "ETTm1": (0.327,),
    "ETTm2": (0.178,),
    "Weather": (0.172,),
}
# Table 10: the baselines, on each of HOST_SETS.
BASELINE_MSE = {
    "Informer": (7.005, 0.824),
    "Crossformer": (4.736, 0.609),
    "TimesNet": (9.241, 0.490),
    "PatchTST": (3.633, 0.335),
    "TimeMixer": (3.124, 0.361),
    "TimeFilter": (1.991, 0.331),
    "WPMixer": (3.173, 0.343),
    "iTransformer": (3.507, 0.327),
}
# Table 11: the same with the adapter.
_ADAPTED = {
    "Informer": (5.666, 0.941),
    "Crossformer": (4.593, 0.587),
    "TimesNet": (3.108, 0.480),
    "PatchTST": (3.108, 0.327),
    "TimeMixer": (3.123, 0.363),
    "TimeFilter": (1.821, 0.323),
    "WPMixer": (2.796, 0.318),
}
# Table 4: Crossformer on ILI.
_ABLATED = {"DPR": 4.593, "Kernel size 1": 5.129, "No orthogonality loss": 4.661, "Random gamma": 5.062}
_ABLATED |= {"Hard top-2 routing": 4.721}
# Table 5: DPR, no DPR, then top-1, 2 and 4; and the seconds of an epoch and of inference on ETTh1.
_LAYERS = {"ILI": (3.079, 3.347, 3.715, 3.755, 4.146), "ETTh1": (0.392, 0.405, 0.411, 0.419, 0.417)}
_SECONDS = {"training": (29.90, 15.84, 62.62, 89.12, 45.89), "inference": (8.60, 5.07, 18.68, 16.05, 13.43)}
# Table 12: PatchTST with DPR, then twice as wide, as deep, as both, and with matched parameters.
_SCALED = {"ILI": (3.108, 3.415, 3.199, 3.114, 3.633), "Exchange": (0.104, 0.110, 0.110, 0.111, 0.108)}


def _beats(
    text: str, winner: Variant, losers: Sequence[Variant], sets: Sequence[str], paper: float | None = None
) -> Claim:
    return Claim(text, [(winner.on(data), loser.on(data)) for data in sets for loser in losers], paper)


def _dprnet() -> Iterator[Claim]:
    seeded = [data for data, figures in DPRNET_MSE.items() if len(figures) > 1]
    pairs = [(DPRNET.on(data), DPRNET_MSE[data][0]) for data in seeded]
    yield Claim("DPRNet reaches the paper's errors, on seven sets", pairs, 1.0)
    for data, (dpr, plain, *_) in _LAYERS.items():
        yield _beats(f"DPR helps DPRNet on {data}", DPRNET, [PLAIN], [data], dpr / plain)
    yield _beats("DPR helps DPRNet on COVID19, VIX and NABCPU", DPRNET, [PLAIN], ["COVID19", "VIX", "NABCPU"])
    on_covid = {model: figures[1] for model, figures in BASELINE_MSE.items()}
    for text, models in {"PatchTST": ["PatchTST"], "the average baseline": list(on_covid)}.items():
        paper = DPRNET_MSE["COVID19"][0] / geometric_mean(on_covid[model] for model in models)
        yield _beats(f"DPRNet beats {text} on COVID19", DPRNET, list(map(bare, models)), ["COVID19"], paper)


def _adapter() -> Iterator[Claim]:
    ratios = {
        host: geometric_mean(mse) / geometric_mean(BASELINE_MSE[host]) for host, mse in _ADAPTED.items()
    }
    each = [
        _beats(f"The adapter helps {host}", Variant(host), [bare(host)], HOST_SETS, ratio)
        for host, ratio in ratios.items()
    ]
    paper = geometric_mean(ratios.values())
    yield Claim("The adapter helps backbones in general", [pair for one in each for pair in one.pairs], paper)
    yield from each


def _ablation() -> Iterator[Claim]:
    parts = {
        "Kernel size 1": "Kernels (3, 7) beat size 1",
        "No orthogonality loss": "The orthogonality loss helps",
        "Random gamma": "gamma = 0 beats a random start",
        "Hard top-2 routing": "Soft routing beats top-2",
    }
    host, own = ablations("Crossformer"), ablations("dprnet")
    for label, text in parts.items():
        paper = _ABLATED["DPR"] / _ABLATED[label]
        yield _beats(f"{text}: Crossformer, ILI", host["DPR"], [host[label]], ["ILI"], paper)
        yield _beats(f"{text}: DPRNet, ILI", own["DPR"], [own[label]], ["ILI"])


def _mixtures() -> Iterator[Claim]:
    for data, (dpr, plain, *mixtures) in _LAYERS.items():
        rivals, theirs = list(MIXTURES.values()), geometric_mean(mixtures)
        yield _beats(f"DPR beats MoE on {data}", DPRNET, rivals, [data], dpr / theirs)
        yield _beats(f"No layer at all beats MoE on {data}", PLAIN, rivals, [data], plain / theirs)
    pairs = [(TIMED["DPR"].on("ETTh1"), TIMED[label].on("ETTh1")) for label in MIXTURES]
    for step, (dpr, _, *mixtures) in _SECONDS.items():
        yield Claim(
            f"DPR takes less time than MoE in {step}", pairs, dpr / geometric_mean(mixtures), f"{step}_ms"
        )


def _scaling() -> Iterator[Claim]:
    plain, adapted, *doubled, matched = scalings("PatchTST").values()
    for data, (dpr, *larger, equal) in _SCALED.items():
        paper = dpr / geometric_mean(larger)
        yield _beats(f"The adapter beats doubling PatchTST on {data}", adapted, doubled, [data], paper)
        yield _beats(f"The adapter beats equal parameters on {data}", adapted, [matched], [data], dpr / equal)
    yield _beats("PatchTST alone beats doubling on ILI (not the paper's claim)", plain, doubled, ["ILI"])


def _sensitivity() -> Iterator[Claim]:
    hosts = [settings(host) for host in ("PatchTST", "Crossformer")]

    def default_beats(text: str, labels: Sequence[str], among: Sequence[Mapping[str, Variant]]) -> Claim:
        return Claim(
            text, [(one["Defaults"].on("ILI"), one[label].on("ILI")) for one in among for label in labels]
        )

    yield default_beats("K = 8 beats K = 4", ["K = 4"], hosts)
    yield default_beats("K = 8 beats K = 16 (the paper has a tie)", ["K = 16"], hosts)
    weights = ["Orthogonality weight 0", "Orthogonality weight 0.001"]
    yield default_beats("An orthogonality weight of 1e-4 is best", weights, hosts)
    yield default_beats("PatchTST prefers kernel size 1", ["Kernel sizes [3, 7]"], hosts[:1])


CLAIMS = [*_dprnet(), *_adapter(), *_ablation(), *_mixtures(), *_scaling(), *_sensitivity()]
