"""The table in a text file, without the lines above and below it. Judged from the first and last lines."""

import csv
import io
import re
import warnings
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd

from dpr.common.messages import argument, counted
from dpr.tables.dates import is_date
from dpr.tables.numbers import MARKERS, decimal_mark, is_marker, is_number
from dpr.tables.read_options import ReadOptions, check_cells, parse_errors

_NO_SEPARATOR = "\x1f"
_COLUMNS = 32  # those that are looked at
_SEARCHED = 20_000_000  # bytes in which a second table is looked for
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# Ids that pandas would change: 007, one too long for a float, and true.
_AS_WRITTEN = re.compile(r"(?i)0\d|\d{16}|true$|false$")
_SYMBOL = r"[kMGm]?(?:Wh?|Pa|V|g|m)|hPa|deg.?"
_UNIT = re.compile(rf"[(\[].*|.{{0,3}}[°%/$€£].{{0,4}}|[-=]+|units?|(?i:yyyy|dd|mm)\W.*|{_SYMBOL}")
# Until 3.1, pandas by default reads 17 digits, leading zeros included. From then on it warns of this option.
_OLD_PANDAS = pd.__version__.startswith(("2.", "3.0."))
Row = list[str]


class _Kinds:
    """Which columns hold dates, numbers and text in most rows."""

    def __init__(self, rows: list[Row], missing: tuple[str, ...]) -> None:
        rows = [row for row in rows if any(map(_is_value, row[:_COLUMNS]))] or rows
        self.missing, self.width = missing, mode(len(row) for row in rows[len(rows) // 2 :][::-1])
        late = [row[:_COLUMNS] for row in rows if len(row) == self.width][:-31:-1]
        kinds = [mode([*filter(None, map(self._kind, cells)), ""]) for cells in zip(*late, strict=True)]
        found = ([at for at, each in enumerate(kinds) if each == kind] for kind in ("date", "number", "text"))
        self.dates, self.numbers, self.text = found

    def _kind(self, cell: str) -> str:
        if is_marker(cell) or cell in self.missing:
            return ""
        return "date" if is_date(cell) else "number" if is_number(cell) else "text"

    def is_data(self, row: Row) -> bool:
        if self.dates:
            return any(map(is_date, _cells(row, self.dates)))
        fits = [self._kind(cell) in ("number", "") for cell in _cells(row, self.numbers) if cell]
        return bool(fits) and fits[0] and 2 * sum(fits) > len(fits)

    def is_mistyped(self, row: Row) -> bool:
        """Such a row is kept, to be refused, and not taken for a header or a total."""
        key = "".join(_cells(row, self.dates + self.numbers)[:1])
        return 2 * sum(map(str.isdigit, key)) >= len(key) > 0 and not key[:2].isalpha()

    def share_of_values(self, row: Row) -> float:
        cells = _cells(row, self.dates + self.numbers)
        return sum(map(_is_value, cells)) / max(1, len(cells))


class _Block:
    """Lines of values, from `start` to `stop`, under lines of words from `top`."""

    def __init__(self, data: bytes, separator: str, top: int, start: int, stop: int) -> None:
        self.top, self.start, self.stop = top, start, stop
        self.above = list(_rows(data[top:start].splitlines(), separator).values())
        lines = data[start : min(stop, start + 100_000)].splitlines()
        self.rows = list(filter(any, _rows(lines, separator).values()))
        if not start and self.rows and not any(map(_is_value, self.rows[0][:_COLUMNS])):
            self.above = [self.rows.pop(0)]
        names = next(filter(any, self.above[::-1]), [])
        is_row = len({*names}) < len(names) - names.count("") or any(map(is_date, names[:_COLUMNS]))
        self.names = [] if is_row or any(map(is_marker, filter(None, names))) else names

    def continues(self, other: "_Block") -> bool:
        """Whether these rows go on from the other's, after a remark or the same header again."""
        titled, first = len(self.above) > 1, other.rows[0][0]
        headed = len(self.names) >= len(self.rows[0]) and (titled or bool({*self.names} & {*other.names}))
        if headed and all(self.names[1:2]) and self.names != other.names:
            return False
        if not (is_date(first) or re.fullmatch(r"(1[6-9]|20)(\d\d)+", first)):
            return not (titled and headed)
        shapes = {re.sub(r"\d\d?|[A-Za-z]+", "0", cell) for cell in (first, self.rows[0][0])}
        time = int(np.argmax([a != b for a, b in zip(other.rows[0], other.rows[:2][-1], strict=False)]))
        anew = 2 * len(self._keys(time) & other._keys(time)) > len(self._keys(time))
        return (len(shapes) == 1 or not (titled or headed)) and (not anew or (headed and not titled))

    def _keys(self, time: int) -> set[tuple[str, ...]]:
        return {(*row[: time + 1], *filter(str.isalpha, row[:_COLUMNS])) for row in self.rows}


def read_text(
    path: object, data: bytes, options: ReadOptions, notes: list[str]
) -> tuple[pd.DataFrame, ReadOptions]:
    if options.separator and not options.separator.isascii():  # pandas' C parser splits at one byte
        data = data.replace(options.separator.encode(), _NO_SEPARATOR.encode())
        options = replace(options, separator=_NO_SEPARATOR)
    with parse_errors(path, "table"):
        separator = options.separator or _separator(_head(data, options.header or 0), options.decimal)
        data, skipped = _one_table(data, separator, options.header, notes)
        every = _rows(lines := _head(data, skipped), separator)
    numbered = [line for line, row in every.items() if any(row) and line >= skipped]
    if not (rows := [every[line] for line in numbered]):
        raise ValueError(f"{path} has no rows" if data.strip() else f"{path} is empty")
    kinds = _Kinds(rows, options.missing or ())
    if (first := _first_data(rows, kinds)) is None:
        found = f"{path} has no rows of numbers: it starts {lines[0].decode().strip()[:60]!r}"
        raise ValueError(f"{found}. If its fields were not told apart, see {argument('separator', ':')}")
    if separator == " ":
        rows[:first] = [_spaced(lines[line], every[line], kinds, rows[first]) for line in numbered[:first]]
    header = _header(rows[:first], kinds) if options.header is None else every.get(options.header - 1, [])
    if options.header is None and not header:
        if _holds_names(rows[first:], kinds):
            header, first = rows[first], first + 1
            notes.append(f"Took the first row of numbers for names; see {argument('header', 0)}.")
        else:
            notes.append(f"Found no header, so the columns are numbered from 1; see {argument('header', 1)}.")
    _note_left_out([row for row in rows[:first] if row is not header], "line", "above", notes)

    body = [rows[first], *filter(kinds.is_data, rows[first + 1 :])]
    width = max(map(len, [header, *body]))
    # In a file of one column, a blank line is all that marks a missing step. Double spacing marks nothing.
    blanks = kinds.width == 1 and 1 in np.diff(numbered[first:])
    line = numbered[0] + 1 if blanks and first == 1 and header else numbered[first]
    start = sum(map(len, lines[:line]))
    stream = io.BytesIO(data[: _stop(data, start, sum(map(len, lines)), separator, kinds, notes)])
    options = replace(options, separator=separator)
    decimal = decimal_mark([_cells(row, kinds.numbers) for row in body], options)
    kept = [c for c in kinds.numbers + kinds.text if any(_AS_WRITTEN.match(_cells(r, [c])[0]) for r in body)]
    text = kinds.text + kept  # where "NA" is no missing number, but a good name for a series
    markers = {c: [""] if c in text else MARKERS for c in range(width)} if text else MARKERS
    check_cells(data.count(b"\n") or data.count(b"\r"), width)
    parse: Any = partial(
        pd.read_csv,
        sep=r"\s+" if separator == " " else separator,
        # Between semicolons, only all the values can say what 1.234 is.
        dtype=(dict.fromkeys(kept, str) or None) if decimal or separator != ";" else str,
        decimal=decimal or ".",
        na_values=markers,
        keep_default_na=False,
        skipinitialspace=f"{separator} ".encode() in data[:100_000],  # it costs a third more
        low_memory=False,
        skip_blank_lines=not blanks,
        **({"float_precision": "round_trip"} if _OLD_PANDAS else {}),
    )
    with parse_errors(path, f"table, counting lines from its line {line + 1}"):
        try:  # in chunks, few columns are twice as fast; an old pandas may not check a chunk's first row
            stream.seek(start)
            with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
                frame = parse(stream, names=range(width), low_memory=width <= _COLUMNS and not _OLD_PANDAS)
        except (pd.errors.ParserError, pd.errors.DtypeWarning) as error:  # a later remark, or a column's type
            stream.seek(start)
            frame = parse(stream, names=range(width + 20 * isinstance(error, pd.errors.ParserError)))
    frame = _named(path, frame, header or [""] * (width if separator != " " else kinds.width), kinds, notes)
    return frame, replace(options, decimal=decimal)


def _one_table(data: bytes, separator: str, header: int | None, notes: list[str]) -> tuple[bytes, int]:
    """The file up to the end of its first table that is no mere summary, and the lines above that table."""
    begin = sum(map(len, _head(data, header)[:header])) if header else 0
    mark = re.escape(separator.encode()) + b"\t" * (separator == " ")
    line = rb"\n(?!\d)(?!(?:[^\n]*?[%b])??[ \"]*+[-+($]?\.?\d)[^\n]*" % mark  # in which no cell is a value
    words = re.compile(b"%b(?:%b)*" % (line, line))  # with + it would be 20 times as slow
    breaks = [each for each in words.finditer(data, begin, _SEARCHED) if re.search(rb"[A-Za-z]", each[0])]
    edges = [begin, *(edge + 1 for each in breaks[:1000] for edge in each.span()), len(data)]
    tables: list[_Block] = []
    for span in zip([begin, *edges[1::2]], edges[::2], edges[1::2], strict=False) if breaks else ():
        block = _Block(data, separator, *span)
        values = [sum(map(_is_value, row[:_COLUMNS])) for row in block.rows[:3]]
        if len(values) < (1 if tables else 2) or min(values) < 2:  # metadata
            continue
        if tables and (block.continues(tables[-1]) or data.count(b'"', 0, block.top) % 2):  # or is quoted
            tables[-1].stop = block.stop
        else:
            tables.append(block)
    if len(tables) < 2:
        return data, header or 0
    sizes = [data.count(b"\n", table.start, table.stop) for table in tables]
    at = 0 if header else next(at for at, size in enumerate(sizes) if size >= min(20, max(sizes) / 2))
    other = data.count(b"\n", 0, tables[0 if at else 1].start) + (not tables[0 if at else 1].start)
    notes.append(f"Read one of the file's {len(tables)} tables; see {argument('header', other)}.")
    tops = [0, *(table.top for table in tables[1:]), len(data)]
    return data[: tops[at + 1]], header or data.count(b"\n", 0, tops[at])


def _head(data: bytes, skipped: int) -> list[bytes]:
    matches = enumerate(islice(_LINE.finditer(data), skipped + 300))
    enough = takewhile(lambda each: each[0] < skipped + 20 or each[1].start() <= 100_000, matches)
    return [match[0] for _, match in enough]


def _separator(lines: list[bytes], decimal: str | None) -> str:
    """Each line has a vote: given several at once, the sniffer is misled by one that is short or a total."""
    texts = [line[:2000].decode(errors="replace").strip(" \r\n") for line in lines if line.strip()]
    late = [text for text in texts[len(texts) // 2 :] if re.search(r"\d", text)][-9:] or texts or [""]
    separator = mode(map(_sniff, late))
    # 1,5 and 1 500 are one number, unless a header has a name for each part.
    if separator in ", " and 2 * sum(map(is_number, late)) > len(late):
        header = next((text for text in texts if not is_number(text)), None)
        return _NO_SEPARATOR if (separator not in header if header else decimal) else separator
    return separator


def _sniff(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;|, ")  # the later ones also occur inside fields
    try:
        return sniffer.sniff(re.sub(r"\"[^\"]*\"?|'", "", line), "".join(sniffer.preferred)).delimiter
    except csv.Error:
        return _NO_SEPARATOR


def _rows(lines: list[bytes], separator: str) -> dict[int, Row]:
    """Each row, by the line that it starts on."""
    texts = (line.decode(errors="replace").removeprefix("# ") for line in lines)
    if separator == " ":
        texts = (text.strip().replace("\t", " ") for text in texts)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    rows, line = {}, 0
    for cells in reader:
        rows[line], line = [cell.strip() for cell in cells[:_COLUMNS]] + cells[_COLUMNS:], reader.line_num
    return rows


def _cells(row: Row, columns: list[int]) -> Row:
    return [row[column] if column < len(row) else "" for column in columns]


def _is_value(cell: str) -> bool:
    return is_date(cell) or is_number(cell)


def _first_data(rows: list[Row], kinds: _Kinds) -> int | None:
    share, is_typo = kinds.share_of_values, kinds.is_mistyped
    for at, row in enumerate(rows):
        # A title can be a year or a date. It is short of values, and has a header under it.
        if kinds.is_data(row) and (share(row) > 0.5 or all(map(kinds.is_data, rows[at:][:4]))):
            while at > 1 and (is_typo(rows[at - 1]) or (not kinds.dates and share(rows[at - 1]) >= 0.5)):
                at -= 1
            return at
    return None


def _spaced(line: bytes, words: Row, kinds: _Kinds, first: Row) -> Row:
    """A line above columns set with spaces: a name for each, or all but the dates; or else a sentence."""
    last = max(kinds.dates + kinds.numbers, default=0)
    dateless = ["", *words] if is_date(first[0]) or re.fullmatch(r"\d{6,}", first[0]) else []
    readings = words, re.split(r"\s{2,}", line.decode(errors="replace").strip("# \t\r\n")), dateless
    fitting = (row for row in readings if last < len(row) <= kinds.width + 1)
    return min(fitting, key=lambda row: len(row) > kinds.width, default=[" ".join(words)])


def _header(above: list[Row], kinds: _Kinds) -> Row:
    """The last row that names the most columns, unless it holds units. A title names few."""
    used = kinds.dates + kinds.numbers + kinds.text
    wide = [row for row in above[-5:] if 2 * sum(map(bool, _cells(row, used))) >= len(used)]

    def rank(row: Row) -> tuple[int, bool, int]:
        units = sum(bool(_UNIT.fullmatch(cell)) for cell in row[:_COLUMNS])
        return len(set(row[: kinds.width]) - {""}), kinds.share_of_values(row) < 0.5, -units

    return max((row for row in wide[::-1] if len(row) > 1 or kinds.width == 1), key=rank, default=[])


def _holds_names(rows: list[Row], kinds: _Kinds) -> bool:
    """Whether a first row of whole numbers names the columns, as sensor ids, years or 0, 1, 2 do."""
    columns = [column for column in kinds.numbers if any(_cells(rows[0], [column]))]
    whole = all(map(str.isdecimal, _cells(rows[0], columns)))
    if kinds.dates or not whole or len(rows) < (2 if len(columns) > 8 else 3):
        return False
    early = pd.DataFrame([_cells(row, columns) for row in rows[: len(rows) // 2 + 2]])
    numbers = early.apply(pd.to_numeric, errors="coerce")
    names, low, high = numbers.iloc[0], numbers[1:].min(), numbers[1:].max()
    counts = len(names) >= (2 if names[0] == 0 else 3) and (np.diff(names) == 1).all()
    return bool(counts or (names.is_unique and ((names < 2 * low - high) | (names > 2 * high - low)).all()))


def _stop(data: bytes, start: int, reach: int, separator: str, kinds: _Kinds, notes: list[str]) -> int:
    """Where the last row of values ends: totals, sources and empty rows may follow it."""
    lines = data[max(start, len(data) - reach) :].splitlines(keepends=True)
    stop, footer = len(data), list[Row]()
    for line in reversed(lines[1:] if len(data) - reach > start else lines):
        row = _rows([line[:100_000]], separator)[0]
        if kinds.is_data(row) or kinds.is_mistyped(row) or line.count(b'"') % 2:  # a field of several lines
            _note_left_out(footer, "line", "below", notes)
            return stop
        stop, footer = stop - len(line), [row, *footer] if any(row) else footer
    return len(data)


def _note_left_out(rows: list[Row], noun: str, where: str, notes: list[str]) -> None:
    if rows:
        example = " ".join(rows[0]).strip()[:40]
        notes.append(f"Left out {counted(len(rows), noun)} ({example!r}) {where} the values.")


def _named(path: object, frame: pd.DataFrame, header: Row, kinds: _Kinds, notes: list[str]) -> pd.DataFrame:
    beyond = frame.iloc[:, len(header) :].dropna(how="all")
    # Words after a last column of numbers cannot have been pushed there by a stray separator.
    safe = len(beyond) and len(header) - 1 not in kinds.text
    remarks = beyond.iloc[:, 0].dropna().astype(str) if safe else pd.Series()
    if len(pushed := beyond.index.difference(remarks.index[~remarks.map(_is_value).astype(bool)])):
        found = f"{path} has more fields in row {pushed[0] + 1} than the {len(header)} in its header"
        settings = f"{argument('separator', ';')} and {argument('header', 1)}"
        raise ValueError(f"{found}; quote fields that hold the separator, or see {settings}")
    _note_left_out([[remark] for remark in remarks], "remark", "after", notes)
    names = [cell.strip() for cell in header]
    while len(names) > 1 and not names[-1] and frame[len(names) - 1].isna().all():  # lines end in separators
        names.pop()
    # A column without a name goes by its number, but for the first: that is how an index is saved.
    taken = set(names)
    for number, name in enumerate(names, 1):
        if not name and (number > 1 or len(taken) == 1):
            names[number - 1] = f"column {number}" if str(number) in taken else str(number)
    return (frame.iloc[:, : len(names)] if len(names) < frame.shape[1] else frame).set_axis(names, axis=1)
