import argparse
import bz2
import gzip
import io
import json
import lzma
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from xopen import xopen

from dpr import read_table
from dpr.cli.table_flags import add_read_flags, read_keywords, read_options
from dpr.tables.notes import TableWarning
from dpr.tables.read_options import ReadOptions
from dpr.tables.table import as_table

ROWS = "2024-01-01,1.5\n2024-01-02,2.5\n2024-01-03,4\n"
CSV = "date,a\n" + ROWS
VALUES = [[1.5], [2.5], [4]]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CSV, "a"),
        ("\ufeffdate, a\r\n" + ROWS.replace("\n", "\r\n") + "\r\n,\r\n", "a"),
        (CSV.replace("\n", "\r"), "a"),
        (CSV.replace("\n", "\r\r\n"), "a"),
        (CSV.replace("\n", ",\n"), "a"),
        (CSV.replace("1.5\n", "1.5\n,\n\n  \n"), "a"),
        *((CSV.replace(",", separator), "a") for separator in ("\t", ";", "|", "   ", ", ", " ; ")),
        (CSV.replace(",", ";").replace(".", ","), "a"),
        ('when,"a,\nb"\n' + ROWS, "a,\nb"),
        ("date,NA\n" + ROWS, "NA"),
        ("date,0\n" + ROWS, "0"),
        (ROWS, "2"),
        ("Sales\n\n" + ROWS, "2"),
        ("# date,a\n" + ROWS, "a"),
        ("Sales; by day, 2024\n\n" + CSV, "a"),
        ("2023-12-31\n" + CSV, "a"),
        ("sep=,\nExported:,2024-02-01\nRows:,3\n" + CSV, "a"),
        ("lat,lon,height\n52.5,13.4,38\n\n" + CSV, "a"),
        ("date,a\nyyyy-mm-dd,°C\n" + ROWS, "a"),
        (",Group\n" + CSV, "a"),
        (CSV + "Total,8\n\nSource: a, b, c, and d\n", "a"),
        (CSV + ",8\n", "a"),
        (CSV.replace("2.5\n", "2.5\ndate,a\n"), "a"),
        (",date,a,city\n0,2024-01-01,1.5,Oslo\n1,2024-01-02,2.5,Oslo\n2,2024-01-03,4,Rome\n", "a"),
        ("a,when\n4,2024-01-03\n2.5,2024-01-02\n1.5,2024-01-01\n", "a"),
        *(
            (("date,Größe °C\n" + ROWS).encode(encoding), "Größe °C")
            for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")
        ),
        *(
            (("date," + name + "\n" + ROWS).encode(), name)
            for name in ("aЖbЯ", "売上高", "\ufffdmol/m\ufffd")
        ),
        *((packer.compress(CSV.encode()), "a") for packer in (gzip, bz2, lzma)),
    ],
    ids=lambda value: ascii(value)[:30] if len(value) < 20 or isinstance(value, str) else "bytes",
)
def test_a_table_is_found_however_it_was_saved(read, content, name):
    table = read(content)
    assert (table.names, table.values.tolist()) == ([name], VALUES)
    assert list(table.times) == list(pd.date_range("2024-01-01", periods=3))


