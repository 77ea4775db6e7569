"""Series that planners meet every day, under the default mixture."""

import numpy as np
import pandas as pd
import pytest

from dpr import Forecaster
from tests.forecaster.quick import fit

pytestmark = pytest.mark.filterwarnings("error", "ignore:the validation rows are too few")


def auto(frame, horizon):
    return fit(frame, model="auto", lookback=None, horizon=horizon)


@pytest.fixture(scope="module")
def sales():
    rng, week = np.random.default_rng(1), np.arange(150)
    means = {f"item {n}": 80 + 15 * np.cos(2 * np.pi * week / 52 + n) for n in range(5)}
    means |= {
        "dead": 100 * (week < 120),
        "launched": 100 * (week >= 144),
        "Christmas": 200 * (week % 52 >= 46),
    }
    times = pd.date_range("2021-01-03", periods=150, freq="W")
    return pd.DataFrame({name: rng.poisson(mean) for name, mean in means.items()}, times)


@pytest.fixture(scope="module")
def shop(sales):
    return auto(sales, 8)


def test_an_item_that_has_died_or_has_just_been_launched_stays_so(shop, sales):
    forecast = shop.predict(sales)
    np.testing.assert_allclose(forecast["dead"], 0, atol=2)
    np.testing.assert_allclose(forecast["launched"], 100, atol=15)


def test_an_item_that_dies_after_the_fit_is_forecast_near_zero(shop, sales):
    later = sales.assign(**{"item 0": sales["item 0"].where(np.arange(150) < 120, 0)})
    assert shop.predict(later)["item 0"].mean() < 8


def test_a_christmas_item_returns_in_its_third_season(shop, sales):
    middle, low, high = shop.predict(sales, level=80).filter(like="Christmas").to_numpy().T
    assert [middle[:6].mean(), middle[6:].mean()] == pytest.approx([200, 0], rel=0.12, abs=2)
    assert (low[:6] < 200).all()
    assert (high[:6] > 200).all()


@pytest.mark.parametrize("age", range(2, 9))
def test_a_first_shipment_is_not_taken_for_the_rate_of_sale(shop, sales, age):
    new = pd.Series([500, 41, 39, 43, 38, 40, 42, 40][:age], sales.index[-age:])
    with pytest.warns(UserWarning, match="not fitted on"):
        np.testing.assert_allclose(shop.predict(sales.assign(new=new))["new"], 40, atol=4)


def test_lumpy_orders_stay_within_their_range():
    rng = np.random.default_rng(0)
    orders = np.where(rng.random((48, 100)) < 0.25, rng.integers(50, 576, (48, 100)), 1)
    frame = pd.DataFrame(orders, pd.date_range("2019", periods=48, freq="MS"))
    assert (auto(frame, 12).predict(frame).max() <= frame.max()).all()


def test_an_intermittent_series_has_a_long_upper_tail_and_a_shop_that_closes_has_none():
    rng, times = np.random.default_rng(0), pd.date_range("2024", periods=140)
    spares = 50 + np.tile([0, 0, 9, 0, 0, 0, 5, 0, 0, 0], 14)
    frame = pd.DataFrame({"spares": spares, "shop": rng.poisson(100 * (times.day_of_week < 5))}, times)
    middle, low, high = auto(frame, 5).predict(frame, level=80).mean().to_numpy().reshape(2, 3).T
    assert (high - middle)[0] > 1.5 * (middle - low)[0]
    assert (high - middle)[1] == pytest.approx((middle - low)[1], rel=1e-3)


def test_intervals_are_wide_at_the_peak_and_narrow_in_the_trough():
    factors = 1 + 0.7 * np.cos(2 * np.pi * np.arange(132)[:, None] / 12)
    values = 100 * factors * np.random.default_rng(0).normal(1, 0.1, (132, 60))
    frame = pd.DataFrame(values[:120], pd.date_range("2010", periods=120, freq="MS"))
    forecast = auto(frame, 12).predict(frame, level=80).to_numpy()
    held = (forecast[:, 1::3] <= values[120:]) & (values[120:] <= forecast[:, 2::3])
    assert 0.7 < held[[0, 1, 11]].mean() < 0.92
    assert 0.7 < held[[5, 6, 7]].mean() < 0.95


