"""The step from one row to the next: written as an option, and said in words.

Here and in `grid`, times are microseconds since 1970, or a numbered axis's own numbers.
"""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np

from dpr.common.messages import argument, counted

MINUTE = 60_000_000
HOUR, DAY, WEEK = 60 * MINUTE, 1440 * MINUTE, 10_080 * MINUTE
MONTH = 30.44 * DAY  # on average
MONDAY = 4 * DAY  # the first of 1970
CLOCK_UNITS = {
    "W": (WEEK, "week"),
    "D": (DAY, "day"),
    "h": (HOUR, "hour"),
    "min": (MINUTE, "minute"),
    "s": (1_000_000, "second"),
    "ms": (1000, "millisecond"),
    "us": (1, "microsecond"),
}
_MONTH_UNITS = {"Y": (12, "year"), "Q": (3, "quarter"), "M": (1, "month")}
_ALIASES = {"d": "D", "w": "W", "H": "h", "MS": "M", "ME": "M"}
_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_OPEN_DAYS = rf" ({'|'.join(_DAYS)})(?:-({'|'.join(_DAYS)}))?((?: \d\d:\d\d-\d\d:\d\d)*)"
_STEP = re.compile(
    rf"(?P<count>\d{{1,15}}(?:\.\d+)?(?:e-\d+)?)?(?P<unit>[a-zA-Z]*)(?P<open>(?:{_OPEN_DAYS})*)"
)


@dataclass(frozen=True)
class Step:
    kind: Literal["number", "clock", "month"]
    size: float  # in the axis's numbers, microseconds or months
    open: tuple[int, ...] = ()  # the steps of the week that have rows, from Monday 00:00; () if all do

    @property
    def duration(self) -> float:
        return self.size * MONTH if self.kind == "month" else self.size

    @property
    def season(self) -> int | None:
        """The steps in a day, a week or a year, whichever is the shortest with several."""
        if self.open:
            per_day = set(np.bincount(np.array(self.open) // (DAY // self.size))) - {0}
            days_are_alike = len(per_day) == 1 and per_day != {1}
            steps = float(min(per_day) if days_are_alike else len(self.open))
        elif self.kind == "clock" and self.size >= MINUTE:
            steps = next((cycle for cycle in (DAY, WEEK) if self.size < cycle), 52 * WEEK) / self.size
        else:
            steps = 12 / self.size if self.kind == "month" else 0
        return int(steps) if steps > 1 and steps % 1 == 0 else None

    @property
    def week(self) -> int | None:
        """The steps in a week, where that is longer than the season."""
        if self.kind != "clock" or not self.season:
            return None
        steps = len(self.open) or int(WEEK // self.size)
        return steps if steps > self.season else None

    @property
    def option(self) -> str:
        """What `parse_step` reads back: "15min", "1D Mon-Fri", "1h Mon-Fri 09:00-17:00 Sat 09:00-12:00"."""
        count, unit, _ = self._measure()
        return f"{count:.12g}{unit} {self._opening_hours()}".strip()

    @property
    def words(self) -> str:
        count, _, noun = self._measure()
        size = counted(count, noun) if noun else f"{count:g}"
        words = f"{size}, {self._opening_hours()}" if self.open else size
        return {"1 day, Mon-Fri": "1 business day", "0.5 months": "half a month"}.get(words, words)

    def _measure(self) -> tuple[float, str, str]:
        units = {"clock": CLOCK_UNITS, "month": _MONTH_UNITS, "number": {"": (1, "")}}[self.kind]
        unit = next((unit for unit, (size, _) in units.items() if self.size % size == 0), list(units)[-1])
        return self.size / units[unit][0], unit, units[unit][1]

    def _opening_hours(self) -> str:
        if not self.open:
            return ""
        week = np.isin(np.arange(WEEK // self.size), self.open).reshape(7, -1)
        words = []
        for hours, group in groupby(range(7), lambda day: tuple(week[day])):
            if not any(hours):
                continue
            first, *later = (_DAYS[day] for day in group)
            words.append(f"{first}-{later[-1]}" if later else first)
            if not all(hours):
                edges = np.flatnonzero(np.diff(np.array([0, *hours, 0]))) * int(self.size) // MINUTE
                clocks = [f"{edge // 60:02}:{edge % 60:02}" for edge in edges]
                words += map("-".join, zip(clocks[::2], clocks[1::2], strict=True))
        return " ".join(words)


def parse_step(text: str | None) -> Step | None:
    if text is None or text == "rows":
        return None
    match = _STEP.fullmatch(re.sub("^1?B$", "1D Mon-Fri", text)) if text else None
    if match and (count := float(match["count"] or 1)):
        unit = _ALIASES.get(match["unit"], match["unit"])
        if step := _step_of(count, unit, match["open"]):
            return step
    raise ValueError(
        f"{argument('step')} is {text!r}, but should be like 30s, 15min, 1h, 1D, B, 1W, 1M, 1Q, 1Y, 5 or rows"
    )


def _step_of(count: float, unit: str, opening_hours: str) -> Step | None:
    if unit in CLOCK_UNITS:
        size = round(count * CLOCK_UNITS[unit][0])
        if not 0 < size < 10_000 * WEEK:
            return None
        if not opening_hours:
            return Step("clock", size)
        open_steps = _parse_opening_hours(opening_hours, size) if fits_a_day(size) else ()
        return Step("clock", size, open_steps) if open_steps else None
    if unit in _MONTH_UNITS and not opening_hours:
        months = count * _MONTH_UNITS[unit][0]
        return Step("month", months) if months == 0.5 or months % 1 == 0 else None
    return None if unit or opening_hours else Step("number", count)


def _parse_opening_hours(text: str, size: int) -> tuple[int, ...]:
    week = np.zeros((7, DAY // size), bool)
    for first, last, spans in re.findall(_OPEN_DAYS, text):
        days = slice(_DAYS.index(first), _DAYS.index(last or first) + 1)
        clocks = re.findall(r"(\d+):(\d+)", spans or "00:00-24:00")
        edges = [(int(hour) * HOUR + int(minute) * MINUTE) // size for hour, minute in clocks]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            week[days, start:stop] = True
    return tuple(np.flatnonzero(week).tolist())


def fits_a_day(size: int) -> bool:
    return size % MINUTE == 0 and DAY % size == 0
