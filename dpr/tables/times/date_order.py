"""Whether 01/02/03 starts with its day, its month or its year."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from dpr.common.messages import argument
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import ReadOptions
from dpr.tables.sequences import in_order
from dpr.tables.times.step import DAY, parse_step
from dpr.tables.times.written_dates import WrittenDates


def find_date_order(dates: WrittenDates, options: ReadOptions) -> tuple[str | None, Notes]:
    """Of the orders that read the most dates, the one with even steps. None if it makes no difference."""
    first, *others = map(pd.DatetimeIndex, dates.readings.values())
    if others and all(map(first.equals, others)):
        return None, ()
    order, *rivals = _likeliest(dates, options) if others else dates.readings
    if rivals:
        one, other = (dates.readings[each].astype("M8[D]") for each in (order, rivals[0]))
        at = int((one.view(int) != other.view(int)).argmax())
        flags = " or ".join(argument("date_order", each) for each in (order, *rivals))
        raise ValueError(
            f"the date {dates.days[at]!r} may be {one[at]} or {other[at]}; say which with {flags}"
        )
    _check_not_swapped(pd.DatetimeIndex(dates.readings[order]), dates.days)
    if not others or options.date_order == order:
        return order, ()
    fact = "Took the order of dates that gives even steps"
    return order, (Note(Kind.LAYOUT, fact, f"see {argument('date_order', order)}"),)


def _likeliest(dates: WrittenDates, options: ReadOptions) -> list[str]:
    """Narrow the orders by one sign after another. A sign that fits none is passed over."""
    days = {order: each[~np.isnat(each)].view(np.int64) for order, each in dates.readings.items()}
    gaps = {order: np.diff(np.unique(each)) if np.ptp(each) else np.ones(1) for order, each in days.items()}
    evenness = {order: np.median(each) / each.mean() for order, each in gaps.items()}
    step = parse_step(options.step)
    signs: list[Callable[[str], object]] = [
        # A run's step outranks its order, which a file from elsewhere need not share.
        lambda order: step and 0.7 < np.median(gaps[order]) / max(step.duration, DAY) < 1.5,
        lambda order: order == options.date_order,
        lambda order: in_order(days[order]),
        lambda order: 2 * evenness[order] > max(evenness.values()),
        lambda order: dates.texts_per_day >= 4 and np.median(gaps[order]) == DAY,  # hours run on overnight
        lambda order: order != "ymd" or not re.search("[.a-z]", dates.days[0]),  # 24.01.31 is not written
    ]
    choice = list(dates.readings)
    for sign in signs:
        choice = list(filter(sign, choice)) or choice
    return choice


def _check_not_swapped(days: pd.DatetimeIndex, written: pd.Index) -> None:
    """A spreadsheet set to another country swaps day and month where it can, and leaves the other dates."""
    if len(days) <= 12 or in_order(days.dropna().to_numpy()):
        return
    swapped = pd.DataFrame({"year": days.year, "month": days.day, "day": days.month})
    mended = pd.Index(pd.to_datetime(swapped, errors="coerce").fillna(pd.Series(days)))
    if in_order(mended.dropna().to_numpy()):
        example = written[(days != mended) & days.notna()][0]
        raise ValueError(
            f"the dates are in order only if day and month are swapped in some, such as {example!r}; "
            "write all one way"
        )
