"""What the PCR paper claims, with those of its figures that our summary of it has."""

from collections.abc import Iterator, Sequence

from benchmarks.datasets import GALAXIES
from benchmarks.papers.pcr_paper.experiments import GALAXY, RIVALS, SMALL_SETS, TIMED, VARIANTS
from benchmarks.papers.results import Results
from benchmarks.papers.tables import Cell
from benchmarks.papers.verdicts import Claim

# Falls in MSE, in per cent. PCR-K4's are the two ends of a range, matched to backbones by Dense ID's.
_FALLS = {
    ("PCR-K4", "Frozen"): {"DLinear": 3.86, "PatchTST": 14.25},
    ("Dense ID", "Frozen"): {"DLinear": 3.76, "PatchTST": 13.40, "ITransformer": 9.79},
    ("Persistent ID", "Identity + input"): {"PatchTST": 2.51, "ITransformer": 0.36},
    ("Joint", "Persistent ID"): {"DLinear": 0.72, "PatchTST": 1.71, "ITransformer": 3.83},
}


def judged_cells(results: Results, backbone: str, cells: Sequence[Cell]) -> list[Cell]:
    """The cells where every variant has two seeds, or failing that one, or failing that all cells."""
    seeds = {
        cell: set.intersection(
            *(set(results.over_seeds(each.on(*cell))) for each in VARIANTS[backbone].values())
        )
        for cell in cells
    }
    enough = min(2, max(map(len, seeds.values())))
    return [cell for cell in cells if len(seeds[cell]) >= enough]


def backbone_claims(backbone: str, cells: Sequence[Cell]) -> Iterator[Claim]:
    def claim(text: str, winner: str, losers: Sequence[str], figure: str = "test_mse") -> Claim:
        variants = VARIANTS[backbone]
        pairs = [
            (variants[winner].on(*cell), variants[loser].on(*cell)) for cell in cells for loser in losers
        ]
        fall = _FALLS.get((winner, losers[0]), {}).get(backbone) if figure == "test_mse" else None
        return Claim(f"{backbone}: {text}", pairs, fall and 1 - fall / 100, figure)

    for winner in ("PCR-K4", "Dense ID"):
        yield claim(f"{winner} beats the frozen model", winner, ["Frozen"])
    for loser in ("Global", "Random"):
        yield claim(f"Persistent ID beats {loser}", "Persistent ID", [loser])
    if backbone == "DLinear":
        yield claim("input routing beats Persistent ID", "Input", ["Persistent ID"])
    else:
        for loser in ("Input", "Identity + input"):
            yield claim(f"Persistent ID beats {loser}", "Persistent ID", [loser])
    yield claim("the joint fit beats the frozen one", "Joint", ["Persistent ID"])
    yield claim("PCR-K4 beats MoLE, CCM and VE", "PCR-K4", RIVALS)
    yield claim("it beats them in MAE too (not the paper's claim)", "PCR-K4", RIVALS, "test_mae")
    # A mean over the three would hide a tie with VE behind MoLE's cost.
    yield claim("it has fewer parameters than VE", "PCR-K4", ["VE"], "parameters")
    pairs = [
        (TIMED[backbone]["PCR-K4"].on(data, 96), TIMED[backbone]["VE"].on(data, 96)) for data in SMALL_SETS
    ]
    yield Claim(f"{backbone}: it has a lower latency than VE", pairs, figure="latency_ms")


def galaxy_claims() -> Iterator[Claim]:
    separated = [data for data, separation in GALAXIES.items() if separation]
    for winner, losers in {
        "Persistent ID": ("Global", "Random", "Input", "Grouped"),
        "Grouped": ("Random", "Input"),
    }.items():
        for loser in losers:
            pairs = [(GALAXY[winner].on(data), GALAXY[loser].on(data)) for data in separated]
            yield Claim(f"GalaxyTS: {winner} beats {loser}", pairs)
