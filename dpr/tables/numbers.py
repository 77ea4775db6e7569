"""From cells to float64: numbers as people write them."""

import re
import unicodedata
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpr.common.messages import argument, counted
from dpr.tables.read_options import ReadOptions

_SIGNS = "- -- --- ---- \u2013 \u2014 . .. ... : ? * ** *** **** *****"
_WORDS = "na n/a n.a. nan -nan <na> nat null none missing #n/a #na #div/0! #value! #ref! #num! #name? #null!"
_MARKERS = {"", *_SIGNS.split(), *_WORDS.split()}
MARKERS = ["", "NA", "NaN", "nan", "N/A", "null"]  # the usual spellings, for the CSV parser's fast path

_GROUPED = "[1-9][0-9]{0,2}(?:_[0-9]{2,3})*_[0-9]{3}"  # with _ between thousands, or India's lakhs
_UNGROUPED = "(?:[0-9]+(?:@[0-9]*)?|@[0-9]+)(?:[eE][-+]?[0-9]+)?"  # with @ as the decimal mark
_THOUSANDS = {".": ", '", ",": ". '"}  # what may go with each decimal mark
_WITH_MARK = {
    mark: f"[-+]?(?:{_UNGROUPED}|(?:{grouped})(?:@[0-9]*)?)".replace("@", f"[{mark}]")
    for mark, thousands in _THOUSANDS.items()
    for grouped in ["|".join(_GROUPED.replace("_", f"[{each}]") for each in thousands)]
}
_NUMBER = re.compile("|".join([*_WITH_MARK.values(), "(?i:[-+]?inf(?:inity)?)"]))
_LIMITS = (r"^[<≤]", r"^[<≤>≥]=? ?([\d.,])")  # a value below what can be measured; any beyond it
_FLAG = r"([\d%-])(?: ?[*#†‡]+| [EePpRr]| ?[(\[][A-Za-z][)\]])$"  # estimated, provisional, revised
_RESPELLINGS = {
    _LIMITS[1]: r"\1",
    _FLAG: r"\1",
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
    numbers, kinds = (each.reshape(len(rows), -1) for each in _parse(cells, ())[:2])
    return _mark(numbers, kinds, options)


def numbers_or_nan(column: pd.Series) -> np.ndarray:
    """A column's numbers, and NaN for whatever else it holds."""
    numbers, kinds, _ = _parse_frame(frame := column.to_frame(), ())
    return _settled(frame, numbers, kinds, ReadOptions(), [])[:, 0]


def to_numbers(
    frame: pd.DataFrame, times: pd.Index | None, series: np.ndarray, options: ReadOptions, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, and which columns are text instead."""
    real = np.array([dtype.kind in "biuf" for dtype in frame.dtypes], bool)
    text = np.zeros(len(real), bool)
    if real.all():
        values = frame.to_numpy(np.float64, copy=True, na_value=np.nan)
    else:
        written, values = frame.loc[:, ~real], np.empty(frame.shape, order="F")
        numbers, kinds, bounded = _parse_frame(written, options.missing or ())
        text[~real] = [_is_text(column, times, series) for column in kinds.T]
        kinds[:, text[~real]] = _NOTHING
        _refuse(written, kinds == _WORD)
        if (bounded := bounded & (kinds != _NOTHING)).any():
            found, count = _first(written, bounded)[0], counted(bounded.sum(), "value")
            notes.append(f"Took half the limit after '<', and the limit after '>', for {count}; {found}.")
        values[:, ~real] = _settled(written, numbers, kinds, options, notes)
        values[:, real] = frame.loc[:, real].to_numpy(np.float64, na_value=np.nan)
    for marker in options.missing or ():
        if not np.isnan(number := pd.to_numeric(marker, errors="coerce")):
            values[(values == number) | (values == np.float32(number))] = np.nan
    _refuse(frame, np.isinf(values))
    return values, text


def _is_text(kinds: np.ndarray, times: pd.Index | None, series: np.ndarray) -> bool:
    """Mostly words, both in its oldest cells and in the first two thirds, which hold no test row."""
    words = kinds == _WORD
    if not words.any() or not (kinds > _WORD).any():
        return bool(words.any())
    when = pd.Series(series).groupby(series).cumcount() if times is None else pd.Series(times)
    age = (when.groupby(series).transform("max") - when).to_numpy().astype(float)  # all series end together
    rows = np.flatnonzero(kinds)[np.argsort(-age[kinds > 0], kind="stable")]
    early = rows[: max(1, np.sum(age[rows] >= max(age.max() / 3, np.quantile(age, 1 / 3))))]
    return all(each.all() or 2 * each.sum() > len(each) + 1 for each in (words[early[:20]], words[early]))


def _parse_frame(frame: pd.DataFrame, missing: tuple[str, ...]) -> list[np.ndarray]:
    cells = pa.concat_tables(pa.table([_written(column)], ["cell"]) for _, column in frame.items())["cell"]
    numbers, kinds, bounded = (np.empty(len(cells), dtype) for dtype in (float, np.uint8, bool))
    for start in range(0, len(cells), _BATCH):
        batch = slice(start, start + _BATCH)
        numbers[batch], kinds[batch], bounded[batch] = _parse(cells[batch].combine_chunks(), missing)
    return [each.reshape(frame.shape, order="F") for each in (numbers, kinds, bounded)]


def _written(column: pd.Series) -> pa.Array:
    """A true number among text takes an exponent, so that 1.234 is not open to doubt."""
    if pd.api.types.infer_dtype(column) == "string":
        return pa.array(column).cast(pa.large_string())
    codes, distinct = pd.factorize(column)
    words = [f"{float(cell):.17e}" if isinstance(cell, Real | Decimal) else str(cell) for cell in distinct]
    return pa.array(words, pa.large_string()).take(pa.array(codes, mask=codes < 0))


def _parse(cells: pa.Array, missing: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's number and kind, and whether it is only a limit. A mark in doubt is read as decimal."""
    cells = pc.utf8_trim_whitespace(cells).fill_null("")
    if missing:
        cells = pc.if_else(pc.is_in(cells, pa.array(missing)), "", cells)
    (numbers, kinds), bounded = _parse_bare(cells), np.zeros(len(cells), bool)
    if (odd := kinds == _WORD).any():
        encoded = pc.filter(cells, odd).dictionary_encode()
        bare, codes = pc.utf8_normalize(encoded.dictionary, "NFKC"), encoded.indices.to_numpy()
        below, bounded[odd] = (np.asarray(pc.match_substring_regex(bare, p))[codes] for p in _LIMITS)
        for pattern, plain in _RESPELLINGS.items():
            bare = pc.replace_substring_regex(bare, pattern, plain)
        numbers[odd], kinds[odd] = (each[codes] for each in _parse_bare(bare))
        numbers[np.flatnonzero(odd)[below]] /= 2
        absent = np.asarray(pc.is_in(pc.utf8_lower(bare), pa.array(_MARKERS)))  # also the accountant's "$ -"
        kinds[np.flatnonzero(odd)[absent[codes]]] = _NOTHING
    return numbers, kinds, bounded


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
    groups = sides == _POINT, sides == _COMMA, sides >= _EITHER_POINT
    point, comma, either = (len(np.unique(voters[group])) for group in groups)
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
    found, cell = _first(frame, either)
    written = "," if "," in cell else "."
    # Without proof, 1,234.5 is the rule between commas. Between semicolons nothing is.
    usual = {",": ".,", ";": ""}.get(options.separator or ",", ".")
    if not (mark := _mark(numbers, kinds, options) or (written in usual and ".")):
        advice = f"name the decimal mark with {argument('decimal', '.')} or {argument('decimal', ',')}"
        raise ValueError(f"{found}, where {written!r} may mark decimals or thousands; {advice}")
    if written != mark and not options.decimal:
        notes.append(f"Took {written!r} to mark thousands ({found}); see {argument('decimal', written)}.")
    grouped = kinds == (_EITHER_COMMA if mark == "." else _EITHER_POINT)
    numbers[grouped] = np.round(1000 * numbers[grouped], 1)
    return numbers


def _first(frame: pd.DataFrame, chosen: np.ndarray) -> tuple[str, str]:
    """Where the first chosen cell is, in words, and its text."""
    row = int(chosen.any(axis=1).argmax())
    column = int(chosen[row].argmax())
    cell = str(frame.iat[row, column]).strip()[:40]
    return f"column {frame.columns[column]!r} holds {cell!r} in row {frame.index[row] + 1}", cell


def _refuse(frame: pd.DataFrame, bad: np.ndarray) -> None:
    if bad.any():
        found, cell = _first(frame, bad)
        missing = f"If that stands for a missing value, give {argument('missing', cell)}"
        without = f"to do without the column, name the others with {argument('columns', ['A', 'B'])}"
        raise ValueError(f"{found}, but should hold finite numbers. {missing}; {without}")
