"""Made-up files in the shapes that publishers serve, and look-alikes that must be read as they stand."""

import datetime
import io
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from dpr import diagnose
from dpr.tables.read_options import ReadOptions
from dpr.tables.table import as_table

YEARS = np.arange(1975, 2011)
MONTHS = pd.date_range("2008-01-01", periods=36, freq="MS")
DAYS = pd.date_range("2021-11-29", periods=36)
A, B = np.random.default_rng(0).uniform(1, 9, (2, 36)).round(1)


def lines(form, times, values=A):
    """A line for each time. `{a}` and `{b}` are its values."""
    return "".join(form.format(t=t, a=a, b=b) + "\n" for t, a, b in zip(times, values, B, strict=False))


def assert_read(table, names, following, values=A):
    """The last channel holds `values`, and its forecast starts at `following`."""
    assert table.names == names
    np.testing.assert_array_equal(table.series(names[-1]), values)
    expected = pd.Timestamp(following) if isinstance(following, str) else following
    assert table.future(names[-1], 1)[0] == expected


def workbook(rows, strays=()):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for address in strays:
        book.active[address] = "x"
    book.save(saved)
    return saved.getvalue()


@pytest.mark.parametrize(
    ("content", "names", "following"),
    [
        (",a\n" + lines("{t},{a}", YEARS), ["a"], 2011),
        (",a\n" + lines("{t:%Y%m},{a}", MONTHS), ["a"], "2011-01"),
        ("Unnamed: 0,a\n" + lines("{t:%Y%m%d},{a}", DAYS), ["a"], "2022-01-04"),
        ("# STN,YYYYMMDD,   TG\n#\n" + lines("  260,{t:%Y%m%d},  {a}", DAYS), ["STN", "TG"], "2022-01-04"),
        ("b;TAG_NR;a;eor\n" + lines("{b};{t:%Y%m%d};{a};eor", DAYS), ["b", "a"], "2022-01-04"),
        ("a,booked\n" + lines("{a},{t:%Y%m%d}", DAYS[::-1], A[::-1]), ["a"], "2022-01-04"),
        (
            "shop,ym,a\n" + lines("x,{t:%Y%m},{b}", MONTHS) + lines("y,{t:%Y%m},{a}", MONTHS),
            ["x", "y"],
            "2011",
        ),
        ("geo,TIME_PERIOD,a\n" + lines("x,{t},{b}", YEARS) + lines("y,{t},{a}", YEARS), ["x", "y"], 2011),
        ("YEAR,MO,DY,a\n" + lines("{t.year},{t.month},{t.day},{a}", DAYS), ["a"], "2022-01-04"),
        ("year,mm\n" + lines("{t},{a}", YEARS), ["mm"], 2011),
        (
            "unix,date,a\n" + lines("{t[0]},{t[1]:%F},{a}", zip(DAYS.as_unit("s").asi8, DAYS, strict=True)),
            ["a"],
            "2022-01-04",
        ),
        (
            "# Made up in 2011\n#\nyear,month,decimal date,a\n"
            + "".join(
                f"{t.year},{t.month},{t.year + t.month / 12:.3f},{a}\n"
                for t, a in zip(MONTHS, A, strict=True)
            ),
            ["a"],
            "2011-01",
        ),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_time_in_numbers_is_found_under_any_name(read, content, names, following):
    assert_read(table := read(content), names, following)
    assert_read(read(content, names, **vars(table.options)), names, following)


@pytest.mark.parametrize(
    ("index", "following"),
    [(YEARS, 2011), (MONTHS.strftime("%Y%m").astype(int), "2011-01"), (np.arange(100, 136), 136)],
)
def test_an_unnamed_index_is_the_time_if_it_holds_years_or_dates(index, following):
    assert_read(as_table(pd.DataFrame({"a": A}, index)), ["a"], following)


@pytest.mark.parametrize("start", [1900, 200_101, 20_230_101, 1_400_000_000])
@pytest.mark.parametrize("stride", [7, 900])
def test_a_rising_series_of_whole_numbers_is_no_time(start, stride):
    frame = pd.DataFrame({"a": A, "meter": start + np.random.default_rng(0).integers(0, stride, 36).cumsum()})
    for columns in (["a", "meter"], ["meter", "a"]):
        table = as_table(frame[columns])
        assert (table.names, table.times) == (columns, None)


def test_periods_in_parquet_are_read_by_a_process_that_wrote_none(tmp_path):
    pd.DataFrame({"a": A}, MONTHS.to_period()).to_parquet(path := tmp_path / "periods")
    script = "import sys, dpr; print(dpr.read_table(sys.argv[1]).index[-1])"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).startswith("2010-12-01")


FIRST = "month,b,a\n" + lines("{t:%Y-%m},{b},{a}", MONTHS)
TOTALS = "2008,50.5,60.5\n2009,51.5,61.5\n2010,52.5,62.5\n"


@pytest.mark.parametrize(
    "content",
    [
        FIRST + ",,\nTotals by year,,\nmonth,b,a\n" + TOTALS,
        FIRST + "\nTotals, 2008 to 2010\nyear,b,a\n" + TOTALS + "\nAll rights kept\n",
        FIRST + "\nTotals\n" + TOTALS,
        FIRST + "year,b,a\n" + TOTALS,
        FIRST + "\nAnother site\nmonth,b,a\n" + lines("{t:%Y-%m},7,8", MONTHS[5:]),
        FIRST + "\nmonth,c,d,e,f\n" + lines("{t:%Y-%m},5,6,7,8", MONTHS),
        FIRST + "\nregion,share\nNorth,0.4\nSouth,0.6\n",
        FIRST + "\ncode,name,height\n1,North,14\n2,South,16\n",
        "Summary\nyear,b,a\n" + TOTALS + "\n" + FIRST,
        (FIRST + "\nTotals\nyear,b,a\n" + TOTALS).replace(",", "   "),
        (FIRST + "\nTotals\nyear,b,a\n" + TOTALS).replace("\n", "\r\n"),
        workbook(line.split(",") for line in (FIRST + "\nyear,b,a\n" + TOTALS).splitlines()),
    ],
    ids=range(12),
)
def test_another_table_in_the_file_is_left_out(read, content):
    assert_read(table := read(content), ["b", "a"], "2011-01")
    assert any("tables" in note or "below" in note for note in map(str, table.notes))


def test_the_note_leads_to_the_other_table_however_far_down(read):
    days = pd.date_range("2008-01-01", "2010-12-31")
    content = ",b,a\n" + "".join(f"{day:%Y%m%d},1.5,2.5\n" for day in days) + "\nYears\n,b,a\n" + TOTALS
    assert_read(table := read(content), ["b", "a"], "2011-01-01", [2.5] * len(days))
    assert "header=1100." in str(table.notes[0])
    assert_read(read(content, header=1100), ["b", "a"], 2011, [60.5, 61.5, 62.5])


@pytest.mark.parametrize(
    "between",
    ["\n", "month,b,a\n", "\nContinued\nmonth,b,a\n", "gauge moved\n", "gauge moved, cleaned, reset\n"],
)
def test_a_table_that_goes_on_after_a_break_stays_whole(read, between):
    assert_read(read(FIRST.replace("2009-07", between + "2009-07")), ["b", "a"], "2011-01")


def test_joined_files_need_no_advice_about_their_headers(read):
    for content in ("b,a\n" + lines("{b},{a}", DAYS), "a\n" + lines("{a}", DAYS)):
        np.testing.assert_array_equal(read(content * 2).series("a"), [*A, *A])
    joined = "".join("day,shop,y\n" + lines("{t:%F}," + shop + ",{a}", DAYS) + "\n" for shop in "xy")
    assert_read(read(joined), ["x", "y"], "2022-01-04")


PROSE = """Low Moor
Location 301200E 455100N, Lat 54.120 Lon -2.570, 133 metres amsl
An estimate has a * after it, and a month with too few days has ---.
Values from the new sensor have a #, and the others are from the old one.
"""
STATION = "   yyyy  mm   tmax    rain\n              degC      mm\n"
STATION += lines("   {t.year}  {t.month:2}    {b}     {a}", MONTHS)


@pytest.mark.parametrize(
    "content",
    [
        PROSE + STATION,
        PROSE + STATION.replace("2\n", "2*\n").replace("5\n", "5#\n").replace("1     ", "1*    "),
        PROSE + STATION[:-1] + "  Provisional\n",
        PROSE + STATION[:-1] + "*  Change to the new gauge on day 3\nSite closed\n",
        PROSE
        + STATION.replace("\n   2010", "  Provisional\n   2010").replace("\n   2009", " Checked\n   2009"),
        STATION.replace(f"1    {B[0]}", "1    ---"),
        STATION.replace("              degC      mm", "   ----  --   -----   ------"),
        STATION.replace("   yyyy  mm", "#YY MM").replace("              degC", "#yr mo degC"),
    ],
    ids=range(8),
)
def test_a_station_file_is_read(read, content):
    assert_read(read(content), ["tmax", "rain"], "2011-01")


def test_a_remark_may_come_late_but_a_number_too_many_is_refused(read):
    rows = "yyyy mm rain\n" + "".join(f"{1950 + n // 12} {n % 12 + 1} 1.5\n" for n in range(480))
    assert_read(read(rows + "1990 1 2.5 not yet checked\n"), ["rain"], "1990-02", [1.5] * 480 + [2.5])
    with pytest.raises(ValueError, match="more fields in row 481"):
        read(rows + "1990 1 2 5\n")
    with pytest.raises(ValueError, match="more fields in row 37"):
        read("day,a,city\n" + lines("{t:%F},{a},Oslo", DAYS) + "2022-01-04,1,5,Oslo\n")


@pytest.mark.parametrize(
    "label", ["16:00", "4:00 PM", "15:59:58 ET", "Live", "Average 2021-2022", "YTD 2022", "2022/01/04 16:00"]
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_row_that_is_not_of_the_series_is_left_out(read, label, order):
    rows = [*lines("{t:%Y/%m/%d},{a}", DAYS).splitlines(), f"{label},4.25"]
    assert_read(table := read("\n".join(["day,a", *rows[::order]])), ["a"], "2022-01-04")
    assert any(note.startswith("Left out 1 ") for note in map(str, table.notes))


@pytest.mark.parametrize(
    ("content", "names", "following"),
    [
        ("year,a\n" + lines("{t},{a}", YEARS) + "2011,\n2012,..\n", ["a"], 2011),
        (
            "day,b,a\n" + lines("{t:%F},{b},{a}", DAYS) + "2022-01-04,-99.99,-99.99\n",
            ["b", "a"],
            "2022-01-04",
        ),
        (
            "name," + ",".join(map(str, range(1975, 2013))) + "\nx," + ",".join(map(str, A)) + ",,\n",
            ["x"],
            2011,
        ),
        (
            "id,year,a\n" + "".join(lines(i + ",{t},{a}", YEARS) + i + ",2011,\n" for i in "xy"),
            ["x", "y"],
            2011,
        ),
    ],
    ids=range(4),
)
def test_last_periods_without_any_value_are_left_out(read, content, names, following):
    assert_read(read(content), names, following)


def test_a_last_period_stays_if_one_column_has_a_value_or_it_is_a_benchmark(read):
    assert_read(read(FIRST + "2011-01,1.5,\n"), ["b", "a"], "2011-02", [*A, np.nan])
    assert len(as_table(pd.Series([*A[1:], np.nan], DAYS), as_benchmark=True).values) == 36


@pytest.mark.parametrize(
    ("cell", "value"),
    [("<0.5", 0.25), ("< 0,5", 0.25), ("≤2", 1), ("<=2", 1), ("<1e-2", 0.005), (">200", 200)],
)
def test_a_value_beyond_a_limit_is_read_with_a_note(read, cell, value):
    content = "day;age;a\n" + lines("{t:%F};5 to 9;{a}", DAYS, [cell] * 30 + [3] * 6).replace(
        "5 to 9", "<5", 1
    )
    assert_read(table := read(content), ["a"], "2022-01-04", [value] * 30 + [3] * 6)
    assert f"for 30 values; column 'a' holds {cell!r} in row 1." in str(table.notes[-1])
    assert np.isnan(read(content, missing=cell).values).sum() == 30


@pytest.mark.parametrize(
    ("times", "last", "kept"),
    [
        (DAYS, "2023-01-04", False),
        (MONTHS, "2012-01-01", False),
        (pd.date_range("2024-01-01", periods=36, freq="h"), "2024-02-02 12:00", False),
        (YEARS, 2101, False),
        (DAYS, "2022-03-15", True),
        (MONTHS, "2011-06-01", True),
        (YEARS, 2015, True),
        (DAYS[:18].append(DAYS[18:].shift(330)), "2023-12-01", True),
    ],
)
def test_a_last_row_is_left_out_only_if_it_is_far_past_the_rest(read, times, last, kept):
    table = read("time,a\n" + lines("{t},{a}", times) + f"{last},1.5\n")
    assert table.series("a").dropna().tolist() == [*A, *[1.5] * kept]
    assert kept or str(last) in str(table.notes[0])


@pytest.mark.parametrize("convert", [pa.table, pl.from_pandas, lambda frame: pa.table(frame).to_reader()])
def test_arrow_and_polars_tables_are_read(convert):
    frame = pd.DataFrame({"day": [*DAYS.date] * 2, "shop": np.repeat(["x", "y"], 36), "y": [*B, *A]})
    for each in (frame, frame.astype({"shop": "category"})):
        assert_read(as_table(convert(each)), ["x", "y"], "2022-01-04")
    assert diagnose(convert(frame)) == diagnose(frame)


def test_a_polars_series_is_read():
    assert_read(as_table(pl.Series("a", A)), ["a"], 36)


@pytest.mark.parametrize("stray", ["Z1048576", "XFD40000"])
def test_a_stray_cell_does_not_make_a_sheet_huge(read, monkeypatch, stray):
    monkeypatch.setattr("dpr.tables.read_options.MAX_CELLS", 10_000)
    assert_read(read(workbook([("day", "a"), *zip(DAYS, A, strict=True)], [stray])), ["a"], "2022-01-04")


@pytest.mark.parametrize("midnight", [datetime.timedelta(days=1), datetime.datetime(1900, 1, 1)])
def test_a_clock_cell_of_24_hours_ends_its_day(read, write, midnight):
    clocks = [*map(datetime.time, range(1, 24)), midnight] * 2
    content = workbook([("date", "time", "a"), *zip(DAYS.repeat(24), clocks, A, strict=False)])
    for table in (read(content), as_table(pd.read_excel(write(content), engine="openpyxl"))):
        assert_read(table, ["a"], "2021-11-30 13:00")


@pytest.mark.parametrize("name", ["PAR1", "PAR1_umol", "BZh", "BZh91", "°C", "€", "™©"])
def test_a_header_may_start_like_a_signature_or_like_another_encoding(read, name):
    for encoding in ("utf-8", "cp1252"):
        assert_read(read((f"{name},a\n" + lines("{b},{a}", DAYS)).encode(encoding)), [name, "a"], 36)


def test_a_separator_has_the_same_names_in_python():
    assert [ReadOptions(separator=name).separator for name in ("space", "tab")] == [" ", "\t"]


@pytest.mark.parametrize("later", ["1.5", "off", None])
def test_the_test_rows_do_not_decide_whether_a_column_is_text(later):
    def frame(early):
        return pd.DataFrame({"a": early + [later] * 20, "b": 2.5}, pd.date_range("2024-01-01", periods=100))

    assert as_table(frame(["off"] * 42 + ["1.5"] * 38)).names == ["b"]
    with pytest.raises(ValueError, match="'a' holds 'off' in row 1"):
        as_table(frame(["off"] * 32 + ["1.5"] * 48))


def test_rows_without_a_number_and_long_comments_start_no_second_table(read):
    rows = lines("{t:%b %Y},{a}", MONTHS, [*A[:9], "NA", "NA", *A[11:]])
    assert_read(read("month,a\n" + rows), ["a"], "2011-01", [*A[:9], np.nan, np.nan, *A[11:]])
    rows = lines("{t:%F},ok,{a}", DAYS).replace("05,ok", '05,"seen\n\nwet, cold, dark\nleft"')
    assert_read(read("day,comment,a\n" + rows), ["a"], "2022-01-04")


@pytest.mark.parametrize(
    ("header", "name"), [("month   PM25   Max temp", "Max temp"), ("    PM25   PM10", "PM10")]
)
def test_a_header_between_spaces_may_have_more_or_fewer_words_than_columns(read, header, name):
    assert_read(read(f"Air\n{header}\n" + lines("{t:%Y%m}  {b}  {a}", MONTHS)), ["PM25", name], "2011-01")


@pytest.mark.parametrize(
    "stamps", [DAYS.strftime("%y%m%d"), DAYS.strftime("%Y%j"), (DAYS - pd.Timestamp("1899-12-30")).days]
)
def test_rarer_dates_in_numbers_are_found(read, stamps):
    assert_read(read("b,sampled,a\n" + lines("{b},{t},{a}", stamps)), ["b", "a"], "2022-01-04")


@pytest.mark.parametrize("level", [1600, 40_000, 2_000_100, 1_400_000_000])
def test_a_noisy_series_of_whole_numbers_is_no_time(level):
    frame = pd.DataFrame({"level": level + np.random.default_rng(0).integers(0, 90, 500), "a": 1.5})
    assert as_table(frame).names == ["level", "a"]
