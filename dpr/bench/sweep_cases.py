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
    plain, more = [Case(1, *values) for values in zip(*axes, strict=True)], Draws(f"features {seed}", count)
    steps = itertools.cycle((True, False))  # among the causal cases
    ones = [
        replace(one, masked=masked, top_k=2 if hard else None, step=one.causal and next(steps))
        for one, masked, hard in zip(plain, more.one_in(5), more.one_in(5), strict=True)
    ]
    filling = [MAX_BYTES // one.bytes for one in ones]
    allowed = [max(1, MAX_FLOPS // one.flops(backward=False)) for one in ones]
    fractions = draws.fractions()
    # The largest input goes to a case that can afford it.
    top, able = (
        fractions.index(max(fractions)),
        max(range(count), key=lambda i: min(1, allowed[i] / filling[i])),
    )
    fractions[top], fractions[able] = fractions[able], fractions[top]
    return [
        replace(one, sequences=min(round(full**fraction), most))
        for one, full, most, fraction in zip(ones, filling, allowed, fractions, strict=True)
    ]


def ridge_cases(seed: int, count: int) -> list[RidgeCase]:
    draws = Draws(seed, count)
    axes = draws.fractions(), draws.sizes(2, 32), draws.sizes(1, 6), draws.one_in(2), draws.one_in(3)
    cases = []
    for fraction, experts, k, binding, single in zip(*axes, strict=True):
        one = RidgeCase(1, experts, min(k, experts), dtype="float32" if single else "float64")
        while one.supports > MAX_SUPPORTS:
            one = replace(one, k=one.k - 1)
        problems = round((MAX_SUPPORTS // one.supports) ** fraction)
        cases.append(replace(one, problems=problems, binding=binding and one.k < experts))
    return cases
