"""What only a whole column shows: whether it holds numbers at all, and what 1.234 and 1,234 mean in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from dpr.common.messages import argument, counted, listed
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import ReadOptions
from dpr.tables.values import numbers
from dpr.tables.values.numbers import EITHER_COMMA, EITHER_POINT, NOTHING, WORD, Parsed

NO_NUMBERS = "the data has no column of numbers to forecast"


@dataclass(frozen=True)
class NumberFormat:
    examined: tuple[str, ...]  # the columns that might have held series
    columns: tuple[str, ...]  # those that do
    decimal: str  # the decimal mark of a cell that fits either
    missing: tuple[str, ...]


class WrittenColumns:
    """Those of some columns whose type is not a number's, parsed cell by cell."""

    def __init__(self, frame: pd.DataFrame, names: tuple[str, ...], missing: tuple[str, ...]) -> None:
        untyped = set(frame.columns[[dtype.kind not in "biuf" for dtype in frame.dtypes]])
        self.names, self.missing = names, missing
        self.frame = frame[[name for name in names if name in untyped]]
        self._parsed = numbers.parse_columns(self.frame, missing)

    def among(self, names: Sequence[str]) -> tuple[pd.DataFrame, Parsed]:
        wanted = set(names)
        chosen = np.flatnonzero([name in wanted for name in self.frame.columns])
        return self.frame.iloc[:, chosen], self._parsed.columns(chosen)


def find_number_format(
    written: WrittenColumns, times: pd.Index | None, series: np.ndarray, options: ReadOptions
) -> tuple[NumberFormat, Notes]:
    """Choose the columns that hold numbers. Text is refused in one that `options` name."""
    names = list(written.names)
    frame, parsed = written.among(names)
    is_text = [_is_text(parsed.column(at), times, series) for at in range(frame.shape[1])]
    notes: Notes = ()
    if text := list(compress(frame.columns, is_text)):
        if options.columns or len(text) == len(names):
            raise ValueError(("" if options.columns else f"{NO_NUMBERS}: ") + _holds_text(frame[text[0]]))
        notes = (Note(Kind.LEFT_OUT, f"Left out {listed(text)}, holding text and not numbers"),)
        names = pd.Index(names).drop(text).tolist()
        frame, parsed = written.among(names)
    _refuse_cells(frame, parsed.kinds == WORD)
    _check_percentages(frame, parsed)
    decimal, mark_notes = _settle_mark(frame, parsed, options)
    return NumberFormat(written.names, tuple(names), decimal, written.missing), notes + mark_notes


def read_numbers(
    frame: pd.DataFrame, written: WrittenColumns, form: NumberFormat
) -> tuple[np.ndarray, Notes]:
    """The values [rows, columns] in float64, with NaN where one is missing."""
    frame = frame if tuple(frame.columns.tolist()) == form.columns else frame[list(form.columns)]
    text, parsed = written.among(form.columns)
    if text.shape[1] == 0:
        values = frame.to_numpy(np.float64, copy=True, na_value=np.nan)
    else:
        values, typed = np.empty(frame.shape, order="F"), ~frame.columns.isin(text.columns)
        values[:, frame.columns.get_indexer(text.columns)] = _with_thousands(parsed, form.decimal)
        values[:, typed] = frame.loc[:, typed].to_numpy(np.float64, na_value=np.nan)
    for marker in form.missing:
        if not np.isnan(number := pd.to_numeric(marker, errors="coerce")):
            values[(values == number) | (values == np.float32(number))] = np.nan
    _refuse_cells(frame, np.isinf(values))
    if not (limits := parsed.signs == numbers.LIMIT).any():
        return values, ()
    taken = f"Took half the limit after '<', and the limit after '>', for {counted(limits.sum(), 'value')}"
    return values, (Note(Kind.REPLACED, f"{taken}; {_first(text, limits)[0]}"),)


def numbers_or_nan(column: pd.Series) -> np.ndarray:
    """A column's numbers, and NaN for whatever else it holds."""
    parsed = numbers.parse_columns(column.to_frame(), ())
    return _with_thousands(parsed, find_decimal_mark(parsed, ReadOptions()) or ".")[:, 0]


def find_decimal_mark(parsed: Parsed, options: ReadOptions) -> str | None:
    """The mark that the cells prove, by a vote of the distinct numbers; or else the given one."""
    stride = parsed.kinds.size // 2_000_000 + 1
    voters, kinds = parsed.numbers[::stride], parsed.kinds[::stride]
    groups = kinds == numbers.POINT, kinds == numbers.COMMA, kinds >= EITHER_POINT
    point, comma, either = (len(np.unique(voters[group])) for group in groups)
    if max(point, comma) > max(10 * min(point, comma), either if options.decimal else 0):
        return "." if point > comma else ","
    if options.decimal or options.separator == ",":
        return options.decimal
    for column in np.flatnonzero((parsed.kinds >= EITHER_POINT).any(axis=0)):
        plain = np.unique(parsed.numbers[parsed.kinds[:, column] == numbers.PLAIN, column])
        if np.sum((plain >= 100) & (plain < 1000)) >= 3:  # 987 beside 1,234
            return "." if EITHER_COMMA in parsed.kinds[:, column] else ","
    return None


