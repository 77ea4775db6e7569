import calendar
import warnings

import numpy as np
import pandas as pd
import pytest

from dpr import read_table
from dpr.tables.notes import TableWarning
from dpr.tables.read_options import ReadOptions
from dpr.tables.table import as_table

DAYS = pd.date_range("2024-01-01", periods=40, name="date")
WIDE = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (40, 2)), DAYS, ["a", "b"])
LONG = WIDE.reset_index().melt("date", var_name="shop", value_name="y")


def assert_same(table, other):
    assert (table.names, table.step, table.season) == (other.names, other.step, other.season)
    np.testing.assert_array_equal(table.values, other.values)
    for name in (table.names[0], table.names[-1]):
        assert table.series(name).index.equals(other.series(name).index)
        assert table.future(name, 3).equals(other.future(name, 3))


@pytest.mark.parametrize(
    "frame",
    [
        WIDE.reset_index(),
        WIDE.to_period(),
        WIDE.set_axis(DAYS.astype(str)),
        WIDE[::-1],
        WIDE.sample(frac=1, random_state=0),
        WIDE.astype("Float64"),
        WIDE.astype(object),
        WIDE.assign(city="Oslo", wait=pd.Timedelta(hours=1), phase=1j, end=DAYS, nothing=np.nan),
        WIDE.T,
        LONG,
        LONG.sort_values(["date", "shop"]).assign(note="ok"),
        LONG.set_index(["shop", "date"]),
        LONG.astype({"shop": "category"}),
        pd.concat([WIDE, WIDE]),
    ],
)
def test_every_form_of_a_frame_gives_the_same_table(frame):
    before = frame.copy()
    table = as_table(frame)
    assert (table.names, list(table.times), table.step) == (["a", "b"], list(DAYS), "1 day")
    np.testing.assert_array_equal(table.values, WIDE)
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("data", [WIDE.assign(c=[1] * 39 + ["oops"]), LONG, as_table(LONG)])
def test_names_select_and_order_channels(data):
    np.testing.assert_array_equal(as_table(data, ["b", "a"]).values, WIDE[["b", "a"]])
    assert as_table(data, ["z", "a"]).names == ["a"]


def test_a_frame_that_cannot_be_used_is_refused_with_the_cause():
    for frame, cause in [
        (WIDE[:0], "no rows"),
        (WIDE.assign(a="Oslo")["a"], "'a' holds text, such as 'Oslo'"),
        (WIDE.set_axis(DAYS.where(DAYS.day < 9)), "no time in 24 rows"),
    ]:
        with pytest.raises(ValueError, match=cause):
            as_table(frame)
    with pytest.raises(TypeError, match="ndarray, but should be a pandas DataFrame"):
        as_table(np.zeros((9, 2)))


def test_sentinels_are_cleared_or_asked_about():
    def with_three(value, **options):
        return as_table(WIDE.assign(a=[value] * 3 + list(WIDE["a"][3:])), options=ReadOptions(**options))

    for nines in (-9999, -99.9, 99999):
        table = with_three(nines)
        assert (np.isnan(table.values).sum(), table.options.missing) == (3, (str(nines),))
        assert with_three(nines, missing=()).values[0, 0] == nines
    for other in (-200, -1):
        with pytest.raises(
            ValueError, match=rf"'a' holds {other} in 3 rows.*missing='{other}'.*missing=\[\]"
        ):
            with_three(other)
        assert np.isnan(with_three(other, missing=other).values).sum() == 3
    real = {"sign": [-1, 1] * 20, "frost": [-1, -1, *range(-1, 37)], "loss": np.arange(40) * 100 - 999}
    assert not np.isnan(as_table(pd.DataFrame(real)).values).any()


def test_a_wide_forecast_keeps_labels_and_its_extras_clash_with_none():
    table = as_table(WIDE.set_axis([0, "0-lo"], axis="columns"))
    frame = table.forecast_frame(np.array([[1.0, 2.0]]), {"lo": np.array([[3.0, 4.0]])})
    assert frame.to_dict("index") == {pd.Timestamp("2024-02-10"): {0: 1, "0-lo_": 3, "0-lo": 2, "0-lo-lo": 4}}
    assert frame.index.name == "date"


def test_long_series_go_on_from_their_own_ends():
    table = as_table(LONG[5:-10], ["b", "a"])
    assert (table.times, table.values.shape) == (None, (35, 2))
    np.testing.assert_array_equal(table.values[:, 0], [np.nan] * 5 + list(WIDE["b"][:30]))
    assert table.series("b").to_dict() == WIDE["b"][:30].to_dict()
    frame = table.forecast_frame(np.array([[1.0, 2.0]]), {"lo": np.array([[3.0, 4.0]])})
    assert frame.to_csv().split() == ["date,shop,y,y-lo", "2024-02-10,a,2.0,4.0", "2024-01-31,b,1.0,3.0"]


