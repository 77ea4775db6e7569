"""Tables that lack a row for a step, or have several: the options `absent` and `aggregate`."""

import numpy as np
import pandas as pd
import pytest

from dpr.tables.read_options import ReadOptions
from dpr.tables.table import as_table

WEEKS = pd.date_range("2022-01-03", periods=100, freq="7D")
DAYS = pd.date_range("2024-01-01", periods=70)


def table_of(data, **options):
    return as_table(data, options=ReadOptions(**options))


def sales(times, items, rate):
    """Every step of every item, each of which starts with a sale."""
    units = np.random.default_rng(0).poisson(rate, (len(times), items))
    units[0], units[-1, 0] = 1, 2
    return pd.DataFrame(units, times.rename("date"), [f"s{item}" for item in range(items)])


def extract(wide):
    return wide.melt(var_name="sku", value_name="units", ignore_index=False).query("units != 0").reset_index()


@pytest.mark.parametrize(
    "times",
    [
        WEEKS,
        DAYS,
        *(pd.date_range("2015", periods=n, freq=each) for each, n in (("B", 200), ("ME", 90), ("BME", 90))),
    ],
    ids=["weeks", "days", "weekdays", "months", "business months"],
)
@pytest.mark.parametrize(("items", "rate"), [(1, 0.4), (1, 0.15), (30, 0.04), (3, 1.5)])
def test_absent_sales_are_refused_until_they_are_called_zero(times, items, rate):
    wide = sales(times, items, rate)
    with pytest.raises(ValueError, match=r"'units' holds small counts.*absent='zero'.*absent='missing'"):
        table_of(extract(wide))
    table = table_of(extract(wide), absent="zero", id="sku")
    assert (table.names, list(table.times), table.options.absent) == (list(wide), list(times), "zero")
    np.testing.assert_array_equal(table.values, wide)


def test_a_series_of_zeros_starts_at_its_first_sale_and_ends_with_the_table():
    frame = pd.DataFrame({"date": WEEKS[[0, 1, 9, 4]], "sku": list("aaab"), "units": [1, 2, np.nan, 5]})
    table = table_of(frame, absent="zero")
    np.testing.assert_array_equal(table.series("a"), [1, 2, *[0] * 7, np.nan])
    assert table.series("b").tolist() == [5, 0, 0, 0, 0, 0]
    assert table.future("a", 1)[0] == table.future("b", 1)[0] == WEEKS[10]


def test_absent_rows_can_be_called_missing():
    wide = sales(WEEKS, 1, 0.8)
    np.testing.assert_array_equal(table_of(extract(wide), absent="missing").values, wide.where(wide > 0))


def test_revenue_beside_the_units_does_not_hide_an_extract():
    with pytest.raises(ValueError, match="absent='zero'"):
        table_of(extract(sales(WEEKS, 4, 0.3)).eval("revenue = 2.45 * units"))


def test_a_weekly_file_is_not_filled_with_zeros_for_a_daily_run():
    with pytest.raises(ValueError, match="the step is 1 day, but the rows are 7 or more"):
        table_of(pd.Series(3, WEEKS), absent="zero", step="1D")


@pytest.mark.parametrize(
    ("values", "absent"),
    [
        (np.arange(70) % 5 + 1.5, slice(None, -1, 3)),  # measured
        (np.arange(70) % 5 + 60, slice(None, -1, 3)),  # large
        (np.arange(70) % 5, slice(None, -1, 3)),  # zeros are written
        (np.arange(70) % 5 + 1, slice(20, 50)),  # one outage
        (np.arange(70) % 5 + 1, [5, 23, 41]),  # holidays
    ],
)
def test_the_gaps_of_a_sensor_or_a_market_stay_missing(values, absent):
    whole = pd.Series(values, DAYS)
    series = whole.drop(DAYS[absent])
    np.testing.assert_array_equal(table_of(series).values[:, 0], series.asfreq("D"))


def test_finer_whole_numbers_are_merged_only_as_asked():
    daily = pd.Series(10, DAYS)
    with pytest.raises(ValueError, match=r"share a step of 1 week.*aggregate='sum'.*aggregate='mean'"):
        table_of(daily, step="1W")
    assert table_of(daily, step="1W", aggregate="sum").values[:, 0].tolist() == [70] * 10
    assert table_of(daily, step="1W", aggregate="mean").values[:, 0].tolist() == [10] * 10
    assert table_of(daily + 0.5, step="1W").values[:, 0].tolist() == [10.5] * 10


def test_a_correction_is_added_to_its_week():
    booked = pd.Series([100] * 29 + [104, -4], WEEKS[[*range(30), 29]])
    with pytest.raises(ValueError, match="aggregate='sum'"):
        table_of(booked)
    assert table_of(booked, aggregate="sum").values[:, 0].tolist() == [100] * 30
    booked.index = WEEKS[:30].append(WEEKS[[29]] + pd.Timedelta(days=2))
    assert table_of(booked, aggregate="sum").values[:, 0].tolist() == [100] * 30


@pytest.mark.parametrize(
    ("times", "step", "sums"),
    [
        (DAYS[2:-3], "1W", [7] * 8),
        (DAYS[DAYS.day_of_week < 5], "1W", [5] * 10),
        (DAYS, "1M", [31, 29]),
        (pd.date_range("2024-01-01", periods=60, freq="h"), "1D", [24, 24]),
        (pd.date_range("2023-02-01", periods=12, freq="MS"), "1Q", [3, 3, 3]),
    ],
)
def test_a_step_that_is_covered_in_part_is_not_summed(times, step, sums):
    table = table_of(pd.Series(1, times), step=step, aggregate="sum")
    assert table.values[:, 0].tolist() == sums
    assert any("only part" in note.fact for note in table.notes) == (sum(sums) < len(times))


def test_a_sum_is_missing_if_a_part_is():
    daily = pd.Series(1.0, DAYS[:21]).mask(DAYS[:21] == DAYS[9])
    np.testing.assert_array_equal(table_of(daily, step="1W", aggregate="sum").values[:, 0], [7, np.nan, 7])


def test_transactions_are_counted_by_day():
    generator = np.random.default_rng(0)
    times = DAYS[0] + pd.to_timedelta(np.sort(generator.integers(0, 70 * 86_400, 300)), "s")
    frame = pd.DataFrame({"time": times, "sku": generator.choice(list("abc"), 300), "units": 1})
    with pytest.raises(ValueError, match="step='1D'"):
        table_of(frame, aggregate="sum", absent="zero")
    expected = pd.crosstab(times.normalize(), frame["sku"]).asfreq("D", fill_value=0)
    by_day = frame.assign(time=times.normalize())
    for table in (
        table_of(frame, aggregate="sum", absent="zero", step="1D"),
        table_of(by_day, aggregate="sum", absent="zero"),
    ):
        np.testing.assert_array_equal(np.nan_to_num(as_table(table, list("abc")).values), expected)


@pytest.mark.parametrize("frequency", ["h", "15min"])
@pytest.mark.parametrize("zone", ["Europe/Paris", "America/New_York"])
def test_a_clock_change_and_exact_duplicates_are_not_refused(zone, frequency):
    times = pd.date_range("2024-10-26", "2024-11-05", freq=frequency, tz=zone).tz_localize(None)
    series = pd.Series(np.arange(len(times)), times)
    table = table_of(pd.concat([series, series[5:9], series[40:50]]))
    np.testing.assert_array_equal(table.values[:, 0], series.groupby(level=0).mean())


@pytest.mark.parametrize("options", [{"absent": "0"}, {"aggregate": "median"}])
def test_a_wrong_choice_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        ReadOptions(**options)
