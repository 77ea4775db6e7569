import gzip

import numpy as np
import pandas as pd
import pytest

from dpr.data.files import read_csv
from dpr.data.table import as_table
from dpr.data.times import future

ROWS = "2024-01-01,1.5\n2024-01-02,2.5\n2024-01-03,4\n"


def read(tmp_path, content, name="data.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return as_table(read_csv(path))


@pytest.mark.parametrize(
    ("content", "name", "has_times"),
    [
        ("date,a\n" + ROWS, "a", True),
        ("\ufeffdate, a\r\n" + ROWS.replace("\n", "\r\n") + "\r\n,\r\n", "a", True),
        ('when,"a,\nb"\n' + ROWS, "a,\nb", True),
        ("date,NA\n" + ROWS, "NA", True),
        ("date,0\n1990/1/1 0:00,1.5\n1990/1/2 0:00,2.5\n1990/1/10 0:00,4\n", "0", True),
        ("a,when\n1.5,2024-01\n2.5,2024-02\n4,2024-03\n", "a", True),
        (
            "t,a\n2024-03-31T01:00+01:00,1.5\n2024-03-31T03:00+02:00,2.5\n2024-03-31T04:00+02:00,4\n",
            "a",
            True,
        ),
        (",a\n0,1.5\n1,2.5\n2,4\n", "a", True),
        ("Year,a\n1999,1.5\n2000,2.5\n2001,4\n", "a", True),
        ("a\n1.5\n2.5\n4\n\n", "a", False),
        ("773869\n1.5\n2.5\n4\n", "773869", False),
    ],
)
def test_a_clean_file_is_read(tmp_path, content, name, has_times):
    table = read(tmp_path, content)
    assert (table.names, table.values.tolist()) == ([name], [[1.5], [2.5], [4]])
    assert (table.times is not None) == has_times


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "should start with a header"),
        ("date,a\n", "have rows"),
        (ROWS, "no header"),
        ("1.5,2\n2.5,3\n", "no header"),
        ("112,7\n118,9\n132,5\n", "no header"),
        ("1.5,\n2.5,3\n", "no header"),
        ("date;a\n2024-01-01;1,5\n", "not separated by commas"),
        ("1.5 2.5\n2.5 3.5\n", "not separated by commas"),
        ("a\n1,5\n2,5\n", "1 fields in its header but 2"),
        ("date,a\n" + ROWS + "2024-01-04,1,5\n", "not a valid CSV file.*line 5"),
        ("date,°C\n".encode("latin-1") + ROWS.encode(), "not UTF-8"),
        ("a,a\n1,2\n", "more than one column is named 'a'"),
        ("date\n2024-01-01\n", "no column of numbers"),
        ("date,a\n" + ROWS + "2024-01-04,\n", "'a' is missing 1 of its 4 values, the first in row 4"),
        ("a\n1\n\n3\n", "'a' is missing 1 of its 3 values, the first in row 2"),
        ("date,a\n" + ROWS + "2024-01-04,inf\n", "'a' holds 'inf' in row 4"),
        ("a,city\n1,Oslo\n", "'city' holds 'Oslo' in row 1"),
        ("date,a\n" + ROWS + "Total,8\n", "'date' holds 'Total' in row 4"),
        ("date,a\n" + ROWS + ",8\n", "'date' is empty in row 4"),
        ("day,a\n01/02/2024,1\n01/03/2024,2\n", "should hold dates like 2024-01-31"),
        ("date,a\n2024-01-02,1\n2024-01-01,2\n", "newest to oldest"),
        ("year,a\n2001,1\n2000,2\n", "newest to oldest"),
        ("date,a\n" + ROWS + "2023-01-01,1\n", "not in time order: row 4"),
        ("date,a\n" + ROWS + "2024-01-03,1\n", "repeated in row 4"),
    ],
)
def test_a_file_that_is_not_clean_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


def test_gzip_is_read_unless_cut_short(tmp_path):
    packed = gzip.compress(f"date,a\n{ROWS}".encode())
    assert len(read(tmp_path, packed, "data.csv.gz").values) == 3
    with pytest.raises(ValueError, match="not a valid CSV file"):
        read(tmp_path, packed[:-12], "data.csv.gz")


def test_times_may_be_a_column_or_the_index(waves):
    indexed = waves.set_index("date")
    for frame in (waves, indexed, indexed.to_period(), indexed.set_axis(indexed.index.astype(str))):
        table = as_table(frame)
        assert list(table.times) == list(waves["date"])
        np.testing.assert_array_equal(table.values, indexed.to_numpy())
        with pytest.raises(ValueError, match="newest to oldest"):
            as_table(frame[::-1])


def test_a_frame_that_is_not_clean_is_refused_with_the_cause(waves):
    for frame, cause in [
        (waves[:0], "no rows"),
        (waves.assign(end=waves["date"]), "'end' holds '2024-01-01"),
        (waves.assign(wait=pd.Timedelta(hours=1)), "'wait' holds"),
        (waves.assign(phase=1j), "'phase' holds '1j'"),
        (waves.assign(count=pd.array([None] + [1] * 399, dtype="Int64")), "'count' is missing 1"),
        (waves.set_index(["date", "load"]), "MultiIndex"),
    ]:
        with pytest.raises(ValueError, match=cause):
            as_table(frame)
    with pytest.raises(TypeError, match="ndarray, but should be a pandas DataFrame"):
        as_table(np.zeros((9, 2)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("frequency", ["10min", "D", "B", "W", "MS", "ME", "QS", "YE"])
def test_regular_times_are_continued(frequency):
    times = pd.date_range("2024-02-01", periods=60, freq=frequency, tz="Europe/Paris")
    assert list(future(pd.Index(list(times[:30])), 30)) == list(times[30:])


def test_numbered_times_are_continued():
    assert list(future(pd.Index([1990, 1995, 2000]), 2)) == [2005, 2010]


def test_uneven_times_are_continued_with_a_warning():
    weekdays = pd.bdate_range("2024-01-01", periods=30)
    with pytest.warns(UserWarning, match="unevenly spaced"):
        assert list(future(weekdays[:20].delete(7), 10)) == list(weekdays[20:])


@pytest.mark.parametrize(
    ("file", "shape"),
    [
        ("COVID19.csv", (1143, 8)),
        ("exchange_rate.csv", (7588, 8)),
        ("many_channel/los_speed_2016x207.csv", (2016, 207)),
        ("wild/airline-passengers.csv", (144, 1)),
    ],
)
def test_published_files_are_read(public_data, file, shape):
    assert as_table(read_csv(public_data / file)).values.shape == shape


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("wild/AirQualityUCI.csv", "not separated by commas"),
        ("wild/jena_mpi_roof_head.csv", "not UTF-8"),
        ("wild/fred_VIXCLS.csv", "missing 301"),
        ("wild/nixtla_electricity_short_long.csv", "'unique_id' holds 'BE'"),
        ("wild/silso_SN_m_tot_V2.0.csv", "not separated by commas"),
        ("many_channel/traffic_17544x20.txt.gz", "not separated by commas"),
    ],
)
def test_published_messy_files_are_refused(public_data, file, cause):
    with pytest.raises(ValueError, match=cause):
        as_table(read_csv(public_data / file))
