"""Numbers that stand for a missing value, such as -9999."""

from itertools import product

import numpy as np

from dpr.common.messages import argument, counted, listed
from dpr.tables.read_options import ReadOptions

# -99, 999.9, -9999 and so on, also as float32 saves them
_ALL = [sign * (10**size - 1) / scale for sign, size, scale in product((1, -1), range(2, 8), (1, 10, 100))]
_NINES = sorted({float(kind(each)) for each in _ALL for kind in (float, np.float32) if not -99 < each <= 999})


def clear_sentinels(
    values: np.ndarray, places: np.ndarray, names: list[str], options: ReadOptions, notes: list[str]
) -> list[str]:
    """Blank each -9999 or the like that lies apart from its column's values. `places` order the rows in time.

    It is judged by the first two thirds of the table, which hold no test row, and by any more rows that come
    before it. Return those that are safe to blank in every column of a later file. Any other negative whole
    number that recurs, and lies apart, is the user's to judge.
    """
    if options.missing == ():
        return []
    low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    nines = [value for value in _NINES if low <= value <= high and (values == value).any()]
    early, safe = 2 * (places.max() + 1) // 3, []
    for value in nines:
        hits, word, cleared = values == value, f"{value:.7g}", []
        for column in np.flatnonzero(hits.any(axis=0)).tolist():
            before = values[places < max(early, places[hits[:, column]].min()), column]
            if _lies_apart(value, before[~np.isin(before, nines)], 0 if value <= -999 else 10):
                values[hits[:, column], column] = np.nan
                cleared.append(names[column])
        if cleared:
            notes.append(
                f"Took {word} for a missing value in {listed(cleared)}; see {argument('missing', [])}."
            )
            if all(_lies_apart(value, column, 0) for column in values.T):
                safe.append(word)
    lowest = np.fmin.reduce(values)
    for column in np.flatnonzero((lowest < 0) & (lowest % 1 == 0) & (options.missing is None)).tolist():
        hits, word = values[:, column] == lowest[column], f"{lowest[column]:.12g}"
        if hits.sum() >= 3 and _lies_apart(lowest[column], rest := values[~hits, column], 10):
            found = f"column {names[column]!r} holds {word} in {counted(hits.sum(), 'row')}"
            others = f"apart from its other values ({np.nanmin(rest):g} to {np.nanmax(rest):g})"
            advice = f"give {argument('missing', word)}; if it is real, {argument('missing', [])}"
            raise ValueError(f"{found}, {others}. If that stands for a missing value, {advice}")
    return safe


def _lies_apart(value: float, others: np.ndarray, least: int) -> bool:
    """Far from `least` or more values, for their range and its own size; or the only one below zero."""
    rest = np.unique(others[~np.isnan(others)])
    if len(rest) < max(least, 1):
        return not least
    gap = max(rest[0] - value, value - rest[-1])
    spacing = np.median(np.diff(rest)) if len(rest) > 1 else 0
    sole_negative = value < 0 <= rest[0] and (value <= -999 or gap > 5 * spacing)
    return bool(gap > max(rest[-1] - rest[0], abs(value) / 2) or sole_negative)
