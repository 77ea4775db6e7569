"""From cells to float64: numbers as people write them."""

import re
import unicodedata
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpr.data.options import ReadOptions, spelled

_WORDS = "na n/a n.a. nan -nan <na> nat null none missing #n/a #na #div/0! #value! #ref! #num! #name? #null!"
_MARKERS = {"", "-", "--", "\u2013", "\u2014", ".", "..", "...", "?", *_WORDS.split()}
MARKERS = ["", "NA", "NaN", "nan", "N/A", "null"]  # the usual spellings, for the CSV parser's fast path

_GROUPED = "[1-9][0-9]{0,2}(?:_[0-9]{2,3})*_[0-9]{3}"  # with _ between thousands, or India's lakhs
_UNGROUPED = "(?:[0-9]+(?:@[0-9]*)?|@[0-9]+)(?:[eE][-+]?[0-9]+)?"  # with @ as the decimal mark
_THOUSANDS = {".": ", '", ",": ". '"}  # what may go with each decimal mark
_WITH_MARK = {
    mark: "[-+]?(?:{}|(?:{})(?:@[0-9]*)?)".format(
        _UNGROUPED, "|".join(_GROUPED.replace("_", f"[{each}]") for each in thousands)
    ).replace("@", f"[{mark}]")
    for mark, thousands in _THOUSANDS.items()
}
_NUMBER = re.compile("|".join([*_WITH_MARK.values(), "(?i:[-+]?inf(?:inity)?)"]))
_RESPELLINGS = {
    r"\s*(?:(?:US|[ACR])?[$€£¥₹₩₽₺%]|USD|EUR|GBP|CHF|kr|zł)\s*": "",
    "\u2212": "-",
    "\u2019": "'",
    r"^\((.+)\)$": r"-\1",
    r"^(.*\d)-$": r"-\1",
}
# What a cell holds. A number is plain, proves one decimal mark, or fits either, as 1.234 and 1,234 do.
_NOTHING, _WORD, _PLAIN, _POINT, _COMMA, _EITHER_POINT, _EITHER_COMMA = range(7)
_BATCH = 1 << 18  # cells at a time, so that the copies made of their text stay small


def is_marker(cell: str) -> bool:
    return cell.lower() in _MARKERS


def is_number(cell: str) -> bool:
    if _NUMBER.fullmatch(cell):
        return True
    cell = unicodedata.normalize("NFKC", cell).strip()
    for pattern, plain in _RESPELLINGS.items():
        cell = re.sub(pattern, plain, cell)
    return bool(_NUMBER.fullmatch(cell))


def decimal_mark(rows: list[list[str]], options: ReadOptions) -> str | None:
    """The mark that these cells prove, or else the given one."""
    cells = pa.array([cell for row in rows for cell in row], pa.large_string())
    numbers, kinds = (each.reshape(len(rows), -1) for each in _parse(cells, ()))
    return _mark(numbers, kinds, options)


def loosely(column: pd.Series) -> np.ndarray:
    """A column's numbers, and NaN for whatever else it holds."""
    frame = column.to_frame()
    return _settled(frame, *_parse_frame(frame, ()), ReadOptions(), [])[:, 0]


