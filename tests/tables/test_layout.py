"""The layout as a value, the notes, and tables whose columns could be taken for something else."""

import calendar
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dpr import diagnose, read_table
from dpr.tables.cells import load_cells
from dpr.tables.layout import find_layout
from dpr.tables.notes import Kind, TableWarning
from dpr.tables.read_options import ReadOptions
from dpr.tables.reading import read_by_layout
from dpr.tables.table import as_table

MONTHS = pd.date_range("2016-01-01", periods=36, freq="MS")
HOURS = pd.date_range("2023-05-14 01:00", periods=72, freq="h")
A = np.arange(36) + 0.5


def rows(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))]) + "\n"


def long(**series):
    return pd.concat(pd.DataFrame({"shop": name, "ds": times, "y": 1.5}) for name, times in series.items())


def test_reading_follows_the_layout_and_not_the_cells(write):
    path = write('Sales\nday,shop,y\n01/01/2024,a,"1,234"\n01/02/2024,a,"2,345"\n01/03/2024,a,"3,456"\n')
    options = ReadOptions(date_order="dmy", id="shop")
    layout = find_layout(load_cells(path, options), options)
    assert (layout.text.header, layout.time.columns, layout.ids) == (
        ["day", "shop", "y"],
        ("day",),
        ("shop",),
    )
    assert (layout.numbers.decimal, layout.frequency.step.option) == (".", "1M")

    def values(layout):
        return read_by_layout(load_cells(path, ReadOptions()), layout).values[:, 0].tolist()

    assert values(layout) == [1234, 2345, 3456]
    assert values(replace(layout, numbers=replace(layout.numbers, decimal=","))) == [1.234, 2.345, 3.456]


