"""`python -m benchmarks.kernels.chart` draws the README's chart from the recorded sweep."""

import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from dpr.plots.canvas import BLUE, GREY, VERMILION, new_figure

ROOT = Path(__file__).resolve().parents[2]
SWEEP = ROOT / "benchmarks/results/cpu-torch-2.16/sweep.json"


def chart(sweep: dict) -> Figure:
    results = sweep["results"]
    figure = new_figure(8, 3.2, f"fused_dpr on {len(results)} drawn shapes ({sweep['machine']['cpu']})")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="features, d", ylabel="speed-up")
    widths = [result["case"]["channels"] for result in results]
    for name, marker, colour in (("forward", "o", BLUE), ("forward + backward", "D", VERMILION)):
        gains = [result["rows"][0]["speed_up"][name] for result in results]
        axes.plot(widths, gains, marker, color=colour, alpha=0.8, markersize=5, label=name)
    axes.axhline(1, color=GREY, label="PyTorch's best, torch.compile included")
    width_ticks, gain_ticks = [16 << i for i in range(8)], [1, 2, 4, 8, 16]
    for axis, ticks, unit in ((axes.xaxis, width_ticks, ""), (axes.yaxis, gain_ticks, "x")):
        axis.set_ticks(ticks, [f"{tick}{unit}" for tick in ticks])
        axis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.2)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    chart(json.loads(SWEEP.read_text())).savefig(ROOT / "docs/figures/sweep.png")
