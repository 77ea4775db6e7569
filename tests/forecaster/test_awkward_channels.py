"""Channels with gaps, constants, a floor at zero or a shift of level."""

import re

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from dpr import Forecaster
from dpr.training.scoring import score
from tests.forecaster.quick import LINEAR, fit


def test_missing_values_count_in_no_score(waves):
    missing = np.random.default_rng(0).random((400, 2)) < 0.2
    missing[359:, 0] &= ~missing[
        359:, 1
    ]  # a table that ended in an empty row would be forecast from before it
    frame = waves.set_index("date").mask(missing)
    forecaster = fit(frame, **LINEAR, epochs=15, learning_rate=1e-2)
    with pytest.warns(UserWarning, match="missing values in the last 24 rows"):
        forecasts = [forecaster.predict(frame[:row]).to_numpy() for row in range(360, 395)]
    targets = [frame[row : row + 6] for row in range(360, 395)]
    errors = (np.array(forecasts) - targets) / frame[:280].std(ddof=0).to_numpy()
    mae = np.nanmean(np.abs(errors))
    assert mae < 0.2
    windows = forecaster.prepare(frame).test.within(slice(40, 104))
    assert score(forecaster.network, windows, 8)["mae"] == pytest.approx(mae, rel=1e-4)
    assert f"Missing values: {frame.isna().sum().sum()} " in forecaster.summary()


def test_late_and_empty_channels_are_handled_and_reported(waves):
    truth = waves.set_index("date")[["load"]]
    frame = truth.assign(**{f"from {row}": truth["load"].iloc[row:] for row in (100, 275, 350)})
    with pytest.warns(UserWarning, match="left out.*'from 350'"):
        forecaster = fit(frame[:-6], **LINEAR, epochs=15, learning_rate=1e-2)
    forecast = forecaster.predict(frame[:-6])
    assert list(forecast) == ["load", "from 100", "from 275"]
    assert np.abs(forecast.to_numpy() - truth[-6:].to_numpy()).max() < 10
    for remark in ("Left out.*'from 350'", "validation rows too: 'from 275'", "Late.*'from 100', 'from 275'"):
        assert re.search(remark, forecaster.summary())


def test_a_forecast_from_stale_rows_says_so(fitted, waves):
    frame = waves.copy()
    frame.loc[370:, "load"] = np.nan
    with pytest.warns(UserWarning, match="no value in the last 24 rows.*'load'"):
        assert np.allclose(fitted.predict(frame)["load"], waves["load"][369], atol=0.5)


@pytest.mark.parametrize(("rows", "part"), [(slice(280, 319), "validation"), (slice(320, 399), "test")])
def test_a_part_with_no_values_is_refused(waves, rows, part):
    frame = waves.copy()
    frame.loc[rows, ["load", "price"]] = np.nan
    with pytest.raises(ValueError, match=f"{part} rows hold no value"):
        fit(frame, protocol="tslib")


@pytest.mark.parametrize("options", [{}, LINEAR], ids=["dprnet", "dlinear"])
def test_constant_tiny_huge_and_offset_channels_are_forecast_well(options):
    wave = np.sin(2 * np.pi * np.arange(206) / 12)
    moving = {"tiny": 1e-9 * wave, "huge": 1e12 * wave, "offset": 1e12 + wave}
    moving["wakes"] = 1e-9 * wave * (np.arange(206) >= 140)  # constant in the training rows alone
    frame = pd.DataFrame(moving | {"zero": 0.0, "small": 1e-9, "large": 1e12 + 0.1})
    forecaster = fit(frame[:-6], **options, epochs=20, learning_rate=1e-2)
    errors = (forecaster.predict(frame[:-6]) - frame[-6:].to_numpy()).abs().max()
    assert (errors <= [2e-10, 2e11, 0.2, 2e-10, 0, 0, 0]).all(), errors


def test_a_table_of_constants_is_no_error():
    frame = pd.DataFrame({"a": np.full(100, 5.0)})
    forecaster = fit(frame, **LINEAR)
    assert (forecaster.predict(frame) == 5).all(axis=None)
    assert "ties with the best baseline" in forecaster.summary()


def test_a_constant_that_has_since_changed_is_held_and_gets_an_interval(waves):
    frame = waves.assign(fixed=3.0, raised=np.where(waves.index < 390, 5.0, 7.5))
    forecast = fit(frame, **LINEAR).predict(frame, level=50).iloc[-1]
    assert list(forecast[["fixed", "fixed-lo-50", "fixed-hi-50", "raised"]]) == [3, 3, 3, 7.5]
    assert forecast["raised-lo-50"] < 7.5 < forecast["raised-hi-50"]


