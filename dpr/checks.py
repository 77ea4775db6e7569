"""Argument checks that the layer, the models and the forecaster share."""

import math
from numbers import Integral, Real


def check_counts(least: int = 1, /, **values: object) -> None:
    """Raise unless each value is a whole number of at least `least`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} is {value!r}, but should be a whole number")
        if int(value) < least:
            raise ValueError(f"{name} is {value}, but should be at least {least}")


def check_range(low: float, high: float = math.inf, /, **values: object) -> None:
    """Raise unless each value is a number with low <= value < high."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} is {value!r}, but should be a number")
        if not low <= float(value) < high:
            raise ValueError(f"{name} is {value}, but should be in [{low}, {high})")
