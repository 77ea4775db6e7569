"""One sheet of a workbook, written out as CSV."""

import csv
import io
import re
import zipfile
from functools import cache
from itertools import product
from pathlib import Path
from string import ascii_uppercase

import numpy as np

from dpr.common.messages import argument, listed
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import check_cells, parse_errors

_ADDRESS = re.compile(rb'(?<= r=")([A-Z]{0,3})(\d+)')  # of a row or a cell, in a sheet's XML
_LAST_CELL = re.compile(rb'dimension ref="\w+:([A-Z]+)(\d+)')
_WIDEST_GAP = 20


def sheet_as_csv(path: str | Path, data: bytes, name: str | None) -> tuple[bytes, Notes]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with parse_errors(path, "workbook, or has a password"):
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        grids = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        shown = [each.name for each in grids if each.visible == SheetVisibleEnum.Visible]
        chosen = shown if name is None else [each.name for each in grids if each.name == name]
        sheets = {each: book.get_sheet_by_name(each, load_merged_cells=False) for each in chosen}
    if not sheets:
        raise ValueError(f"{path} has no sheet {name!r}, only {listed([each.name for each in grids])}")
    longest = max(sheet.height for sheet in sheets.values())
    name = next(each for each, sheet in sheets.items() if 2 * sheet.height >= longest)  # not a cover sheet
    notes: Notes = ()
    if others := [each for each, sheet in sheets.items() if sheet.height and each != name]:
        fact = f"Read the sheet {name!r}, not {listed(others)}"
        notes = (Note(Kind.LAYOUT, fact, f"see {argument('sheet', others[0])}"),)
    check_cells(sheets[name].height, sheets[name].width)
    text = io.StringIO()
    csv.writer(text).writerows(map(_written, row) for row in sheets[name].to_python(skip_empty_area=False))
    return text.getvalue().encode(), notes


def _written(cell: object) -> object:
    """A true number takes an exponent where it could be misread: 1.234 is never a thousand and more."""
    if not isinstance(cell, float) or "e" in (text := repr(cell)):
        return cell
    has_three_decimals = text[-4:-3] == "."
    return text + "e0" if has_three_decimals else text.removesuffix(".0")


def without_wide_gaps(path: str | Path, data: bytes, archive: zipfile.ZipFile) -> bytes:
    """calamine allocates every cell up to the last, so the gaps of a nearly empty sheet are narrowed."""
    with parse_errors(path, "workbook"):
        sheets = [member for member in archive.infolist() if member.filename.startswith("xl/worksheets/")]
        narrowed = {member.filename: _narrowed_sheet(archive, member) for member in sheets}
        if not any(narrowed.values()):
            return data
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as copy:
            for name in archive.namelist():
                copy.writestr(name, narrowed.get(name) or archive.read(name))
    return packed.getvalue()


def _narrowed_sheet(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes | None:
    """The sheet's XML with its cells moved together, or None if it is full enough as it is."""
    numbers = _column_numbers()
    last = _LAST_CELL.search(archive.open(member).read(4096))
    if last and numbers[last[1]] * int(last[2]) < member.file_size:
        return None
    parts = _ADDRESS.split(archive.read(member))  # text, column, row, text, column, row and so on
    columns = [numbers[letters] for letters in parts[1::3]]
    rows = list(map(int, parts[2::3]))
    if not rows or max(columns) * max(rows) <= member.file_size + 1_000_000:
        return None
    names = list(numbers)
    parts[1::3] = [names[column] for column in _narrowed(columns)]
    parts[2::3] = [b"%d" % row for row in _narrowed(rows)]
    return b"".join(parts)


@cache
def _column_numbers() -> dict[bytes, int]:
    """A is 1 and AA is 27. A row's own address has no letters, and gets 0."""
    names = ("".join(letters) for size in range(4) for letters in product(ascii_uppercase, repeat=size))
    return {name.encode(): number for number, name in enumerate(names)}


def _narrowed(positions: list[int]) -> np.ndarray:
    used, which = np.unique(positions, return_inverse=True)
    return np.diff(used, prepend=0).clip(max=_WIDEST_GAP).cumsum()[which]
