"""A table's frequency: its step, each series' grid, and what becomes of absent and surplus rows."""

from dataclasses import dataclass, field

import numpy as np

from dpr.common.messages import argument
from dpr.tables.grid import ambiguities
from dpr.tables.grid.grids import Even, Fit, find_continuation, find_grid
from dpr.tables.grid.spacing import find_sparse_step, find_step
from dpr.tables.grid.timeline import Timeline, find_strays
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import ReadOptions
from dpr.tables.sequences import commonest, distinct
from dpr.tables.times.step import DAY, Step, parse_step


@dataclass(frozen=True, eq=False)
class Frequency:
    step: Step | None  # None if no series has two times
    regular: bool  # whether the times keep to it
    on_grid: bool  # otherwise each row counts as one step, and only the future follows the grids
    grids: list[Fit | None]  # one a series
    wall_clock: bool  # whether the grids follow the local clock, and not UTC
    left_out: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # rows
    absent: str | None = None
    aggregate: str | None = None

    def applied_to(self, timeline: Timeline) -> Timeline:
        return (timeline.on_wall_clock() if self.wall_clock else timeline).without(self.left_out)


def find_frequency(
    timeline: Timeline, values: np.ndarray, names: tuple[str, ...], options: ReadOptions
) -> tuple[Frequency, Notes]:
    as_rows, zeros = options.step == "rows", options.absent == "zero"
    left_out, notes = (np.zeros(0, int), Notes()) if as_rows else find_strays(timeline, as_one_series=zeros)
    timeline = timeline.without(left_out)
    step, regular, step_notes = _find_step(timeline, values, options)
    if wall_clock := step is not None and _follows_wall_clock(timeline, step):
        timeline = timeline.on_wall_clock()
    if step and not as_rows and options.absent is None:
        counts = ambiguities.counts_without_zero(values, names)
        if counts and (counted_step := step if regular else _sparse_step(timeline)):
            ambiguities.check_few_absent_rows(timeline, counted_step, counts)
    if step is None or as_rows or not regular:
        grids = [
            find_continuation(distinct(timeline.stamps[rows]), timeline.dated, step) for rows in timeline.rows
        ]
        return Frequency(step, regular, False, grids, wall_clock, left_out), notes + step_notes

    fits = _find_grids(timeline, step, options)
    if options.step is None and options.aggregate is None:
        ambiguities.check_no_finer_series(timeline, fits, step)
    if options.aggregate == "sum":
        partial = _rows_of_partial_steps(timeline, fits, step, zeros)
        notes += timeline.note_dropped(partial, "that cover only part of a first or last step")
        left_out = np.append(left_out, partial)
    frequency = Frequency(step, True, True, [*fits], wall_clock, left_out, options.absent, options.aggregate)
    return frequency, notes + step_notes


def _find_step(
    timeline: Timeline, values: np.ndarray, options: ReadOptions
) -> tuple[Step | None, bool, Notes]:
    """The given step, or else the one that the times show; and whether they keep to it."""
    notes: Notes = ()
    if step := parse_step(options.step):
        if (step.kind != "number") == timeline.dated:
            return _whole_if_times_are(step, timeline), True, ()
        notes = (Note(Kind.LAYOUT, f"The step {options.step} does not apply to these times"),)
    as_rows = options.step == "rows"
    if not as_rows and options.aggregate is None:
        ambiguities.check_repeated_times(timeline, values)
    step, regular = find_step(list(map(timeline.distinct_wall, timeline.longest)), timeline.dated)
    if not as_rows and (options.absent == "zero" or (options.aggregate == "sum" and not regular)):
        if (step := _sparse_step(timeline)) is None:
            raise ValueError(f"the times show no step to count by; give one, as in {argument('step', '1D')}")
        regular = True
    if step and not regular and not as_rows:
        fact = f"The times keep to no step, so each row counts as one, of about {step.words}"
        notes += (
            Note(Kind.LAYOUT, fact, f"to merge them over equal steps, see {argument('step', step.option)}"),
        )
    return step and _whole_if_times_are(step, timeline), regular, notes


def _sparse_step(timeline: Timeline) -> Step | None:
    longest = list(map(timeline.distinct_wall, timeline.longest))
    return find_sparse_step(longest, timeline.distinct_wall(timeline.all_rows), timeline.dated)


def _whole_if_times_are(step: Step, timeline: Timeline) -> Step:
    whole = step.kind == "number" and step.size % 1 == 0 and timeline.stamps.dtype.kind == "i"
    return Step("number", int(step.size)) if whole else step


def _follows_wall_clock(timeline: Timeline, step: Step) -> bool:
    """Days and opening hours move with daylight saving, and most shorter steps do not."""
    if timeline.form.zone is None:
        return False
    if step.kind == "month" or step.open:
        return True
    rows = timeline.longest[0]
    on_wall, on_utc = (
        commonest(times[rows] % int(step.size))[1] for times in (timeline.wall, timeline.stamps)
    )
    return on_wall >= on_utc if step.size >= DAY else on_wall > on_utc


def _find_grids(timeline: Timeline, step: Step, options: ReadOptions) -> list[Fit]:
    """A series of sales may have too few rows to show its own grid, and then takes the table's."""
    if options.absent != "zero":
        fits = [_find_own_grid(timeline.stamps[rows], step) for rows in timeline.rows]
        if options.aggregate != "sum" or not any(fit.binned for fit in fits):
            return fits
    return [find_grid(step, timeline.distinct_stamps)] * len(timeline.rows)


def _find_own_grid(times: np.ndarray, step: Step) -> Fit:
    if step.kind != "month" and not step.open and (np.diff(times) == step.size).all():
        return Fit(Even(step, times[-1]), exact=True)
    return find_grid(step, distinct(times))


def _rows_of_partial_steps(timeline: Timeline, fits: list[Fit], step: Step, zeros: bool) -> np.ndarray:
    """The rows of a first or last step that the table covers only in part, whose sum would be too small."""
    fit, partial = fits[0], [np.zeros(0, int)]
    if not fit.binned or (finer := _finer_grid(timeline, step)) is None:
        return partial[0]
    for rows in [timeline.all_rows] if zeros else timeline.rows:
        times = timeline.stamps[rows]
        slots = fit.slots(times)
        before, after = fit.slots(finer.grid.at(finer.slots(times[[0, -1]]) + np.array([-1, 1])))
        if not (cut := (slots == before) | (slots == after)).all():
            partial.append(rows[cut])
    return np.concatenate(partial)


def _finer_grid(timeline: Timeline, step: Step) -> Fit | None:
    """The grid of the rows that are summed. Those at uneven times are taken to cover whole days."""
    times = timeline.distinct_stamps
    finer = find_sparse_step([times], times, timeline.dated)
    if finer and finer.duration < step.duration:
        return find_grid(finer, times)
    return Fit(Even(Step("clock", DAY), 0), binned=True) if timeline.dated and step.duration > DAY else None
