"""Which rows train, validate and test under each protocol."""

import bisect
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

PROTOCOLS = ("paper", "tslib")

_ETT_BORDERS = {"etth": (8640, 11520, 14400), "ettm": (34560, 46080, 57600)}  # 12, 4 and 4 months
_LONGEST_CYCLE = 1000  # times the longest horizon, this is the limit of a model's head
_PAPER_LOOKBACKS = {"national_illness": 24, "illness": 24, "ili": 24, "covid19": 36, "sunspots": 36}


class Split(NamedTuple):
    """The rows that each part's windows may read, look-back included."""

    train: slice
    validation: slice
    test: slice


def benchmark_key(name: str | None) -> str:
    """A benchmark is known by its file name: "data/ETTm1.csv.gz" is "ettm1"."""
    return Path(name or "").name.partition(".")[0].lower()


def default_lookback(
    rows: int, horizon: int, protocol: str | None, name: str | None, season: int | None = None
) -> int:
    if protocol == "paper":
        return _PAPER_LOOKBACKS.get(benchmark_key(name), 96)
    if protocol == "tslib":
        return 96
    # In a short series every row of look-back costs a training window, and adds weights to fit. On nine
    # tables of 144 to 500 rows, this gave 0.78 times a seasonal naive forecast's MAE, and the longest
    # possible look-back 0.92.
    useful = max(2 * horizon, 2 * (season or 0), rows // 10)
    return max(8, min(96, useful, (rows - 3 * horizon) // 3))


def covering(lookback: int, cycles: Iterable[int], rows: int, horizon: int) -> int:
    """Lengthen a look-back to the longest cycle at which a quarter of the training rows start a window."""
    room = min(_LONGEST_CYCLE, _borders(rows, horizon, None, "")[0] * 3 // 4 - horizon)
    return max(lookback, *(cycle for cycle in (0, *cycles) if cycle <= max(room, 0)))


def can_split(rows: int, horizon: int) -> bool:
    """Whether the training rows hold a window with the default look-back."""
    return _borders(rows, horizon, None, "")[0] >= default_lookback(rows, horizon, None, None) + horizon


def split_rows(rows: int, lookback: int, horizon: int, protocol: str | None, name: str | None) -> Split:
    """Split `rows` rows so that each part has a window, or raise with the number of rows needed."""
    key = benchmark_key(name)

    def fits(count: int) -> bool:
        parts = _split(count, lookback, horizon, protocol, key)
        return parts.test.stop <= count and all(p.stop - p.start >= lookback + horizon for p in parts)

    if fits(rows):
        return _split(rows, lookback, horizon, protocol, key)
    task = f"a look-back of {lookback:,} and a horizon of {horizon:,}"
    under = f" under the {protocol!r} protocol" if protocol else ""
    plenty = rows + 100_000 + 20 * (lookback + horizon)
    if not fits(plenty):
        raise ValueError(f"{task} do not fit in the fixed splits of {name}{under}")
    needed = bisect.bisect(range(plenty), False, lo=rows, key=fits)
    raise ValueError(f"the data has {rows:,} rows, but {task} need {needed:,}{under}")


def validating_on_values(split: Split, values: np.ndarray, lookback: int, horizon: int) -> Split:
    """If the validation rows are all empty, as in a closed season, add as many from before the gap."""
    filled = np.flatnonzero(~np.isnan(values[: split.validation.stop]).all(1))
    if not len(filled) or filled[-1] >= split.train.stop:
        return split
    stop = max(int(filled[-1]) + 1 - (split.validation.stop - split.train.stop), lookback + horizon)
    return Split(slice(0, stop), slice(stop - lookback, split.validation.stop), split.test)


def _split(rows: int, lookback: int, horizon: int, protocol: str | None, key: str) -> Split:
    train, validation, test = _borders(rows, horizon, protocol, key)
    reach = 0 if protocol == "paper" else lookback
    return Split(slice(0, train), slice(train - reach, validation), slice(validation - reach, test))


def _borders(rows: int, horizon: int, protocol: str | None, key: str) -> tuple[int, int, int]:
    """Where each part ends. A named protocol rounds as the code behind its published figures does."""
    if protocol and key[:4] in _ETT_BORDERS:
        return _ETT_BORDERS[key[:4]]
    if protocol == "paper":
        train, validation = (0.6, 0.2) if key.startswith("exchange") else (0.7, 0.1)
        return int(rows * train), int(rows * train) + int(rows * validation), rows
    if protocol == "tslib" and key.startswith("pems"):
        return int(rows * 0.6), int(rows * 0.8), rows
    if protocol == "tslib":
        return int(rows * 0.7), rows - int(rows * 0.2), rows
    test_start = rows - max(int(rows * 0.2), horizon)
    return min(int(rows * 0.7), test_start - horizon), test_start, rows
