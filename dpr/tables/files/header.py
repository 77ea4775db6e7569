"""Where the values of a text file start, and which of the rows above them names the columns."""

import re

import numpy as np
import pandas as pd

from dpr.tables.files.rows import COLUMNS_SEEN, ColumnKinds, Row, cells_at
from dpr.tables.times.written_dates import is_date

_SYMBOL = r"[kMGm]?(?:Wh?|Pa|V|g|m)|hPa|deg.?"
_UNIT = re.compile(rf"[(\[].*|.{{0,3}}[°%/$€£].{{0,4}}|[-=]+|units?|(?i:yyyy|dd|mm)\W.*|{_SYMBOL}")
_METADATA = re.compile(r"(?i)(?:pre)?units?|code|cdid|published|remarks|.*\b(?:source|release|notes)\b.*")


def find_first_data(rows: list[Row], kinds: ColumnKinds) -> int | None:
    for first, row in enumerate(rows):
        if len(row) > 1 and all(re.fullmatch("-+", cell) for cell in row):  # underlines, or no units
            continue
        # A title can be a year or a date. It is short of values, and has a header under it.
        full = kinds.share_of_values(row) > 0.5
        if kinds.is_data(row) and (full or all(map(kinds.is_data, rows[first : first + 4]))):
            while first > 1 and _is_faulty_data(rows[first - 1], kinds):
                first -= 1
            return first
    return None


def _is_faulty_data(row: Row, kinds: ColumnKinds) -> bool:
    return kinds.is_mistyped(row) or (not kinds.dates and kinds.share_of_values(row) >= 0.5)


def split_at_spaces(line: bytes, words: Row, kinds: ColumnKinds, first: Row) -> Row:
    """A line above columns set with spaces: a name for each, or for all but the dates; or else a sentence."""
    readings = [words, re.split(r"\s{2,}", line.decode(errors="replace").strip("# \t\r\n"))]
    if is_date(first[0]) or re.fullmatch(r"\d{6,}", first[0]):
        readings.append(["", *words])
    last_value = max(kinds.dates + kinds.numbers, default=0)
    fitting = [row for row in readings if last_value < len(row) <= kinds.width + 1]
    return min(fitting, key=lambda row: len(row) > kinds.width, default=[" ".join(words)])


def find_header(above: list[Row], kinds: ColumnKinds) -> Row:
    """The last row that names the most columns, unless it holds units. A title names few."""
    # Rows such as "Published,2021-01-20" may lie between a series' title and its values.
    labels = ("".join(cells_at(row, kinds.dates[:1])) for row in above)
    above = [row for row, label in zip(above, labels, strict=True) if not _METADATA.fullmatch(label)] or above
    used = kinds.dates + kinds.numbers + kinds.text
    wide = [row for row in above[-5:] if 2 * sum(map(bool, cells_at(row, used))) >= len(used)]

    def rank(row: Row) -> tuple[int, bool, int]:
        names = set(row[: kinds.width]) - {""}
        units = sum(bool(_UNIT.fullmatch(cell)) for cell in row[:COLUMNS_SEEN])
        return len(names), kinds.share_of_values(row) < 0.5, -units

    return max((row for row in reversed(wide) if len(row) > 1 or kinds.width == 1), key=rank, default=[])


def starts_with_names(rows: list[Row], kinds: ColumnKinds) -> bool:
    """Whether a first row of whole numbers names the columns, as sensor ids, years or 0, 1, 2 do."""
    columns = [column for column in kinds.numbers if any(cells_at(rows[0], [column]))]
    whole = all(map(str.isdecimal, cells_at(rows[0], columns)))
    if kinds.dates or not whole or len(rows) < (2 if len(columns) > 8 else 3):
        return False
    early = np.array([cells_at(row, columns) for row in rows[: len(rows) // 2 + 2]], object)
    numbers = pd.DataFrame(pd.to_numeric(early.ravel(), errors="coerce").reshape(early.shape))
    names, low, high = numbers.iloc[0], numbers[1:].min(), numbers[1:].max()
    count_up = len(names) >= (2 if names.iloc[0] == 0 else 3) and (np.diff(names) == 1).all()
    years_count_down = len(names) >= 3 and names.between(1800, 2100).all() and (np.diff(names) == -1).all()
    lie_apart = ((names < low - (high - low)) | (names > high + (high - low))).all()
    return bool(count_up or years_count_down or (names.is_unique and lie_apart))
