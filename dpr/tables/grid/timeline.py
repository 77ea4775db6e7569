"""Each series' rows from the oldest to the newest, and the rows that do not belong among them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from dpr.tables.grid.axis import IndexForm
from dpr.tables.ids import SeriesIds
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.sequences import distinct
from dpr.tables.times.step import DAY


@dataclass(frozen=True, eq=False)
class Timeline:
    stamps: np.ndarray  # each row's time
    wall: np.ndarray  # the same, as the local clock shows it
    form: IndexForm
    series: SeriesIds
    rows: list[np.ndarray]  # of each series, oldest first
    was_sorted: bool

    @property
    def dated(self) -> bool:
        return self.form.unit is not None

    @cached_property
    def longest(self) -> list[np.ndarray]:
        """The rows of the few series that the step is judged by."""
        return sorted(self.rows, key=len, reverse=True)[:20]

    @cached_property
    def all_rows(self) -> np.ndarray:
        rows = np.concatenate(self.rows)
        return rows[np.argsort(self.stamps[rows], kind="stable")]

    @cached_property
    def distinct_stamps(self) -> np.ndarray:
        return np.sort(pd.unique(self.stamps[np.concatenate(self.rows)]))

    def distinct_wall(self, rows: np.ndarray) -> np.ndarray:
        return distinct(np.sort(self.wall[rows], kind="stable"))

    def on_wall_clock(self) -> "Timeline":
        return replace(self, stamps=self.wall, form=self.form._replace(wall_clock=True))

    def without(self, left_out: np.ndarray) -> "Timeline":
        """A series that has no other rows keeps these."""
        if not len(left_out):
            return self
        kept = np.ones(len(self.stamps), bool)
        kept[left_out] = False
        return replace(self, rows=[rows[kept[rows]] if kept[rows].any() else rows for rows in self.rows])

    def note_dropped(self, rows: np.ndarray, reason: str) -> Notes:
        if not len(rows):
            return ()
        return (Note(Kind.DROPPED, f"Left out {self.form.rows_at(self.stamps[rows])} {reason}"),)


def make_timeline(times: pd.Index, series: SeriesIds) -> Timeline:
    if isinstance(times, pd.DatetimeIndex):
        form = IndexForm(times.name, times.unit, times.tz)
        times = times.as_unit("us")
        stamps, wall = times.asi8, times.tz_localize(None).asi8
    else:
        form, numbers = IndexForm(times.name), times.to_numpy()
        whole = not (numbers % 1).any() and abs(numbers).max() < 2**62
        stamps = wall = numbers.astype(np.int64 if whole else float)
    as_given = series.rows()
    ordered = [rows[stamps[rows].argsort(kind="stable")] for rows in as_given]
    was_sorted = np.array_equal(np.concatenate(ordered), np.concatenate(as_given))
    return Timeline(stamps, wall, form, series, ordered, was_sorted)


def find_strays(timeline: Timeline, as_one_series: bool) -> tuple[np.ndarray, Notes]:
    """The rows to leave out. Series with few rows each are judged `as_one_series`."""
    live, far = list[int](), list[int]()
    for rows in [timeline.all_rows] if as_one_series else timeline.rows:
        if timeline.dated and _ends_in_a_live_quote(timeline.wall[rows[-11:]]):
            live.append(rows[-1])
            rows = rows[:-1]
        far.extend(rows[_are_far(timeline.stamps[rows], rows, timeline.dated)])
    notes = timeline.note_dropped(np.array(live, int), "with a time of day, which the others lack")
    notes += timeline.note_dropped(np.array(far, int), "far from all other times")
    return np.array(live + far, int), notes


def _ends_in_a_live_quote(last_times: np.ndarray) -> bool:
    """Whether the last time alone has a time of day, as the latest price has after ten closing prices."""
    return len(last_times) > 10 and last_times[-1] % DAY > 0 and not (last_times[:-1] % DAY).any()


def _are_far(times: np.ndarray, rows: np.ndarray, dated: bool) -> np.ndarray:
    """A few sorted times at either end that lie far from the rest, such as 1970 from a clock not yet set.

    Where the `rows` came in order, a pause is likelier than a slip, unless it lasts for years.
    """
    few, gaps = max(len(times) // 100, min(3, len(times) // 5)), np.diff(times)
    far = np.zeros(len(times), bool)
    core = times[-few - 1] - times[few] if few else 0
    if core and gaps.max() > core / 2:
        came_in_order = len(np.unique(np.diff(rows) > 0)) == 1
        longest_pause = max(core / 2, 50 * np.median(gaps[gaps > 0]), 5 * 365 * DAY if came_in_order else 0)
        wide = np.flatnonzero(gaps > longest_pause)
        far[: wide[wide < few].max(initial=-1) + 1] = True
        far[wide[wide >= len(gaps) - few].min(initial=len(gaps)) + 1 :] = True
    if _last_is_far(times, gaps, dated):
        far[-1] = True
    return far


def _last_is_far(times: np.ndarray, gaps: np.ndarray, dated: bool) -> bool:
    """Whether only one row follows a pause of a year or 300 steps, with none so long before it."""
    if len(gaps) <= 10 or not 0 < 1.5 * gaps[:-1].max() < gaps[-1]:
        return False
    year = 360 * DAY if dated else np.inf
    if not dated and times[0] > 1500 and times[-2] < 2200:
        year = 1
    usual = np.median(gaps[gaps > 0])
    return bool(gaps[-1] >= np.clip(year, 10 * usual, 300 * usual))
