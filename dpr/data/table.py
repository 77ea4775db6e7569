"""A DataFrame, checked and taken apart into times and numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import is_complex_dtype, is_numeric_dtype

from dpr.data.times import check_order, find_times


@dataclass(frozen=True)
class Table:
    values: np.ndarray  # [rows, channels], float64 and finite
    columns: pd.Index
    times: pd.Index | None

    @property
    def names(self) -> list[str]:
        return [str(column) for column in self.columns]


def as_table(
    frame: pd.DataFrame | pd.Series, names: Sequence[str] | None = None, allow_repeats: bool = False
) -> Table:
    """Take the channels called `names`, in that order, or else every column but the time."""
    if isinstance(frame, pd.Series):
        frame = frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"the data is a {type(frame).__name__}, but should be a pandas DataFrame")
    if frame.index.nlevels > 1 or frame.columns.nlevels > 1:
        raise ValueError("the data has a MultiIndex, but should have one row a time and one column a series")
    if len(frame) == 0:
        raise ValueError("the data has no rows")
    labels = frame.columns.map(str)
    if labels.has_duplicates:
        raise ValueError(f"more than one column is named {labels[labels.duplicated()][0]!r}")

    times, frame = find_times(frame)
    if names is not None:
        frame = _select(frame, names)
    if frame.shape[1] == 0:
        raise ValueError("the data has no column of numbers to forecast")
    values = np.stack([_numbers(name, column) for name, column in frame.items()], axis=1)
    if times is not None:
        check_order(times, allow_repeats)
    return Table(values, frame.columns, times)


def _select(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    positions = {str(label): position for position, label in enumerate(frame.columns)}
    if absent := [name for name in names if name not in positions]:
        raise ValueError(f"the data lacks columns that the model was fitted on: {listed(absent)}")
    return frame.iloc[:, [positions[name] for name in names]]


def _numbers(name: object, column: pd.Series) -> np.ndarray:
    # to_numeric would also turn dates and durations into numbers; as text they are refused.
    real = is_numeric_dtype(column) and not is_complex_dtype(column)
    numbers = column if real else pd.to_numeric(column.astype(str), errors="coerce")
    values = numbers.to_numpy(np.float64, na_value=np.nan)
    bad = ~np.isfinite(values)
    if not bad.any():
        return values
    missing = column.isna().to_numpy()
    if (bad & ~missing).any():
        row = int((bad & ~missing).argmax())
        found = str(column.iloc[row])[:40]
        raise ValueError(f"column {name!r} holds {found!r} in row {row + 1}, but should hold finite numbers")
    raise ValueError(
        f"column {name!r} is missing {bad.sum():,} of its {len(bad):,} values, "
        f"the first in row {bad.argmax() + 1}; fill them, or leave the column out"
    )


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
