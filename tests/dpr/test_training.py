import itertools

import pytest
import torch
from torch import nn

from dpr.data.windows import Windows
from dpr.scoring import score
from dpr.training import Recipe, train


class Level(nn.Module):
    """Forecasts one learned number, and NaN from training step `fails_at` on."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.level = nn.Parameter(torch.zeros(()))
        self.steps, self.fails_at = 0, fails_at

    def forward(self, x):
        self.steps += self.training
        failed = self.fails_at is not None and self.steps >= self.fails_at
        return (self.level * (torch.nan if failed else 1)).expand_as(x)


def constant(value, windows=50):
    return Windows(torch.full((windows + 1, 1), value), 1, 1)


# The level climbs towards the training value by 0.001 a step, 50 steps an epoch.
RECIPE = Recipe(batch_size=1, averaging=0.0)


def test_training_stops_when_validation_worsens_and_keeps_the_best_epoch():
    model = Level()
    history = train(model, constant(1.0), constant(0.1), RECIPE)
    assert (history.best_epoch, len(history.epochs)) == (2, 2 + RECIPE.patience)
    assert model.level.item() == pytest.approx(0.1, abs=1e-4)


def test_the_kept_weights_are_the_running_average():
    model = Level()
    train(model, constant(1.0), constant(1.0), Recipe(epochs=2, batch_size=1, averaging=0.8))
    assert model.level.item() == pytest.approx(0.1 - 4 * 0.001, abs=1e-5)  # it lags by 0.8 / 0.2 steps


def test_a_nan_loss_never_becomes_the_best_checkpoint():
    model = Level(fails_at=60)
    with pytest.warns(UserWarning, match="diverged in epoch 2.*keeping epoch 1"):
        history = train(model, constant(1.0), constant(1.0), RECIPE)
    assert (history.best_epoch, len(history.epochs)) == (1, 1)
    assert model.level.item() == pytest.approx(0.05, abs=1e-4)


def test_a_run_with_no_finite_epoch_is_an_error():
    with pytest.raises(RuntimeError, match="diverged in epoch 1"):
        train(Level(fails_at=1), constant(1.0), constant(1.0), RECIPE)


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_the_score_does_not_depend_on_the_batch_size(batch_size):
    series = list(itertools.accumulate([0.0, 1, -2, 3, -4, 5, -6, 7]))
    scores = score(nn.Identity(), Windows(torch.tensor(series)[:, None], 1, 1), batch_size)
    assert scores == {"mse": 20, "mae": 4, "windows": 7}
