"""The picture of a paper's claims."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.papers.results import Results
from benchmarks.papers.verdicts import Claim, judge
from dpr.plots.canvas import BLUE, GREY, VERMILION, new_figure


def claims_figure(results: Results, claims: Sequence[Claim]) -> Figure:
    claims = [claim for claim in claims if claim.figure == "test_mse"]
    figure = new_figure(10, 1.2 + 0.22 * len(claims), "")
    axes = figure.add_subplot()
    axes.axvline(0, color=GREY, linewidth=0.8)
    findings, rows = [judge(claim, results) for claim in claims], range(len(claims))
    for row, finding in zip(rows, findings, strict=True):
        if finding.interval:
            axes.plot([end - 1 for end in finding.interval], [row, row], color=BLUE)
    for label, ratios, marker, colour in (
        ("ours, with its 95% interval", [finding.ratio for finding in findings], "o", BLUE),
        ("the paper's", [claim.paper for claim in claims], "x", VERMILION),
    ):
        changes = [float("nan") if ratio is None else ratio - 1 for ratio in ratios]
        axes.plot(changes, rows, marker, color=colour, label=label)
    axes.set_xscale("symlog", linthresh=0.05)  # most changes are a few per cent, and some are fifty
    axes.set_xticks([-0.5, -0.2, -0.05, -0.02, 0, 0.02, 0.05, 0.2, 0.5])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.tick_params("x", labelsize=8)
    axes.set_xlabel("change in test MSE; a claim is that it lies left of zero")
    axes.set_yticks(rows, [claim.text for claim in claims], fontsize=9)
    axes.set_ylim(len(claims) - 0.5, -0.5)
    axes.grid(alpha=0.2)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure
