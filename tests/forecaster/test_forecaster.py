"""A Forecaster's options, and the forecasts that it gives."""

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from dpr import Forecaster, record_routing
from dpr.tables.notes import TableWarning
from dpr.training import Recipe
from tests.forecaster.quick import LINEAR, QUICK, fit


def test_forecasts_the_next_rows_in_the_datas_units(fitted, waves):
    forecast, actual = fitted.predict(waves[:-6]), waves[-6:].set_index("date")
    assert list(forecast.index) == list(actual.index)
    assert (forecast.index.name, list(forecast.columns)) == ("date", ["load", "price"])
    assert ((forecast - actual).abs().max() < 0.25 * waves[["load", "price"]].std()).all()


def test_with_defaults_the_airline_passengers_beat_seasonal_naive(public_data):
    file = public_data / "wild" / "airline-passengers.csv"
    forecaster, values = (
        Forecaster(12, model="dprnet").fit(file, progress=False),
        pd.read_csv(file)["Passengers"],
    )
    errors = np.array([values.diff(12)[row : row + 12] for row in range(116, 133)]) / values[:100].std(ddof=0)
    assert forecaster.metrics["test"]["windows"] == len(errors)
    assert forecaster.metrics["test"]["mse"] < np.square(errors).mean()
    assert forecaster.metrics["test"]["mae"] < np.abs(errors).mean()
    assert list(forecaster.predict(file).index) == list(pd.date_range("1961-01", periods=12, freq="MS"))


def test_a_finer_table_is_not_averaged_in_silence(fitted, waves):
    finer = waves.assign(date=pd.date_range("2024-02-01", periods=400, freq="30min"))
    for method in (fitted.predict, fitted.evaluate):
        with pytest.warns(UserWarning, match="Averaged 200 rows"):
            method(finer)


@pytest.fixture(scope="module")
def corrected(fitted, waves):
    return fitted.fit_pcr(waves)


@pytest.mark.filterwarnings("ignore:Left out 'new'")
@pytest.mark.parametrize(
    "method",
    [
        *("predict", "evaluate", "backtest", "fit_pcr", "add_channels"),
        *("plot_forecast", "plot_routing", "read", "read_for_forecast", "prepare"),
    ],
)
def test_every_method_warns_once_of_a_replaced_value(corrected, waves, method):
    table = waves.assign(new=waves["load"].shift(3))
    table.loc[360, "price"] = -9999
    with pytest.warns(TableWarning, match="Took -9999") as caught:
        getattr(corrected, method)(table)
    assert [each.filename for each in caught if "Took -9999" in str(each.message)] == [__file__]


def test_a_table_without_times_is_continued_by_row_number(fitted, waves):
    assert list(fitted.predict(waves[["load", "price"]]).index) == list(range(400, 406))


def test_columns_are_matched_by_name(fitted, waves):
    shuffled = waves.assign(note="text")[["price", "note", "date", "load"]]
    with pytest.warns(UserWarning, match="Left out 'note', holding text"):
        assert_frame_equal(fitted.predict(shuffled), fitted.predict(waves))
    with pytest.raises(ValueError, match=r"lacks columns.*'price'"):
        fitted.predict(waves.rename(columns={"price": "cost"}))


@pytest.mark.parametrize("long", [False, True])
def test_a_network_names_a_new_series_and_refuses_an_absent_one(fitted, waves, long):
    def shaped(frame):
        return frame.melt("date", var_name="id") if long else frame

    with pytest.warns(UserWarning, match="Left out 'new': a network forecasts only"):
        forecast = fitted.predict(shaped(waves.assign(new=1.5)))
    assert_frame_equal(forecast, fitted.predict(shaped(waves)), check_exact=True)
    with pytest.raises(ValueError, match=r"lacks columns that the model was fitted on: 'load', 'price'$"):
        fitted.predict(shaped(waves.rename(columns={"load": "x", "price": "y"})))


