import numpy as np
import pandas as pd
import pytest

from dpr.tables.read_options import ReadOptions
from dpr.tables.table import as_table

DAYS = pd.date_range("2023-12-25", periods=30)
HOURS = pd.date_range("2024-01-12 20:00", periods=30, freq="h")
MONTHS = pd.date_range("1965-01-01", periods=60, freq="MS")


def table_of(times, name="date", **options):
    """Each row's value is its place in the input."""
    return as_table(pd.DataFrame({name: times, "a": np.arange(len(times))}), options=ReadOptions(**options))


def opening_hours(days):
    times = pd.date_range("2024-03-04 00:30", periods=24 * days, freq="h", tz="Europe/Paris")
    return times[(times.hour >= 9) & (times.hour < np.array([17] * 5 + [12, 0])[times.day_of_week])]


@pytest.mark.parametrize(
    ("times", "form"),
    [
        *((DAYS, form) for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%y", "%Y/%m/%d", "%Y%m%d", "%d-%b-%y")),
        *((DAYS, form) for form in ("%A, %B %d, %Y", "%dth %B %Y", "%d%b%Y", "%Y年%m月%d日", "%y-%m-%d")),
        *((HOURS, form) for form in ("%m/%d/%Y %I:%M %p", "%d.%m.%Y %H.%M.%S", "%Y%m%d%H", "%Y%m%d %H:%M")),
        *((HOURS, form) for form in ("%a %b %d %H:%M:%S %Y", "%Y%m%dT%H%M%S", "%H:%M %d/%m/%Y", "%F %R CET")),
        *((HOURS, form) for form in ("%FT%H%M%S", "%F %H%M", "%F %T,000", "%d %B %Y, %I %p", "%F_%R")),
        *((MONTHS, form) for form in ("%b-%y", "%B %Y", "%m/%Y", "%YM%m", "%Y%m", "%d/%m/%Y", "%m/%d/%Y")),
    ],
    ids=lambda value: ascii(value) if isinstance(value, str) else "",
)
def test_dates_are_read_in_any_spelling(read, times, form):
    table = read("date;a\n" + "".join(f"{time.strftime(form)};1\n" for time in times))
    assert list(table.times) == list(times)


@pytest.mark.parametrize(
    ("columns", "times"),
    [
        ({"date": 45285 + np.arange(30)}, DAYS),
        ({"time": np.round(45303 + np.arange(20, 50) / 24, 6)}, HOURS),
        ({"timestamp": HOURS.as_unit("ms").asi8}, HOURS),
        ({"when": HOURS.as_unit("ns").asi8.astype(str)}, HOURS),
        ({"when": HOURS.as_unit("s").asi8}, HOURS),
        ({"when": HOURS.strftime("%m/%d/%Y %H:%M").str.removesuffix(" 00:00")}, HOURS),
        ({"Time": HOURS.strftime("%H.%M.%S"), "Date": HOURS.strftime("%d/%m/%Y")}, HOURS),
        ({"day": HOURS.date, "at": HOURS.time}, HOURS),
        ({"date": HOURS.normalize(), "hour": HOURS.hour}, HOURS),
        (
            {"No": range(30), "year": HOURS.year, "month": HOURS.month, "day": HOURS.day, "hour": HOURS.hour},
            HOURS,
        ),
        ({"Year": MONTHS.year, "Month": MONTHS.month_name()}, MONTHS),
        (
            {"year": [2023, 2024, 2024], "quarter": ["Q4", "Q1", "Q2"]},
            pd.date_range("2023-10", periods=3, freq="QS"),
        ),
        ({"q": ["Q4 2023", "2024-Q1", "2024Q2"]}, pd.date_range("2023-10", periods=3, freq="QS")),
        ({"w": ["2020-W52", "2020-W53", "2021-W01"]}, pd.date_range("2020-12-21", periods=3, freq="7D")),
        ({"week": 202_101 + np.arange(30)}, pd.date_range("2021-01-04", periods=30, freq="7D")),
        ({"date": HOURS.date, "time": HOURS.hour * 100}, HOURS),
        ({"when": pd.array(HOURS, "timestamp[us][pyarrow]")}, HOURS),
        ({"when": pd.array(DAYS.date, "date32[pyarrow]")}, DAYS),
        ({"p": MONTHS.to_period()}, MONTHS),
        ({"Year": [1999, 2000, 2001]}, [1999, 2000, 2001]),
        ({"t": ["999", "1,000", "1,001"]}, [999, 1000, 1001]),
        ({"when": pd.Categorical(DAYS.astype(str))}, DAYS),
        ({"time": 40_000 + np.arange(30)}, 40_000 + np.arange(30)),
    ],
)
def test_the_time_is_found_in_numbers_and_in_several_columns(columns, times):
    table = as_table(pd.DataFrame(columns).assign(a=1.5))
    assert (table.names, list(table.times)) == (["a"], list(times))


@pytest.mark.parametrize(
    ("frequency", "step", "season"),
    [
        ("250ms", "250 milliseconds", None),
        ("10min", "10 minutes", 144),
        ("h", "1 hour", 24),
        ("bh", "1 hour, Mon-Fri 09:00-17:00", 8),
        ("D", "1 day", 7),
        ("B", "1 business day", 5),
        (pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri"), "1 day, Mon Wed Fri", 3),
        ("W", "1 week", 52),
        ("28D", "4 weeks", 13),
        ("30D", "30 days", None),
        *((each, "half a month", 24) for each in ("SMS", "SME")),
        *((each, "1 month", 12) for each in ("MS", "ME", "BMS", "BME", "WOM-3FRI", pd.DateOffset(months=1))),
        *((each, "1 quarter", 4) for each in ("QS-FEB", "QE")),
        *((each, "1 year", None) for each in ("YS", "YE")),
    ],
    ids=str,
)
def test_a_calendar_is_filled_in_and_continued(frequency, step, season):
    times = pd.date_range("2024-01-15", periods=220, freq=frequency, tz="Europe/Paris")
    table = table_of(times[:120].delete([7, 8, 50, 118]))
    assert (table.step, table.season) == (step, season)
    assert np.flatnonzero(np.isnan(table.values)).tolist() == [7, 8, 50, 118]
    assert list(table.times) + list(table.future("a", 100)) == list(times)
    assert str(table.notes[-1]).startswith("Inserted 4 rows")
    short = table_of(times[114:120], step=table.options.step)
    assert list(short.future("a", 1)) == [times[120]]


@pytest.mark.parametrize("zone", ["Europe/Paris", "America/New_York"])
@pytest.mark.parametrize("frequency", ["h", "D"])
def test_offsets_in_the_text_follow_daylight_saving(zone, frequency):
    times = pd.date_range("2024-03-09", "2024-11-05", freq=frequency, tz=zone)
    cut = 24 * (24 if frequency == "h" else 1)
    table = table_of(times[:cut].astype(str))
    assert table.values[:, 0].tolist() == list(range(cut))
    assert list(table.future("a", len(times) - cut).astype(str)[::7]) == list(times[cut:].astype(str)[::7])


def test_fractions_of_a_second_are_kept():
    times = pd.date_range("2024-01-01 23:59:59.000001", periods=9, freq="250ms", tz="UTC")
    assert list(table_of(times.strftime("%FT%T.%fZ")).times) == list(times)


@pytest.mark.parametrize(
    "cell", ["2023-02-29 10:00", "2024-01-13 25:00", "2024-01-13 10:60", "2024-01-13 13:00 PM"]
)
def test_a_time_that_does_not_exist_is_refused(cell):
    with pytest.raises(ValueError, match=f"'{cell}' in row 31"):
        table_of([*HOURS.strftime("%F %R"), cell])


def test_local_times_skip_an_hour_and_repeat_one():
    times = pd.date_range("2024-03-30", "2024-10-29", freq="h", tz="Europe/Paris")
    naive = times.tz_localize(None)
    table = table_of(naive)
    series = table.series("a")
    assert np.isnan(series["2024-03-31 02:00"])
    assert series["2024-10-27 02:00"] == np.flatnonzero(naive == "2024-10-27 02:00").mean()
    assert table.future("a", 1)[0] == pd.Timestamp("2024-10-29 01:00")
    assert table_of(naive, timezone="Europe/Paris").values[:, 0].tolist() == list(range(len(times)))
    assert table_of(naive[::-1], timezone="Europe/Paris").values[::-1, 0].tolist() == list(range(len(times)))
    assert list(table_of(naive[:24], timezone="Europe/Paris").future("a", 9)) == list(times[24:33])
    with pytest.raises(ValueError, match="does not exist in America/New_York"):
        table_of(pd.date_range("2024-03-10", periods=9, freq="h"), timezone="America/New_York")


def test_opening_hours_are_kept_and_a_short_file_inherits_them():
    times = opening_hours(42)
    table = table_of(times[:180])
    assert (table.step, table.season) == ("1 hour, Mon-Fri 09:00-17:00 Sat 09:00-12:00", 43)
    assert (len(table.values), table.notes) == (180, ())
    assert list(table.future("a", 60)) == list(times[180:240])
    assert list(table_of(times[:5], step=table.options.step).future("a", 200)) == list(times[5:205])


def test_rows_missing_by_chance_are_not_taken_for_closing_times():
    times = pd.date_range("2024-01-01", periods=24 * 28, freq="h")
    table = table_of(times[np.random.default_rng(0).random(len(times)) < 0.6])
    assert table.step == "1 hour"


def test_a_jittered_clock_is_put_on_its_grid():
    times = pd.date_range("2024-01-01", periods=210, freq="5min")
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-40, 40, 200), unit="s")
    table = table_of((times[:200] + jitter).delete(50))
    assert list(table.times) + list(table.future("a", 10)) == list(times)
    assert np.flatnonzero(np.isnan(table.values)).tolist() == [50]


