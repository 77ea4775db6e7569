"""The seeded cases of a sweep. Every axis is stratified, so even a few cases reach both ends of each."""

import itertools
import math
import random
from dataclasses import replace

from dpr.bench.cases import Case
from dpr.bench.ridge import RidgeCase

MAX_BYTES = 256 << 20
# Of a forward pass. Past this a case only repeats its tiles, and would take most of the sweep's time.
MAX_FLOPS = 10**10
MAX_SUPPORTS = 500_000  # in all of a case's problems: PyTorch's forms hold them at once


class Draws:
    """Each method gives one value a case."""

    def __init__(self, seed: int | str, count: int):
        self._random, self._count = random.Random(seed), count

    def _shuffled(self, values: list) -> list:
        return self._random.sample(values, len(values))

    def fractions(self) -> list[float]:
        """0, 1, and one from each equal step between them."""
        inner = self._count - 2
        values = [0.0, 1.0, *((i + self._random.random()) / inner for i in range(inner))]
        return self._shuffled(values[: self._count])

    def sizes(self, low: int, high: int) -> list[int]:
        """Even on a log scale."""
        return [round(low * (high / low) ** fraction) for fraction in self.fractions()]

    def one_in(self, n: int) -> list[bool]:
        return self._shuffled([i % n == n - 1 for i in range(self._count)])

    def kernels(self, most: int, widest: int) -> list[tuple[int, ...]]:
        counts = self._shuffled([1 + i % most for i in range(self._count)])
        return [tuple(sorted(self._random.sample(range(1, widest + 1), n))) for n in counts]


def dpr_cases(seed: int, count: int, half: str = "bfloat16") -> list[Case]:
    draws = Draws(seed, count)
    channels = [
        1 << round(math.log2(d)) if is_power_of_two else d
        for d, is_power_of_two in zip(draws.sizes(16, 2048), draws.one_in(2), strict=True)
    ]
    axes = (
        draws.sizes(1, 4096),
        channels,
        draws.kernels(4, 15),
        draws.sizes(2, 32),
        [half if is_half else "float32" for is_half in draws.one_in(5)],
        draws.one_in(4),  # causal
        draws.one_in(5),  # transposed
        draws.one_in(5),  # frozen
    )
    cases = [Case(1, *values) for values in zip(*axes, strict=True)]
    cases = _with_options(cases, Draws(f"features {seed}", count))
    return _with_batch_sizes(cases, draws.fractions())


def _with_options(cases: list[Case], draws: Draws) -> list[Case]:
    is_step = itertools.cycle((True, False))  # among the causal cases
    return [
        replace(case, masked=masked, top_k=2 if has_top_k else None, step=case.causal and next(is_step))
        for case, masked, has_top_k in zip(cases, draws.one_in(5), draws.one_in(5), strict=True)
    ]


def _with_batch_sizes(cases: list[Case], fractions: list[float]) -> list[Case]:
    """Each fraction places a case on a log scale from one sequence to MAX_BYTES, within MAX_FLOPS."""
    most_by_bytes = [MAX_BYTES // case.bytes for case in cases]
    most_by_flops = [max(1, MAX_FLOPS // case.flops(backward=False)) for case in cases]
    # The largest fraction goes to the case that MAX_FLOPS lets come closest to MAX_BYTES.
    reach = [min(1, flops / size) for flops, size in zip(most_by_flops, most_by_bytes, strict=True)]
    largest, cheapest = fractions.index(max(fractions)), reach.index(max(reach))
    fractions[largest], fractions[cheapest] = fractions[cheapest], fractions[largest]
    return [
        replace(case, sequences=min(round(most_by_bytes[i] ** fractions[i]), most_by_flops[i]))
        for i, case in enumerate(cases)
    ]


def ridge_cases(seed: int, count: int) -> list[RidgeCase]:
    draws = Draws(seed, count)
    axes = draws.fractions(), draws.sizes(2, 32), draws.sizes(1, 6), draws.one_in(2), draws.one_in(3)
    cases = []
    for fraction, experts, k, binding, is_fp32 in zip(*axes, strict=True):
        case = RidgeCase(1, experts, min(k, experts), dtype="float32" if is_fp32 else "float64")
        while case.supports > MAX_SUPPORTS:
            case = replace(case, k=case.k - 1)
        problems = round((MAX_SUPPORTS // case.supports) ** fraction)
        cases.append(replace(case, problems=problems, binding=binding and case.k < experts))
    return cases
