"""The rows that a model has learned from, and how they are recognised in a later table.

They are known by their values, since a table may have no times, and other data may have the same ones. Each
value leaves a mark of four bits. A later table is slid along the marks, channel by channel, as a long table's
series can be cut apart. So rows are still found when some values were revised, or lost their last digits.
Where the values say too little, or repeat, they are compared only at the place that the times give.

Rows in other units, or rounded by more than about a thousandth of a deviation, count as other data. Without
times, two tables must share about 16 varied rows, and an exactly periodic series is compared from row 0.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from torch import Tensor

from dpr.forecaster.dataset import Dataset, checksum
from dpr.tables.table import Table
from dpr.training.windows import Windows

_MISSING, _UNCHANGED, _MARKS = 0, 1, 16  # the other marks are hashes of a value
_RESOLUTION = 256  # steps to a standard deviation
_MOST_CELLS, _FEWEST_CHANNELS = 2**20, 4  # a larger table is known by a sample of its channels
_DISAGREEMENT = 0.25  # the most that a match has, as a share of what unrelated rows have
# A match's evidence is minus the log of its chance. A varied value gives 2.6, and a coin's change of side 1.
_SEARCHED, _REPEATED, _EXPECTED = 40, 13, 7  # the least: at any place, within a channel, where the times say
_TIME_STRIDE = 8  # one row's time is enough to line two tables up
_QUORUM = 0.25  # of the channels; fewer may be columns that other data shares, or chance


class Seen(NamedTuple):
    """The table of one fit. Its first `before_test` rows trained the model, or validated it."""

    training: int
    before_test: int
    rows: int
    channels: int
    checksums: Sequence[str]  # of the rows before the test rows, and of the rest
    marked: Sequence[int] = ()  # the channels that have marks; none in a run that was saved without them
    marks: np.ndarray = np.empty((0, 0), np.uint8)  # [marked, before_test]
    times: np.ndarray = np.empty(0)  # of every few rows

    @classmethod
    def described(cls, facts: Mapping[str, Any], training: int) -> Self:
        return cls(training, *(facts[key] for key in ("rows_before_test", "rows", "channels", "checksums")))

    @classmethod
    def of(cls, data: Dataset) -> Self:
        seen = cls.described(data.facts, data.split.train.stop)
        moving = np.flatnonzero(~data.channels.constant).tolist() or [0]
        marked = moving[:: math.ceil(len(moving) / max(_FEWEST_CHANNELS, _MOST_CELLS // seen.before_test))]
        marks = _marks(data.series[: seen.before_test, marked])
        times = _times(data.table)[: seen.before_test : _TIME_STRIDE].copy()
        return seen._replace(marked=marked, marks=marks, times=times)

    def places(self, series: Tensor, table: Table) -> set[int] | None:
        """The rows of `series` at which this table starts, which may be negative. None if it cannot tell."""
        series = series[:, : self.channels]
        if checksum(series[: self.before_test]) == self.checksums[0]:
            return {0}
        if not self.marked:
            return self._places_without_marks(series)
        pairs = list(zip(self.marks, _marks(series[:, self.marked]), strict=True))
        _, ours, theirs = np.intersect1d(self.times, _times(table), return_indices=True)
        timed = int(theirs[0] - ours[0] * _TIME_STRIDE) if len(ours) else None

        def expected(old: np.ndarray, new: np.ndarray) -> int | None:
            return timed if timed is not None and _evidence(old, new, timed) >= _EXPECTED else None

        found = []
        for old, new in pairs:
            if not _repeats(old):
                place = expected(old, new)
                found.append(_find(old, new) if place is None else place)
        found = found or [expected(*pair) for pair in pairs]
        places = [place for place in found if place is not None]
        return set(places) if len(places) >= _QUORUM * len(found) else set()

    def _places_without_marks(self, series: Tensor) -> set[int] | None:
        """Find the test rows at the table's end, or the training rows, by their mean 0 and variance 1."""
        if checksum(series[self.before_test - self.rows :]) == self.checksums[1]:
            return {len(series) - self.rows}
        values = series[:, :_FEWEST_CHANNELS].cpu().double().numpy()
        terms = np.nan_to_num(np.stack([values, values**2 - 1], -1))
        sums = np.pad(terms, [(1, 0), (0, 0), (0, 0)]).cumsum(0)
        standard = (np.abs(sums[self.training :] - sums[: -self.training]) < 3e-7 * self.training).all(-1)
        places = np.flatnonzero(standard.mean(1) >= 0.5)
        return {int(places[0])} if len(places) == 1 else None


