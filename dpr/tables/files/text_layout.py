"""Where the table is in a text file, and how it is written. Judged from the first and last lines."""

import csv
import re
from dataclasses import dataclass, replace
from statistics import mode
from typing import NamedTuple

import numpy as np

from dpr.common.messages import argument, counted
from dpr.tables.files.blocks import find_extent
from dpr.tables.files.header import find_first_data, find_header, split_at_spaces, starts_with_names
from dpr.tables.files.rows import NO_SEPARATOR, ColumnKinds, Row, cells_at, first_lines, split_lines
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import ReadOptions, check_cells, parse_errors
from dpr.tables.values.number_format import find_decimal_mark
from dpr.tables.values.numbers import is_number, parse_rows

# Ids that pandas would change: 007, one too long for a float, and true.
_VERBATIM = re.compile(r"(?i)0\d|\d{16}|true$|false$")


@dataclass(frozen=True)
class TextLayout:
    separator: str
    padded: bool  # whether spaces follow it
    header: Row  # "" for a column without a name
    width: int  # the most fields in a row
    first_line: int  # of values, counted from 0
    span: slice  # the bytes that hold the values
    decimal: str | None  # None if the first rows do not show it
    text_columns: list[int]
    verbatim_columns: list[int]
    blank_lines_are_rows: bool


class _Top(NamedTuple):
    """The first lines of a file, and the table's rows among them."""

    lines: list[bytes]
    rows: list[Row]  # those that are not empty
    numbers: list[int]  # the line that each starts on
    kinds: ColumnKinds
    header: Row
    first: int  # the first row of values


def find_text_layout(path: object, data: bytes, options: ReadOptions) -> tuple[TextLayout, Notes]:
    with parse_errors(path, "table"):
        separator = options.separator or _find_separator(data, options)
        extent, extent_notes = find_extent(data, separator, options.header)
    options, data = replace(options, separator=separator), data[: extent.stop]
    top, top_notes = _find_top(path, data, separator, extent.lines_above, options)
    kinds = top.kinds
    body = [top.rows[top.first], *filter(kinds.is_data, top.rows[top.first + 1 :])]
    width = max(map(len, [top.header, *body]))
    check_cells(data.count(b"\n") or data.count(b"\r"), width)

    # In a file of one column, a blank line is all that marks a missing step. Double spacing marks nothing.
    blank_lines_are_rows = kinds.width == 1 and 1 in np.diff(top.numbers[top.first :])
    directly_under_header = blank_lines_are_rows and top.first == 1 and top.header
    first_line = top.numbers[0] + 1 if directly_under_header else top.numbers[top.first]
    start = sum(map(len, top.lines[:first_line]))
    stop, footer = _find_footer(data, start, separator, top)
    layout = TextLayout(
        separator=separator,
        padded=f"{separator} ".encode() in data[:100_000],
        header=top.header or [""] * (kinds.width if separator == " " else width),
        width=width,
        first_line=first_line,
        span=slice(start, stop),
        decimal=find_decimal_mark(parse_rows([cells_at(row, kinds.numbers) for row in body]), options),
        text_columns=kinds.text,
        verbatim_columns=[column for column in kinds.numbers + kinds.text if _is_verbatim(body, column)],
        blank_lines_are_rows=blank_lines_are_rows,
    )
    return layout, extent_notes + top_notes + left_out(footer, "line", "below")


def _find_separator(data: bytes, options: ReadOptions) -> str:
    """Each line has a vote: given several at once, the sniffer is misled by one that is short or a total."""
    lines = first_lines(data, options.header or 0)
    texts = [line[:2000].decode(errors="replace").strip(" \r\n") for line in lines if line.strip()]
    late = [text for text in texts[len(texts) // 2 :] if re.search(r"\d", text)][-9:] or texts or [""]
    separator = mode(map(_sniff, late))
    if separator not in ", " or 2 * sum(map(is_number, late)) <= len(late):
        return separator
    # 1,5 and 1 500 are one number, unless a header has a name for each part.
    header = next((text for text in texts if not is_number(text)), None)
    is_one_column = separator not in header if header else options.decimal is not None
    return NO_SEPARATOR if is_one_column else separator


def _sniff(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;|, ")  # the later ones also occur inside fields
    unquoted = re.sub(r"\"[^\"]*\"?|'", "", line)
    try:
        return sniffer.sniff(unquoted, "".join(sniffer.preferred)).delimiter
    except csv.Error:
        return NO_SEPARATOR


def _find_top(
    path: object, data: bytes, separator: str, skipped: int, options: ReadOptions
) -> tuple[_Top, Notes]:
    lines = first_lines(data, skipped)
    with parse_errors(path, "table"):
        by_line = split_lines(lines, separator)
    numbers = [line for line, row in by_line.items() if any(row) and line >= skipped]
    if not (rows := [by_line[line] for line in numbers]):
        raise ValueError(f"{path} has no rows" if data.strip() else f"{path} is empty")
    kinds = ColumnKinds(rows, options.missing or ())
    if (first := find_first_data(rows, kinds)) is None:
        found = f"{path} has no rows of numbers: it starts {lines[0].decode().strip()[:60]!r}"
        raise ValueError(f"{found}. If its fields were not told apart, see {argument('separator', ':')}")
    if separator == " ":
        for at, line in enumerate(numbers[:first]):
            rows[at] = split_at_spaces(lines[line], rows[at], kinds, rows[first])

    notes: Notes = ()
    if options.header is not None:
        header = by_line.get(options.header - 1, [])
    elif not (header := find_header(rows[:first], kinds)):
        if starts_with_names(rows[first:], kinds):
            header, first = rows[first], first + 1
            fact, option = "Took the first row of numbers for names", argument("header", 0)
        else:
            fact, option = "Found no header, so the columns are numbered from 1", argument("header", 1)
        notes = (Note(Kind.LAYOUT, fact, f"see {option}"),)
    titles = [row for row in rows[:first] if row is not header]
    return _Top(lines, rows, numbers, kinds, header, first), notes + left_out(titles, "line", "above")


def _find_footer(data: bytes, start: int, separator: str, top: _Top) -> tuple[int, list[Row]]:
    """Where the last row of values ends, and the totals and sources that follow it."""
    begin = max(start, len(data) - sum(map(len, top.lines)))
    lines = data[begin:].splitlines(keepends=True)
    if begin > start:
        del lines[0]  # it may be only the end of a line
    stop, footer = len(data), list[Row]()
    for line in reversed(lines):
        row = split_lines([line[:100_000]], separator)[0]
        ends_a_quoted_field = line.count(b'"') % 2
        if top.kinds.is_data(row) or top.kinds.is_mistyped(row) or ends_a_quoted_field:
            return stop, footer
        stop -= len(line)
        if any(row):
            footer.insert(0, row)
    return len(data), []


def _is_verbatim(rows: list[Row], column: int) -> bool:
    return any(_VERBATIM.match(row[column]) for row in rows if column < len(row))


def left_out(rows: list[Row], noun: str, where: str) -> Notes:
    if not rows:
        return ()
    example = " ".join(rows[0]).strip()[:40]
    return (Note(Kind.LEFT_OUT, f"Left out {counted(len(rows), noun)} ({example!r}) {where} the values"),)