def test_a_forecast_reads_back_as_far_as_its_gaps_reach(fitted, waves):
    frame = waves.set_index("date")
    frame.iloc[150:390, 0] = np.nan
    with pytest.warns(UserWarning, match="which were filled: 'load'"):
        forecast = fitted.predict(frame)
    assert_frame_equal(forecast, fitted.predict(frame.interpolate()), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:the validation rows are too few")
def test_what_is_never_negative_is_never_forecast_below_zero():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"counts": rng.poisson(0.5, 200), "sizes": rng.exponential(size=200)})
    frame["signed"] = frame["sizes"].mask(frame.index == 3, -0.01)
    forecaster = fit(frame, **LINEAR)
    lowest = forecaster.predict(frame, level=95).min()
    assert lowest["counts-lo-95"] == lowest["sizes-lo-95"] == 0 > lowest["signed-lo-95"]
    forecaster.network.head.bias.data -= 5
    assert (forecaster.predict(frame, level=95).filter(like="counts") >= 0).all(axis=None)


def test_a_falling_balance_is_forecast_through_zero():
    frame = pd.DataFrame({"balance": 2.5 * np.arange(200, 0, -1)})
    forecast = fit(frame, epochs=20, learning_rate=1e-2).predict(frame)
    assert forecast["balance"].iloc[-1] == pytest.approx(-12.5, abs=5)


def test_a_shift_of_level_in_the_last_rows_is_named(fitted, waves):
    rows, calm = waves.index, waves["price"]
    changes = {"step": rows >= 390, "spike": rows == 399, "ramp": np.maximum(rows - 376, 0) / 12}
    frame = pd.DataFrame({name: calm + 20 * change for name, change in changes.items()})
    frame["switch"] = rows // 12 % 2 + 0.01 * calm  # steps of its usual size
    forecaster = fit(frame, **LINEAR)
    assert forecaster.metrics["level_shifts"] == ["step"]
    assert re.search("level shifted in the last 24 rows.*'step'", forecaster.summary())
    with pytest.warns(UserWarning, match="level shifted.*: 'step'$"):
        forecaster.predict(frame)
    assert "shifted" not in fitted.summary()


@pytest.mark.filterwarnings("ignore:columns that end before")
@pytest.mark.parametrize("rows", [slice(0, 150), slice(0, 270), slice(290, 400)], ids=str)
def test_a_series_that_ends_early_or_starts_late_fits_beside_a_constant(waves, rows):
    frame = waves.assign(load=waves["load"][rows], price=0.0)
    forecaster = fit(frame, model="auto", lookback=None)
    assert forecaster.metrics["validation"]["windows"] > 0
    assert forecaster.predict(frame)["load"].dropna().between(900, 1100).sum() == 6


@pytest.fixture(scope="module")
def smoothing(waves):
    return Forecaster(3, model="ets").fit(waves, progress=False)


def test_new_rows_without_their_history_are_refused(smoothing, waves):
    with pytest.raises(ValueError, match=r"under 4 values.*give the earlier rows"):
        smoothing.predict(waves[-3:])
    assert smoothing.predict(waves[-4:]).notna().all(axis=None)


def test_a_series_that_has_ended_is_named_and_is_not_called_late(waves):
    long = waves.melt("date", var_name="id")[:-300]
    forecaster = Forecaster(3, model="ets").fit(long, progress=False)
    assert "Late to start" not in forecaster.summary()
    with pytest.warns(UserWarning, match="forecast starts in the past: 'price'$"):
        forecaster.predict(long)


def test_a_plan_in_future_rows_is_named_as_ignored(smoothing, waves):
    with pytest.warns(UserWarning, match="a plan in the later rows of 'price' would be ignored"):
        smoothing.predict(waves.assign(load=waves["load"][:-3]))


@pytest.mark.parametrize(
    ("columns", "ending"),
    [
        (["load"], "in the past: 'north'$"),
        (["load", "EUR/kWh"], "in the past: 'north/load'.* later rows of 'north/EUR/kWh' would be ignored$"),
    ],
    ids=["one column", "two columns"],
)
def test_another_id_is_no_plan(waves, columns, ending):
    north = waves.assign(id="north", load=waves["load"][:-3])
    long = pd.concat([north, waves.assign(id="south")]).rename(columns={"price": "EUR/kWh"})
    long = long[["date", "id", *columns]]
    with pytest.warns(UserWarning, match=ending):
        Forecaster(3, model="ets").fit(long, progress=False).predict(long)
