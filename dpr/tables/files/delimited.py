"""Read the cells of a text file by its layout."""

import io
import warnings
from typing import Any

import pandas as pd

from dpr.common.messages import argument
from dpr.tables.files.rows import is_value
from dpr.tables.files.text_layout import TextLayout, left_out
from dpr.tables.notes import Notes
from dpr.tables.read_options import parse_errors

# The usual spellings keep a column on the parser's fast path. `values.numbers` knows the rest.
_MARKERS = ["", "NA", "NaN", "nan", "N/A", "null"]
_REMARK_FIELDS = 20
# Until 3.1, pandas by default reads 17 digits, leading zeros included. From then on it warns of this option.
_OLD_PANDAS = pd.__version__.startswith(("2.", "3.0."))


def read_delimited(path: object, data: bytes, layout: TextLayout) -> tuple[pd.DataFrame, Notes]:
    with parse_errors(path, f"table, counting lines from its line {layout.first_line + 1}"):
        frame = _parse(data[: layout.span.stop], layout)
    remarks = _remarks(path, frame, layout)
    names = _column_names(frame, layout.header)
    if len(names) < frame.shape[1]:
        frame = frame.iloc[:, : len(names)]
    return frame.set_axis(names, axis="columns"), left_out([[each] for each in remarks], "remark", "after")


def _parse(data: bytes, layout: TextLayout) -> pd.DataFrame:
    def parse(width: int, in_chunks: bool) -> pd.DataFrame:
        stream = io.BytesIO(data)
        stream.seek(layout.span.start)
        return pd.read_csv(stream, names=range(width), low_memory=in_chunks, **_parser_settings(layout))

    # In chunks, a few columns are read twice as fast. An old pandas may not check a chunk's first row.
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
            return parse(layout.width, in_chunks=layout.width <= 32 and not _OLD_PANDAS)
    except pd.errors.DtypeWarning:  # a column has numbers in one chunk and text in another
        return parse(layout.width, in_chunks=False)
    except pd.errors.ParserError:  # a later row is longer, perhaps by a remark
        return parse(layout.width + _REMARK_FIELDS, in_chunks=False)


def _parser_settings(layout: TextLayout) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "sep": r"\s+" if layout.separator == " " else layout.separator,
        "decimal": layout.decimal or ".",
        "dtype": dict.fromkeys(layout.verbatim_columns, str) or None,
        "na_values": _MARKERS,
        "keep_default_na": False,
        "skipinitialspace": layout.padded,  # it costs a third more
        "skip_blank_lines": not layout.blank_lines_are_rows,
    }
    if layout.separator == ";" and not layout.decimal:  # only all the values can say what 1.234 is
        settings["dtype"] = str
    if text := layout.text_columns + layout.verbatim_columns:  # where "NA" is a good name for a series
        settings["na_values"] = {at: [""] if at in text else _MARKERS for at in range(layout.width)}
    if _OLD_PANDAS:
        settings["float_precision"] = "round_trip"
    return settings


def _remarks(path: object, frame: pd.DataFrame, layout: TextLayout) -> list[str]:
    """The words past the header's last column. Refuse a row that a stray separator may have made longer."""
    named = len(layout.header)
    beyond = frame.iloc[:, named:].dropna(how="all")
    remarks = {}
    if len(beyond) and named - 1 not in layout.text_columns:  # words cannot have come from a number
        cells = beyond.iloc[:, 0].dropna().astype(str)
        remarks = {row: cell for row, cell in cells.items() if not is_value(cell)}
    if longer := [row for row in beyond.index if row not in remarks]:
        found = f"{path} has more fields in row {longer[0] + 1} than the {named} in its header"
        settings = f"{argument('separator', ';')} and {argument('header', 1)}"
        raise ValueError(f"{found}; quote fields that hold the separator, or see {settings}")
    return list(remarks.values())


def _column_names(frame: pd.DataFrame, header: list[str]) -> list[str]:
    names = [cell.strip() for cell in header]
    while len(names) > 1 and not names[-1] and frame[len(names) - 1].isna().all():  # lines end in separators
        names.pop()
    # A column without a name goes by its number, but for the first: that is how an index is saved.
    taken = set(names)
    for number, name in enumerate(names, 1):
        if not name and (number > 1 or len(taken) == 1):
            names[number - 1] = f"column {number}" if str(number) in taken else str(number)
    return names