@pytest.mark.parametrize(
    ("content", "names", "values"),
    [
        ("a\n1.5\n2.5\n4\n\n", ["a"], VALUES),
        ("daily sales\n1,5\n2,5\n4\n", ["daily sales"], VALUES),
        ("a\n\n1.5\n\n2.5\n\n4\n", ["a"], VALUES),
        ("a\n1\n\n3\n4\nNaN\n", ["a"], [[1], [np.nan], [3], [4], [np.nan]]),
        ("a,b\n1,2\n\n,\n3,4\nTotal,6\n", ["a", "b"], [[1, 2], [np.nan] * 2, [3, 4]]),
        ("773869\n1.5\n2.5\n4\n", ["773869"], VALUES),
        ("a,b\n-,-\n1,2\n3,4\n", ["a", "b"], [[1, 2], [3, 4]]),
        ("1.5\n2.5\n4\n", ["1"], VALUES),
        ("0,1\n5,2\n0,1\n3,0\n", ["0", "1"], [[5, 2], [0, 1], [3, 0]]),
        ("112,7\n118,9\n132,5\n", ["1", "2"], [[112, 7], [118, 9], [132, 5]]),
        ("1.5,\n2.5,3\n", ["1", "2"], [[1.5, np.nan], [2.5, 3]]),
        (" 1.5  2.5\n12.5 -3.5\n", ["1", "2"], [[1.5, 2.5], [12.5, -3.5]]),
        (
            "index,time\n103,61\n101,65\n105,60\n102,62\n",
            ["index", "time"],
            [[103, 61], [101, 65], [105, 60], [102, 62]],
        ),
    ],
)
def test_a_table_without_times_keeps_its_rows(read, content, names, values):
    table = read(content)
    assert (table.names, table.times, table.step) == (names, None, None)
    np.testing.assert_array_equal(table.values, values)
    assert list(table.future(names[0], 2)) == [len(values), len(values) + 1]


