"""Numbers that stand for a missing value, such as -9999."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from dpr.common.messages import argument, counted, listed
from dpr.tables.notes import Kind, Note, Notes

# -99, 999.9, -9999 and so on, also as float32 saves them
_ALL = [sign * (10**size - 1) / scale for sign, size, scale in product((1, -1), range(2, 8), (1, 10, 100))]
_NINES = sorted({float(kind(each)) for each in _ALL for kind in (float, np.float32) if not -99 < each <= 999})


class Sentinel(NamedTuple):
    value: float
    columns: list[int]  # where it stands for a missing value
    never_real: bool  # no column could hold it as a value, so it is safe to blank in all of a later file

    @property
    def word(self) -> str:
        return f"{self.value:.7g}"


def find_sentinels(values: np.ndarray, steps: np.ndarray) -> tuple[Sentinel, ...]:
    """Each -9999 or the like that lies apart from its column's values. `steps` order the rows in time.

    It is judged by the first two thirds of the table, which hold no test row, and by any more rows that come
    before it.
    """
    low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    nines = [value for value in _NINES if low <= value <= high and (values == value).any()]
    early = 2 * (steps.max() + 1) // 3
    sentinels = []
    for value in nines:
        hits, columns = values == value, []
        for column in np.flatnonzero(hits.any(axis=0)).tolist():
            before = values[steps < max(early, steps[hits[:, column]].min()), column]
            if _lies_apart(value, before[~np.isin(before, nines)], least=0 if value <= -999 else 10):
                columns.append(column)
        if columns:
            values = without_sentinels(values, [Sentinel(value, columns, False)])
            never_real = all(_lies_apart(value, column, least=0) for column in values.T)
            sentinels.append(Sentinel(value, columns, never_real))
    return tuple(sentinels)


def without_sentinels(values: np.ndarray, sentinels: Sequence[Sentinel]) -> np.ndarray:
    values = values.copy(order="K") if sentinels else values
    for sentinel in sentinels:
        for column in sentinel.columns:
            values[values[:, column] == sentinel.value, column] = np.nan
    return values


def sentinel_notes(sentinels: Sequence[Sentinel], names: Sequence[str]) -> Notes:
    notes = []
    for sentinel in sentinels:
        fact = f"Took {sentinel.word} for a missing value in {listed([names[at] for at in sentinel.columns])}"
        notes.append(Note(Kind.REPLACED, fact, f"see {argument('missing', [])}"))
    return tuple(notes)


def check_no_other_sentinel(values: np.ndarray, names: Sequence[str]) -> None:
    """Any other negative whole number that recurs, and lies apart, is the user's to judge."""
    lowest = np.fmin.reduce(values)
    for column in np.flatnonzero((lowest < 0) & (lowest % 1 == 0)).tolist():
        hits, word = values[:, column] == lowest[column], f"{lowest[column]:.12g}"
        if hits.sum() >= 3 and _lies_apart(lowest[column], rest := values[~hits, column], least=10):
            found = f"column {names[column]!r} holds {word} in {counted(hits.sum(), 'row')}"
            others = f"apart from its other values ({np.nanmin(rest):g} to {np.nanmax(rest):g})"
            advice = f"give {argument('missing', word)}; if it is real, {argument('missing', [])}"
            raise ValueError(f"{found}, {others}. If that stands for a missing value, {advice}")


def _lies_apart(value: float, others: np.ndarray, least: int) -> bool:
    """Far from `least` or more values, for their range and its own size; or the only one below zero."""
    rest = np.unique(others[~np.isnan(others)])
    if len(rest) < max(least, 1):
        return least == 0
    gap = max(rest[0] - value, value - rest[-1])
    spacing = np.median(np.diff(rest)) if len(rest) > 1 else 0
    sole_negative = value < 0 <= rest[0] and (value <= -999 or gap > 5 * spacing)
    return bool(gap > max(rest[-1] - rest[0], abs(value) / 2) or sole_negative)
