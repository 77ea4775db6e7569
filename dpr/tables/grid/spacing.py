"""The step that some times show by their spacing."""

import numpy as np

from dpr.tables.sequences import commonest, distinct
from dpr.tables.times.step import CLOCK_UNITS, DAY, MONDAY, WEEK, Step, fits_a_day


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


def phase_of(times: np.ndarray, size: int) -> int:
    """How far past a whole step, counted from a Monday, the latest times lie."""
    phases = (times[-1000:] - MONDAY) % size
    if len(phases) >= 4 and (phases[-4:] == phases[-1]).all():
        return int(phases[-1])
    phase, share = commonest(phases)
    if share > 0.5 or len(phases) < 3:
        return int(phase)
    turn = np.angle(np.exp(2j * np.pi * phases / size).mean()) / (2 * np.pi)  # their circular mean
    if abs(turn) < 0.1 and size < DAY:
        return 0
    return round(turn % 1 * 24) % 24 * size // 24  # to the nearest 24th of a step


def find_step(series: list[np.ndarray], dated: bool) -> tuple[Step | None, bool]:
    """The step of some series of distinct, sorted times, and whether they keep to it."""
    gaps = np.concatenate([np.diff(times) for times in series])
    if not len(gaps):
        return None, False
    if (gaps == gaps[0]).all():  # one then stands for all, and spares sorting them
        gaps = gaps[:1]
    usual, share = commonest(gaps)
    middle = float(np.median(gaps))
    if dated and middle > 12 * DAY and (step := _monthly(series, middle, share)):
        return step, True
    sizes = [usual] if share >= 0.5 else []
    for guess in (middle, np.quantile(gaps, 0.2, method="lower")):
        if len(near := gaps[np.abs(gaps / guess - 1) < 0.4]):
            sizes.append(_rounded(near.mean()) if dated else float(f"{near.mean():.10g}"))
    unit = int(np.gcd.reduce(gaps)) if gaps.dtype.kind == "i" else None
    if unit:  # Monday, Wednesday and Friday are days with gaps, not an unsteady step of two and a bit
        sizes = [size for size in sizes if size % unit == 0 and (size > 4 * unit or share >= 0.75)] + [unit]
    for size in sizes:
        if keeps_to(gaps, size) and middle <= 4 * size:
            step = Step("clock", size, _open_steps(series, int(size))) if dated else Step("number", size)
            return step, True
    return _typical_step(gaps, unit, dated), False


def find_sparse_step(series: list[np.ndarray], every: np.ndarray, dated: bool) -> Step | None:
    """The step of series that may lack most of their rows. `every` has the distinct times of all."""
    step, regular = find_step(series, dated)
    if step is None or not regular or not _mostly_one_step_apart(series, step):
        step = _common_divisor(every, dated)
    if step is None:
        step, regular = find_step([every], dated)
        step = step if regular else None
    if step is None or step.kind != "clock":
        return step
    size = int(step.size)
    open_steps = _open_steps([every], size)
    all_inside = np.isin(_step_numbers(every, size) % max(1, WEEK // size), open_steps).all()
    return Step("clock", size, open_steps if all_inside else ())


def _mostly_one_step_apart(series: list[np.ndarray], step: Step) -> bool:
    gaps = np.concatenate([np.diff(times) for times in series])
    return bool(np.mean(abs(gaps / step.duration - 1) < 0.15) >= 0.75)


def _common_divisor(times: np.ndarray, dated: bool) -> Step | None:
    """The longest step in whole months, days or numbers that every time lies on."""
    if len(times) < 2 or times.dtype.kind != "i":
        return None
    size = int(np.gcd.reduce(np.diff(times)))
    if not dated:
        return Step("number", size)
    if size % DAY:
        return None
    months_apart = np.diff(months_of(times))
    leeway = 5 if len(times) > 4 else 0  # a month's last business day moves about
    if months_apart.all() and np.ptp(days_of_month(times)) <= leeway:
        return Step("month", int(np.gcd.reduce(months_apart)))
    return Step("clock", size)


def _typical_step(gaps: np.ndarray, unit: int | None, dated: bool) -> Step:
    typical = gaps[gaps <= 10 * np.quantile(gaps, 0.9)].mean()
    if unit and (unit >= DAY or not dated):
        size: float = unit * round(typical / unit)
    else:
        size = _rounded(typical) if dated else float(f"{typical:.2g}")
    return Step("clock" if dated else "number", size)


def _rounded(duration: float) -> int:
    """A round duration, such as a logger would be set to."""
    for unit, _ in CLOCK_UNITS.values():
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


def _step_numbers(times: np.ndarray, size: int) -> np.ndarray:
    return (times - MONDAY - phase_of(times, size) + size // 2) // size


def _open_steps(series: list[np.ndarray], size: int) -> tuple[int, ...]:
    """The steps of the week that have rows, if others lack them too regularly for chance."""
    if not fits_a_day(size):
        return ()
    count = WEEK // size
    seen, due = np.zeros(count), np.zeros(count)  # for each step of the week, its rows and its occasions
    in_last_three_weeks = np.zeros(count, bool)
    for times in series:
        steps = distinct(_step_numbers(times, size))
        seen += np.bincount(steps % count, minlength=count)
        due += (steps[-1] - np.arange(count)) // count - (steps[0] - 1 - np.arange(count)) // count
        in_last_three_weeks |= np.bincount(steps[steps > steps[-1] - 3 * count] % count, minlength=count) == 3
    is_open = ~_closed(seen.reshape(7, -1), due.reshape(7, -1), len(series)).ravel() | in_last_three_weeks
    return () if is_open.all() else tuple(np.flatnonzero(is_open).tolist())


def _closed(seen: np.ndarray, due: np.ndarray, series: int) -> np.ndarray:
    """Which [days, steps of a day] are closed: by themselves, on every day, or with their whole day."""
    filled = seen.sum() / due[seen > 0].sum()

    def too_empty(seen: np.ndarray, due: np.ndarray, least: float) -> np.ndarray:
        chance_of_no_row = 1 - np.median((seen / due.clip(1))[seen > 0])
        return (due >= least * series) & (chance_of_no_row**due < 1e-4) & (seen < 0.1 * filled * due)

    per_day, seen_by_day, due_by_day = seen.shape[1], seen.sum(axis=1), due.sum(axis=1)
    nights = too_empty(seen.sum(axis=0), due.sum(axis=0), least=2.5)
    whole_days = too_empty(seen_by_day, due_by_day, least=2 * per_day)
    closed = too_empty(seen, due, least=3) | nights | whole_days[:, None]
    # One empty weekend is enough, unless it is part of a longer pause.
    if np.count_nonzero(seen_by_day) >= 4 and not seen_by_day[5:].any() and (due_by_day[5:] >= per_day).all():
        closed[5:] = True
    return closed
