"""A grid numbers a calendar's steps: `slots` takes times to those numbers, and `at` takes any back."""

from typing import NamedTuple

import numpy as np

from dpr.tables.grid.spacing import days_of_month, find_step, keeps_to, months_of, phase_of
from dpr.tables.sequences import commonest
from dpr.tables.times.step import DAY, MONDAY, WEEK, Step

CLOSED = np.iinfo(np.int64).min  # the slot of a time outside the opening hours
_LAST_DAY = 31


class Even(NamedTuple):
    """Equal steps from an origin, leaving out those of the week that are closed."""

    step: Step
    origin: float

    def slots(self, times: np.ndarray) -> np.ndarray:
        slots = np.floor((times - self.origin) / self.step.size + 0.5).astype(np.int64)
        if not self.step.open:
            return slots
        week, within = np.divmod(slots, WEEK // int(self.step.size))
        rank = np.searchsorted(self.step.open, within)
        return np.where(np.isin(within, self.step.open), week * len(self.step.open) + rank, CLOSED)

    def at(self, slots: np.ndarray) -> np.ndarray:
        if self.step.open:
            week, rank = np.divmod(slots, len(self.step.open))
            slots = week * (WEEK // int(self.step.size)) + np.array(self.step.open)[rank]
        return self.origin + slots * self.step.size


class Drifting(NamedTuple):
    """Steps counted from each row to the next, for a clock that drifts, or was set anew."""

    size: float
    times: np.ndarray
    numbers: np.ndarray

    def slots(self, times: np.ndarray) -> np.ndarray:
        return self.numbers[np.searchsorted(self.times, times)]

    def at(self, slots: np.ndarray) -> np.ndarray:
        before = np.searchsorted(self.numbers, slots, side="right") - 1
        return self.times[before] + (slots - self.numbers[before]) * self.size


class Monthly(NamedTuple):
    """Every few months, on one day or two. The day is the `nth` on or after `days`, of the `weekdays`."""

    months: int
    first: int
    clock: int
    days: tuple[int, ...]  # the last day of a month moves back to a weekday, not on
    weekdays: str = "1111111"
    nth: int = 0

    def slots(self, times: np.ndarray) -> np.ndarray:
        second_half = days_of_month(times) >= self.days[-1] if len(self.days) > 1 else 0
        return (months_of(times) - self.first) // self.months * len(self.days) + second_half

    def at(self, slots: np.ndarray) -> np.ndarray:
        period, which = np.divmod(slots, len(self.days))
        month = (self.first + period * self.months).astype("M8[M]")
        day = np.minimum(month.astype("M8[D]") + np.array(self.days)[which], (month + 1).astype("M8[D]")) - 1
        day = np.busday_offset(
            day, self.nth, "backward" if self.days == (_LAST_DAY,) else "forward", self.weekdays
        )
        return day.astype("M8[us]").view(np.int64) + self.clock


Grid = Even | Drifting | Monthly


class Fit(NamedTuple):
    """A grid, and how a series' times lie on it."""

    grid: Grid
    binned: bool = False  # they are too fine or too uneven to have a step each
    exact: bool = False  # each is one step after the last, and the last is the grid's origin

    def slots(self, times: np.ndarray) -> np.ndarray:
        if self.binned and isinstance(self.grid, Even):  # a bin is labelled by its start
            return self.grid.slots(times - (1 - 1e-9) * self.grid.step.size / 2)
        return self.grid.slots(times)


def find_grid(step: Step, times: np.ndarray) -> Fit:
    """The grid for distinct, sorted times."""
    if np.ptp(times) > 2.0**60 * step.duration:
        raise ValueError(f"the times run from {times[0]:g} to {times[-1]:g}: too many steps of {step.words}")
    gaps, dated = np.diff(times), step.kind == "clock"
    if step.kind == "month":
        months = max(1, int(step.size))
        if keeps_to(gaps, step.duration) or keeps_to(np.diff(months_of(times)), months):
            return Fit(_find_monthly(step, times[-60:]))
        return Fit(Monthly(months, 0, 0, (1, 16) if step.size < 1 else (1,)), binned=True)
    if not keeps_to(gaps, step.size):
        return Fit(Even(step, MONDAY if dated else 0), binned=True)
    even = Even(step, MONDAY + phase_of(times, int(step.size)) if dated else times[-1])
    steps_off = np.abs(((times - even.origin) / step.size + 0.5) % 1 - 0.5)
    if step.open or np.mean(steps_off < (0.3 if dated else 1e-3)) >= 0.9:
        return Fit(even)
    return Fit(Drifting(step.size, times, np.append(0, np.round(gaps / step.size).astype(int).cumsum())))


def find_continuation(times: np.ndarray, dated: bool, otherwise: Step | None) -> Fit | None:
    """A grid for what follows rows that stay as they are: by their own step, if they show one."""
    step, regular = find_step([times], dated)
    if (step := step or otherwise) is None:
        return None
    if regular:
        fit = find_grid(step, times)
        if not fit.binned and fit.slots(times[-1:])[0] != CLOSED:
            return fit
    return Fit(Even(Step(step.kind, step.duration), times[-1]))


def _find_monthly(step: Step, times: np.ndarray) -> Monthly:
    """Of the usual rules for the day, the one that most of the times follow."""
    days, months = days_of_month(times), max(1, int(step.size))
    first, clock = (int(commonest(each)[0]) for each in (months_of(times) % months, times % DAY))
    if step.size < 1:
        both = tuple(np.unique(days).tolist())
        return Monthly(months, first, clock, both if len(both) == 2 else (1, 16))
    day, share = commonest(days)
    usual = Monthly(months, first, clock, (int(day),))
    if share == 1:
        return usual
    weekday, _ = commonest((times - MONDAY) // DAY % 7)
    that_weekday = "".join("1" if each == weekday else "0" for each in range(7))
    rules = [
        usual,
        *(usual._replace(days=(each,), weekdays="1111100") for each in (_LAST_DAY, 1, int(day))),
        usual._replace(days=(1,), weekdays=that_weekday, nth=(int(day) - 1) // 7),
        usual._replace(days=(_LAST_DAY,), weekdays=that_weekday),
    ]
    return max(rules, key=lambda rule: np.sum(rule.at(rule.slots(times)) // DAY == times // DAY))
