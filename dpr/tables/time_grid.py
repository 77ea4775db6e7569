"""Give each row its place on a grid, one a step, and continue the grid.

A grid numbers a calendar's steps: `slots` takes times to those numbers, and `at` takes any back.
"""

from collections import defaultdict
from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpr.common.messages import argument, counted
from dpr.tables import frequency
from dpr.tables.frequency import DAY, HOUR, MONDAY, WEEK, Step, commonest, days_of_month, distinct, months_of
from dpr.tables.read_options import ReadOptions

_CLOSED = np.iinfo(np.int64).min
Events = defaultdict[str, list[np.ndarray]]  # what was done, and to the rows of which times


class _Even(NamedTuple):
    """Equal steps from an origin, leaving out those of the week that are closed."""

    step: Step
    origin: float

    def slots(self, times: np.ndarray) -> np.ndarray:
        slots = np.floor((times - self.origin) / self.step.size + 0.5).astype(np.int64)
        if not self.step.open:
            return slots
        week, within = np.divmod(slots, WEEK // int(self.step.size))
        rank = np.searchsorted(self.step.open, within)
        return np.where(np.isin(within, self.step.open), week * len(self.step.open) + rank, _CLOSED)

    def at(self, slots: np.ndarray) -> np.ndarray:
        if self.step.open:
            week, rank = np.divmod(slots, len(self.step.open))
            slots = week * (WEEK // int(self.step.size)) + np.array(self.step.open)[rank]
        return self.origin + slots * self.step.size


class _Drifting(NamedTuple):
    """Steps counted from each row to the next, for a clock that drifts, or was set anew."""

    size: float
    times: np.ndarray
    numbers: np.ndarray

    def slots(self, times: np.ndarray) -> np.ndarray:
        return self.numbers[np.searchsorted(self.times, times)]

    def at(self, slots: np.ndarray) -> np.ndarray:
        before = np.searchsorted(self.numbers, slots, side="right") - 1
        return self.times[before] + (slots - self.numbers[before]) * self.size


class _Monthly(NamedTuple):
    """Every few months, on one day or two. The day is the `nth` on or after `days`, of the `weekdays`."""

    months: int
    first: int
    clock: int
    days: tuple[int, ...]  # 31 is the last of any month, and moves back to a weekday, not on
    weekdays: str = "1111111"
    nth: int = 0

    def slots(self, times: np.ndarray) -> np.ndarray:
        late = days_of_month(times) >= self.days[-1] if len(self.days) > 1 else 0
        return (months_of(times) - self.first) // self.months * len(self.days) + late

    def at(self, slots: np.ndarray) -> np.ndarray:
        period, which = np.divmod(slots, len(self.days))
        month = (self.first + period * self.months).astype("M8[M]")
        day = np.minimum(month.astype("M8[D]") + np.array(self.days)[which], (month + 1).astype("M8[D]")) - 1
        day = np.busday_offset(day, self.nth, "backward" if self.days == (31,) else "forward", self.weekdays)
        return day.astype("M8[us]").view(np.int64) + self.clock


Grid = _Even | _Drifting | _Monthly


def _monthly(step: Step, times: np.ndarray) -> _Monthly:
    """Of the usual rules for the day, the one that most of the latest times follow."""
    times = times[-60:]
    days, months = days_of_month(times), max(1, int(step.size))
    start = months, int(commonest(months_of(times) % months)[0]), int(commonest(times % DAY)[0])
    if step.size < 1:
        return _Monthly(*start, tuple(both) if len(both := np.unique(days).tolist()) == 2 else (1, 16))
    day, share = commonest(days)
    rules = [_Monthly(*start, (int(day),))]
    if share < 1:
        weekday, _ = commonest((times - MONDAY) // DAY % 7)
        that_weekday = "".join("01"[each == weekday] for each in range(7))
        rules += [_Monthly(*start, (each,), "1111100") for each in (31, 1, int(day))]
        rules.append(_Monthly(*start, (1,), that_weekday, (int(day) - 1) // 7))
        rules.append(_Monthly(*start, (31,), that_weekday))
    return max(rules, key=lambda rule: np.sum(rule.at(rule.slots(times)) // DAY == times // DAY))


def _find_grid(step: Step, times: np.ndarray) -> tuple[Grid, bool]:
    """The grid for distinct, sorted times, and whether they are too fine or uneven to have a step each."""
    if np.ptp(times) > 2.0**60 * step.duration:
        raise ValueError(f"the times run from {times[0]:g} to {times[-1]:g}: too many steps of {step.words}")
    gaps, dated = np.diff(times), step.kind == "clock"
    if step.kind == "month":
        months = max(1, int(step.size))
        if frequency.keeps_to(gaps, step.duration) or frequency.keeps_to(np.diff(months_of(times)), months):
            return _monthly(step, times), False
        return _Monthly(months, 0, 0, (1, 16) if step.size < 1 else (1,)), True
    if not frequency.keeps_to(gaps, step.size):
        return _Even(step, MONDAY if dated else 0), True
    even = _Even(step, MONDAY + frequency.phase_of(times, int(step.size)) if dated else times[-1])
    off = np.abs(((times - even.origin) / step.size + 0.5) % 1 - 0.5)
    if step.open or np.mean(off < (0.3 if dated else 1e-3)) >= 0.9:
        return even, False
    return _Drifting(step.size, times, np.append(0, np.round(gaps / step.size).astype(int).cumsum())), False


class _Form(NamedTuple):
    """How a user's times are written."""

    name: object
    unit: str | None  # None for numbers
    zone: tzinfo | None
    wall: bool = False  # whether stamps are the zone's wall clock, and not UTC

    def times(self, stamps: np.ndarray) -> pd.Index:
        if self.unit is None:
            return pd.Index(stamps.round(12), name=self.name)
        times = pd.DatetimeIndex(stamps.astype("M8[us]"), name=self.name)
        if self.zone and self.wall:
            first = np.ones(len(times), bool)  # of an hour that comes twice
            times = times.tz_localize(self.zone, ambiguous=first, nonexistent="shift_forward")
        elif self.zone:
            times = times.tz_localize("UTC").tz_convert(self.zone)
        return times.as_unit("ns") if self.unit == "ns" else times

    def said(self, stamp: float) -> str:
        return str(self.times(np.array([stamp]))[0]).removesuffix(" 00:00:00")


@dataclass(frozen=True, eq=False)
class Axis:
    """One series' times."""

    stamps: np.ndarray
    form: _Form
    grid: Grid | None  # None where one row does not show the step
    last: int = 0

    @cached_property
    def times(self) -> pd.Index:
        return self.form.times(self.stamps)

    def without_last(self, rows: int) -> "Axis":
        stamps = self.stamps[: max(1, len(self.stamps) - rows)]
        last = self.grid.slots(stamps[-1:])[0] if self.grid else _CLOSED
        return Axis(stamps, self.form, self.grid, self.last - rows if last == _CLOSED else last)

    def future(self, rows: int, back: int = 0) -> pd.Index:
        if self.grid is None:
            raise ValueError(f"one time does not show the step; give it, as in {argument('step', '1D')}")
        return self.form.times(self.grid.at(self.last - back + np.arange(1, rows + 1)))


def place_on_grid(
    times: pd.Index | None, values: np.ndarray, series: np.ndarray, options: ReadOptions, notes: list[str]
) -> tuple[list[Axis], np.ndarray, Step | None, bool]:
    """Each of the `series`' axes, each row's step on its own (or -1), the step, and whether it is kept to."""
    groups = np.split(np.argsort(series, kind="stable"), np.cumsum(np.bincount(series))[:-1])
    if times is None:
        form, counts = _Form("step", None, None), _Even(Step("number", 1), 0)
        axes = [Axis(np.arange(len(rows)), form, counts, len(rows) - 1) for rows in groups]
        return axes, pd.Series(series).groupby(series).cumcount().to_numpy(), None, False
    if isinstance(times, pd.DatetimeIndex):
        form = _Form(times.name, times.unit, times.tz)
        exact, wall = (each.as_unit("us").asi8 for each in (times, times.tz_localize(None)))
    else:
        form, exact = _Form(times.name, None, None), times.to_numpy()
        exact = wall = exact.astype(np.int64 if not (exact % 1).any() and abs(exact).max() < 2**62 else float)
    dated, as_rows, events = form.unit is not None, options.step == "rows", Events(list)
    ordered = [rows[np.argsort(exact[rows], kind="stable")] for rows in groups]
    if not all(map(np.array_equal, ordered, groups)):
        notes.append("Sorted the rows by time, oldest first.")
    for each, rows in enumerate([] if as_rows else ordered):
        if dated and len(rows) > 10 and (wall[rows[-11:]] % DAY).nonzero()[0].tolist() == [10]:
            events["Left out {}, as the others have no time of day."].append(exact[rows[-1:]])
            ordered[each] = rows = rows[:-1]
        if (stray := _strays(exact[rows], rows, dated)).any():
            events["Left out {} far from all other times."].append(exact[rows[stray]])
            ordered[each] = rows[~stray]

    longest = sorted(ordered, key=len, reverse=True)[:20]
    step, regular = frequency.parse_step(options.step), True
    if step and (step.kind != "number") != dated:
        notes.append(f"The step {options.step} does not apply to these times.")
        step = None
    if step is None:
        if not as_rows:
            _check_repeats(exact, values, longest[0], form)
        shown = [distinct(np.sort(wall[rows])) for rows in longest]
        step, regular = frequency.find_step(shown, dated) or (None, True)
    if step and step.kind == "number" and step.size % 1 == 0 and exact.dtype.kind == "i":
        step = Step("number", int(step.size))
    if step and form.zone and _follows_wall(step, exact[longest[0]], wall[longest[0]]):
        exact, form = wall, form._replace(wall=True)
    if step and not regular and not as_rows:
        advice = f"To average them over equal steps, see {argument('step', step.option)}."
        notes.append(f"The times keep to no step, so each row counts as one, of about {step.words}. {advice}")

    axes, places = [], np.full(len(times), -1)
    for rows in ordered:
        if step is None or as_rows or not regular:
            axis, places[rows] = _as_rows(exact[rows], step, form), np.arange(len(rows))
        else:
            enough = rows is longest[0] or len(rows) > 30
            axis, places[rows] = _on_grid(exact[rows], step, form, events, enough)
        axes.append(axis)
    for event, parts in events.items():
        if count := len(stamps := np.concatenate(parts)):
            where = f"{'at' if count == 1 else 'first'} {form.said(stamps[0])}"
            notes.append(event.format(f"{counted(count, 'row')} ({where})"))
    return axes, places, step, regular


def _strays(times: np.ndarray, rows: np.ndarray, dated: bool) -> np.ndarray:
    """A few sorted times at either end that lie far from the rest, such as 1970 from a clock not yet set.

    Where the `rows` came in order, a pause is likelier than a slip, unless it lasts for years, or
    only one row follows a pause of a year or 300 steps, the like of which there was none before.
    """
    few, gaps = max(len(times) // 100, min(3, len(times) // 5)), np.diff(times)
    stray = np.zeros(len(times), bool)
    if few and (core := times[-few - 1] - times[few]) and gaps.max() > core / 2:
        pause = 5 * 365 * DAY if len(set(np.diff(rows) > 0)) == 1 else 0
        far = np.flatnonzero(gaps > max(core / 2, 50 * np.median(gaps[gaps > 0]), pause))
        stray[: far[far < few].max(initial=-1) + 1] = True
        stray[far[far >= len(gaps) - few].min(initial=len(gaps)) + 1 :] = True
    if len(gaps) > 10 and gaps[-1] > 1.5 * (longest := gaps[:-1].max()) and longest:
        usual = np.median(gaps[gaps > 0])
        year = 360 * DAY if dated else 1 if times[0] > 1500 and times[-2] < 2200 else np.inf
        stray[-1] |= gaps[-1] >= np.clip(year, 10 * usual, 300 * usual)
    return stray


def _check_repeats(times: np.ndarray, values: np.ndarray, rows: np.ndarray, form: _Form) -> None:
    """A few times may recur, as an hour does when clocks go back. Many mean that series are mixed."""
    at = np.flatnonzero(np.diff(times[rows]) == 0)
    one, other = values[rows[at]], values[rows[at + 1]]
    at = at[((one != other) & ~np.isnan(one - other)).any(axis=1)]
    one_hour = form.unit and 0 < len(at) <= len(rows) / 3 and np.ptp(times[rows[at]]) < HOUR
    if one_hour or len(at) <= max(1, len(rows) / 10):
        return
    raise ValueError(
        f"{counted(len(at), 'row')} repeat a time with other values, first {form.said(times[rows[at[0]]])}. "
        f"If a column names several series, give {argument('id', 'NAME')}. If more columns make up the time, "
        f"give {argument('time', ['A', 'B'])}, or if none do, {argument('time', [])}. "
        f"To average the rows of each step, give one, as in {argument('step', '1D' if form.unit else '1')}"
    )


def _follows_wall(step: Step, exact: np.ndarray, wall: np.ndarray) -> bool:
    """Days and opening hours move with daylight saving, and most shorter steps do not."""
    if step.kind == "month" or step.open:
        return True
    on_wall, on_utc = (commonest(times % int(step.size))[1] for times in (wall, exact))
    return on_wall >= on_utc if step.size >= DAY else on_wall > on_utc


def _as_rows(times: np.ndarray, step: Step | None, form: _Form) -> Axis:
    """The rows stay as they are, and only the future takes a step: the series' own, if it shows one."""
    step, regular = frequency.find_step([distinct(times)], form.unit is not None) or (step, False)
    if step is None:
        return Axis(times, form, None)
    if regular:
        grid, binned = _find_grid(step, distinct(times))
        if not binned and (last := grid.slots(times[-1:])[0]) != _CLOSED:
            return Axis(times, form, grid, last)
    return Axis(times, form, _Even(Step(step.kind, step.duration), times[-1]))


def _on_grid(
    times: np.ndarray, step: Step, form: _Form, events: Events, check: bool
) -> tuple[Axis, np.ndarray]:
    if step.kind != "month" and not step.open and (np.diff(times) == step.size).all():  # the usual case
        return Axis(times, form, _Even(step, times[-1])), np.arange(len(times))
    grid, binned = _find_grid(step, distinct(times))
    # A bin is labelled by its start.
    slots = grid.slots(times - (1 - 1e-9) * step.size / 2 if binned and isinstance(grid, _Even) else times)
    kept = np.flatnonzero(slots != _CLOSED)
    if len(kept) < 0.8 * len(times):
        raise _misfit(step, f"{counted(len(times) - len(kept), 'row')} lie outside it")
    events["Left out {} outside the usual days and hours."].append(times[slots == _CLOSED])
    taken, starts, counts = np.unique(slots[kept], return_index=True, return_counts=True)
    if check and len(taken) > 3 and (apart := np.diff(taken).min()) > 1:
        raise _misfit(step, f"the rows are {apart:,} or more of those apart")
    if not binned:
        off = np.abs(times[kept] - grid.at(slots[kept]))
        worse = off > np.minimum.reduceat(off, starts).repeat(counts)
        events["Moved {} to the nearest step."].append(times[kept[(off > 1e-9 * step.duration) & ~worse]])
        events["Left out {} between two steps."].append(times[kept[worse]])
        kept = kept[~worse]
    events["Averaged {} with another of the same step."].append(times[kept[1:][np.diff(slots[kept]) == 0]])
    if taken[-1] - taken[0] >= max(10 * len(taken), 1000):
        after = grid.at(taken[1:][np.diff(taken) > 1])
        events["Closed the gap before {}, as over 90% of the steps are empty."].append(after)
    else:
        every = np.arange(taken[0], taken[-1] + 1)
        events["Inserted {} where the times have gaps."].append(grid.at(np.delete(every, taken - taken[0])))
        taken = every
    places = np.full(len(times), -1)
    places[kept] = np.searchsorted(taken, slots[kept])
    return Axis(grid.at(taken), form, grid, taken[-1]), places


def _misfit(step: Step, found: str) -> ValueError:
    advice = f"To take each row as one step, give {argument('step', 'rows')}"
    return ValueError(f"the step is {step.words}, but {found}. {advice}")