@pytest.mark.parametrize(
    ("content", "cause", "options", "values"),
    [
        ("a:b\n1:5\n2:6\n", "separator=", {"separator": ":"}, [1, 2]),
        ("ア\u3000,b\n1,5\n2,6\n".encode("shift_jis"), "encoding=", {"encoding": "shift_jis"}, [1, 2]),
        (
            "2000;12;5\n2001;1;6\n2001;2;7\n",
            "time=.'1', '2'.*columns=",
            {"time": [1, 2], "columns": 3},
            [5, 6, 7],
        ),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, content, cause, options, values):
    with pytest.raises(ValueError, match=cause):
        read(content)
    np.testing.assert_array_equal(read(content, **options).values[:, 0], values)


def test_the_header_can_be_named(read):
    assert read("5,6\n1,9\n7,2\n4,4\n", header=1).names == ["5", "6"]
    assert read("0,1\n5,2\n0,1\n3,0\n", header=0).values.shape == (4, 2)
    assert read("day,load\ndate,a\n" + ROWS, header=1).names == ["load"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("date,a\n", "no rows of numbers"),
        (CSV + "2024-01-04,1,5\n", "more fields in row 4"),
        ("date\n2024-01-01\n", "no column of numbers"),
        ("date,a\n2024-01-01,\n2024-01-02,\n", "no column of numbers"),
        (CSV + "2024-02-30,8\n", "'2024-02-30' in row 4"),
        (CSV.replace("2.5", '"2.5'), "not a valid table"),
        (gzip.compress(CSV.encode(), mtime=0)[:-12], "not a valid compressed file"),
        (b"PAR1 and no more", "not a valid Parquet file"),
        (b"PK\x03\x04 and no more", "not a valid workbook"),
        (b"\x7fELF\0\0", "zero bytes"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_parquet_excel_and_zip_are_read_by_their_contents(read):
    frame = pd.DataFrame(
        {"a": [1.5, np.nan, 4e-9], 7: [1, 2, 3]}, pd.date_range("2024-01-01", periods=3, freq="12h")
    )
    parquet, book, archive = io.BytesIO(), io.BytesIO(), io.BytesIO()
    frame.rename(columns=str).to_parquet(parquet)
    with pd.ExcelWriter(book, engine="openpyxl") as writer:
        pd.DataFrame({"About": []}).to_excel(writer, sheet_name="cover")
        frame.to_excel(writer, sheet_name="data", startrow=2, startcol=1)
        (2 * frame).to_excel(writer, sheet_name="double")
    with zipfile.ZipFile(archive, "w") as packed:
        packed.mkdir("export")
        packed.writestr("export/data.csv", frame.to_csv())
        packed.writestr("__MACOSX/export/._data.csv", "what Finder adds")
    for saved in (parquet, book, archive):
        table = read(saved.getvalue())
        assert (table.names, list(table.times)) == (["a", "7"], list(frame.index))
        np.testing.assert_array_equal(table.values, frame)
    np.testing.assert_array_equal(read(book.getvalue(), sheet="double").values, 2 * frame)
    with pytest.raises(ValueError, match="no sheet 'x', only 'cover', 'data', 'double'"):
        read(book.getvalue(), sheet="x")


@pytest.mark.parametrize("ending", ["xls", "xlsb", "ods"])
def test_other_workbooks_are_read(ending):
    """The files were written by xlwt, pyxlsbwriter and odfpy."""
    table = as_table(Path(__file__).parent / "workbooks" / f"table.{ending}")
    assert (table.names, list(table.times)) == (
        ["a", "b"],
        list(pd.date_range("2024", periods=3, freq="12h")),
    )
    np.testing.assert_array_equal(table.values, [[1.234, 987], [np.nan, 654], [4e-9, 321]])


def test_a_hidden_sheet_is_read_only_by_name(read):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.sheet_state = "hidden"
    for sheet, name in ((book.active, "old"), (book.create_sheet(), "new")):
        for cell in (name, 1.5, 2.5):
            sheet.append([cell])
    book.save(saved)
    assert [read(saved.getvalue(), sheet=sheet).names for sheet in (None, "Sheet")] == [["new"], ["old"]]


def test_the_name_does_not_say_how_a_file_is_packed(write):
    with xopen(packed := write(""), "w", format="zst", threads=0) as stream:
        stream.write(CSV)
    for path in (packed, write(CSV, "unpacked.csv.gz")):
        assert as_table(path).values.tolist() == VALUES


def test_a_separator_may_be_any_character(read):
    table = read(CSV.replace(",", "§"), separator="§")
    assert (table.values.tolist(), table.options.separator) == (VALUES, "§")


def test_a_url_is_only_a_path(write):
    with pytest.raises(FileNotFoundError, match="cannot read file://"):
        as_table(write(CSV).as_uri())


def test_input_past_a_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("dpr.tables.files.load.MAX_BYTES", 1000)
    for content in (CSV * 30, gzip.compress(CSV.encode() * 30)):
        with pytest.raises(ValueError, match="limit of 1,000 bytes"):
            read(content)
    monkeypatch.setattr("dpr.tables.read_options.MAX_CELLS", 10)
    for content in (CSV + ROWS, CSV + "2024-01-20,1\n"):
        with pytest.raises(ValueError, match="limit of 10 cells"):
            read(content)


def test_flags_override_saved_options_which_survive_json():
    parser = argparse.ArgumentParser()
    add_read_flags(parser)
    flags = ["--missing", "-200", "--columns", 'a,"b, c"', "--time", "none", "--separator", "tab"]
    options = read_options(parser.parse_args([*flags, "--step", "1h"]))
    assert options == ReadOptions(time=(), columns=["a", "b, c"], missing=-200, step="1h", separator="\t")
    assert ReadOptions(**json.loads(json.dumps(asdict(options)))) == options
    assert read_keywords(parser.parse_args(["--header", "0"])) == {"header": 0}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("date,a\n2023-l2-31,7\n" + ROWS, "'2023-l2-31' in row 1"),
        (CSV + "2024-O1-04,7\n", "'2024-O1-04' in row 4"),
        ("a\n1o\n2\n3\n4\n", "'1o' in row 1"),
        ("a,b\n1,2\n3,4\n5,6\n7..5,8\n", "'7..5' in row 4"),
    ],
)
def test_a_typo_in_the_first_or_last_row_is_not_taken_for_a_header_or_a_total(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_a_value_far_down_a_long_file_is_read_as_one_near_the_top(tmp_path):
    def read(row):
        cells = ["1.5,2,3,4,5,6,7,8"] * 140_000  # pandas parses 65,536 such rows at a time
        cells[row] = "<0.5,2,3,4,5,6,7,8"
        (tmp_path / "long.csv").write_text("\n".join(["a,b,c,d,e,f,g,h", *cells]))
        with pytest.warns(TableWarning, match="half the limit"):
            return read_table(tmp_path / "long.csv")["a"]

    for row in (3, 70_000):
        values = read(row)
        assert (values.iloc[row], values.sum()) == (0.25, 1.5 * 139_999 + 0.25)
