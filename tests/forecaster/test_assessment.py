"""A run's scores, baselines, coverage and summary."""

import re

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal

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
    assert fitted.evaluate(waves[320 - 24 :], "all") == fitted.metrics["test"]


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
        lambda metrics: (metrics["data"]["season"], metrics["baselines"]["ridge"]["penalty"]),
    ):
        assert choice(first.metrics) == choice(second.metrics)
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
    assert poor.metrics["beaten_by"]["mse"] == ["seasonal_naive", "ridge"]
    assert re.search("loses to seasonal naive, whose MSE.*\n.*loses to ridge regression", poor.summary())
    metrics = fitted.metrics | {
        "test": {"mse": 0, "mae": 0, "windows": 1},
        "beaten_by": {"mse": [], "mae": []},
    }
    assert any("beats all three" in line for line in results(metrics))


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
    for row in range(375, 395):
        forecast = fitted.predict(waves[:row], level=62.5)
        for name in ("load", "price"):
            low, high = (forecast[f"{name}-{side}-62.5"].to_numpy() for side in ("lo", "hi"))
            inside += list(waves[name][row : row + 6].between(low, high))
    assert 0.4 < np.mean(inside) < 0.85
    assert fitted.evaluate(waves[375 - 24 :], "all", level=62.5)["coverage"] == pytest.approx(
        100 * np.mean(inside)
    )
    assert fitted.evaluate(waves, level=80)["coverage"] == fitted.metrics["intervals"]["coverage"]["80"]


def test_the_summary_says_when_intervals_were_too_narrow(fitted, waves):
    assert "too narrow" not in fitted.summary()
    frame = waves.copy()
    frame.loc[320:, ["load", "price"]] = (
        waves[["load", "price"]][320:].sample(frac=1, random_state=0).to_numpy()
    )
    assert "too narrow" in fit(frame, **LINEAR, epochs=15, learning_rate=1e-2).summary()
    intervals = {"coverage": {"50": 15.0, "80": 90.0, "95": 80.0}, "highest_level": 99}
    assert "At 50%, 95% they were too narrow" in results(fitted.metrics | {"intervals": intervals})[-1]


def test_a_level_beyond_the_validation_rows_is_called_a_guess(waves):
    forecaster = fit(waves[:100], **LINEAR)
    assert "too few to check a level above" in forecaster.summary()
    with pytest.warns(UserWarning, match="too few to check"):
        forecaster.predict(waves, level=99)