def check_unseen(fits: Sequence[Seen], windows: Windows, table: Table, part: str) -> None:
    """Raise if the model has seen the targets of `windows`, the "test" or "validation" `part` of `table`."""
    scored = windows.target_rows
    for seen in fits:
        places = seen.places(windows.series, table)
        if places is None:
            warnings.warn(
                "this run was saved without a record of its rows, and the data is not the table that it was "
                f"fitted on, so the model may have been trained on these {part} rows",
                stacklevel=3,
            )
        count, how = (
            (seen.before_test, "trained or validated") if part == "test" else (seen.training, "trained")
        )
        overlaps = [range(max(scored.start, at), min(scored.stop, at + count)) for at in places or ()]
        if rows := max(overlaps, key=len, default=None):
            first, last = rows[0], rows[-1]
            times = (
                "" if table.times is None else " ({} to {})".format(*table.times[[first, last]].astype(str))
            )
            raise ValueError(
                f"rows {first + 1:,} to {last + 1:,}{times} would be scored as {part} rows, but the model "
                f"was {how} on them; give the table that it was last fitted on, or one that ends later "
                '(evaluate with split="all" scores any rows)'
            )


def _times(table: Table) -> np.ndarray:
    """Each row's time as a number, or without times its position."""
    times = pd.RangeIndex(len(table.values)) if table.times is None else table.times
    if isinstance(times, pd.DatetimeIndex | pd.TimedeltaIndex):
        times = times.as_unit("us")
    return np.asarray(getattr(times, "asi8", times), np.float64)


def _marks(series: Tensor) -> np.ndarray:
    """[rows, C] -> [C, rows]. A value that repeats the last says nothing new, and has a mark of its own."""
    steps = (series.T * _RESOLUTION).round().cpu().numpy()
    change = np.diff(steps, prepend=np.float32("nan"))
    hashes = np.nan_to_num(steps).astype(np.int64).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    hashes = (hashes ^ hashes >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)
    marks = np.where(change == 0, _UNCHANGED, 2 + hashes.astype(np.int32) % (_MARKS - 2))
    return np.where(np.isnan(change), _MISSING, marks).astype(np.uint8, order="C")


def _repeats(marks: np.ndarray) -> bool:
    """Whether a channel is like the hour of the day, which new rows and other data have as well."""
    first, second = np.array_split(marks, 2)
    return _find(first, second, _REPEATED) is not None


def _find(old: np.ndarray, new: np.ndarray, least: float = _SEARCHED) -> int | None:
    """The row of `new` at which `old` starts, if they overlap."""
    size = 1 << (len(old) + len(new)).bit_length()

    def spectrum(marks: np.ndarray) -> np.ndarray:
        changed = marks > _UNCHANGED
        phasors = np.exp(2j * np.pi * np.arange(_MARKS) / (_MARKS - 2))[marks] * changed
        return np.fft.fft(phasors - changed * phasors.sum() / max(changed.sum(), 1), size)

    shifts = np.arange(1 - len(old), len(new))
    correlation = np.fft.ifft(spectrum(new) * spectrum(old).conj()).real[shifts]
    overlap = np.minimum(len(new), shifts + len(old)) - shifts.clip(min=0)
    best = int(shifts[np.argmax(correlation / np.sqrt(overlap))])
    return best if _evidence(old, new, best) >= least else None


def _evidence(old: np.ndarray, new: np.ndarray, shift: int) -> float:
    """Minus the log of the chance that `old`, placed at the row `shift` of `new`, agrees so well; or 0."""
    a, b = old[max(-shift, 0) :][: len(new) - max(shift, 0)], new[max(shift, 0) :][: len(old) + min(shift, 0)]
    compared = (np.minimum(a, b) != _MISSING) & (np.maximum(a, b) > _UNCHANGED)
    agreeing = int((a == b)[compared].sum())
    if not agreeing:
        return 0
    counts = np.bincount(old, minlength=_MARKS)[2:]
    chance = min(np.square(counts / counts.sum()).sum(), 0.5)
    if 1 - agreeing / compared.sum() > _DISAGREEMENT * (1 - chance):
        return 0
    # The row of a rare change is evidence too. It counts half, since a spike is two changes.
    return -agreeing * (math.log(chance) + math.log(counts.sum() / len(old)) / 2)
