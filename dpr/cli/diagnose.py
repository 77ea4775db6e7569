"""Measure how non-stationary files are, and rank them.

The measures are those of the DPR paper: the ADF test's p-value, spectral entropy, and the volatility of
volatility (VoV), each a mean over the channels.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from dpr.cli.table_flags import add_read_flags, read_options
from dpr.cli.terminal import emit, note
from dpr.common.messages import printable

if TYPE_CHECKING:
    from dpr.plots import VolatilityPanel
    from dpr.tables.diagnostics import Diagnosis, Summary

_GUIDE = """\
ADF p: above 0.05, the level may wander like a random walk. Entropy: 0 is one cycle, near 1 is noise.
VoV: near 0, the series is evenly rough; above about 1, calm and wild spells alternate."""
_SCORE_GUIDE = (
    "Score: rank by entropy plus rank by VoV, among these files; the highest is the least stationary."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a table of series; several are also ranked")
    parser.add_argument(
        "--json", action="store_true", help="print JSON: an object, or a list for several files"
    )
    parser.add_argument(
        "--plot", metavar="PNG", type=Path, help="draw a typical channel and its rolling deviation"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the plot if it exists")
    parser.add_argument(
        "--protocol", choices=["paper"], help="take the rows as they stand, and of ETT only the paper's"
    )
    parser.add_argument(
        "--window", metavar="STEPS", type=int, help="VoV's rolling window (one day, from 12 to 256 steps)"
    )
    add_read_flags(parser)


def run(args: argparse.Namespace) -> int:
    from dpr.tables.diagnostics import examine, ranked

    if args.plot:
        from dpr.plots import figure_saver, volatility_figure

        save = figure_saver(args.plot, overwrite=args.overwrite)

    options, several = read_options(args), len(args.files) > 1
    labels = _labels(args.files)
    summaries, panels = [], []
    for file, label in zip(args.files, labels, strict=True):
        try:
            diagnosis = examine(file, args.protocol, args.window, options)
        except ValueError as error:
            if several and file not in str(error):
                raise ValueError(f"{file}: {error}") from None
            raise
        summaries.append(diagnosis.summary)
        for remark in diagnosis.summary["notes"]:
            note(f"{label}: {remark}")
        if args.plot:
            panels.append(_panel(label, diagnosis))

    if several:
        summaries = ranked(summaries)
    if args.json:
        emit(json.dumps(summaries if several else summaries[0], indent=2, allow_nan=False))
    else:
        guide = f"{_GUIDE}\n{_SCORE_GUIDE}" if several else _GUIDE
        emit(f"{_table(labels, summaries)}\n\n{guide}")
    if args.plot:
        save(volatility_figure(panels))
        note(f"Saved the plot as {args.plot}")
    return 0


def _labels(files: list[str]) -> list[str]:
    """Each file's name, or its path where two have one name."""
    counts = Counter(Path(file).name for file in files)
    return [file if counts[Path(file).name] > 1 else Path(file).name for file in files]


def _cells(summary: "Summary") -> dict[str, str]:
    figures = {"ADF p": summary["adf_p"], "entropy": summary["spectral_entropy"], "VoV": summary["vov"]}
    cells = {key: f"{summary[key]:,}" for key in ("rows", "channels", "window")}
    for heading, figure in figures.items():
        cells[heading] = "none" if figure is None else f"{figure:.4f}"
    if "score" in summary:
        cells["score"] = str(summary["score"])
    return cells


def _table(labels: list[str], summaries: list["Summary"]) -> str:
    """The highest score first. Names come last, so that a long or wide one cannot shift the figures."""
    pairs = sorted(zip(labels, summaries, strict=True), key=lambda pair: -pair[1].get("score", 0))
    lines = [_line(_cells(summaries[0]).keys(), "file")]
    lines += [_line(_cells(summary).values(), label) for label, summary in pairs]
    return "\n".join(lines)


def _line(cells: Iterable[str], label: str) -> str:
    figures = " ".join(cell.rjust(9) for cell in cells)
    return f"{figures}  {printable(label)}"


def _panel(label: str, diagnosis: "Diagnosis") -> "VolatilityPanel":
    from dpr.plots import VolatilityPanel

    cells = _cells(diagnosis.summary)
    size = f"{cells['rows']} \N{MULTIPLICATION SIGN} {cells['channels']}"
    caption = ", ".join([size, *(f"{key} {cells[key]}" for key in ("ADF p", "entropy", "VoV", "window"))])
    return VolatilityPanel(
        f"{label}: {diagnosis.typical.name}", caption, diagnosis.typical, diagnosis.deviation
    )