def office_load(times):
    return np.where((times.hour >= 7) & (times.hour < 19) & (times.day_of_week < 5), 200.0, 100.0)


def load_until(end, weeks=8, zone="Europe/Berlin", frequency="h"):
    end = pd.Timestamp(end, tz=zone)
    times = pd.date_range(end - pd.Timedelta(weeks=weeks), end, freq=frequency)
    noise = np.random.default_rng(0).normal(size=len(times))
    return pd.DataFrame({"load": office_load(times) + noise}, times)


@pytest.fixture(scope="module")
def office():
    """Its test rows hold the change to summer time, on 31 March."""
    return auto(load_until("2024-04-06"), 48)


def test_the_same_hour_last_week_is_a_member_and_a_baseline(office):
    weekly = office.metrics["baselines"]["weekly_naive"]
    assert weekly["mae"] < office.metrics["baselines"]["seasonal_naive"]["mae"] / 5
    assert office.metrics["test"]["mae"] < 1.5 * weekly["mae"]
    assert office.summary().count("seasonal naive (168)") >= 2


def test_a_week_counts_only_the_hours_that_have_rows():
    frame = load_until("2024-02-29", zone=None).between_time("05:00", "20:00")
    frame = frame[frame.index.day_of_week < 6]
    forecaster = Forecaster(40, model="weekly_naive").fit(frame, progress=False)
    forecast = forecaster.predict(frame)["load"]
    np.testing.assert_allclose(forecast, frame["load"][forecast.index - pd.Timedelta(weeks=1)], rtol=1e-6)


@pytest.mark.parametrize("end", ["2024-03-30 23:00", "2024-04-01 12:00", "2024-10-26 20:00", "2024-10-29"])
def test_cycles_follow_the_local_clock(office, end):
    forecast = office.predict(load_until(end))
    np.testing.assert_allclose(forecast["load"], office_load(forecast.index), atol=25)


def test_so_do_those_of_a_backtest(office):
    rows = office.backtest(load_until("2024-04-06"))
    assert rows["origin"].min() < pd.Timestamp("2024-03-30", tz="Europe/Berlin")
    assert (rows["forecast"] - rows["actual"]).abs().max() < 50  # an hour late would be 100


@pytest.mark.parametrize("model", ["seasonal_naive", "ets"])
def test_so_do_those_of_a_backtest_of_series_that_cover_different_times(model):
    spans = {"whole": ("2024-04-04", 4), "late": ("2024-04-04", 3), "ended": ("2024-04-02 05:00", 3)}
    parts = [load_until(end, weeks).assign(id=name) for name, (end, weeks) in spans.items()]
    frame = pd.concat(parts).rename_axis("time").reset_index()
    frame["load"] += np.where(frame["time"].dt.hour == 22, 1000, 0)
    rows = Forecaster(24, model=model).fit(frame, progress=False).backtest(frame)
    assert (rows.groupby("series")["origin"].min() < pd.Timestamp("2024-03-31", tz="Europe/Berlin")).all()
    assert ((rows["forecast"] > 700) == (rows["time"].dt.hour == 22)).all()


def test_each_series_of_a_long_table_has_its_own_clock():
    ends = {"before": "2024-03-31 00:00", "after": "2024-04-03 09:00"}
    parts = [load_until(end, 3, frequency="30min").assign(id=name) for name, end in ends.items()]
    frame = pd.concat(parts).rename_axis("time").reset_index()
    with pytest.warns(UserWarning, match="end before the table does"):
        forecast = Forecaster(96, model="weekly_naive").fit(frame, progress=False).predict(frame)
    np.testing.assert_allclose(forecast["load"], office_load(forecast.index), atol=5)


def test_the_seasonal_median_follows_a_load_that_has_risen():
    frame = load_until("2024-02-29", zone=None)
    frame.iloc[-48:] += 20
    forecast = Forecaster(12, model="seasonal_median").fit(frame, progress=False).predict(frame)["load"]
    assert (forecast - office_load(forecast.index)).between(13, 24).all()