def test_a_drifting_clock_goes_on_from_its_last_time():
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        np.random.default_rng(0).uniform(60, 62, 300).cumsum(), "s"
    )
    table = table_of(times.round("s").delete(50))
    assert (len(table.values), np.flatnonzero(np.isnan(table.values)).tolist()) == (300, [50])
    assert table.future("a", 1)[0] == times.round("s")[-1] + pd.Timedelta("1min")


def test_stray_times_are_left_out():
    table = table_of(HOURS.append(pd.DatetimeIndex(["1970-01-01", "2204-01-13", "2024-01-13 03:17"])))
    assert (list(table.times), table.values[:, 0].tolist()) == (list(HOURS), list(range(30)))
    assert "Left out 2 rows (first 1970-01-01) far from all other times." in map(str, table.notes)
    assert "Left out 1 row (at 2024-01-13 03:17:00) between two steps." in map(str, table.notes)


def test_a_long_pause_is_not_filled():
    table = table_of(HOURS.append(HOURS + pd.Timedelta(days=900)))
    assert (len(table.values), table.step) == (60, "1 hour")
    assert table.future("a", 1)[0] == HOURS[-1] + pd.Timedelta(days=900, hours=1)


def test_irregular_times_are_steps_unless_they_are_averaged():
    seconds = np.random.default_rng(0).exponential(600, 300).cumsum().round()
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s")
    table = table_of(times)
    assert (list(table.times), table.season, table.options.step) == (list(times), None, None)
    assert "keep to no step" in str(table.notes[0])
    assert (table.future("a", 1)[0] - times[-1]).total_seconds() == pytest.approx(
        np.diff(seconds).mean(), rel=0.05
    )
    hourly, expected = (
        table_of(times, step="1h", aggregate="mean").series("a"),
        pd.Series(range(300), times).resample("h").mean(),
    )
    assert list(hourly.index) == list(expected.index)
    np.testing.assert_allclose(hourly, expected)