def to_numbers(
    frame: pd.DataFrame, times: pd.Index | None, options: ReadOptions, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, and which columns are text instead."""
    real = np.array([dtype.kind in "biuf" for dtype in frame.dtypes], bool)
    text = np.zeros(len(real), bool)
    if real.all():
        values = frame.to_numpy(np.float64, copy=True, na_value=np.nan)
    else:
        written, values = frame.loc[:, ~real], np.empty(frame.shape, order="F")
        numbers, kinds = _parse_frame(written, options.missing or ())
        text[~real] = [_is_text(column, times) for column in kinds.T]
        kinds[:, text[~real]] = _NOTHING
        _refuse(written, kinds == _WORD)
        values[:, ~real] = _settled(written, numbers, kinds, options, notes)
        values[:, real] = frame.loc[:, real].to_numpy(np.float64, na_value=np.nan)
    for marker in options.missing or ():
        if not np.isnan(number := pd.to_numeric(marker, errors="coerce")):
            values[(values == number) | (values == np.float32(number))] = np.nan
    _refuse(frame, np.isinf(values))
    return values, text


def _is_text(kinds: np.ndarray, times: pd.Index | None) -> bool:
    """Mostly words, and so from its start: what a series holds later, in test rows, must not remove it."""
    words, numbers = kinds == _WORD, kinds > _WORD
    if words.sum() <= numbers.sum():
        return False
    rows = np.flatnonzero(kinds)
    oldest = rows if times is None or not numbers.any() else rows[times[rows].argsort(kind="stable")]
    return bool(words[oldest[:20]].mean() > 0.5)


def _parse_frame(frame: pd.DataFrame, missing: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    cells = pa.concat_tables(pa.table([_written(column)], ["cell"]) for _, column in frame.items())["cell"]
    numbers, kinds = np.empty(len(cells)), np.empty(len(cells), np.uint8)
    for start in range(0, len(cells), _BATCH):
        batch = slice(start, start + _BATCH)
        numbers[batch], kinds[batch] = _parse(cells[batch].combine_chunks(), missing)
    return numbers.reshape(frame.shape, order="F"), kinds.reshape(frame.shape, order="F")


def _written(column: pd.Series) -> pa.Array:
    """A true number among text takes an exponent, so that 1.234 is not open to doubt."""
    if pd.api.types.infer_dtype(column) == "string":
        return pa.array(column).cast(pa.large_string())
    codes, distinct = pd.factorize(column)
    words = [f"{float(cell):.17e}" if isinstance(cell, Real | Decimal) else str(cell) for cell in distinct]
    return pa.array(words, pa.large_string()).take(pa.array(codes, mask=codes < 0))


def _parse(cells: pa.Array, missing: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's number and kind. A mark that fits either way is taken for the decimal one."""
    cells = pc.utf8_trim_whitespace(cells).fill_null("")
    if missing:
        cells = pc.if_else(pc.is_in(cells, pa.array(missing)), "", cells)
    numbers, kinds = _parse_bare(cells)
    if (odd := kinds == _WORD).any():
        encoded = pc.filter(cells, odd).dictionary_encode()
        bare, codes = pc.utf8_normalize(encoded.dictionary, "NFKC"), encoded.indices.to_numpy()
        for pattern, plain in _RESPELLINGS.items():
            bare = pc.replace_substring_regex(bare, pattern, plain)
        numbers[odd], kinds[odd] = (each[codes] for each in _parse_bare(bare))
        absent = np.asarray(pc.is_in(pc.utf8_lower(bare), pa.array(_MARKERS)))  # also the accountant's "$ -"
        kinds[np.flatnonzero(odd)[absent[codes]]] = _NOTHING
    return numbers, kinds


def _parse_bare(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    point, comma = (np.asarray(pc.match_substring_regex(cells, f"^{_WITH_MARK[mark]}$")) for mark in ".,")
    kinds = np.where(point, _POINT, np.where(comma, _COMMA, _WORD))
    has_point, has_comma = (np.asarray(pc.match_substring(pc.filter(cells, point & comma), m)) for m in ".,")
    kinds[point & comma] = np.select([has_point, has_comma], [_EITHER_POINT, _EITHER_COMMA], _PLAIN)
    numbers, comma = np.full(len(cells), np.nan), (kinds == _COMMA) | (kinds == _EITHER_COMMA)
    for mark, chosen in ((".", point & ~comma), (",", comma)):
        digits = pc.filter(cells, chosen)
        for each in _THOUSANDS[mark]:
            digits = pc.replace_substring(digits, each, "")
        numbers[chosen] = pc.replace_substring(digits, ",", ".").cast(pa.float64())
    return numbers, kinds


def _mark(numbers: np.ndarray, kinds: np.ndarray, options: ReadOptions) -> str | None:
    """Each distinct number has a vote. Most must agree to overrule a given mark."""
    voters, sides = (each[:: each.size // 2_000_000 + 1] for each in (numbers, kinds))
    point, comma, either = (
        len(np.unique(voters[side])) for side in (sides == _POINT, sides == _COMMA, sides >= _EITHER_POINT)
    )
    if max(point, comma) > max(10 * min(point, comma), either if options.decimal else 0):
        return "." if point > comma else ","
    if options.decimal or options.separator == ",":
        return options.decimal
    for column in np.flatnonzero((kinds >= _EITHER_POINT).any(axis=0)):
        plain = np.unique(numbers[kinds[:, column] == _PLAIN, column])
        if np.sum((plain >= 100) & (plain < 1000)) >= 3:  # 987 beside 1,234
            return "." if _EITHER_COMMA in kinds[:, column] else ","
    return None


def _settled(
    frame: pd.DataFrame, numbers: np.ndarray, kinds: np.ndarray, options: ReadOptions, notes: list[str]
) -> np.ndarray:
    """`numbers`, with 1.234 and 1,234 as the other cells show them to be meant."""
    if not (either := kinds >= _EITHER_POINT).any():
        return numbers
    row, column = _first(either)
    found = f"column {frame.columns[column]!r} holds {frame.iat[row, column]!r}"
    written = "," if kinds[row, column] == _EITHER_COMMA else "."
    # Without proof, 1,234.5 is the rule between commas. Between semicolons nothing is.
    usual = {",": ".,", ";": ""}.get(options.separator or ",", ".")
    if not (mark := _mark(numbers, kinds, options) or (written in usual and ".")):
        raise ValueError(
            f"{found} in row {frame.index[row] + 1}, where {written!r} may mark decimals or thousands; "
            f"name the decimal mark with {spelled('decimal', '.')} or {spelled('decimal', ',')}"
        )
    if written != mark and not options.decimal:
        notes.append(f"Took {written!r} to mark thousands ({found}); see {spelled('decimal', written)}.")
    grouped = kinds == (_EITHER_COMMA if mark == "." else _EITHER_POINT)
    numbers[grouped] = np.round(1000 * numbers[grouped])
    return numbers


def _first(chosen: np.ndarray) -> tuple[int, int]:
    row = int(chosen.any(axis=1).argmax())
    return row, int(chosen[row].argmax())


def _refuse(frame: pd.DataFrame, bad: np.ndarray) -> None:
    if bad.any():
        row, column = _first(bad)
        cell = str(frame.iat[row, column]).strip()[:40]
        raise ValueError(
            f"column {frame.columns[column]!r} holds {cell!r} in row {frame.index[row] + 1}, but should hold "
            f"finite numbers. If that stands for a missing value, give {spelled('missing', cell)}; to do "
            f"without the column, name the others with {spelled('columns', 'A', 'B')}"
        )