def _is_text(column: Parsed, times: pd.Index | None, series: np.ndarray) -> bool:
    """Mostly words, both in its oldest cells and in the first two thirds, which hold no test row."""
    words, filled = column.kinds == WORD, column.kinds != NOTHING
    if _are_labels(column):
        return True
    if not words.any() or words[filled].all():
        return bool(words.any())
    when = pd.Series(series).groupby(series).cumcount() if times is None else pd.Series(times)
    age = (when.groupby(series).transform("max") - when).to_numpy().astype(float)  # all series end together
    oldest_first = np.flatnonzero(filled)[np.argsort(-age[filled], kind="stable")]
    youngest = max(age.max() / 3, np.quantile(age, 1 / 3))
    early = words[oldest_first[: max(1, np.sum(age[filled] >= youngest))]]
    return all(part.all() or 2 * part.sum() > len(part) + 1 for part in (early[:20], early))


def _are_labels(column: Parsed) -> bool:
    """A few names such as 3M and 12B that recur, and no other number."""
    suffixed = column.signs == numbers.MULTIPLIER
    if not suffixed.any() or (column.kinds[~suffixed] > WORD).any():
        return False
    return len(np.unique(column.numbers[suffixed])) <= min(5, suffixed.sum() / 2)


def _holds_text(column: pd.Series) -> str:
    cells = column.dropna().astype(str)
    words = (cell for cell in cells if not numbers.is_marker(cell) and not numbers.is_number(cell))
    return f"column {column.name!r} holds text, such as {next(words, '')[:40]!r}"


def _check_percentages(frame: pd.DataFrame, parsed: Parsed) -> None:
    """51 beside 50% only lacks its sign. 0.5 beside it may be a half, or half a percent."""
    percent = parsed.signs == numbers.PERCENT
    for column in np.flatnonzero(percent.any(axis=0)).tolist():
        sizes, signed = abs(parsed.numbers[:, [column]]), percent[:, [column]]
        unsigned = parsed.signs[:, [column]] == numbers.BARE
        fractions = unsigned & (sizes > 0) & (sizes <= max(1, np.median(sizes[signed]) / 10))
        if fractions.any():
            cells = frame.iloc[:, [column]]
            example = f"{_first(cells, signed)[1]!r} in row {cells.index[signed.argmax()] + 1}"
            raise ValueError(
                f"{_first(cells, fractions)[0]} and {example}, which may be on different scales; "
                "write all as fractions, or all as percentages"
            )


def _settle_mark(frame: pd.DataFrame, parsed: Parsed, options: ReadOptions) -> tuple[str, Notes]:
    """The decimal mark of cells such as 1.234 and 1,234, as the others show them to be meant."""
    if not (either := parsed.kinds >= EITHER_POINT).any():
        return ".", ()
    found, cell = _first(frame, either)
    written = "," if "," in cell else "."
    if (mark := find_decimal_mark(parsed, options)) is None:
        # Without proof, 1,234.5 is the rule between commas. Between semicolons nothing is.
        if options.separator == ";" or (written == "," and options.separator not in (",", None)):
            advice = f"name the decimal mark with {argument('decimal', '.')} or {argument('decimal', ',')}"
            raise ValueError(f"{found}, where {written!r} may mark decimals or thousands; {advice}")
        mark = "."
    if written == mark or options.decimal:
        return mark, ()
    fact = f"Took {written!r} to mark thousands ({found})"
    return mark, (Note(Kind.LAYOUT, fact, f"see {argument('decimal', written)}"),)


def _with_thousands(parsed: Parsed, decimal: str) -> np.ndarray:
    grouped = parsed.kinds == (EITHER_COMMA if decimal == "." else EITHER_POINT)
    if not grouped.any():
        return parsed.numbers
    values = parsed.numbers.copy(order="K")
    values[grouped] = np.round(1000 * values[grouped], 1)
    return values


def _first(frame: pd.DataFrame, chosen: np.ndarray) -> tuple[str, str]:
    """Where the first chosen cell is, in words, and its text."""
    row = int(chosen.any(axis=1).argmax())
    column = int(chosen[row].argmax())
    cell = str(frame.iat[row, column]).strip()[:40]
    return f"column {frame.columns[column]!r} holds {cell!r} in row {frame.index[row] + 1}", cell


def _refuse_cells(frame: pd.DataFrame, bad: np.ndarray) -> None:
    if bad.any():
        found, cell = _first(frame, bad)
        missing = f"If that stands for a missing value, give {argument('missing', cell)}"
        without = f"to do without the column, name the others with {argument('columns', ['A', 'B'])}"
        raise ValueError(f"{found}, but should hold finite numbers. {missing}; {without}")
