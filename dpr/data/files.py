"""Read a clean CSV file: UTF-8, commas, one header row. Anything else is refused, not guessed at."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from dpr.data.times import is_date


def read_csv(path: str | Path) -> pd.DataFrame:
    # Header and body are read apart. Together, pandas would rename a repeated column,
    # and turn the first fields of rows that are too long into an index.
    names = list(_read(path, nrows=1, dtype=str, keep_default_na=False).iloc[0].str.strip())
    if len(names) == 1 and re.search(r"[;\t|]|\d\s+[-\d]", names[0]):
        raise ValueError(f"{path} is not separated by commas: its first line starts {names[0][:40]!r}")
    # In a file of one column a blank line is a missing value, and must not vanish.
    body = _read(path, skiprows=1, skip_blank_lines=len(names) > 1, low_memory=False)
    if body.shape[1] != len(names):
        raise ValueError(
            f"{path} has {len(names)} fields in its header but {body.shape[1]} in the next line; "
            "it should be separated by commas, with decimal points and no title rows"
        )
    body = body.loc[: body.last_valid_index()]
    if _is_data(names, body):
        raise ValueError(f"{path} has no header: its first line holds values. Add a line of column names")
    return body.set_axis(names, axis="columns")


def _read(path: str | Path, **options: Any) -> pd.DataFrame:
    try:
        return pd.read_csv(Path(path).absolute(), header=None, **options)  # absolute, so never a URL
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror or error}") from None
    except pd.errors.EmptyDataError:
        raise ValueError(f"{path} should start with a header, and have rows right under it") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as a UTF-8 CSV file") from None
    except Exception as error:  # the parser and each decompressor have errors of their own
        raise ValueError(f"{path} is not a valid CSV file: {error}") from error


def _is_data(names: list[str], body: pd.DataFrame) -> bool:
    """Whether the first line is a row of values. Whole numbers may be names, such as sensor ids."""
    if is_date(names[0]) and is_date(str(body.iloc[0, 0])):
        return True
    filled = pd.Series(names).loc[lambda cells: ~cells.str.lower().isin(["", "na", "nan"])]
    numbers = pd.to_numeric(filled, errors="coerce")
    if numbers.isna().any():
        return False
    if not filled.str.fullmatch(r"\d+").all():
        return True
    if len(names) > 1 and list(numbers) == list(range(len(numbers))):
        return False  # what pandas writes for unnamed columns
    columns = body[numbers.index].apply(pd.to_numeric, errors="coerce")
    low, high = columns.min(), columns.max()
    return bool(numbers.between(low - (high - low), high + (high - low)).any())