def test_the_seed_alone_decides_the_result(waves):
    options = {"model_options": {"d_model": 16, "dropout": 0.2}}
    first = fit(waves, **options).predict(waves)
    torch.rand(3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_frame_equal(fit(waves, **options).predict(waves), first, check_exact=True)
    assert not fit(waves, seed=1, **options).predict(waves).equals(first)


def test_the_callers_generator_and_data_are_left_alone(waves, tmp_path):
    state, frame = torch.get_rng_state(), waves.copy()
    fit(frame).save(tmp_path)
    Forecaster.load(tmp_path).predict(frame)
    assert torch.equal(torch.get_rng_state(), state)
    assert_frame_equal(frame, waves)


def test_a_fit_that_diverges_keeps_the_last_model(waves):
    forecaster = fit(waves)
    before = forecaster.predict(waves)
    forecaster.recipe = Recipe(epochs=1, learning_rate=1e30)
    with pytest.raises(RuntimeError, match="diverged"):
        forecaster.fit(waves, progress=False)
    assert_frame_equal(forecaster.predict(waves), before)


def test_the_plots_show_the_chosen_channel(fitted, waves):
    (axes,) = fitted.plot_forecast(waves, show="price").axes
    assert np.array_equal(axes.lines[1].get_ydata(), fitted.predict(waves)["price"])

    with record_routing(fitted.network) as record:
        fitted.predict(waves)
    mesh = fitted.plot_routing(waves, show="price").axes[1].collections[0].get_array()
    assert np.allclose(mesh[:, -1], record[0][0, 1, -1], atol=1e-6)
    with pytest.raises(ValueError, match="no channel 'cost'"):
        fitted.plot_routing(waves, show="cost")


def test_a_named_protocol_takes_rows_as_they_stand(waves):
    repeated = pd.concat([waves[:1], waves.drop(index=[7, 8])])
    assert fit(repeated, protocol="tslib").metrics["data"]["rows"] == 399


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2024-01-01", periods=126, freq="B"),
        pd.date_range("2010-01-31", periods=126, freq="ME"),
        pd.date_range(end="2024-03-31 05:00", periods=126, freq="h", tz="Europe/Paris"),
        pd.date_range(end="2024-10-30", periods=126, freq="D", tz="Europe/Paris"),
    ],
    ids=["business days", "month ends", "hours into summer time", "days out of it"],
)
def test_the_future_times_follow_the_calendar_despite_gaps(times):
    frame = pd.DataFrame({"sales": np.sin(np.arange(120))}, times[:120]).drop(times[[7, 8, 50]])
    forecaster = fit(frame, **LINEAR)
    assert (forecaster.metrics["data"]["rows"], forecaster.metrics["data"]["missing"]) == (120, 3)
    assert list(forecaster.predict(frame).index) == list(times[120:])


def test_too_few_rows_are_refused(fitted, waves):
    with pytest.raises(ValueError, match=r"has 41 rows.*need 44"):
        fit(waves[:41])
    with pytest.raises(ValueError, match=r"has 23 rows.*needs the last 24"):
        fitted.predict(waves[:23])
    with pytest.raises(ValueError, match=r"has 29 rows.*needs 30"):
        fitted.evaluate(waves[:29], "all")


@pytest.mark.parametrize(
    "option",
    [
        {"horizon": 0},
        {"lookback": 2.5},
        {"model": "arima"},
        {"protocol": "mine"},
        {"seed": -1},
        {"epochs": 0},
        {"learning_rate": float("nan")},
        {"device": "cuda:99"},
        {"backend": "fast"},
        {"horizon": 10_001},
        {"lookback": 5_000, "horizon": 5_000},
        {"model": torch.nn.Linear},
        {"model": "dlinear", "model_options": {"d_model": 8}},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))}"):
        Forecaster(**QUICK | option)


def test_a_forecast_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="channels x horizon is 1,001 x 10,000, but the limit"):
        fit(pd.DataFrame(np.eye(3, 1001)), horizon=10_000)


def test_an_unfitted_forecaster_says_so(waves):
    with pytest.raises(RuntimeError, match="call fit"):
        Forecaster(6).predict(waves)
