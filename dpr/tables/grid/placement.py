"""Give each row its place on its series' grid, and put its values there."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpr.common.messages import argument, counted
from dpr.tables.grid.axis import Axis, IndexForm
from dpr.tables.grid.frequency import Frequency
from dpr.tables.grid.grids import CLOSED, Even, Fit
from dpr.tables.grid.timeline import Timeline
from dpr.tables.ids import SeriesIds
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import check_cells
from dpr.tables.times.step import DAY, HOUR, MONTH, WEEK, Step

_EVENTS = {
    "closed": (Kind.DROPPED, "Left out {} outside the usual days and hours"),
    "moved": (Kind.MOVED, "Moved {} to the nearest step"),
    "between": (Kind.DROPPED, "Left out {} between two steps"),
    "mean": (Kind.MERGED, "Averaged {} with another of the same step"),
    "sum": (Kind.MERGED, "Added {} to another of the same step"),
    "gap": (Kind.MOVED, "Closed the gap before {}, as over 90% of the steps are empty"),
    "missing": (Kind.INSERTED, "Inserted {} where the times have gaps"),
    "zero": (Kind.INSERTED, "Inserted {} of zeros where the table has none"),
}
_CALENDAR_STEPS = np.array([HOUR, DAY, WEEK, MONTH, 3 * MONTH, 12 * MONTH])


class _Placed(NamedTuple):
    axis: Axis
    steps: np.ndarray  # each row's on the axis, or -1
    events: dict[str, np.ndarray]  # what was done, and at which times


@dataclass(frozen=True, eq=False)
class Placement:
    axes: list[Axis]  # one a series
    places: np.ndarray  # each row's in a flattened [steps, series], or -1. All series end at the last step
    notes: Notes

    @property
    def steps(self) -> int:
        return max(len(axis.stamps) for axis in self.axes)


def place_by_number(series: SeriesIds, numbering: range) -> Placement:
    """Without times, each row is one step, numbered from `numbering`'s start by its step."""
    groups = series.rows()
    form, grid = IndexForm("step"), Even(Step("number", numbering.step), numbering.start)
    steps = np.arange(max(map(len, groups)))
    numbers = grid.at(steps)
    placed = [
        _Placed(Axis(numbers[:count], form, grid, count - 1), steps[:count], {}) for count in map(len, groups)
    ]
    return _aligned(placed, groups, len(series.of_row), ())


def place_by_time(timeline: Timeline, frequency: Frequency) -> Placement:
    timeline, placed = frequency.applied_to(timeline), []
    end = _last_slot(timeline, frequency) if frequency.absent == "zero" else None
    for series, (rows, fit) in enumerate(zip(timeline.rows, frequency.grids, strict=True)):
        if fit and frequency.on_grid and not fit.exact:
            placed.append(_place_on_grid(timeline, series, fit, frequency, end))
        else:
            placed.append(_place_in_order(timeline.stamps[rows], timeline.form, fit))

    notes = [] if timeline.was_sorted else [Note(Kind.SORTED, "Sorted the rows by time, oldest first")]
    for event, (kind, fact) in _EVENTS.items():
        if parts := [each.events[event] for each in placed if len(each.events.get(event, ()))]:
            notes.append(Note(kind, fact.format(timeline.form.rows_at(np.concatenate(parts)))))
    return _aligned(placed, timeline.rows, len(timeline.stamps), tuple(notes))


def spread(
    values: np.ndarray, placement: Placement, frequency: Frequency | None, times: np.ndarray | None
) -> np.ndarray:
    """The values [rows, columns] at their places, as [steps, series * columns]."""
    places, steps, series = placement.places, placement.steps, len(placement.axes)
    check_cells(steps, series * values.shape[1])
    if np.array_equal(places, np.arange(steps * series)):
        return np.ascontiguousarray(values).reshape(steps, -1)
    table = np.full((steps * series, values.shape[1]), np.nan)
    if frequency and frequency.absent == "zero":
        starts = steps - np.array([len(axis.stamps) for axis in placement.axes])
        table[(np.arange(steps)[:, None] >= starts).ravel()] = 0
    used = slice(None) if places.min() >= 0 else places >= 0
    values, places = values[used], places[used]
    table[places] = values
    if frequency and times is not None and (shared := np.bincount(places)[places] > 1).any():
        rows = pd.DataFrame(values[shared])
        if frequency.aggregate == "sum":
            merged = _sums(rows, places[shared], times[used][shared])
        else:
            merged = rows.groupby(places[shared]).mean()
        table[merged.index] = merged
    return table.reshape(steps, -1)


def _sums(rows: pd.DataFrame, places: np.ndarray, stamps: np.ndarray) -> pd.DataFrame:
    """A sum is missing if the value of any of its times is."""
    by_time = rows.groupby([places, stamps]).sum(min_count=1)
    return by_time.groupby(level=0).sum().mask(by_time.isna().groupby(level=0).any())


