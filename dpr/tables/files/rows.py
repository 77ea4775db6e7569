"""A few lines of text as rows of cells, and what each column holds in most of them."""

import csv
import re
from itertools import islice
from statistics import mode

from dpr.tables.times.written_dates import is_date, is_period, is_year
from dpr.tables.values.numbers import is_marker, is_number

NO_SEPARATOR = "\x1f"
COLUMNS_SEEN = 32  # a layout is judged by the first columns
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
Row = list[str]


def first_lines(data: bytes, skipped: int) -> list[bytes]:
    """The `skipped` lines and 300 more, or as few as 20 more if they are long."""
    lines: list[bytes] = []
    for match in islice(_LINE.finditer(data), skipped + 300):
        if len(lines) >= skipped + 20 and match.start() > 100_000:
            break
        lines.append(match[0])
    return lines


def split_lines(lines: list[bytes], separator: str) -> dict[int, Row]:
    """Each row, by the line that it starts on."""
    texts = (line.decode(errors="replace").removeprefix("# ") for line in lines)
    if separator == " ":
        texts = (text.strip().replace("\t", " ") for text in texts)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    rows, line = {}, 0
    for cells in reader:
        rows[line] = [cell.strip() for cell in cells[:COLUMNS_SEEN]] + cells[COLUMNS_SEEN:]
        line = reader.line_num
    return rows


def cells_at(row: Row, columns: list[int]) -> Row:
    return [row[column] if column < len(row) else "" for column in columns]


def is_value(cell: str) -> bool:
    return is_date(cell) or is_number(cell)


def has_value(row: Row) -> bool:
    return any(map(is_value, row[:COLUMNS_SEEN]))


class ColumnKinds:
    """Which columns hold dates, numbers and text, judged by the last 30 of some rows."""

    def __init__(self, rows: list[Row], missing: tuple[str, ...]) -> None:
        rows = list(filter(has_value, rows)) or rows
        self.missing = missing
        self.width = mode(len(row) for row in reversed(rows[len(rows) // 2 :]))
        whole = [row[:COLUMNS_SEEN] for row in reversed(rows) if len(row) == self.width]
        # Statistics offices stack years, quarters and months in the first column. A year is a date there.
        self._years_are_dates = sum(is_period(row[0]) for row in whole if row) >= 3
        kinds = [self._usual_kind(cells) for cells in zip(*whole[:30], strict=True)]
        if self._years_are_dates and any(is_year(row[0]) for row in whole[:30]):
            kinds[0] = "date"
        self.dates = [column for column, kind in enumerate(kinds) if kind == "date"]
        self.numbers = [column for column, kind in enumerate(kinds) if kind == "number"]
        self.text = [column for column, kind in enumerate(kinds) if kind == "text"]

    def _usual_kind(self, cells: tuple[str, ...]) -> str:
        return mode([kind for kind in map(self._kind, cells) if kind] or [""])

    def _kind(self, cell: str) -> str:
        if is_marker(cell) or cell in self.missing:
            return ""
        if is_date(cell):
            return "date"
        return "number" if is_number(cell) else "text"

    def is_data(self, row: Row) -> bool:
        if self._years_are_dates and any(row[1:]) and is_year(row[0]):
            return True
        if self.dates:
            return any(map(is_date, cells_at(row, self.dates)))
        fits = [self._kind(cell) in ("number", "") for cell in cells_at(row, self.numbers) if cell]
        return bool(fits) and fits[0] and 2 * sum(fits) > len(fits)

    def is_mistyped(self, row: Row) -> bool:
        """Such a row is kept, to be refused, and not taken for a header or a total."""
        first, *others = cells_at(row, self.dates + self.numbers) or [""]
        if others and all(self._kind(cell) == "text" for cell in others):  # names, such as 1Y, 3Y
            return False
        return 2 * sum(map(str.isdigit, first)) >= len(first) > 0 and not first[:2].isalpha()

    def share_of_values(self, row: Row) -> float:
        cells = cells_at(row, self.dates + self.numbers)
        return sum(map(is_value, cells)) / max(1, len(cells))
