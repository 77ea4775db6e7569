import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.exponential_smoothing.ets import ETSModel
from statsmodels.tsa.forecasting.theta import ThetaModel

from dpr.forecaster.level_shifts import level_shifted
from dpr.forecaster.smoothing import Smoothers, smooth

ROWS = np.arange(120)
NOISE = np.random.default_rng(0).normal(size=(2, 120))
WALK = 50 + 0.3 * ROWS + 0.5 * NOISE[0].cumsum() + NOISE[1]
SEASON = np.sin(2 * np.pi * ROWS / 12)


def forecasts(values, season, horizon=12):
    """ETS's and Theta's, [2, H, C]."""
    values = values.reshape(len(values), -1)
    return Smoothers(values, len(values), season).forecast(np.array([len(values)]), horizon)[0][:, 0]


def test_the_recursion_is_that_of_statsmodels():
    values, (alpha, beta, gamma, phi) = WALK + 5 * SEASON, (0.4, 0.1, 0.2, 0.9)
    start = {"initial_level": 50, "initial_trend": 0.3, "initial_seasonal": np.zeros(12)}
    form = {"trend": "add", "damped_trend": True, "seasonal": "add", "seasonal_periods": 12}
    theirs = ETSModel(values, **form, initialization_method="known", **start).smooth(
        [alpha, beta, gamma, phi]
    )
    *_, errors = zip(*smooth(values, 12, *np.array([alpha, beta, gamma, phi, 50, 0.3])), strict=True)
    np.testing.assert_allclose(errors, theirs.resid, atol=1e-9)


def test_fitted_forecasts_are_near_those_of_statsmodels():
    values = pd.Series(WALK * (1 + 0.2 * SEASON))
    ets = ETSModel(values, "mul", "add", True, "mul", 12).fit(disp=False).forecast(12)
    theta = ThetaModel(values, period=12).fit().forecast(12)
    np.testing.assert_allclose(forecasts(values.to_numpy(), 12)[..., 0], [ets, theta], rtol=0.03)


def test_a_series_is_forecast_alike_alone_and_among_others():
    table = np.stack([WALK + 5 * SEASON, np.where(ROWS < 67, np.nan, WALK), np.full(120, np.nan)], 1)
    together = forecasts(table, 12)
    np.testing.assert_allclose(together[..., :1], forecasts(table[:, 0], 12))
    np.testing.assert_allclose(together[..., 1:2], forecasts(WALK[67:], 12))
    assert np.isnan(together[..., 2]).all()


def test_nothing_after_an_origin_reaches_its_forecast():
    values = (WALK + 5 * SEASON)[:, None]
    changed, origins = np.where(ROWS[:, None] < 100, values, -7), np.array([90, 100])
    one, other = (Smoothers(each, 90, 12).forecast(origins, 6) for each in (values, changed))
    np.testing.assert_equal(one, other)


def test_noise_and_walks_are_seldom_taken_for_a_shift_and_a_step_is():
    noise = np.random.default_rng(0).normal(size=(400, 300))
    assert level_shifted(noise, 40, 7).mean() == 0
    assert level_shifted(noise.cumsum(0), 40, 7).mean() < 0.03
    stepped = noise + 5 * (np.arange(400)[:, None] >= 380)
    assert level_shifted(stepped, 40, 7).mean() > 0.9


@pytest.mark.parametrize(("age", "week"), [(4, 0), (5, 0), (8, 0), (5, 1), (8, 6)])
def test_one_large_shipment_makes_neither_a_trend_nor_a_level(age, week):
    sales = np.array([41.0, 39, 43, 40, 38, 42, 40, 41])[:age]
    sales[week] = 500
    np.testing.assert_allclose(forecasts(sales, 52), 40, atol=3)


def test_lumpy_orders_are_forecast_within_the_range_that_they_have_shown():
    rng = np.random.default_rng(0)
    orders = np.where(rng.random((48, 300)) < 0.25, rng.uniform(50, 575, (48, 300)), 1)
    assert (forecasts(orders, 12) < 1.2 * orders.max(0)).all()


@pytest.mark.parametrize(("multiplies", "ratio"), [(True, 4), (False, 1)])
def test_the_expected_error_follows_the_season_only_where_the_noise_does(multiplies, ratio):
    level = 100 + 60 * np.cos(2 * np.pi * np.arange(240)[:, None] / 12)
    noise = np.random.default_rng(0).normal(0, 0.1, (240, 20)) * (level if multiplies else 100)
    spread = Smoothers(level + noise, 240, 12).forecast(np.array([240]), 12)[1][0].mean(1)
    assert spread[0] / spread[6] == pytest.approx(ratio, rel=0.25)