def _aligned(placed: list[_Placed], groups: list[np.ndarray], rows: int, notes: Notes) -> Placement:
    lengths = np.array([len(each.axis.stamps) for each in placed])
    series = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    steps = np.concatenate([each.steps for each in placed])
    offsets = (lengths.max() - lengths) * len(groups) + np.arange(len(groups))  # of each series' first step
    places = np.full(rows, -1)
    places[np.concatenate(groups)] = np.where(steps >= 0, steps * len(groups) + offsets[series], -1)
    return Placement([each.axis for each in placed], places, notes)


def _last_slot(timeline: Timeline, frequency: Frequency) -> int:
    """The slot of the table's last row, on the grid that all its series share."""
    rows = timeline.all_rows[~np.isin(timeline.all_rows, frequency.left_out)]
    fit, step = frequency.grids[0], frequency.step
    assert fit
    assert step
    slots = np.setdiff1d(fit.slots(timeline.stamps[rows]), [CLOSED])
    if not len(slots):
        raise _misfit(step, "every row lies outside it")
    if len(slots) > 12 and _keep_to_a_longer_step(np.diff(slots), step):
        raise _misfit(step, f"the rows are {np.diff(slots).min():,} or more of those apart")
    check_cells(slots[-1] - slots[0], len(timeline.rows))
    return slots[-1]


def _place_in_order(times: np.ndarray, form: IndexForm, fit: Fit | None) -> _Placed:
    last = fit.slots(times[-1:])[0] if fit and not fit.exact else 0
    return _Placed(Axis(times, form, fit.grid if fit else None, last), np.arange(len(times)), {})


def _place_on_grid(
    timeline: Timeline, series: int, fit: Fit, frequency: Frequency, end: int | None
) -> _Placed:
    """`end` is the slot up to which absent rows are zeros, if they are."""
    times, grid, step = timeline.stamps[timeline.rows[series]], fit.grid, frequency.step
    assert step
    slots = fit.slots(times)
    kept = np.flatnonzero(slots != CLOSED)
    if len(kept) < 0.8 * len(times):
        raise _misfit(step, f"{counted(len(times) - len(kept), 'row')} lie outside it")
    events = {"closed": times[slots == CLOSED]}
    taken, starts, counts = np.unique(slots[kept], return_index=True, return_counts=True)
    if end is None:
        _check_own_step(timeline, series, np.diff(taken), frequency)
    if not fit.binned:  # of several rows near one step, the nearest is its value
        off = np.abs(times[kept] - grid.at(slots[kept]))
        further = (off > np.minimum.reduceat(off, starts).repeat(counts)) & (frequency.aggregate != "sum")
        events["moved"] = times[kept[(off > 1e-9 * step.duration) & ~further]]
        events["between"], kept = times[kept[further]], kept[~further]
    events[frequency.aggregate or "mean"] = times[kept[1:][np.diff(slots[kept]) == 0]]
    if end is None and taken[-1] - taken[0] >= max(10 * len(taken), 1000):
        events["gap"] = grid.at(taken[1:][np.diff(taken) > 1])
    else:
        every = np.arange(taken[0], (taken[-1] if end is None else max(end, taken[-1])) + 1)
        events[frequency.absent or "missing"] = grid.at(np.delete(every, taken - taken[0]))
        taken = every
    steps = np.full(len(times), -1)
    steps[kept] = np.searchsorted(taken, slots[kept])
    return _Placed(Axis(grid.at(taken), timeline.form, grid, taken[-1]), steps, events)


def _check_own_step(timeline: Timeline, series: int, apart: np.ndarray, frequency: Frequency) -> None:
    """Refuse a weekly series in a daily table. A short one may lack rows by chance, unless they are even."""
    rows, step = timeline.rows[series], frequency.step
    if step is None or len(apart) < 3 or apart.min() == 1:
        return
    is_long = len(rows) > 30 or rows is timeline.longest[0]
    if is_long or (frequency.absent is None and _keep_to_a_longer_step(apart, step)):
        whose = f" of the series {timeline.series.name(series)!r}" if len(timeline.rows) > 1 else ""
        raise _misfit(step, f"the rows{whose} are {apart.min():,} or more of those apart")


def _keep_to_a_longer_step(apart: np.ndarray, step: Step) -> bool:
    """Whether rows so many steps `apart` are evenly spaced: many of them, or a few by a week, say."""
    usual = np.median(apart)
    if apart.min() == 1 or np.mean(abs(apart / usual - 1) < 0.12) < 0.75:
        return False
    open_share = len(step.open) * step.size / WEEK if step.open else 1
    duration = usual * step.duration / open_share
    return len(apart) >= 8 or bool((abs(duration / _CALENDAR_STEPS - 1) < 0.08).any())


def _misfit(step: Step, found: str) -> ValueError:
    advice = f"To take each row as one step, give {argument('step', 'rows')}"
    return ValueError(f"the step is {step.words}, but {found}. {advice}")
