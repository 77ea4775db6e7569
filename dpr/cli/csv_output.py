"""A forecast or a backtest as CSV, and the check of where it is to go."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from dpr.common.atomic_files import check_csv
from dpr.common.messages import as_cell

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd


def check_output(path: Path, what: str, others: Mapping[str, Path | None], overwrite: bool) -> None:
    """Raise unless `what` may be written to `path`. `others` are the command's other files, by role."""
    for role, other in others.items():
        if other and _same_file(other, path):
            raise ValueError(f"{path} is {role}; choose another name for {what}")
    check_csv(path, what, overwrite)


def as_csv(frame: "pd.DataFrame") -> str:
    """The index, any columns of names or times, and then the numbers with all their digits."""
    labels = max((place + 1 for place, dtype in enumerate(frame.dtypes) if dtype.kind != "f"), default=0)
    field = functools.cache(_as_field)
    columns = [frame.index.astype(str).to_numpy(object)]
    for _, column in frame.iloc[:, :labels].items():
        cells = column.astype(str) if column.dtype.kind == "M" else column.astype(object)
        columns.append(cells.map(field, na_action="ignore").to_numpy(object, na_value=""))
    rows = zip(*columns, _as_lines(frame.iloc[:, labels:].to_numpy()), strict=True)
    header = map(field, [frame.index.name or "time", *frame])
    return "".join(",".join(row) + "\n" for row in (header, *rows))


def _as_field(name: object) -> str:
    cell = as_cell(name)
    return '"' + cell.replace('"', '""') + '"' if set(cell) & set(',"\r\n') else cell


def _as_lines(numbers: "np.ndarray") -> list[str]:
    """Each row with commas, and NaN as nothing. Arrow spells floats several times as fast as Python."""
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = pa.array(numbers.ravel(), from_pandas=True).cast(pa.string()).fill_null("")
    rows = pa.ListArray.from_arrays(range(0, numbers.size + 1, numbers.shape[1]), cells)
    return pc.binary_join(rows, ",").to_pylist()


def _same_file(one: Path, other: Path) -> bool:
    """Paths alone would miss a hard link, and another spelling on a disk that ignores case."""
    if one.exists() and other.exists():
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)
