"""Small questions about a sequence of numbers."""

import numpy as np


def commonest(values: np.ndarray) -> tuple[float, float]:
    """The commonest value, the least of any that tie, and its share."""
    each, counts = np.unique(values, return_counts=True)
    return each[counts.argmax()].item(), counts.max() / len(values)


def distinct(ordered: np.ndarray) -> np.ndarray:
    """`np.unique` of sorted values, at a fraction of its cost."""
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def in_order(values: np.ndarray, share: float = 1) -> bool:
    """Whether this share of the values rise, or this share fall."""
    gaps = np.diff(values).astype(float)
    return bool(gaps.any() and max(np.mean(gaps >= 0), np.mean(gaps <= 0)) >= share)


def are_whole(numbers: np.ndarray) -> bool:
    """Missing values do not count. The first rows usually settle it, and spare a pass over the rest."""
    return not any((np.floor(part) < part).any() for part in (numbers[:100], numbers))
