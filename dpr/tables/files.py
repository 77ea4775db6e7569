"""From a path to a DataFrame of its cells. A workbook becomes text, and then goes the way of a CSV file."""

import csv
import io
import os
import re
import zipfile
from dataclasses import replace
from itertools import product
from pathlib import Path, PurePosixPath
from string import ascii_uppercase

import numpy as np
import pandas as pd
import pyarrow as pa
from xopen import xopen

from dpr.common.messages import argument, listed
from dpr.tables.delimited_text import read_text
from dpr.tables.read_options import ReadOptions, check_cells, parse_errors

MAX_BYTES = 2 << 30  # after decompression; three times UCI's whole Electricity file
_ZIP, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
_PARQUET = re.compile(rb"PAR1[^\r\n]*(?:[\0\x15]|\Z)")  # and not a line of text that starts so
_NOT_BZIP2 = re.compile(rb"BZh(?![1-9](?:1AY&SY|\x17))")
_ADDRESS = re.compile(rb'(?<= r=")([A-Z]{0,3})(\d+)')  # of a row or a cell, in a sheet's XML


def read_file(path: str | Path, options: ReadOptions, notes: list[str]) -> tuple[pd.DataFrame, ReadOptions]:
    """The cells under their column names, and the options with the separator and decimal mark found."""
    data = _load(path)
    if _PARQUET.match(data):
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
        with parse_errors(path, "compressed file"):
            stream = nameless if _NOT_BZIP2.match(nameless.peek()) else xopen(nameless, "rb", threads=0)
            while data.tell() <= MAX_BYTES and data.write(stream.read(1 << 22)):
                pass
    _check_bytes(path, data.tell())
    return _unzipped(path, data.getvalue())


def _unzipped(path: str | Path, data: bytes) -> bytes:
    """The one file in an archive. A workbook, which is an archive too, stays as it is."""
    if not data.startswith(_ZIP):
        return data
    with parse_errors(path, "workbook or zip file"):
        archive = zipfile.ZipFile(io.BytesIO(data))
    _check_bytes(path, sum(member.file_size for member in archive.infolist()))
    if {"[Content_Types].xml", "content.xml"} & set(archive.namelist()):
        return _compacted(path, data, archive) if "xl/workbook.xml" in archive.namelist() else data
    # Folders are listed too, and macOS adds hidden files.
    names = [each.filename for each in archive.infolist() if not each.is_dir()]
    if len(names := [name for name in names if not PurePosixPath(name).name.startswith(".")]) != 1:
        raise ValueError(f"{path} holds {listed(names) or 'no file'}; unpack it, and name one file")
    with parse_errors(path, "zip file"):
        return archive.read(names[0])


def _compacted(path: str | Path, data: bytes, archive: zipfile.ZipFile) -> bytes:
    """calamine allocates every cell up to the last, so the gaps of a nearly empty sheet are narrowed."""
    letters = ["".join(each).encode() for size in range(4) for each in product(ascii_uppercase, repeat=size)]
    numbers, sheets = {name: number for number, name in enumerate(letters)}, {}
    with parse_errors(path, "workbook"), zipfile.ZipFile(packed := io.BytesIO(), "w") as copy:
        for member in (each for each in archive.infolist() if each.filename.startswith("xl/worksheets/")):
            last = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)', archive.open(member).read(4096))
            if last and numbers[last[1]] * int(last[2]) < member.file_size:
                continue
            parts = _ADDRESS.split(archive.read(member))
            columns, rows = [numbers[each] for each in parts[1::3]], list(map(int, parts[2::3]))
            if rows and max(columns) * max(rows) > member.file_size + 1_000_000:
                parts[1::3] = [letters[each] for each in _narrowed(columns)]
                parts[2::3] = [b"%d" % each for each in _narrowed(rows)]
                sheets[member.filename] = b"".join(parts)
        for name in archive.namelist() if sheets else ():
            copy.writestr(name, sheets.get(name) or archive.read(name))
    return packed.getvalue() if sheets else data


def _narrowed(positions: list[int]) -> np.ndarray:
    used, which = np.unique(positions, return_inverse=True)
    return np.diff(used, prepend=0).clip(max=20).cumsum()[which]


def from_arrow(table: object) -> pd.DataFrame:
    """Anything that offers Arrow's stream interface, as the tables of pyarrow and polars do."""
    pa.array(pd.PeriodIndex([], freq="D").array)  # only this makes pandas teach Arrow its periods
    return pa.RecordBatchReader.from_stream(table).read_all().to_pandas(date_as_object=False)


def _parquet(path: str | Path, data: bytes) -> pd.DataFrame:
    from pyarrow import parquet

    with parse_errors(path, "Parquet file"):
        file = parquet.ParquetFile(pa.BufferReader(data))
    check_cells(file.metadata.num_rows, file.metadata.num_columns)
    with parse_errors(path, "Parquet file"):
        return from_arrow(file.read())


def _sheet(path: str | Path, data: bytes, name: str | None, notes: list[str]) -> bytes:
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
    if others := [each for each, sheet in sheets.items() if sheet.height and each != name]:
        notes.append(f"Read the sheet {name!r}, not {listed(others)}; see {argument('sheet', others[0])}.")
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
    option = argument("encoding", "cp1251")
    advice = f"if it is a text file, name its encoding, as in {option}"
    if encoding is None and not data.isascii():
        from charset_normalizer import from_bytes

        # Scores garble short names. From one sample of one character there is none, so the first to fit wins.
        found = from_bytes(data, 1, 1, threshold=10, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
        if (match := found.best()) is None:
            raise ValueError(f"{path} is not UTF-8, UTF-16 or Western European text; {advice}")
        if (encoding := match.encoding) == "cp1252":
            notes.append(f"Read the text as cp1252; if names look wrong, see {option}.")
    if encoding:
        with parse_errors(path, f"text in {encoding}"):
            data = data.decode(encoding).removeprefix("\ufeff").encode()
    if b"\0" in data:
        raise ValueError(f"{path} holds zero bytes, so is not CSV, Parquet or Excel; {advice}")
    return data
