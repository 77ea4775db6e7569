import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from docs import write_api
from dpr.cli import main

ROOT = Path(__file__).parents[1]
# What keeps each command of the README quick. `dpr demo` has no such option, and a test of its own.
QUICK = {"fit": ["--epochs", "1", "--no-plots"], "pcr": ["--no-plots"], "bench": ["--no-compile"]}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.S)


def test_the_python_examples_run():
    names = {}
    exec("\n".join(blocks("python")), names)
    assert torch.equal(names["y"], names["x"])
    assert names["layer"].gamma.grad.abs() > 0
    assert names["model"].dpr.kernel_sizes == (1,)
    assert (names["w"] > 0).sum(-1).max() == 2


def test_the_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dpr.bench.compare.median_seconds", lambda calls, *_: dict.fromkeys(calls, 1.0))
    days = pd.date_range("2020-01-01", periods=400, name="day")
    sales = 10 + np.random.default_rng(0).random((400, 2))
    pd.DataFrame(sales, days, ["north", "south"]).to_csv("sales.csv")

    printed = {}
    for line in blocks("sh")[1].splitlines():
        program, command, *arguments = shlex.split(line, comments=True)
        assert program == "dpr"
        assert main([command, *arguments, *QUICK.get(command, [])]) == 0, line
        printed[command] = capsys.readouterr().out
    assert len(printed["predict"].splitlines()) == 1 + 24
    assert "64 x 96 x 128" in printed["bench"]
    assert (tmp_path / "runs/corrected/metrics.json").exists()


def anchors(page):
    """As GitHub and the site spell a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def test_every_link_in_the_docs_leads_to_a_file_and_to_its_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/**/README.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)]+)", prose(page))]
    assert any("#" in link for _, link in links)
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_api_page_is_current():
    assert write_api.PAGE.read_text("utf-8") == write_api.page(), "run `python -m docs.write_api`"