def test_several_columns_name_a_series_and_several_hold_values():
    keys = pd.MultiIndex.from_product([[1, 2], [7, 8], DAYS], names=["site", "kind", "date"])
    frame = pd.DataFrame({"sold": np.arange(160), "promo": np.arange(160) % 3 // 2}, keys).reset_index()
    table = as_table(frame)
    assert table.names[:3] == ["1/7/sold", "1/7/promo", "1/8/sold"]
    assert table.series("2/7/sold").tolist() == list(range(80, 120))
    pd.testing.assert_frame_equal(
        table.forecast_frame(table.values).reset_index(drop=True),
        frame.drop(columns="date"),
        check_dtype=False,
    )


def test_series_that_share_no_times_are_not_mixed():
    offset = LONG.assign(date=LONG["date"] + pd.to_timedelta(np.repeat([0, 7], 40), "h"))
    arrow = offset.convert_dtypes(dtype_backend="pyarrow")
    for frame in (offset, arrow, offset.sort_values("date").rename(columns={"shop": "sensor"})):
        np.testing.assert_array_equal(as_table(frame).values, WIDE)


def test_series_with_different_steps_go_on_by_their_own_or_are_refused():
    hours = pd.date_range("2024-01-01", periods=400, freq="h")
    mixed = pd.concat([pd.DataFrame({"date": hours, "shop": "a", "y": 1.5}), LONG[40:]])
    with pytest.raises(
        ValueError, match=r"the step is 1 hour, but the rows of the series 'b' are 24 .*step='rows'"
    ):
        as_table(mixed)
    table = as_table(mixed, options=ReadOptions(step="rows"))
    assert [str(table.future(name, 1)[0]) for name in "ab"] == ["2024-01-17 16:00:00", "2024-02-10 00:00:00"]


def test_months_across_the_header_are_one_series():
    frame = pd.DataFrame(np.arange(24.0).reshape(2, 12), [2022, 2023], calendar.month_abbr[1:])
    table = as_table(frame.where(frame < 20).rename_axis("Year"))
    assert table.values[:, 0].tolist() == list(range(20))
    assert table.future("value", 1)[0] == pd.Timestamp("2023-09-01")


def test_ids_stay_as_they_are_written(read):
    for ids in (["NA", "EU"], ["007", "7"], ["1", "2"], ["true", "false"], [str(10**17), str(10**17 + 1)]):
        assert read(LONG.assign(shop=np.repeat(ids, 40)).to_csv(index=False) + ",,\n").names == ids


@pytest.mark.parametrize("typed", ["SÜD", "Süd."])
def test_an_id_that_is_typed_unevenly_is_not_taken_for_another_series(typed):
    frame = LONG.assign(shop=["Nord"] * 40 + ["Süd"] * 39 + [typed])
    with pytest.raises(ValueError, match=f"'Süd', '{typed}' are named nearly alike.*id=.'shop'"):
        as_table(frame)
    assert as_table(frame, options=ReadOptions(id="shop")).names == ["Nord", "Süd", typed]
    assert as_table(LONG.assign(shop=np.repeat(["Süd", typed], 40))).names == ["Süd", typed]


def test_a_run_on_a_long_table_takes_other_forms_later():
    saved = as_table(LONG).options
    for later in (LONG[:40], LONG.assign(price=2.5), WIDE):
        np.testing.assert_array_equal(as_table(later, ["a"], options=saved).values, WIDE[["a"]])


@pytest.mark.parametrize(
    ("file", "options", "shape", "step", "first", "following", "missing"),
    [
        ("COVID19.csv", {}, (1143, 8), "1 day", "2020-01-22", "2023-03-10", 0),
        ("exchange_rate.csv", {}, (7588, 8), "1 day", "1990-01-01", "2010-10-11", 0),
        ("national_illness.csv", {}, (966, 7), "1 week", "2002-01-01", "2020-07-07", 0),
        ("weather.csv.gz", {}, (52704, 21), "10 minutes", "2020-01-01 00:10", "2021-01-01 00:10", 270),
        ("VIX.csv", {}, (9538, 1), "1 business day", "1990-01-02", "2026-07-24", 9538 - 9235),
        ("many_channel/los_speed_2016x207.csv", {}, (2016, 207), None, 0, 2016, 0),
        ("many_channel/traffic_17544x20.txt.gz", {}, (17544, 20), None, 0, 17544, 0),
        (
            "wild/AirQualityUCI.csv",
            {"missing": -200},
            (9357, 13),
            "1 hour",
            "2004-03-10 18",
            "2005-04-04 15",
            16701,
        ),
        (
            "wild/jena_mpi_roof_head.csv",
            {},
            (4000, 21),
            "10 minutes",
            "2021-07-01 00:10",
            "2021-07-28 18:50",
            4,
        ),
        ("wild/fred_VIXCLS.csv", {}, (9450, 1), "1 business day", "1990-01-02", "2026-03-24", 301),
        ("wild/airline-passengers.csv", {}, (144, 1), "1 month", "1949-01", "1961-01", 0),
        ("wild/nixtla_electricity_short_long.csv", {}, (1680, 4), "1 hour", "2016-10-22", "2016-12-31", 0),
        (
            "wild/silso_SN_m_tot_V2.0.csv",
            {"time": [1, 2], "columns": 4},
            (3323, 1),
            "1 month",
            "1749-01",
            "2025-12",
            0,
        ),
    ],
)
def test_published_files_are_read(public_data, file, options, shape, step, first, following, missing):
    table = as_table(public_data / file, options=ReadOptions(**options))
    name = table.names[0]
    assert (table.values.shape, table.step, np.isnan(table.values).sum()) == (shape, step, missing)
    ends = [table.series(name).index[0], table.future(name, 1)[0]]
    assert ends == [pd.Timestamp(end) if step else end for end in (first, following)]
    if file.startswith("wild"):
        with warnings.catch_warnings(action="ignore", category=TableWarning):
            assert_same(table, as_table(read_table(public_data / file, **options)))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("AirQualityUCI.csv", "holds -200.*missing='-200'"),
        ("silso_SN_m_tot_V2.0.csv", "time=.'1', '2'.*columns="),
    ],
)
def test_published_files_ask_for_what_their_bytes_do_not_say(public_data, file, cause):
    with pytest.raises(ValueError, match=cause):
        as_table(public_data / "wild" / file)


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (WIDE.reset_index(drop=True), {}),
        (WIDE.drop(DAYS[5]).reset_index(), {"step": "rows"}),
        (WIDE.assign(a=-9999).reset_index(), {"missing": ()}),
        (WIDE.assign(lap=np.arange(40) * 2).reset_index(drop=True), {"time": "lap"}),
        (LONG.drop(columns="date"), {"id": "shop"}),
        (LONG.assign(date=pd.date_range("2024-01-01", periods=80)), {"id": "shop"}),
    ],
)
def test_read_table_gives_a_frame_that_reads_as_the_file_does(write, frame, options):
    path = write(frame.to_csv(index=False))
    assert_same(as_table(path, options=ReadOptions(**options)), as_table(read_table(path, **options)))