@pytest.mark.parametrize(
    ("more", "kind", "changed"),
    [
        ("2019-01-01,-9999\n2019-02-01,1.5", Kind.REPLACED, True),
        ("2018-12-01,1.5", Kind.MERGED, True),
        (",1.5\n2019-01-01,1.5", Kind.DROPPED, True),
        ("2019-02-01,1.5", Kind.INSERTED, False),
        ("2015-12-01,1.5", Kind.SORTED, False),
        ("Total,648", Kind.LEFT_OUT, False),
    ],
)
def test_a_note_is_a_warning_if_the_data_changed(write, more, kind, changed):
    path = write(rows("month,a", MONTHS.date, A) + more)
    (note,) = as_table(path).notes
    assert (note.kind, note.changed) == (kind, changed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert read_table(path).attrs["notes"] == [str(note)]
    expected = [(TableWarning, str(note), __file__)] if changed else []
    assert [(each.category, str(each.message), each.filename) for each in caught] == expected


def test_diagnose_warns_too():
    with pytest.warns(TableWarning, match="Took -9999") as caught:
        diagnose(pd.Series([*np.sin(np.arange(99) ** 2), -9999, 0.5]))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("x", [f"H{month.year - 1988}.{month.month}.1" for month in MONTHS]),
        ("x", [f"FY{1985 + year}" for year in range(36)]),
        ("x", [f"{1985 + year}-{1987 + year}" for year in range(36)]),
        ("x", [f"{('mars', 'mai', 'juin')[at % 3]} {2000 + at // 3}" for at in range(36)]),
        ("x", HOURS[:36].strftime("%H:%M")),
        ("x", MONTHS.month_name()),
        ("Month", [f"{1 + at // 12}-{1 + at % 12:02}" for at in range(36)]),
        ("期間 period", [f"p{at}" for at in range(36)]),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("counter", [False, True])
def test_times_that_cannot_be_read_stop_the_read(read, name, cells, counter):
    content = rows(f",{name},a", range(36), cells[::-1], A) if counter else rows(f"{name},a", cells[::-1], A)
    with pytest.raises(ValueError, match=rf"time column '{name}' holds '{cells[-1]}' in row 1.*time=\[\]"):
        read(content)
    np.testing.assert_array_equal(read(content, time=()).series("a"), A)


def test_dates_in_the_wrong_encoding_name_it(read):
    months = [f"{month.year}年{month.month}月" for month in MONTHS]
    content = rows("时间,销量", months[::-1], A[::-1]).encode("gbk")
    with pytest.raises(ValueError, match="encoding='gbk'"):
        read(content)
    assert read(content, encoding="gbk").series("销量").to_dict() == dict(zip(MONTHS, A, strict=True))


def test_names_that_start_with_a_digit_are_a_header_above_unreadable_dates(read):
    content = "Rates,,(%)\n" + rows("日付,1年,3年", [f"R2.1.{day}" for day in range(1, 21)], A[:20], A[:20])
    with pytest.raises(ValueError, match=r"time column '日付' holds 'R2.1.1' in row 1"):
        read(content)


@pytest.mark.parametrize("years", [range(2000, 2012), range(1995, 2024)])
@pytest.mark.parametrize(("mark", "digits"), [("-", 2), ("/", 2), ("-", 4)])
def test_fiscal_years_are_continued_as_they_are_written(write, years, mark, digits):
    *past, following = (f"{year}{mark}{str(year + 1)[-digits:]}" for year in [*years, years.stop])
    path = write(rows("when,a", past[::-1], A[: len(past)][::-1]))
    for table in (as_table(path), as_table(read_table(path))):
        assert table.series("a").to_dict() == dict(zip(years, A, strict=False))
        assert table.forecast_frame(np.zeros((1, 1))).index.tolist() == [following]


@pytest.mark.parametrize("name", ["Date", "Month", "时间"])
def test_a_month_or_quarter_after_a_point_is_no_fraction_of_a_year(read, name):
    table = read(rows(f"{name},a", MONTHS.strftime("%Y.%m")[::-1], A[::-1]))
    assert table.series("a").to_dict() == dict(zip(MONTHS, A, strict=True))
    quarters = MONTHS[::3]
    assert list(read(rows(f"{name},a", quarters.year + quarters.quarter / 10, A[:12])).times) == list(
        quarters
    )


@pytest.mark.parametrize("times", [MONTHS.strftime("%Y%m"), pd.RangeIndex(1, 37)])
def test_shuffled_numbers_under_a_times_name_are_sorted(read, times):
    order = np.random.default_rng(0).permutation(36)
    table = read(rows("period,a", times[order], A[order]))
    assert (table.names, table.values[:, 0].tolist()) == (["a"], list(A))


def test_day_first_dates_without_separators_are_not_sorted_as_numbers(read):
    with pytest.raises(ValueError, match="time column 'date' holds '25122023'"):
        read(rows("date,a", pd.date_range("2023-12-25", periods=36).strftime("%d%m%Y"), A))


@pytest.mark.parametrize(("header", "between"), [("Date,Hour,a", ","), ("Date,HrMn,a", ","), ("Date,a", " ")])
def test_hours_from_0100_to_2400_are_one_series(read, header, between):
    starts = HOURS - pd.Timedelta(hours=1)
    times = [f"{start:%m/%d/%Y}{between}{start.hour + 1:02}00" for start in starts]
    table = read(rows(header, times, np.arange(72)))
    assert (table.names, list(table.times), table.values[:, 0].tolist()) == (["a"], list(HOURS), [*range(72)])


def test_hours_that_run_on_overnight_show_the_order_of_their_dates(read):
    hours = pd.date_range("2023-03-01", periods=72, freq="h")
    for form in ("%m/%d/%Y,%H00", "%d/%m/%Y,%H00"):
        assert list(read(rows("Date,Hour,a", hours.strftime(form), range(72))).times) == list(hours)


def test_hours_that_cannot_be_read_do_not_become_series(read):
    content = rows("date,hour,a", HOURS.date, HOURS.strftime("HE%H"), np.arange(72) / 7)
    with pytest.raises(ValueError, match=r"'hour' looks like part of the time.*'HE01'.*id=\['hour'\]"):
        read(content)
    assert len(read(content, id="hour").names) == 24


def test_a_repeated_column_name_is_numbered(read):
    table = read(rows("month,flag,a,flag,a,a.1", MONTHS.date, ["x"] * 36, A, ["y"] * 36, 2 * A, 3 * A))
    assert (table.names, table.values[1].tolist()) == (["a", "a.2", "a.1"], [1.5, 3, 4.5])


def test_tables_side_by_side_are_joined_only_if_they_share_their_times(read):
    assert read(rows("month,a,month,b", MONTHS.date, A, MONTHS.date, A)).names == ["a", "b"]
    content = rows("month,a,month,b", MONTHS.date, A, MONTHS.shift(2).date, A)
    with pytest.raises(ValueError, match=r"differ in row 1.*time='month.1'"):
        read(content)
    assert list(read(content, time="month.1", columns="b").times) == list(MONTHS.shift(2))


@pytest.mark.parametrize("order", [1, -1])
def test_years_across_the_header_may_run_either_way_above_flagged_values(read, order):
    years, cells = range(2010, 2020), ["2000 b", ": ", *map(str, range(2002, 2009)), "2009 ep"]
    lines = [["geo", *map(str, years[::order])], ["AA", *cells[::order]], ["BB", *cells[::order]]]
    table = read("\n".join(map("\t".join, lines)))
    assert (table.names, list(table.times)) == (["AA", "BB"], list(years))
    np.testing.assert_array_equal(table.values[:, 1], [2000, np.nan, *range(2002, 2010)])


YEARS = [f"{year},9" for year in range(1960, 2019)]
QUARTERS = [f"{month.year} Q{month.quarter},8" for month in MONTHS[::3]]
NAMED = [
    f"{month.year} {calendar.month_abbr[month.month].upper()},{a}" for month, a in zip(MONTHS, A, strict=True)
]


@pytest.mark.parametrize(
    "periods", [YEARS + QUARTERS + NAMED, NAMED + QUARTERS + YEARS, sorted(NAMED + YEARS)]
)
@pytest.mark.parametrize(
    "top", ["period,Tea", "Title,Tea\nCode,T1\nUnit,kg\nRelease date,20-01-2019\nNotes,"]
)
def test_of_stacked_periods_the_finest_is_read(read, top, periods):
    table = read("\n".join([top, *periods]))
    assert table.series("Tea").to_dict() == dict(zip(MONTHS, A, strict=True))
    assert any(note.kind == Kind.DROPPED and "years" in note.fact for note in table.notes)


def test_a_series_with_only_longer_periods_is_not_lost(read):
    lines = [*(f"tea,{row}" for row in NAMED), *(f"rice,{row}" for row in QUARTERS)]
    with pytest.raises(ValueError, match="'rice' have longer periods"):
        read("\n".join(["item,period,y", *lines]), id="item")
    with pytest.raises(ValueError, match="longer periods"):
        read("\n".join(["item,period,y", *lines]))


@pytest.mark.parametrize("index", [pd.RangeIndex(20, 56), pd.Index(np.arange(10, 190, 5))])
def test_an_integer_index_is_continued(index):
    table = as_table(pd.DataFrame({"a": A}, index))
    step = index[1] - index[0]
    assert table.forecast_frame(np.zeros((2, 1))).index.tolist() == [index[-1] + step, index[-1] + 2 * step]


def test_the_index_of_a_reversed_or_filtered_frame_is_not_a_time():
    frame = pd.DataFrame({"a": A})
    for changed in (frame[::-1], frame.drop([3, 4])):
        table = as_table(changed)
        assert (table.values[:, 0].tolist(), table.future("a", 1)[0]) == (changed["a"].tolist(), len(changed))


@pytest.mark.parametrize(("usual", "odd", "count"), [("D", "W-MON", 30), ("B", "W-MON", 5), ("MS", "QS", 6)])
def test_a_coarser_series_is_refused_by_name(usual, odd, count):
    times = [
        pd.date_range(end="2024-04-01", periods=n, freq=each) for each, n in ((usual, 200), (odd, count))
    ]
    with pytest.raises(ValueError, match="the rows of the series 'odd' are"):
        as_table(long(usual=times[0], odd=times[1]))


def test_a_finer_series_is_refused_by_name():
    weeks, days = (pd.date_range("2024-01-01", periods=n, freq=each) for each, n in (("7D", 90), ("D", 21)))
    with pytest.raises(ValueError, match="the series 'odd' is 1 day"):
        as_table(long(usual=weeks, odd=days))


def test_columns_that_are_constant_within_every_series_are_codes():
    frame = long(a=MONTHS, b=MONTHS).assign(y=[*A, *[7] * 36], unit=17, position=np.repeat([3.1, 3.2], 36))
    table = as_table(frame)
    assert (table.names, table.options.columns) == (["a", "b"], ("y",))
    assert "'unit', 'position', constant within every series" in table.notes[0].fact
    assert as_table(frame, options=ReadOptions(columns=["y", "unit"])).names[:2] == ["a/y", "a/unit"]


def test_a_long_table_may_be_backed_by_arrow():
    frame = long(a=MONTHS, b=MONTHS).assign(y=[*A, *A]).convert_dtypes(dtype_backend="pyarrow")
    np.testing.assert_array_equal(as_table(frame).values, np.stack([A, A], axis=1))


@pytest.mark.parametrize("dtype", ["str", "category", object])
def test_an_id_is_one_series_however_its_accents_are_encoded(dtype):
    frame = long(a=MONTHS, b=MONTHS).assign(shop=["Cafe\u0301", *["Caf\u00e9"] * 35, *["Nord"] * 36])
    table = as_table(frame.astype({"shop": dtype}))
    assert (table.names, np.isnan(table.values).sum()) == (["Caf\u00e9", "Nord"], 0)


def test_ids_come_back_with_their_own_spaces(read):
    ids = ["New\u00a0York", "東京\u3000本店", "Oslo\u00a0"]
    table = read(long(**dict.fromkeys(ids, MONTHS)).to_csv(index=False))
    assert table.forecast_frame(np.zeros((1, 3)))["shop"].tolist() == ids


def test_a_table_with_a_zone_shows_its_local_clock():
    times = pd.date_range("2024-03-30 22:00", periods=6, freq="h", tz="Europe/Paris")
    table = as_table(pd.Series(1.5, times[:3], name="a"))
    assert table.has_time_zone
    assert table.times.append(table.future("a", 3)).hour.tolist() == [22, 23, 0, 1, 3, 4]
    assert not as_table(pd.Series(A, MONTHS, name="a")).has_time_zone
