"""A run's scores, baselines, coverage and summary."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from dpr import Forecaster
from dpr.forecaster.assessment import rivals_of
from dpr.forecaster.summary import results
from dpr.training.scoring import score
from dpr.training.windows import Windows
from tests.forecaster.quick import LINEAR, fit


def test_the_test_score_is_that_of_forecasts_from_each_test_window(fitted, waves):
    values = waves[["load", "price"]].to_numpy()
    errors = [fitted.predict(waves[:row]).to_numpy() - values[row : row + 6] for row in range(320, 395)]
    errors = np.array(errors) / values[:280].std(axis=0)
    expected = {"mse": np.square(errors).mean(), "mae": np.abs(errors).mean(), "windows": 75}
    assert fitted.metrics["test"] == pytest.approx(expected, rel=1e-4)


def test_evaluate_repeats_the_fits_scores(fitted, waves):
    assert fitted.evaluate(waves) == fitted.metrics["test"]
    assert fitted.evaluate(waves, "validation") == fitted.metrics["validation"]
    assert fitted.evaluate(waves[320 - 24 :], "all") == pytest.approx(fitted.metrics["test"], rel=1e-12)


def test_a_score_counts_only_the_windows_and_values_that_exist(fitted, waves):
    assert "over 75 windows and 160 values" in fitted.summary()
    frame = waves.copy()
    frame.loc[320:398, ["load", "price"]] = np.nan
    frame.loc[350, "load"] = 1000  # in six windows, and the last row in one
    sparse = fit(frame, **LINEAR)
    assert "over 7 windows and 3 values" in sparse.summary()
    assert sparse.evaluate(frame)["windows"] == sparse.metrics["baselines"]["ridge"]["windows"] == 7


@pytest.mark.parametrize("start", [0, 4, 9, 11])
def test_values_from_before_a_channel_has_an_input_are_not_counted(start):
    series = torch.arange(12.0)[:, None]
    series[:start] = torch.nan
    windows = Windows(series, 2, 3).within(slice(1, 12))
    targets = torch.cat([targets for _, targets in windows.batches(4)])
    assert windows.count_targets() == len(targets[~targets.isnan()].unique())


def test_metrics_hold_the_mean_modulation(waves):
    forecaster = fit(waves, model_options={"num_patterns": 1, "gamma": -0.5})  # so m is the basis's one row
    layer = forecaster.network.blocks[0].dpr
    expected = (layer.gamma * layer.basis).abs().mean().item()
    assert forecaster.metrics["mean_modulation"] == pytest.approx(expected, rel=1e-4)


def test_metrics_name_the_back_end_that_ran(fitted, waves):
    assert fitted.metrics["backend"] == ("triton" if torch.cuda.is_available() else "cpu")
    assert fit(waves, backend="reference").metrics["backend"] == "reference"
    assert fit(waves, model_options={"top_k": 2}).metrics["backend"] == fitted.metrics["backend"]
    assert fit(waves, model_options={"use_dpr": False}).metrics["backend"] is None


@pytest.mark.filterwarnings("ignore:Left out .late.")
def test_nothing_from_the_test_rows_reaches_scaling_filling_or_any_choice(waves):
    frame = waves.drop(columns="date").assign(flat=2.0, late=np.nan)  # without times, the season is a choice
    frame.loc[310:324, "load"] = np.nan  # a gap across the border, at row 320
    changed = frame.copy()
    changed.loc[320:] = 1e4 * np.sin(np.arange(80) * 2 * np.pi / 5)[:, None] * np.ones(4)
    with pytest.warns(UserWarning, match="left out.*'late'"):
        first, second = (fit(data, epochs=2, lookback=None) for data in (frame, changed))
    assert_frame_equal(first.predict(frame, level=50), second.predict(frame, level=50), check_exact=True)
    for choice in (
        lambda metrics: (metrics["epochs"], metrics["validation"], metrics["lookback"]),
        lambda metrics: (metrics["data"]["season"], metrics["intervals"]["highest_level"]),
    ):
        assert choice(first.metrics) == choice(second.metrics)
    one, other = (rivals_of(first.prepare(data), 64)["ridge"].module for data in (frame, changed))
    assert torch.equal(one.weight, other.weight)
    assert first.metrics["test"] != second.metrics["test"]


@pytest.mark.parametrize("model", ["dprnet", "dlinear", "patchtst", "itransformer"])
def test_scores_and_forecasts_depend_on_neither_batch_size_nor_batch_mates(waves, model):
    frame = waves[:130].copy()
    frame.loc[110:113, "load"] = np.nan
    forecaster = fit(frame, model=model, model_options={} if model == "dlinear" else {"d_model": 16})
    assert forecaster.metrics["test"]["windows"] == 26 - 6 + 1
    for size in (1, 4):
        scores = score(forecaster.network, forecaster.prepare(frame).test, size)
        assert scores == pytest.approx(forecaster.metrics["test"], rel=1e-5)


def test_the_summary_says_which_side_won(fitted, waves):
    poor = fit(waves, **LINEAR, learning_rate=0)
    assert poor.metrics["beaten_by"]["mse"] == ["seasonal_naive", "weekly_naive", "ridge"]
    assert re.search(
        r"loses to seasonal naive \(24\), whose MSE.*\n.*\n.*loses to ridge regression", poor.summary()
    )
    metrics = fitted.metrics | {
        "test": {"mse": 0, "mae": 0, "windows": 1},
        "beaten_by": {"mse": [], "mae": []},
    }
    assert any("beats every baseline" in line for line in results(metrics))


@pytest.mark.parametrize("lookback", [8, 24], ids=["shorter than the season", "as long"])
def test_the_naive_baselines_are_scored_on_the_models_targets(waves, lookback):
    values = waves[["load", "price"]].to_numpy()
    values = values / values[:280].std(axis=0)
    targets = np.array([values[row : row + 6] for row in range(320, 395)])
    expected = {
        "last_value": values[319:394, None],
        "seasonal_naive": np.array([values[row - 24 : row - 18] for row in range(320, 395)]),
    }
    baselines = fit(waves, **LINEAR, lookback=lookback).metrics["baselines"]
    for name, forecasts in expected.items():
        assert baselines[name]["mse"] == pytest.approx(np.square(forecasts - targets).mean(), rel=1e-4)


def test_the_coverage_is_that_of_the_predicted_intervals(fitted, waves):
    inside = []
    for row in range(320, 395, 2):
        forecast = fitted.predict(waves[:row], level=62.5)
        for name in ("load", "price"):
            low, high = (forecast[f"{name}-{side}-62.5"].to_numpy() for side in ("lo", "hi"))
            inside += list(waves[name][row : row + 6].between(low, high))
    assert 0.4 < np.mean(inside) < 0.85
    # Not exactly: `predict` fits the smoothers that give the widths at each origin, and scoring only once.
    assert fitted.evaluate(waves, level=62.5)["coverage"] == pytest.approx(100 * np.mean(inside), abs=4)
    assert fitted.evaluate(waves, level=80)["coverage"] == fitted.metrics["intervals"]["coverage"]["80"]


def test_a_large_table_is_scored_on_every_window_and_its_coverage_on_a_sample(waves, monkeypatch):
    whole = fit(waves, **LINEAR).metrics
    monkeypatch.setattr("dpr.forecaster.calibration._MOST_ERRORS", 30 * 6 * 2)
    forecaster = fit(waves, **LINEAR)
    metrics, held = forecaster.metrics, forecaster.metrics["intervals"]["coverage"]["80"]
    assert [metrics[key] for key in ("test", "baselines")] == [whole[key] for key in ("test", "baselines")]
    assert held == pytest.approx(whole["intervals"]["coverage"]["80"], abs=10)
    assert forecaster.evaluate(waves, level=80) == metrics["test"] | {"coverage": held}


def test_from_the_same_history_scoring_and_predict_have_exactly_the_same_intervals(fitted, waves):
    predicted, scored = [], []
    for row in range(375, 395):
        history, future = waves[row - 24 : row], waves[row : row + 6]
        forecast = fitted.predict(history, level=5)
        inside = [
            future[name].between(*(forecast[f"{name}-{side}-5"].to_numpy() for side in ("lo", "hi")))
            for name in ("load", "price")
        ]
        predicted.append(100 * np.mean(inside))
        scored.append(fitted.evaluate(pd.concat([history, future]), "all", level=5)["coverage"])
    assert len(set(predicted)) > 1
    assert scored == pytest.approx(predicted)


def test_the_summary_says_when_intervals_were_too_narrow(fitted, waves):
    assert "too narrow" not in fitted.summary()
    frame = waves.copy()
    frame.loc[320:, ["load", "price"]] = (
        waves[["load", "price"]][320:].sample(frac=1, random_state=0).to_numpy()
    )
    assert "too narrow" in fit(frame, **LINEAR, epochs=15, learning_rate=1e-2).summary()
    intervals = {"coverage": {"50": 15.0, "80": 90.0, "95": 80.0}, "highest_level": 99}
    assert "At 50%, 95% they were too narrow" in "".join(results(fitted.metrics | {"intervals": intervals}))


def test_a_level_beyond_the_validation_rows_is_called_a_guess(waves):
    forecaster = fit(waves[:100], **LINEAR)
    assert "too few to check a level above" in forecaster.summary()
    with pytest.warns(UserWarning, match="too few to check"):
        forecaster.predict(waves, level=99)


@pytest.fixture(scope="module")
def sales():
    counts = np.random.default_rng(0).poisson([40, 4000], (100, 2)).astype(float)
    frame = pd.DataFrame(counts, pd.date_range("2024-01-01", periods=100), ["small", "large"])
    frame.iloc[90, 0] = np.nan
    return frame.assign(code=1e6)


def test_the_summary_leads_with_the_backtests_errors_in_the_tables_units(sales):
    forecaster = Forecaster(3, model="theta").fit(sales, progress=False)
    rows = forecaster.backtest(sales).query("series != 'code'")
    errors = rows["forecast"] - rows["actual"]
    mae, wape, bias = errors.abs().mean(), 100 * errors.abs().sum() / rows["actual"].sum(), errors.mean()
    scores = forecaster.metrics["own_units"]
    assert scores["model"] == pytest.approx({"mae": mae, "wape": wape, "bias": bias}, rel=1e-4)
    alone = Forecaster(3, model="seasonal_naive").fit(sales, progress=False)
    assert scores["seasonal_naive"] == alone.metrics["own_units"]["model"]
    _, ours, naive, *_ = results(forecaster.metrics)
    assert ours.split() == ["theta", "MAE", f"{mae:.4g}", "WAPE", f"{wape:.1f}%", "bias", f"{bias:+.4g}"]
    assert naive.startswith("  seasonal naive (7)  MAE")


@pytest.mark.parametrize("long", [False, True])
def test_a_backtest_puts_each_forecast_on_its_own_series_times(sales, long):
    frame = data = sales[["small", "large"]]
    if long:  # and one series ends early
        data = frame.melt(ignore_index=False, var_name="id")[:-30]
    rows = Forecaster(3, model="seasonal_naive").fit(data, progress=False).backtest(data)
    assert list(rows) == ["origin", "time", "series", "actual", "forecast"]
    assert len(rows) == 2 * 18 * 3 - 3
    assert set((rows["time"] - rows["origin"]).dt.days) == {1, 2, 3}
    large = rows[rows["series"] == "large"]
    assert large["time"].max() == frame.index[-31 if long else -1]
    np.testing.assert_array_equal(large["actual"], frame["large"][large["time"]])
    np.testing.assert_allclose(large["forecast"], frame["large"].shift(7)[large["time"]], rtol=1e-6)


def test_a_backtest_past_its_limit_is_a_sample_and_says_so(fitted, waves, monkeypatch):
    monkeypatch.setattr("dpr.forecaster.evaluation._MOST_BACKTEST_ROWS", 130)
    with pytest.warns(UserWarning, match="a sample of 10 of the 75 origins"):
        assert len(fitted.backtest(waves)) == 120