@pytest.mark.parametrize(
    ("times", "rows", "future"),
    [([1990, 1995, 2005], 4, [2010, 2015]), (np.arange(30) / 10, 30, [3, 3.1]), ([3, 2, 1], 3, [4, 5])],
)
def test_numbered_times_are_continued(times, rows, future):
    table = table_of(times, "t")
    assert (len(table.values), list(table.future("a", 2))) == (rows, future)


def test_a_short_file_is_read_as_the_long_one_was():
    days = pd.date_range("2024-01-01", "2024-02-10")
    saved = table_of(days.strftime("%d/%m/%Y")).options
    with pytest.raises(ValueError, match=r"'01/02/2024' may be 2024-02-01 or 2024-01-02.*date_order='dmy'"):
        table_of(days[-10:].strftime("%d/%m/%Y"))
    assert list(table_of(days[-10:].strftime("%d/%m/%Y"), date_order="dmy").times) == list(days[-10:])
    for form in ("%d/%m/%Y", "%m/%d/%Y", "%Y-%m-%d"):
        assert list(table_of(days[-10:].strftime(form), **vars(saved)).times) == list(days[-10:])
    with pytest.raises(ValueError, match="the step is 1 day, but the rows are 7 or more"):
        table_of(days[::7], **vars(saved))


