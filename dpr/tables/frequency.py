"""The step from one row to the next: found from the times, written as an option, and said in words.

Times are microseconds since 1970, or a numbered axis's own numbers.
"""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np

from dpr.common.messages import argument, counted

MINUTE = 60_000_000
HOUR, DAY, WEEK = 60 * MINUTE, 1440 * MINUTE, 10_080 * MINUTE
MONDAY = 4 * DAY  # the first of 1970
_MONTH = 30.44 * DAY
_UNITS = {
    "W": (WEEK, "week"),
    "D": (DAY, "day"),
    "h": (HOUR, "hour"),
    "min": (MINUTE, "minute"),
    "s": (1_000_000, "second"),
    "ms": (1000, "millisecond"),
    "us": (1, "microsecond"),
}
_MONTHS = {"Y": (12, "year"), "Q": (3, "quarter"), "M": (1, "month")}
_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclass(frozen=True)
class Step:
    kind: Literal["number", "clock", "month"]
    size: float  # in the axis's numbers, microseconds or months
    open: tuple[int, ...] = ()  # the steps of the week that have rows, from Monday 00:00; () if all do

    @property
    def duration(self) -> float:
        return self.size * _MONTH if self.kind == "month" else self.size

    @property
    def season(self) -> int | None:
        if self.open:
            daily = set(np.bincount(np.array(self.open) // (DAY // self.size))) - {0}
            steps = float(min(daily) if len(daily) == 1 and daily != {1} else len(self.open))
        elif self.kind == "clock" and self.size >= MINUTE:
            steps = (DAY if self.size < DAY else WEEK if self.size < WEEK else 52 * WEEK) / self.size
        else:
            steps = 12 / self.size if self.kind == "month" else 0
        return int(steps) if steps > 1 and steps % 1 == 0 else None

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
        units = {"clock": _UNITS, "month": _MONTHS, "number": {"": (1, "")}}[self.kind]
        unit = next((unit for unit, (size, _) in units.items() if self.size % size == 0), list(units)[-1])
        return self.size / units[unit][0], unit, units[unit][1]

    def _opening_hours(self) -> str:
        if not self.open:
            return ""
        week = np.isin(np.arange(WEEK // self.size), self.open).reshape(7, -1)
        words = []
        for hours, group in groupby(range(7), lambda day: tuple(week[day])):
            if any(hours):
                days = [_DAYS[day] for day in group]
                words.append("-".join(dict.fromkeys([days[0], days[-1]])))
                edges = np.flatnonzero(np.diff(np.array([0, *hours, 0]))) * int(self.size) // MINUTE
                clocks = [] if all(hours) else [f"{edge // 60:02}:{edge % 60:02}" for edge in edges]
                words += map("-".join, zip(clocks[::2], clocks[1::2], strict=True))
        return " ".join(words)


def parse_step(text: str | None) -> Step | None:
    if text is None or text == "rows":
        return None
    aliases = {"d": "D", "w": "W", "H": "h", "MS": "M", "ME": "M"}
    span, day = r"\d\d:\d\d-\d\d:\d\d", f"(?:{'|'.join(_DAYS)})"
    days = rf" ({day})(?:-({day}))?((?: {span})*)"
    shape = rf"(\d{{1,15}}(?:\.\d+)?(?:e-\d+)?)?([a-zA-Z]*)((?:{days})*)"
    match = re.fullmatch(shape, re.sub("^1?B$", "1D Mon-Fri", text))
    count, unit = (float(match[1] or 1), aliases.get(match[2], match[2])) if match and text else (0, "")
    if match and count and not match[3]:
        if not unit:
            return Step("number", count)
        if unit in _MONTHS and ((months := count * _MONTHS[unit][0]) == 0.5 or months % 1 == 0):
            return Step("month", months)
    if match and unit in _UNITS and 0 < (size := round(count * _UNITS[unit][0])) < 10_000 * WEEK:
        if not match[3]:
            return Step("clock", size)
        if _fits_a_day(size):
            week = np.zeros((7, DAY // size), bool)
            for first, last, spans in re.findall(days, match[3]):
                clocks = re.findall(r"(\d+):(\d+)", spans)
                edges = [(int(hour) * HOUR + int(minute) * MINUTE) // size for hour, minute in clocks]
                for start, stop in zip(edges[::2] or [0], edges[1::2] or [DAY // size], strict=True):
                    week[_DAYS.index(first) : _DAYS.index(last or first) + 1, start:stop] = True
            if week.any():
                return Step("clock", size, tuple(np.flatnonzero(week).tolist()))
    raise ValueError(
        f"{argument('step')} is {text!r}, but should be like 30s, 15min, 1h, 1D, B, 1W, 1M, 1Q, 1Y, 5 or rows"
    )


def commonest(values: np.ndarray) -> tuple[float, float]:
    """The commonest value, the least of any that tie, and its share."""
    each, counts = np.unique(values, return_counts=True)
    return each[counts.argmax()].item(), counts.max() / len(values)


def distinct(ordered: np.ndarray) -> np.ndarray:
    """`np.unique` of sorted values, at a fraction of its cost."""
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def in_order(values: np.ndarray, share: float = 1) -> bool:
    gaps = np.diff(values).astype(float)
    return bool(gaps.any() and max(np.mean(gaps >= 0), np.mean(gaps <= 0)) >= share)


def keeps_to(gaps: np.ndarray, size: float) -> bool:
    """Whether most gaps are whole steps, give or take a clock's jitter."""
    steps = gaps / size
    return not len(gaps) or bool(np.mean((np.abs(steps - steps.round()) < 0.25) & (steps > 0.5)) >= 0.75)


def months_of(times: np.ndarray) -> np.ndarray:
    return times.view("M8[us]").astype("M8[M]").view(np.int64)


def days_of_month(times: np.ndarray) -> np.ndarray:
    """From 1, with 31 for the last day of any month."""
    days = times.view("M8[us]").astype("M8[D]")
    last = (days + 1).astype("M8[M]") != days.astype("M8[M]")
    return np.where(last, 31, (days - days.astype("M8[M]")).view(np.int64) + 1)


def find_step(series: list[np.ndarray], dated: bool) -> tuple[Step, bool] | None:
    """The step of some series of distinct, sorted times, and whether they keep to it."""
    gaps = np.concatenate([np.diff(times) for times in series])
    if not len(gaps):
        return None
    usual, share = commonest(gaps)
    middle = float(np.median(gaps))
    if dated and middle > 12 * DAY and (step := _monthly(series, middle, share)):
        return step, True
    sizes = [usual] if share >= 0.5 else []
    for guess in (middle, np.quantile(gaps, 0.2, method="lower")):
        if len(near := gaps[np.abs(gaps / guess - 1) < 0.4]):
            sizes.append(_rounded(near.mean()) if dated else float(f"{near.mean():.10g}"))
    if gaps.dtype.kind == "i":
        # Monday, Wednesday and Friday are days with gaps, not an unsteady step of two and a bit.
        unit = int(np.gcd.reduce(gaps))
        sizes = [size for size in sizes if size % unit == 0 and (size > 4 * unit or share >= 0.75)] + [unit]
    for size in sizes:
        if keeps_to(gaps, size) and middle <= 4 * size:
            step = Step("clock", size, _open_steps(series, int(size))) if dated else Step("number", size)
            return step, True
    typical = gaps[gaps <= 10 * np.quantile(gaps, 0.9)].mean()
    size = _rounded(typical) if dated else float(f"{typical:.2g}")
    if gaps.dtype.kind == "i" and (unit >= DAY or not dated):
        size = unit * round(typical / unit)
    return Step("clock" if dated else "number", size), False


def _rounded(duration: float) -> int:
    """A round duration, such as a logger would be set to."""
    for unit, _ in _UNITS.values():
        for multiple in (10 * unit, 5 * unit, unit):
            size = round(duration / multiple) * multiple
            if abs(size - duration) < 0.04 * duration:
                return size
    return max(1, round(duration))


def _monthly(series: list[np.ndarray], middle: float, even_share: float) -> Step | None:
    days = days_of_month(np.concatenate(series))
    if middle < 18 * DAY:
        return Step("month", 0.5) if len(days) > 4 and len(np.unique(days)) == 2 else None
    apart = np.concatenate([np.diff(months_of(times)) for times in series])
    months, share = commonest(apart)
    same_day = commonest(days)[1] >= 0.8
    # Every 28 or 30 days is a step of the clock, which slides through the months.
    loosely = even_share < 0.9 and share >= 0.9 and middle > 27 * DAY
    return Step("month", months) if months and keeps_to(apart, months) and (same_day or loosely) else None


def _fits_a_day(size: int) -> bool:
    return size % MINUTE == 0 and DAY % size == 0


def phase_of(times: np.ndarray, size: int) -> int:
    """How far past a whole step, counted from a Monday, the latest times lie."""
    phases = (times[-1000:] - MONDAY) % size
    if len(phases) >= 4 and (phases[-4:] == phases[-1]).all():
        return int(phases[-1])
    phase, share = commonest(phases)
    if share > 0.5 or len(phases) < 3:
        return int(phase)
    turn = np.angle(np.exp(2j * np.pi * phases / size).mean()) / (2 * np.pi)
    return 0 if abs(turn) < 0.1 and size < DAY else round(turn % 1 * 24) * size // 24 % size


def _open_steps(series: list[np.ndarray], size: int) -> tuple[int, ...]:
    """The steps of the week that have rows, if others lack them too regularly for chance."""
    if not _fits_a_day(size):
        return ()
    count = WEEK // size
    seen, due = np.zeros(count), np.zeros(count)
    lately = np.zeros(count, bool)
    for times in series:
        steps = distinct((times - MONDAY - phase_of(times, size) + size // 2) // size)
        seen += np.bincount(steps % count, minlength=count)
        due += (steps[-1] - np.arange(count)) // count - (steps[0] - 1 - np.arange(count)) // count
        lately |= np.bincount(steps[steps > steps[-1] - 3 * count] % count, minlength=count) == 3
    seen, due = np.reshape([seen, due], (2, 7, -1))
    filled = seen.sum() / due[seen > 0].sum()

    def shut(seen: np.ndarray, due: np.ndarray, least: float) -> np.ndarray:
        unlikely = (1 - np.median((seen / due.clip(1))[seen > 0])) ** due < 1e-4
        return (due >= least * len(series)) & unlikely & (seen < 0.1 * filled * due)

    days = seen.sum(axis=1), due.sum(axis=1)
    nights, whole_days = shut(seen.sum(axis=0), due.sum(axis=0), 2.5), shut(*days, 2 * count / 7)
    closed = shut(seen, due, 3) | nights | whole_days[:, None]
    # One empty weekend is enough, unless it is part of a longer pause.
    if np.count_nonzero(days[0]) >= 4 and not days[0][5:].any() and (days[1][5:] >= count / 7).all():
        closed[5:] = True
    is_open = ~closed.ravel() | lately
    return () if is_open.all() else tuple(np.flatnonzero(is_open).tolist())
