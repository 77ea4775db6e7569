import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from dpr.tables.read_options import ReadOptions
from dpr.tables.table import as_table


def column(cells, separator=","):
    return f"date{separator}a\n" + "".join(
        f'2024-01-{day:02}{separator}"{cell}"\n' for day, cell in enumerate(cells, 1)
    )


@pytest.mark.parametrize(
    ("cells", "separator", "values"),
    [
        (["1,234.5", "2,000"], ";", [1234.5, 2000]),
        (["1.234,5", "2.000"], ",", [1234.5, 2000]),
        (["1,234", "2,000"], ",", [1234, 2000]),
        (["1.234", "2.000"], "\t", [1.234, 2]),
        (["1,234", "0,125"], ",", [1.234, 0.125]),
        (["1.234", "1.234.567"], ";", [1234, 1234567]),
        (["1.230", "987", "654", "321"], "\t", [1230, 987, 654, 321]),
        (["1\u202f234,5", "1 000"], ";", [1234.5, 1000]),
        (["1 234,567", "12 345,678"], ";", [1234.567, 12345.678]),
        (["1,234E+03", "2,500E-01"], ";", [1234, 0.25]),
        (["+1.5", ".5", "n/a", "5."], ";", [1.5, 0.5, np.nan, 5]),
        (["0.00000000000000001234", "0.30000000000000004"], ",", [1.234e-17, 0.1 + 0.2]),
        (["0,000000000000123456789", "1,5"], ";", [1.23456789e-13, 1.5]),
        (["1'234.5", "1,23,456"], ",", [1234.5, 123456]),
        (["$1,200.50", "-$3", "$ -", "($4.00)"], ",", [1200.5, -3, np.nan, -4]),
        (["12,5 €", "\u22123 €", "4,5-"], ";", [12.5, -3, -4.5]),
        (["12.5%", "0", "\uff11\uff12"], ",", [12.5, 0, 12]),
        (["1e-9", "2*"], ",", [1e-9, 2]),
        (["2010269 b", "7.5 ep", ": c", ":", "8 (p)", "9 E"], "\t", [2010269, 7.5, np.nan, np.nan, 8, 9]),
        (["66.71K", "1.25M", "2B", "980", "-3k", "$1.5M"], ",", [66_710, 1.25e6, 2e9, 980, -3000, 1.5e6]),
        (["66,71K", "1,25M"], ";", [66_710, 1.25e6]),
        (["1", "n/a", "#DIV/0!", "-", ".", "?", "2"], ",", [1, *[np.nan] * 5, 2]),
    ],
)
def test_numbers_are_read_as_they_are_meant(read, cells, separator, values):
    np.testing.assert_array_equal(read(column(cells, separator)).values[:, 0], values)


def test_fractions_among_percentages_are_refused(read):
    with pytest.raises(ValueError, match=r"'0.48' in row 1 and '50%' in row 3.*different scales"):
        read(column(["0.48", "0.49", "50%", "51%"]))


@pytest.mark.parametrize("cell", ["3 m", "3 bn", "3 km", "3 K"])
def test_a_unit_or_a_word_for_millions_is_no_flag(read, cell):
    with pytest.raises(ValueError, match=f"'{cell}' in row 4"):
        read(column([1, 2, 3, cell]))


def test_names_like_3m_are_no_millions(read):
    assert read("1M,3M\n1.5,2.5\n1.6,2.6\n").names == ["1M", "3M"]
    assert read("year,tenor,a\n2020,3M,1.5\n2021,3M,1.6\n2022,3M,1.7\n").names == ["a"]


def test_a_mark_is_judged_from_rows_past_the_first(read):
    rows = "a;b\n" + "7;8\n" * 400 + "1.234;8\n"
    assert read(rows + "2,5;8\n").values[-2:, 0].tolist() == [1234, 2.5]
    with pytest.raises(ValueError, match=r"'1.234' in row 401"):
        read(rows)


@pytest.mark.parametrize(
    ("content", "cause", "options", "values"),
    [
        (column(["1.234", "2.000"], ";"), "'1.234' in row 1.*decimal=", {"decimal": ","}, [1234, 2000]),
        (column(["1,234", "2,000"], "\t"), "decimal=", {"decimal": ","}, [1.234, 2]),
        (column([1, "error", 3]), "'error' in row 2.*missing='error'", {"missing": "error"}, [1, np.nan, 3]),
        (column([1, "inf", 3]), "'inf' in row 2.*missing='inf'", {"missing": "inf"}, [1, np.nan, 3]),
        ("a,b\nND,1\nND,1\n2,1\n3,1\n4,1\n", "missing='ND'", {"missing": "ND"}, [np.nan, np.nan, 2, 3, 4]),
    ],
)
def test_a_doubtful_cell_names_the_option_that_settles_it(read, content, cause, options, values):
    with pytest.raises(ValueError, match=cause):
        read(content)
    np.testing.assert_array_equal(read(content, **options).values[:, 0], values)


def test_a_point_marks_decimals_between_commas_and_in_a_workbook(read):
    frame, book = pd.DataFrame({"a": [1.234, 987, 654, 321], "b": 7}), io.BytesIO()
    frame.to_excel(book, index=False)
    for content in (frame.to_csv(index=False, float_format="%g"), book.getvalue()):
        np.testing.assert_array_equal(read(content).values, frame)


def test_a_short_file_inherits_a_decimal_comma(read):
    saved = vars(read(column(["0,125", "1,234"])).options)
    assert read(column(["1,234", "2,345"]), **saved).values[:, 0].tolist() == [1.234, 2.345]
    assert read(column(["1.5", "2.5"]), **saved).values[:, 0].tolist() == [1.5, 2.5]


@pytest.mark.parametrize("kind", [Decimal, float, np.float32])
def test_a_true_number_among_objects_is_never_in_doubt(kind):
    cells = pd.Series([kind("1.125"), "987", "654", "321", None], dtype=object)
    np.testing.assert_array_equal(as_table(cells).values[:, 0], [1.125, 987, 654, 321, np.nan])


def test_written_numbers_keep_their_places_across_batches(read, monkeypatch):
    monkeypatch.setattr("dpr.tables.values.numbers._BATCH", 4)
    table = read("a;b\n" + "".join(f"1.00{row},5;{row} €\n" for row in range(7)))
    assert table.values.tolist() == [[1000.5 + row, row] for row in range(7)]


@pytest.mark.parametrize("order", [1, -1])
def test_words_in_the_test_rows_do_not_remove_a_column(order):
    days = pd.date_range("2024-01-01", periods=200)
    frame = pd.DataFrame({"a": [1.5] * 25 + [None] * 135 + ["off"] * 40, "b": 2.5}, days)[::order]
    with pytest.raises(ValueError, match=r"'a' holds 'off'.*missing='off'.*columns="):
        as_table(frame)
    assert as_table(frame, options=ReadOptions(missing="off")).names == ["a", "b"]
    assert as_table(frame.assign(a=["x7", "12", "y"] * 66 + ["z"] * 2)).names == ["b"]