def test_repeats_are_averaged_if_few_and_kept_for_a_benchmark():
    times = HOURS.insert(5, HOURS[5]).delete(9)
    assert table_of(times, aggregate="mean").values[4:7, 0].tolist() == [4, 5.5, 7]
    table = as_table(pd.DataFrame({"a": [-9999, *range(29)]}, times), as_benchmark=True)
    assert (list(table.times), table.values[0, 0], table.step) == (list(times), -9999, "1 hour")
    with pytest.raises(ValueError, match=r"30 rows .* repeat a time.*id=.*aggregate="):
        table_of(HOURS.repeat(2))
    assert table_of(HOURS.repeat(2), aggregate="mean").values[:2, 0].tolist() == [0.5, 2.5]


@pytest.mark.parametrize(
    "options", [{"step": "soon"}, {"step": "0h"}, {"timezone": "Paris"}, {"time": "day"}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=repr(*options.values())):
        table_of(HOURS, **options)


def test_rows_after_a_pause_are_kept_and_a_mistyped_year_is_not():
    times = pd.date_range("2024-01-01", periods=400, freq="h")
    table = table_of(times[:40].append(times[200:203]))
    assert (table.step, list(table.future("a", 197))) == ("1 hour", list(times[203:]))
    table = table_of(DAYS.delete(9).insert(9, DAYS[9] + pd.DateOffset(years=1)))
    assert list(table.times) == list(DAYS)


def test_a_short_file_inherits_the_zone_that_offsets_showed():
    times = pd.date_range("2024-03-01", "2024-10-30", tz="Europe/Paris")
    saved = table_of(times[:-5].astype(str)).options
    assert list(table_of(times[-15:-5].astype(str), **vars(saved)).future("a", 5)) == list(times[-5:])


def test_the_first_of_two_columns_of_dates_is_the_time():
    frame = pd.DataFrame({"sold": DAYS.where(DAYS[5] != DAYS), "sent": DAYS.shift(3)}).astype("string")
    assert list(as_table(frame.assign(a=1.5)).times) == list(DAYS)


def test_dates_that_a_spreadsheet_swapped_in_part_are_refused():
    with pytest.raises(ValueError, match="swapped in some, such as '01/02/2024'"):
        table_of([day.strftime("%m/%d/%Y" if day.day <= 12 else "%d/%m/%Y") for day in DAYS])
