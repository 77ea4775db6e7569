"""Choose one table in a text file that holds several, such as months and then totals by year."""

import re
from typing import NamedTuple

from dpr.common.messages import argument
from dpr.tables.files.rows import COLUMNS_SEEN, Row, first_lines, has_value, is_value, split_lines
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.times.written_dates import is_date
from dpr.tables.values.numbers import is_marker

_BYTES_SEARCHED = 20_000_000
_MOST_BREAKS = 1000
_SUMMARY_ROWS = 20  # a shorter table is a summary, if another is over twice as long


class Extent(NamedTuple):
    lines_above: int
    stop: int  # in bytes


class _Block:
    """Lines of values, from the byte `start` to `stop`, under lines of words from `top`."""

    def __init__(self, data: bytes, separator: str, top: int, start: int, stop: int) -> None:
        self.top, self.start, self.stop = top, start, stop
        self.above = list(split_lines(data[top:start].splitlines(), separator).values())
        lines = data[start : min(stop, start + 100_000)].splitlines()
        self.rows = list(filter(any, split_lines(lines, separator).values()))
        if start == 0 and self.rows and not has_value(self.rows[0]):
            self.above = [self.rows.pop(0)]
        last_above = next(filter(any, reversed(self.above)), [])
        self.names = last_above if _could_be_names(last_above) else []

    def is_metadata(self, least_rows: int) -> bool:
        values = [sum(map(is_value, row[:COLUMNS_SEEN])) for row in self.rows[:3]]
        return len(values) < least_rows or min(values) < 2

    def continues(self, other: "_Block") -> bool:
        """Whether these rows go on from the other's, after a remark or the same header again."""
        titled = len(self.above) > 1
        shares_names = bool(set(self.names) & set(other.names))
        headed = len(self.names) >= len(self.rows[0]) and (titled or shares_names)
        if headed and all(self.names[1:2]) and self.names != other.names:
            return False
        first = other.rows[0][0]
        if not (is_date(first) or re.fullmatch(r"(1[6-9]|20)(\d\d)+", first)):
            return not (titled and headed)
        if (titled or headed) and _shape(first) != _shape(self.rows[0][0]):
            return False
        return (headed and not titled) or not self._repeats_times_of(other)

    def _repeats_times_of(self, other: "_Block") -> bool:
        """The time ends with the first column that changes from one row to the next."""
        pairs = zip(other.rows[0], other.rows[:2][-1], strict=False)
        last = next((column for column, (one, two) in enumerate(pairs) if one != two), 0)
        ours, theirs = ({_times_and_words(row, last) for row in block.rows} for block in (self, other))
        return 2 * len(ours & theirs) > len(ours)


def find_extent(data: bytes, separator: str, header: int | None) -> tuple[Extent, Notes]:
    """The table under the line `header`, or else the first that is no mere summary."""
    tables = _tables(data, separator, header)
    if len(tables) < 2:
        return Extent(header or 0, len(data)), ()
    sizes = [data.count(b"\n", table.start, table.stop) for table in tables]
    enough = 0 if header else min(_SUMMARY_ROWS, max(sizes) / 2)
    chosen = next(number for number, size in enumerate(sizes) if size >= enough)
    tops = [0, *(table.top for table in tables[1:]), len(data)]
    extent = Extent(header or data.count(b"\n", 0, tops[chosen]), tops[chosen + 1])

    other = tables[0 if chosen else 1]
    other_header = max(1, data.count(b"\n", 0, other.start))
    fact = f"Read one of the file's {len(tables)} tables"
    return extent, (Note(Kind.LAYOUT, fact, f"see {argument('header', other_header)}"),)


def _tables(data: bytes, separator: str, header: int | None) -> list[_Block]:
    begin = sum(map(len, first_lines(data, header)[:header])) if header else 0
    if not (breaks := _breaks(data, separator, begin)):
        return []
    tops = [begin, *(top for top, _ in breaks)]
    starts = [begin, *(start for _, start in breaks)]
    tables: list[_Block] = []
    for top, start, stop in zip(tops, starts, [*tops[1:], len(data)], strict=True):
        block = _Block(data, separator, top, start, stop)
        if block.is_metadata(least_rows=1 if tables else 2):
            continue
        if tables and (block.continues(tables[-1]) or _is_quoted(data, top)):
            tables[-1].stop = stop
        else:
            tables.append(block)
    return tables


def _breaks(data: bytes, separator: str, begin: int) -> list[tuple[int, int]]:
    """Where each run of lines with words and no values starts and stops."""
    marks = re.escape((" \t" if separator == " " else separator).encode())
    line = rb"\n(?!\d)(?!(?:[^\n]*?[%b])??[ \"]*+[-+($]?\.?\d)[^\n]*" % marks  # in which no cell is a value
    run = re.compile(b"%b(?:%b)*" % (line, line))  # with + it would be 20 times as slow
    found = [each for each in run.finditer(data, begin, _BYTES_SEARCHED) if re.search(rb"[A-Za-z]", each[0])]
    return [(each.start() + 1, each.end() + 1) for each in found[:_MOST_BREAKS]]


def _is_quoted(data: bytes, position: int) -> bool:
    return data.count(b'"', 0, position) % 2 == 1


def _could_be_names(row: Row) -> bool:
    filled = list(filter(None, row))
    repeats = len(set(row)) < len(filled)
    return not (repeats or any(map(is_date, row[:COLUMNS_SEEN])) or any(map(is_marker, filled)))


def _shape(cell: str) -> str:
    return re.sub(r"\d\d?|[A-Za-z]+", "0", cell)


def _times_and_words(row: Row, last_time_column: int) -> tuple[str, ...]:
    return (*row[: last_time_column + 1], *filter(str.isalpha, row[:COLUMNS_SEEN]))
