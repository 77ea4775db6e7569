"""From a path to a DataFrame of its cells. A workbook becomes text, and then goes the way of a CSV file."""

import csv
import io
import os
import zipfile
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pandas as pd
from xopen import xopen

from dpr.data.layout import read_text
from dpr.data.options import ReadOptions, check_cells, listed, reading, spelled

MAX_BYTES = 2 << 30  # after decompression; three times UCI's whole Electricity file
_ZIP, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
# A few letters among thousands of digits are too little to tell one legacy code page from another,
# so the first of these that fits is taken.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_file(path: str | Path, options: ReadOptions, notes: list[str]) -> tuple[pd.DataFrame, ReadOptions]:
    """The cells under their column names, and the options with the separator and decimal mark found."""
    data = _load(path)
    if data.startswith(b"PAR1"):
        return _parquet(path, data), options
    if data.startswith((_ZIP, _XLS)):
        data, options = _sheet(path, data, options.sheet, notes), replace(options, separator=",")
    else:
        data = _utf8(path, data, options.encoding, notes)
    return read_text(path, data, options, notes)


def _check_bytes(path: str | Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} holds more than the limit of {MAX_BYTES:,} bytes, uncompressed")


def _load(path: str | Path) -> bytes:
    """The file's bytes, decompressed. pandas would go by the name, take a URL, and know no limit."""
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror or error}") from None
    data = io.BytesIO()
    with file, open(file.fileno(), "rb", closefd=False) as nameless:  # xopen too would go by a name
        _check_bytes(path, os.fstat(file.fileno()).st_size)
        with reading(path, "compressed file"), xopen(nameless, "rb", threads=0) as stream:
            while data.tell() <= MAX_BYTES and data.write(stream.read(1 << 22)):
                pass
    _check_bytes(path, data.tell())
    return _unzipped(path, data.getvalue())


def _unzipped(path: str | Path, data: bytes) -> bytes:
    """The one file in an archive. A workbook, which is an archive too, stays as it is."""
    if not data.startswith(_ZIP):
        return data
    with reading(path, "workbook or zip file"):
        archive = zipfile.ZipFile(io.BytesIO(data))
    _check_bytes(path, sum(member.file_size for member in archive.infolist()))
    if {"[Content_Types].xml", "content.xml"} & set(archive.namelist()):
        return data
    # Folders are listed too, and macOS adds hidden files.
    names = [each.filename for each in archive.infolist() if not each.is_dir()]
    if len(names := [name for name in names if not PurePosixPath(name).name.startswith(".")]) != 1:
        raise ValueError(f"{path} holds {listed(names) or 'no file'}; unpack it, and name one file")
    with reading(path, "zip file"):
        return archive.read(names[0])


def _parquet(path: str | Path, data: bytes) -> pd.DataFrame:
    from pyarrow import BufferReader, parquet

    with reading(path, "Parquet file"):
        file = parquet.ParquetFile(BufferReader(data))
    check_cells(file.metadata.num_rows, file.metadata.num_columns)
    with reading(path, "Parquet file"):
        return file.read().to_pandas(date_as_object=False)


def _sheet(path: str | Path, data: bytes, name: str | None, notes: list[str]) -> bytes:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with reading(path, "workbook, or has a password"):
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        grids = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        shown = [each.name for each in grids if each.visible == SheetVisibleEnum.Visible]
        chosen = shown if name is None else [each.name for each in grids if each.name == name]
        sheets = {each: book.get_sheet_by_name(each, load_merged_cells=False) for each in chosen}
    if not sheets:
        raise ValueError(f"{path} has no sheet {name!r}, only {listed([each.name for each in grids])}")
    longest = max(sheet.height for sheet in sheets.values())
    name = next(each for each, sheet in sheets.items() if 2 * sheet.height >= longest)  # not a cover sheet
    if others := [each for each, sheet in sheets.items() if sheet.height and each != name]:
        notes.append(f"Read the sheet {name!r}, not {listed(others)}; see {spelled('sheet', others[0])}.")
    check_cells(sheets[name].height, sheets[name].width)
    text, rows = io.StringIO(), sheets[name].to_python(skip_empty_area=False)
    csv.writer(text).writerows(map(_written, row) for row in rows)
    return text.getvalue().encode()


def _written(cell: object) -> object:
    """A true number takes an exponent where it could be misread: 1.234 is never a thousand and more."""
    if not isinstance(cell, float) or "e" in (text := repr(cell)):
        return cell
    return text + "e0" if text[-4:-3] == "." else text.removesuffix(".0")


def _utf8(path: str | Path, data: bytes, encoding: str | None, notes: list[str]) -> bytes:
    option = spelled("encoding", "cp1251")
    advice = f"if it is a text file, name its encoding, as in {option}"
    if encoding is None and not data.isascii():
        from charset_normalizer import from_bytes

        matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=10, preemptive_behaviour=False)
        if not matches:
            raise ValueError(f"{path} is not UTF-8, UTF-16 or Western European text; {advice}")
        if (encoding := min((match.encoding for match in matches), key=_ENCODINGS.index)) == "cp1252":
            notes.append(f"Read the text as cp1252; if names look wrong, see {option}.")
    if encoding:
        with reading(path, f"text in {encoding}"):
            data = data.decode(encoding).removeprefix("\ufeff").encode()
    if b"\0" in data:
        raise ValueError(f"{path} holds zero bytes, so is not CSV, Parquet or Excel; {advice}")
    return data
