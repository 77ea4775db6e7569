"""All that the runner knows. To add a paper, give it a folder like `dpr_paper`, and name its parts here."""

from collections.abc import Callable

from matplotlib.figure import Figure

from benchmarks.papers.dpr_paper import claims as dpr_claims
from benchmarks.papers.dpr_paper import experiments as dpr_experiments
from benchmarks.papers.dpr_paper import report as dpr_report
from benchmarks.papers.pcr_paper import claims as pcr_claims
from benchmarks.papers.pcr_paper import experiments as pcr_experiments
from benchmarks.papers.pcr_paper import report as pcr_report
from benchmarks.papers.results import Results
from benchmarks.papers.tables import experiments_table, sources_table, verdicts_table

EXPERIMENTS = {each.name: each for each in (*pcr_experiments.EXPERIMENTS, *dpr_experiments.EXPERIMENTS)}

# The generated parts of docs/papers.md.
VERDICTS: dict[str, Callable[[Results], str]] = {
    "dpr-verdicts": lambda results: verdicts_table(results, dpr_claims.CLAIMS),
    "pcr-verdicts": lambda results: verdicts_table(results, pcr_claims.CLAIMS),
}
# The generated parts of the README beside the raw results, and its pictures.
BLOCKS: dict[str, Callable[[Results], str]] = {
    "experiments": lambda _: experiments_table(EXPERIMENTS.values()),
    "sources": lambda _: sources_table(),
    **dpr_report.BLOCKS,
    **pcr_report.BLOCKS,
}
FIGURES: dict[str, Callable[[Results], Figure]] = dpr_report.FIGURES | pcr_report.FIGURES
