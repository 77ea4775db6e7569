"""Markdown tables that any paper's experiments can use."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev

from benchmarks.datasets import SOURCES
from benchmarks.papers.plan import Experiment, Run, Variant
from benchmarks.papers.results import Results
from benchmarks.papers.verdicts import Claim, judge

Cell = tuple[str, int]  # a data set and a horizon
NOTHING = "-"
MODULATION = r"Mean \|gamma·m\|"


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    if not (rows := list(rows)):
        return "Not run."
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def spread(results: Results, run: Run, figure: str = "test_mse", form: str = ".3f") -> str:
    """The mean over seeds, and their standard deviation if there are several."""
    values = list(results.over_seeds(run, figure).values())
    if len(values) < 2:
        return f"{values[0]:{form}}" if values else NOTHING
    return f"{fmean(values):{form}} ± {stdev(values):{form}}"


def mean(results: Results, run: Run, figure: str, form: str = ",.0f") -> str:
    values = results.over_seeds(run, figure).values()
    return f"{fmean(values):{form}}" if values else NOTHING


def percent(ratio: float | None) -> str:
    return NOTHING if ratio is None else f"{100 * (ratio - 1):+z.1f}%"


def change(results: Results, run: Run, baseline: Run, figure: str = "test_mse") -> str:
    """Over the seeds that both have."""
    claim = Claim("", [(run, baseline)], figure=figure)
    return NOTHING if run == baseline else percent(judge(claim, results).ratio)


def cells(experiment: Experiment) -> list[Cell]:
    """The data sets and horizons of the whole grid, so that a table shows whatever has been run of it."""
    return list(dict.fromkeys((run.data, run.horizon) for run in (*experiment.grid, *experiment.standard)))


def group(results: Results, title: str, runs: Mapping[str, Run]) -> dict[Run, list[object]]:
    """The first cells of a row for each run that has a record: the title, once; its label; its seeds."""
    starts: dict[Run, list[object]] = {}
    for label, run in runs.items():
        if seeds := len(results.over_seeds(run)):
            starts[run] = ["" if starts else title, label, seeds]
    return starts


def variants_table(
    results: Results, experiment: Experiment, groups: Mapping[str, Mapping[str, Variant]]
) -> str:
    """`groups` has each model's variants by their labels. The first is what the others are compared with."""
    rows = []
    for data, horizon in cells(experiment):
        for model, variants in groups.items():
            runs = {label: variant.on(data, horizon) for label, variant in variants.items()}
            found = group(results, f"{model}, {data}-{horizon}", runs)
            # A baseline and a default are there for other experiments' sake too.
            if len(found) <= 2 and not any(run in experiment.standard for run in found):
                continue
            for run, start in found.items():
                rows.append([
                    *start, spread(results, run), spread(results, run, "test_mae"),
                    change(results, run, next(iter(runs.values()))), spread(results, run, "modulation"),
                    mean(results, run, "parameters"), mean(results, run, "macs"),
                ])  # fmt: skip
    return markdown(
        ["On", "Variant", "Seeds", "MSE", "MAE", "Change", MODULATION, "Parameters", "MACs"], rows
    )


def claims_table(results: Results, claims: Sequence[Claim]) -> str:
    rows = []
    for claim in claims:
        found = judge(claim, results)
        interval = " to ".join(map(percent, found.interval)) if found.interval else NOTHING
        rows.append(
            [claim.text, percent(claim.paper), percent(found.ratio), interval, found.seeds, found.verdict]
        )
    return markdown(["Claim", "Paper", "Ours", "95% interval", "Seeds", "Verdict"], rows)


def verdicts_table(results: Results, claims: Sequence[Claim]) -> str:
    """Only the claims that clearly hold, or clearly do not."""
    findings = [(claim, judge(claim, results)) for claim in claims]
    rows = [
        [claim.text, percent(claim.paper), percent(found.ratio), found.verdict]
        for claim, found in findings
        if found.decided
    ]
    return markdown(["Claim", "Paper", "Ours", "Verdict"], rows)


def experiments_table(experiments: Iterable[Experiment]) -> str:
    return markdown(["Name", "Experiment"], ([f"`{each.name}`", each.title] for each in experiments))


def sources_table() -> str:
    rows = [
        [
            name,
            f"`{one.file}`",
            f"{one.rows:,} x {one.channels}",
            "yes" if one.downloads else "no",
            one.origin,
        ]
        for name, one in SOURCES.items()
        if one.origin != "generated"
    ]
    return markdown(["Name", "File", "Rows used x channels", "`--download`", "Source"], rows)
