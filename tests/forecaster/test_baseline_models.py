import numpy as np
import pytest
import torch

from dpr.forecaster.baseline_models import find_season, fit_ridge
from dpr.training.scoring import score
from dpr.training.windows import Windows


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def least_squares(windows, penalty):
    """Each step's ridge fit to its known targets, written out."""
    inputs, targets = (part.mT.flatten(0, 1).double() for part in next(windows.batches(len(windows))))
    x = torch.cat([inputs, torch.ones(len(inputs), 1)], 1)
    shrink = torch.diag(torch.tensor([penalty] * windows.lookback + [0.0]))
    steps = [(x[~y.isnan()], y[~y.isnan()]) for y in targets.T]
    return torch.stack([torch.linalg.solve(a.T @ a + shrink, a.T @ y) for a, y in steps], 1).float()


@pytest.mark.parametrize(("missing", "tolerance"), [(0, 1e-5), (0.2, 5e-3)])
def test_ridge_is_the_fit_to_the_known_targets(missing, tolerance):
    series = 2 + np.sin(np.arange(300))[:, None] + 0.5 * noise(300, 3)
    series[np.random.default_rng(1).random(series.shape) < missing] = np.nan
    windows = Windows(torch.tensor(series).float(), 10, 4)
    training, validation = windows.within(slice(0, 200)), windows.within(slice(190, 300))
    ridge = fit_ridge(training, validation, 32)
    expected = least_squares(training, ridge.penalty)
    torch.testing.assert_close(ridge.weight, expected, atol=tolerance, rtol=0)
    inputs, _ = next(validation.batches(5))
    by_hand = (inputs.mT @ ridge.weight[:-1] + ridge.weight[-1]).mT
    torch.testing.assert_close(ridge(inputs), by_hand)


def test_ridges_penalty_is_chosen_on_validation():
    wave = Windows(torch.sin(torch.arange(100.0))[:, None], 10, 4)
    unrelated = Windows(torch.tensor(noise(400, 1)).float(), 10, 4)
    assert score(fit_ridge(wave, wave, 32), wave, 32)["mse"] < 1e-8
    assert fit_ridge(wave, unrelated, 32).weight[:-1].abs().max() < 0.05


@pytest.mark.parametrize("season", [2, 7, 24, 100])
def test_a_season_is_found_under_a_trend_noise_and_gaps(season):
    rows = np.arange(600)
    series = 1e9 + (np.cos(2 * np.pi * rows / season) + rows / 200)[:, None] + 0.2 * noise(600, 2)
    series[noise(2, 600).T > 1] = np.nan
    assert find_season(series) == pytest.approx(season, rel=0.03)


@pytest.mark.parametrize(
    "series",
    [noise(600, 2), noise(600, 8).cumsum(0), np.arange(600.0)[:, None], np.ones((600, 1)), noise(2, 1)],
    ids=["noise", "random walks", "a line", "a constant", "two rows"],
)
def test_no_season_is_found_where_there_is_none(series):
    assert find_season(series) is None
