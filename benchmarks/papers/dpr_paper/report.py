"""The DPR paper's tables and figures in benchmarks/results/papers/README.md."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, geometric_mean

import numpy as np
from matplotlib.figure import Figure

from benchmarks.datasets import SOURCES
from benchmarks.papers.dpr_paper import experiments
from benchmarks.papers.dpr_paper.claims import BASELINE_MSE, CLAIMS, DPRNET_MSE
from benchmarks.papers.dpr_paper.experiments import (
    CURVES,
    DPRNET,
    HOST_SETS,
    LAYERS,
    PLAIN,
    TIMED,
    bare,
    searched,
)
from benchmarks.papers.dpr_paper.hosts import BASELINES, HOSTS
from benchmarks.papers.figures import claims_figure
from benchmarks.papers.plan import Run, Variant
from benchmarks.papers.results import Results
from benchmarks.papers.tables import (
    MODULATION,
    NOTHING,
    cells,
    change,
    claims_table,
    group,
    markdown,
    mean,
    spread,
    variants_table,
)
from benchmarks.papers.verdicts import lowest
from dpr.plots.canvas import BLUE, VERMILION, new_figure

_EXPERIMENTS = {experiment.name: experiment for experiment in experiments.EXPERIMENTS}
_PAPER = {
    (data, horizon): mse
    for data, figures in DPRNET_MSE.items()
    for horizon, mse in zip(SOURCES[data].horizons, figures, strict=False)
}
_PAIR = ["Seeds", "MSE with DPR", "without", "Change", "on validation", "MAE with DPR", "without", MODULATION]


def _pair(results: Results, dpr: Run, plain: Run) -> list[str]:
    """The columns of `_PAIR`, or none if neither has been run."""
    counts = [len(results.over_seeds(run)) for run in (dpr, plain)]
    if not any(counts):
        return []
    return [
        ", ".join(map(str, dict.fromkeys(counts))),
        *(spread(results, run) for run in (dpr, plain)),
        *(change(results, dpr, plain, figure) for figure in ("test_mse", "validation_mse")),
        *(spread(results, run, "test_mae") for run in (dpr, plain)),
        spread(results, dpr, "modulation"),
    ]


def _recipe(results: Results) -> str:
    ours = {cell: results.over_seeds(DPRNET.on(*cell)).values() for cell in _PAPER}
    ratios = {cell: fmean(values) / _PAPER[cell] for cell, values in ours.items() if values}
    if not ratios:
        return "Not run."
    best, worst = (pick(ratios, key=ratios.__getitem__) for pick in (min, max))
    overall = geometric_mean(ratios.values())
    return (
        f"Our test MSE over the paper's has a geometric mean of **{overall:.3f}**, in "
        f"{len(ratios)} of the standard part's {len(_PAPER)} cells.\nIt ranges from {ratios[best]:.3f} on "
        f"{best[0]}-{best[1]} to {ratios[worst]:.3f} on {worst[0]}-{worst[1]}."
    )


def _dprnet(results: Results) -> str:
    rows = [
        [*cell, f"{_PAPER[cell]:.3f}" if cell in _PAPER else NOTHING, *pair]
        for cell in cells(_EXPERIMENTS["dprnet"])
        if (pair := _pair(results, DPRNET.on(*cell), PLAIN.on(*cell)))
    ]
    return markdown(["Data", "Horizon", "Paper's MSE", *_PAIR], rows)


def _baselines(results: Results) -> str:
    paper = {DPRNET.on(*cell): mse for cell, mse in _PAPER.items()}
    for model, figures in BASELINE_MSE.items():
        paper |= {bare(model).on(data): mse for data, mse in zip(HOST_SETS, figures, strict=True)}
    rows, models = [], {"DPRNet": DPRNET} | {name: bare(name) for name in BASELINES}
    for data, horizon in cells(_EXPERIMENTS["baselines"]):
        found = group(
            results, f"{data}-{horizon}", {name: one.on(data, horizon) for name, one in models.items()}
        )
        if len(found) <= 2:  # DPRNet and PatchTST are there for other experiments' sake too
            continue
        for run, start in found.items():
            rows.append([
                *start, f"{paper[run]:.3f}" if run in paper else NOTHING, spread(results, run),
                spread(results, run, "test_mae"), mean(results, run, "parameters"),
                mean(results, run, "macs"),
            ])  # fmt: skip
    return markdown(["Data", "Model", "Seeds", "Paper's MSE", "MSE", "MAE", "Parameters", "MACs"], rows)


def _search(results: Results) -> str:
    rows = []
    for (data, horizon), host in itertools.product(cells(_EXPERIMENTS["search"]), HOSTS):
        settings = [variant.on(data, horizon) for variant in searched(host)]
        if chosen := lowest(results, settings, "validation_mse"):
            layer, weight = chosen.options.get("dpr", {}), chosen.options.get("orthogonal_weight", 1e-4)
            setting = f"{layer.get('num_patterns', 8)}, {weight:g}"
            rows.append(
                [f"{data}-{horizon}", host, setting, *_pair(results, chosen, bare(host).on(data, horizon))]
            )
    return markdown(["Data", "Backbone", "Chosen K, weight", *_PAIR], rows)


def _adapter(results: Results) -> str:
    rows = [
        [f"{data}-{horizon}", host, *pair]
        for data, horizon in cells(_EXPERIMENTS["adapter"])
        for host in HOSTS
        if (pair := _pair(results, Variant(host).on(data, horizon), bare(host).on(data, horizon)))
    ]
    return markdown(["Data", "Backbone", *_PAIR], rows)


def _variants(
    name: str, make: Callable[[str], dict[str, Variant]], models: Sequence[str], results: Results
) -> str:
    groups = {"DPRNet" if model == "dprnet" else model: make(model) for model in models}
    return variants_table(results, _EXPERIMENTS[name], groups)


def _speed(results: Results) -> str:
    runs = {label: variant.on("ETTh1") for label, variant in TIMED.items()}
    rows = [
        [
            label,
            *(mean(results, run, figure) for figure in ("parameters", "macs", "threads")),
            *(spread(results, run, figure, ".0f") for figure in ("training_ms", "inference_ms")),
        ]
        for label, run in runs.items()
        if run in results
    ]
    return markdown(["Layer", "Parameters", "MACs", "Threads", "Training, ms", "Inference, ms"], rows)


def _curves(results: Results) -> dict[int, np.ndarray]:
    """For each seed, [2, epochs]: the fused op's training loss and the reference's, while both ran."""
    fused, reference = (results.over_seeds(variant.on("ILI"), "curve") for variant in CURVES.values())
    return {
        seed: np.array(list(zip(fused[seed], reference[seed], strict=False))).T
        for seed in fused
        if seed in reference
    }


def _fused(results: Results) -> str:
    rows = []
    for seed, (ours, theirs) in _curves(results).items():
        fused, reference = (results[variant.on("ILI", seed=seed)] for variant in CURVES.values())
        gaps = abs(ours / theirs - 1)
        both = [("backend", ""), ("epochs", ""), ("test_mse", ".4f")]
        figures = [f"{fused[name]:{form}} / {reference[name]:{form}}" for name, form in both]
        rows.append([seed, *figures, f"{gaps[:10].max():.1e}", f"{gaps.max():.1e}"])
    return markdown(["Seed", "Back ends", "Epochs", "Test MSE", "Largest gap in 10 epochs", "in all"], rows)


def _curves_figure(results: Results) -> Figure:
    figure = new_figure(9, 3.2, "DPRNet on ILI, each seed trained with the fused op and with the reference")
    losses, gaps = figure.subplots(1, 2)
    for fused, reference in _curves(results).values():
        epochs = np.arange(1, len(fused) + 1)
        losses.plot(epochs, fused, color=BLUE)
        losses.plot(epochs, reference, ":", color=VERMILION)
        gaps.plot(epochs, abs(fused / reference - 1), color=BLUE)
    losses.legend(list(CURVES)[: len(losses.lines)], frameon=False)
    losses.set(xlabel="epoch", ylabel="training MAE")
    gaps.set_yscale("symlog", linthresh=1e-7)  # the records' precision
    gaps.set(xlabel="epoch", ylabel="relative gap", ylim=(0, 1))
    return figure


BLOCKS: dict[str, Callable[[Results], str]] = {
    "dpr-claims": partial(claims_table, claims=CLAIMS),
    "recipe": _recipe,
    "dprnet": _dprnet,
    "baselines": _baselines,
    "adapter": _adapter,
    "search": _search,
    "ablation": partial(_variants, "ablation", experiments.ablations, ["Crossformer", "dprnet"]),
    "moe": partial(_variants, "moe", lambda _: LAYERS, ["dprnet"]),
    "speed": _speed,
    "scaling": partial(_variants, "scaling", experiments.scalings, experiments.SCALED_HOSTS),
    "sensitivity": partial(
        _variants, "sensitivity", partial(experiments.settings, whole=True), ["PatchTST", "Crossformer"]
    ),
    "fused": _fused,
}
FIGURES: dict[str, Callable[[Results], Figure]] = {
    "dpr-claims": partial(claims_figure, claims=CLAIMS),
    "loss-curves": _curves_figure,
}
