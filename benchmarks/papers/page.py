"""Fill in docs/papers.md. What stands between `<!-- generated: NAME -->` and `<!-- end -->` is replaced."""

import re
from pathlib import Path

from benchmarks.papers.catalogue import BLOCKS, FIGURES
from benchmarks.papers.results import Results

PAGE = Path(__file__).parents[2] / "docs" / "papers.md"
_BLOCK = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(text: str, results: Results) -> str:
    if (names := sorted(match[2] for match in _BLOCK.finditer(text))) != sorted(BLOCKS):
        raise ValueError(f"the page has the blocks {names}, but should have {sorted(BLOCKS)}")
    return _BLOCK.sub(lambda match: f"{match[1]}\n{BLOCKS[match[2]](results)}\n\n{match[3]}", text)


def write_page(results: Results) -> Path:
    PAGE.write_text(filled(PAGE.read_text("utf-8"), results), "utf-8")
    _draw(results, PAGE.with_name("figures"))
    return PAGE


def write_report(results: Results, folder: Path) -> Path:
    """The tables and figures alone, as the page's prose is true only of the committed results."""
    tables = [f"## {name}\n\n{block(results)}\n" for name, block in BLOCKS.items()]
    pictures = [f"![{name}](figures/{name}.png)\n" for name in FIGURES]
    (report := folder / "report.md").write_text("\n".join(tables + pictures), "utf-8")
    _draw(results, folder / "figures")
    return report


def _draw(results: Results, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, draw in FIGURES.items():
        draw(results).savefig(folder / f"{name}.png")
