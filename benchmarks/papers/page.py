"""Fill in the pages. What stands between `<!-- generated: NAME -->` and `<!-- end -->` is replaced."""

import re
from pathlib import Path

from benchmarks.papers.catalogue import BLOCKS, FIGURES, VERDICTS
from benchmarks.papers.results import FOLDER, Results

FULL_RESULTS = FOLDER / "README.md"
PAGES = {FULL_RESULTS: BLOCKS, Path(__file__).parents[2] / "docs" / "papers.md": VERDICTS}
_BLOCK = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: Path, results: Results) -> str:
    text, blocks = page.read_text("utf-8"), PAGES[page]
    if (names := sorted(match[2] for match in _BLOCK.finditer(text))) != sorted(blocks):
        raise ValueError(f"{page} has the blocks {names}, but should have {sorted(blocks)}")
    return _BLOCK.sub(lambda match: f"{match[1]}\n{blocks[match[2]](results)}\n\n{match[3]}", text)


def write_pages(results: Results) -> Path:
    for page in PAGES:
        page.write_text(filled(page, results), "utf-8")
    _draw(results, FOLDER / "figures")
    return FULL_RESULTS


def write_report(results: Results, folder: Path) -> Path:
    """The tables and figures alone, as the pages' prose is true only of the committed results."""
    tables = [f"## {name}\n\n{block(results)}\n" for name, block in BLOCKS.items()]
    pictures = [f"![{name}](figures/{name}.png)\n" for name in FIGURES]
    (report := folder / "report.md").write_text("\n".join(tables + pictures), "utf-8")
    _draw(results, folder / "figures")
    return report


def _draw(results: Results, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, draw in FIGURES.items():
        draw(results).savefig(folder / f"{name}.png")
