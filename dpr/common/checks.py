"""Argument checks that the layer, the models and the forecaster share."""

import math
from collections.abc import Iterable
from numbers import Integral, Real

from dpr.common.messages import argument


def check_counts(least: int = 1, /, **values: object) -> None:
    """Raise unless each value is a whole number of at least `least`, and not absurdly large."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{argument(name)} is {value!r}, but should be a whole number")
        if not least <= int(value) < 2**32:
            raise ValueError(f"{argument(name)} is {value}, but should be at least {least} and below 2**32")


def check_range(low: float, high: float = math.inf, /, **values: object) -> None:
    """Raise unless each value is a number with low <= value < high."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{argument(name)} is {value!r}, but should be a number")
        if not low <= float(value) < high:
            raise ValueError(f"{argument(name)} is {value}, but should be in [{low}, {high})")


def check_choice(choices: Iterable[object], /, **values: object) -> None:
    """Raise unless each value is one of `choices`."""
    allowed = list(choices)
    for name, value in values.items():
        if value not in allowed:
            raise ValueError(
                f"{argument(name)} is {value!r}, but should be one of {', '.join(map(repr, allowed))}"
            )
