"""Numbers as people write them: what each cell holds, taken by itself."""

import re
import unicodedata
from decimal import Decimal
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_SIGNS = "- -- --- ---- \u2013 \u2014 . .. ... : ? * ** *** **** *****"
_WORDS = "na n/a n.a. nan -nan <na> nat null none missing #n/a #na #div/0! #value! #ref! #num! #name? #null!"
_MARKERS = {"", *_SIGNS.split(), *_WORDS.split()}

_THOUSANDS = {".": ", '", ",": ". '"}  # what may go with each decimal mark


def _number_pattern(mark: str) -> str:
    plain = f"(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    # Groups of two are India's lakhs.
    groups = [f"[1-9][0-9]{{0,2}}(?:[{each}][0-9]{{2,3}})*[{each}][0-9]{{3}}" for each in _THOUSANDS[mark]]
    return f"[-+]?(?:{plain}|(?:{'|'.join(groups)})(?:[{mark}][0-9]*)?)"


_WITH_MARK = {mark: _number_pattern(mark) for mark in _THOUSANDS}
_NUMBER = re.compile("|".join([*_WITH_MARK.values(), "(?i:[-+]?inf(?:inity)?)"]))
_DIGIT = re.compile(r"\d")
_LIMIT = r"^[<≤>≥]=? ?([\d.,])"  # a value beyond what can be measured
# Break in series, estimated, provisional, revised and so on. "m" and "bn" would be millions and billions.
_FLAG_LETTERS = r"[cdefiprsuz][bcdefinprsuz]{0,2}|b[cdefiprsuz]{0,2}|[nEPR]"
_FLAG = rf"([\d%:-])(?: ?[*#†‡]+| (?:{_FLAG_LETTERS})| ?[(\[][A-Za-z][)\]])$"
_RESPELLINGS = {
    _LIMIT: r"\1",
    _FLAG: r"\1",
    r"\s*(?:(?:US|[ACR])?[$€£¥₹₩₽₺%]|USD|EUR|GBP|CHF|kr|zł)\s*": "",
    "\u2212": "-",
    "\u2019": "'",
    r"^\((.+)\)$": r"-\1",
    r"^(.*\d[kKMB]?)-$": r"-\1",
}
_MULTIPLIERS = {"[kK]": 1e3, "M": 1e6, "B": 1e9}
_BATCH = 1 << 18  # cells at a time, so that the copies made of their text stay small

# What a cell holds. A number is plain, proves one decimal mark, or fits either, as 1.234 and 1,234 do.
NOTHING, WORD, PLAIN, POINT, COMMA, EITHER_POINT, EITHER_COMMA = range(7)
# What is written beside a number: nothing that matters, < or >, %, or K, M or B.
BARE, LIMIT, PERCENT, MULTIPLIER = range(4)


class Parsed(NamedTuple):
    """Three arrays with an entry for each cell. A mark that is in doubt was read as a decimal mark."""

    numbers: np.ndarray
    kinds: np.ndarray
    signs: np.ndarray

    def column(self, position: int) -> "Parsed":
        return Parsed(*(array[:, position] for array in self))

    def columns(self, chosen: np.ndarray) -> "Parsed":
        if np.array_equal(chosen, np.arange(self.kinds.shape[1])):
            return self
        return Parsed(*(array[:, chosen] for array in self))


def is_marker(cell: str) -> bool:
    return cell.lower() in _MARKERS


def is_number(cell: str) -> bool:
    if _NUMBER.fullmatch(cell):
        return True
    if not _DIGIT.search(cell := unicodedata.normalize("NFKC", cell).strip()):
        return False
    for pattern, plain in _RESPELLINGS.items():
        cell = re.sub(pattern, plain, cell)
    cell = re.sub(r"([.,]\d+)[kKMB]$", r"\1", cell)  # 1.25M; by itself, 3M is as likely a name
    return bool(_NUMBER.fullmatch(cell))


def parse_rows(rows: list[list[str]]) -> Parsed:
    cells = pa.array([cell for row in rows for cell in row], pa.large_string())
    return Parsed(*(array.reshape(len(rows), -1) for array in _parse(cells, ())))


