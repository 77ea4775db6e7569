"""Reading a table for a fit, and later tables in the same way for a run."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from dpr.common.messages import listed
from dpr.forecaster.dataset import Task
from dpr.forecaster.fitted import Fitted
from dpr.tables.notes import Kind, Note, TableWarning
from dpr.tables.read_options import ReadOptions
from dpr.tables.table import Data, Table, as_table


def read_for_task(task: Task, data: Data | Table, names: Sequence[str] | None, options: ReadOptions) -> Table:
    """Those of `names` that `data` has, or else all of its series."""
    table = as_table(data, names, options=options, as_benchmark=task.protocol is not None)
    return table if task.lone_network else table.from_first_value()


def read_own_series(run: Fitted, data: Data | Table, keywords: Mapping[str, Any]) -> Table:
    table = read_for_task(run.task, data, run.channels.names, replace(run.reading, **keywords))
    return _require(table, run.channels.names)


def read_with_new_series(run: Fitted, data: Data | Table, keywords: Mapping[str, Any]) -> Table:
    """The run's series and all others, or those others that the keyword `columns` names."""
    options = replace(run.reading, **keywords)
    if not options.id:  # a long table's channels are its series, and not its columns
        chosen = options.columns if "columns" in keywords else None
        options = replace(options, columns=chosen and (*run.channels.names, *chosen))
    return _require(read_for_task(run.task, data, None, options), run.channels.names)


def read_series_to_forecast(run: Fitted, data: Data | Table, keywords: Mapping[str, Any]) -> Table:
    """Whichever series `data` has. A lone network needs the run's, and leaves out any others."""
    options, takes_any_series = replace(run.reading, **keywords), not run.task.lone_network
    if takes_any_series and "columns" in keywords:
        return read_for_task(run.task, data, None, options)
    found, notes = [], []
    try:
        table = read_for_task(run.task, data, None, options)
        found = table.names
    except ValueError as error:  # the fault may be in a column that the run does not need
        if not options.columns:
            notes.append(Note(Kind.LEFT_OUT, f"Left out any new series, since {error}"))
    names, known = run.channels.names, {*run.channels.names, *run.left_out}
    new = [name for name in found if name not in known]
    if takes_any_series:
        names = names + new
    elif new:
        fact = f"Left out {listed(new)}: a network forecasts only the series that it was fitted on"
        notes.append(Note(Kind.LEFT_OUT, fact))
    # Otherwise it is read again by name: a column may be there, but look like text or row numbers.
    table = read_for_task(run.task, table if set(found) == set(names) else data, names, options)
    if not (takes_any_series and table.names):
        _require(table, names)
    return replace(table, notes=(*table.notes, *notes))


def warn_of_new_notes(run: Fitted, table: Table, stacklevel: int) -> None:
    """Warn of what reading did to this table and not to the fit's, such as averaging hours into days."""
    for note in table.notes:
        if note.kind != Kind.LAYOUT and note.fact not in run.notes:
            warnings.warn(str(note), TableWarning, stacklevel=stacklevel + 1)


def _require(table: Table, names: Sequence[str]) -> Table:
    if absent := pd.Index(names).difference(table.names, sort=False).tolist():
        raise ValueError(f"the data lacks columns that the model was fitted on: {listed(absent)}")
    return table
