"""What the PCR paper claims, with those of its figures that our summary of it has."""

from collections.abc import Iterable, Iterator

from benchmarks.datasets import GALAXIES
from benchmarks.papers.pcr_paper.experiments import GALAXY, SETS, VARIANTS
from benchmarks.papers.plan import Variant
from benchmarks.papers.verdicts import Claim

# PCR-K4's MSE over the frozen model's. The summary gives a range over the backbones, and these are its ends.
_PAPER_RATIOS = {"DLinear": 1 - 0.0386, "PatchTST": 1 - 0.1425}


def _beats(
    text: str, winner: Variant, loser: Variant, sets: Iterable[str], paper: float | None = None
) -> Claim:
    return Claim(text, [(winner.on(data), loser.on(data)) for data in sets], paper)


def _galaxy() -> Iterator[Claim]:
    separated = [data for data, separation in GALAXIES.items() if separation > 0]
    losers = {"Persistent ID": ("Global", "Random", "Input", "Grouped"), "Grouped": ("Random", "Input")}
    for winner in losers:
        for loser in losers[winner]:
            yield _beats(f"GalaxyTS: {winner} beats {loser}", GALAXY[winner], GALAXY[loser], separated)


def _real(backbone: str) -> Iterator[Claim]:
    variants, sets = VARIANTS[backbone], SETS[backbone]
    text = f"{backbone}: PCR-K4 beats the frozen model"
    yield _beats(text, variants["PCR-K4"], variants["Frozen"], sets, _PAPER_RATIOS[backbone])
    # DLinear is the paper's exception, where routing by the input wins.
    on_input = ("Input", "Persistent ID") if backbone == "DLinear" else ("Persistent ID", "Input")
    for winner, loser in (("Persistent ID", "Global"), ("Persistent ID", "Random"), on_input):
        yield _beats(f"{backbone}: {winner} beats {loser}", variants[winner], variants[loser], sets)


CLAIMS = [*_galaxy(), *_real("DLinear"), *_real("PatchTST")]