def parse_columns(frame: pd.DataFrame, missing: tuple[str, ...]) -> Parsed:
    columns = [pa.table([_as_text(column)], ["cell"]) for _, column in frame.items()]
    cells = pa.concat_tables(columns)["cell"] if columns else pa.chunked_array([], pa.large_string())
    parsed = Parsed(*(np.empty(len(cells), dtype) for dtype in (float, np.uint8, np.uint8)))
    for start in range(0, len(cells), _BATCH):
        batch = slice(start, start + _BATCH)
        for whole, part in zip(parsed, _parse(cells[batch].combine_chunks(), missing), strict=True):
            whole[batch] = part
    return Parsed(*(array.reshape(frame.shape, order="F") for array in parsed))


def _as_text(column: pd.Series) -> pa.Array:
    """A true number among text takes an exponent, so that 1.234 is not open to doubt."""
    if pd.api.types.infer_dtype(column) == "string":
        return pa.array(column).cast(pa.large_string())
    codes, distinct = pd.factorize(column)
    words = [f"{float(cell):.17e}" if isinstance(cell, Real | Decimal) else str(cell) for cell in distinct]
    return pa.array(words, pa.large_string()).take(pa.array(codes, mask=codes < 0))


def _parse(cells: pa.Array, missing: tuple[str, ...]) -> Parsed:
    cells = pc.utf8_trim_whitespace(cells).fill_null("")
    if missing:
        cells = pc.if_else(pc.is_in(cells, pa.array(missing)), "", cells)
    parsed = _parse_bare(cells)
    if (odd := parsed.kinds == WORD).any():
        encoded = pc.filter(cells, odd).dictionary_encode()
        for whole, part in zip(parsed, _parse_decorated(encoded.dictionary), strict=True):
            whole[odd] = part[encoded.indices.to_numpy()]
    return parsed


def _parse_decorated(cells: pa.Array) -> Parsed:
    """Cells with more than digits and marks: currencies, flags, limits, and words for a missing value."""
    written = bare = pc.utf8_normalize(cells, "NFKC")
    for pattern, plain in _RESPELLINGS.items():
        bare = pc.replace_substring_regex(bare, pattern, plain)
    parsed = numbers, kinds, signs = _parse_bare(pc.replace_substring_regex(bare, r"(\d)[kKMB]$", r"\1"))
    for letter, factor in _MULTIPLIERS.items():
        scaled = _matches(bare, rf"\d{letter}$")
        numbers[scaled], signs[scaled] = np.round(factor * numbers[scaled], 4), MULTIPLIER
    signs[_matches(written, "%")] = PERCENT
    signs[_matches(written, _LIMIT)] = LIMIT
    numbers[_matches(written, "^[<≤]")] /= 2
    kinds[np.asarray(pc.is_in(pc.utf8_lower(bare), pa.array(_MARKERS)))] = NOTHING  # also "$ -" and ": c"
    signs[kinds <= WORD] = BARE
    return parsed


def _parse_bare(cells: pa.Array) -> Parsed:
    fits_point, fits_comma = (_matches(cells, f"^{_WITH_MARK[mark]}$") for mark in ".,")
    kinds = np.select([fits_point, fits_comma], [POINT, COMMA], WORD)
    both = pc.filter(cells, fits_point & fits_comma)
    has_mark = [np.asarray(pc.match_substring(both, mark)) for mark in ".,"]
    kinds[fits_point & fits_comma] = np.select(has_mark, [EITHER_POINT, EITHER_COMMA], PLAIN)

    numbers = np.full(len(cells), np.nan)
    by_comma = (kinds == COMMA) | (kinds == EITHER_COMMA)
    for mark, chosen in ((".", fits_point & ~by_comma), (",", by_comma)):
        digits = pc.filter(cells, chosen)
        for each in _THOUSANDS[mark]:
            digits = pc.replace_substring(digits, each, "")
        numbers[chosen] = pc.replace_substring(digits, ",", ".").cast(pa.float64())
    return Parsed(numbers, kinds, np.full(len(cells), BARE, np.uint8))


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))
