"""Unpack a file, tell its format, and read its cells. A workbook goes the way of a CSV file."""

import io
import os
import re
import zipfile
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pandas as pd
import pyarrow as pa
from charset_normalizer import from_bytes
from xopen import xopen

from dpr.common.messages import argument, listed
from dpr.tables.files.delimited import read_delimited
from dpr.tables.files.rows import NO_SEPARATOR
from dpr.tables.files.text_layout import TextLayout, find_text_layout
from dpr.tables.files.workbooks import sheet_as_csv, without_wide_gaps
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.read_options import ReadOptions, check_cells, parse_errors

MAX_BYTES = 2 << 30  # after decompression; three times UCI's whole Electricity file
_ZIP, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_PARQUET = re.compile(rb"PAR1[^\r\n]*(?:[\0\x15]|\Z)")  # and not a line of text that starts so
_NOT_BZIP2 = re.compile(rb"BZh(?![1-9](?:1AY&SY|\x17))")
# A header is too short to tell more apart: given the East Asian ones too, detectors take "°C" for Chinese.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_file(path: str | Path, options: ReadOptions) -> tuple[pd.DataFrame, TextLayout | None, Notes]:
    """The cells under their column names, and where they were found if the file is text."""
    data = _unzipped(path, _decompressed(path))
    if _PARQUET.match(data):
        return _read_parquet(path, data), None, ()
    if data.startswith((_ZIP, _XLS)):
        data, notes = sheet_as_csv(path, data, options.sheet)
        options = replace(options, separator=",")
    else:
        data, notes = _as_utf8(path, data, options.encoding)
    if options.separator and not options.separator.isascii():  # pandas' C parser splits at one byte
        data = data.replace(options.separator.encode(), NO_SEPARATOR.encode())
        options = replace(options, separator=NO_SEPARATOR)
    layout, layout_notes = find_text_layout(path, data, options)
    frame, remarks = read_delimited(path, data, layout)
    return frame, layout, notes + layout_notes + remarks


def from_arrow(table: object) -> pd.DataFrame:
    """Anything that offers Arrow's stream interface, as the tables of pyarrow and polars do."""
    pa.array(pd.PeriodIndex([], freq="D").array)  # only this makes pandas teach Arrow its periods
    return pa.RecordBatchReader.from_stream(table).read_all().to_pandas(date_as_object=False)


def _check_bytes(path: str | Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} holds more than the limit of {MAX_BYTES:,} bytes, uncompressed")


def _decompressed(path: str | Path) -> bytes:
    """The file's bytes. pandas would go by the name, take a URL, and know no limit."""
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror or error}") from None
    data = io.BytesIO()
    with file, open(file.fileno(), "rb", closefd=False) as nameless:  # xopen too would go by a name
        _check_bytes(path, os.fstat(file.fileno()).st_size)
        with parse_errors(path, "compressed file"):
            stream = nameless if _NOT_BZIP2.match(nameless.peek()) else xopen(nameless, "rb", threads=0)
            while data.tell() <= MAX_BYTES and (chunk := stream.read(1 << 22)):
                data.write(chunk)
    _check_bytes(path, data.tell())
    return data.getvalue()


def _unzipped(path: str | Path, data: bytes) -> bytes:
    """The one file in an archive. A workbook, which is an archive too, stays one."""
    if not data.startswith(_ZIP):
        return data
    with parse_errors(path, "workbook or zip file"):
        archive = zipfile.ZipFile(io.BytesIO(data))
    _check_bytes(path, sum(member.file_size for member in archive.infolist()))
    if {"[Content_Types].xml", "content.xml"} & set(archive.namelist()):
        return without_wide_gaps(path, data, archive) if "xl/workbook.xml" in archive.namelist() else data
    files = [member.filename for member in archive.infolist() if not member.is_dir()]
    visible = [name for name in files if not PurePosixPath(name).name.startswith(".")]  # macOS adds others
    if len(visible) != 1:
        raise ValueError(f"{path} holds {listed(visible) or 'no file'}; unpack it, and name one file")
    with parse_errors(path, "zip file"):
        return archive.read(visible[0])


def _read_parquet(path: str | Path, data: bytes) -> pd.DataFrame:
    from pyarrow import parquet

    with parse_errors(path, "Parquet file"):
        file = parquet.ParquetFile(pa.BufferReader(data))
    check_cells(file.metadata.num_rows, file.metadata.num_columns)
    with parse_errors(path, "Parquet file"):
        return from_arrow(file.read())


def _as_utf8(path: str | Path, data: bytes, encoding: str | None) -> tuple[bytes, Notes]:
    option = argument("encoding", "gbk")
    advice = f"if it is a text file, name its encoding, as in {option}"
    notes: Notes = ()
    if encoding:
        with parse_errors(path, f"text in {encoding}"):
            data = data.decode(encoding).removeprefix("\ufeff").encode()
    elif not data.isascii():  # which is UTF-8 already
        # Scores garble short names. A sample of one character has none, so the first encoding to fit wins.
        match = from_bytes(
            data, steps=1, chunk_size=1, threshold=10, cp_isolation=_ENCODINGS, preemptive_behaviour=False
        ).best()
        if match is None:
            raise ValueError(f"{path} is not UTF-8, UTF-16 or Western European text; {advice}")
        if match.encoding == "cp1252":
            notes = (Note(Kind.LAYOUT, "Read the text as cp1252", f"if names look wrong, see {option}"),)
        data = str(match).removeprefix("\ufeff").encode()
    if b"\0" in data:
        raise ValueError(f"{path} holds zero bytes, so is not CSV, Parquet or Excel; {advice}")
    return data, notes