@pytest.mark.parametrize("later", [-9999, -20_000, -9998, -5, 9999, 1e6])
@pytest.mark.parametrize("order", [1, -1])
def test_the_test_rows_do_not_change_how_earlier_ones_are_read(later, order):
    frame = WIDE.copy()
    frame.iloc[[5, 30], 0], frame.iloc[7, 1] = [-9999, -999], 9999
    expected = frame.mask(frame.abs() > 99)[:32]
    frame[32:] = later + np.arange(8)[:, None] / 8 * np.ones(2)
    np.testing.assert_array_equal(as_table(frame[::order]).values[:32], expected)


def test_a_sentinel_is_cleared_in_the_last_rows_and_before_rows_are_averaged():
    frame = pd.concat([WIDE, WIDE[-1:].assign(a=-9999)])
    np.testing.assert_array_equal(as_table(frame).values, WIDE)


def test_a_real_value_is_no_sentinel():
    real = {
        "near": [9999, 9999, *range(9900, 9938)],
        "signal": [-99, *(-62 + np.arange(39) % 17)],
        "grown": [*range(30), *np.linspace(30, 9999, 10)],
        "count": [999, 999, *range(38)],
    }
    np.testing.assert_array_equal(as_table(pd.DataFrame(real)).values, pd.DataFrame(real))
    # What stood in for one column's values is real in another, in a later file too.
    table = as_table(WIDE.assign(a=[9999, *WIDE["a"][1:]], b=2000 * WIDE["b"]))
    assert np.isnan(table.values[0, 0])
    assert as_table(WIDE[:9].assign(b=9999), table.names, options=table.options).values[0, 1] == 9999


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, 20_000 + WIDE["a"].cumsum()) for name in ("Index", "sales to date")),
        *((name, WIDE["a"]) for name in ("TS", "epoch_loss", "time_spent")),
    ],
)
def test_a_channel_is_not_taken_for_the_time(name, values):
    frame = pd.DataFrame({name: values, "b": WIDE["b"]}).reset_index(drop=True)
    table = as_table(frame)
    assert (table.names, table.times) == ([name, "b"], None)
    np.testing.assert_array_equal(table.values, frame)
    table = as_table(LONG.assign(**{name: np.arange(80) % 7}))
    assert (table.names[:2], list(table.times)) == (["a/y", f"a/{name}"], list(DAYS))


@pytest.mark.parametrize("index", [DAYS, pd.RangeIndex(40)])
def test_a_plain_frame_comes_through_untouched(index):
    frame = WIDE.assign(year=2024, hour=np.arange(40) % 5).set_axis(index)
    table = as_table(frame)
    assert (table.names, table.notes, list(table.series("a").index)) == (list(frame), (), list(index))
    np.testing.assert_array_equal(table.values, frame)
    frame = WIDE.assign(a=[-9999, *WIDE["a"][1:]]).set_axis(index).copy()
    as_table(frame)
    assert frame.iloc[0, 0] == -9999


def test_labels_of_batches_and_lists_are_left_out():
    table = as_table(WIDE.assign(batch_id=np.repeat(["x", "y"], 20), tags=[["x"]] * 40))
    np.testing.assert_array_equal(table.values, WIDE)
