import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

from dpr import PatchTST
from dpr.common.adam import adam
from dpr.common.seeding import seeded
from dpr.training import Recipe, train
from dpr.training.checkpoint import Checkpoint
from dpr.training.learner import Learner
from dpr.training.scoring import score
from dpr.training.state_dicts import flat_state, load_flat_state, storable_copies
from dpr.training.windows import Windows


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
STEADY = {"learning_rate": 1e-3, "averaging": 0.0}
RECIPE = Recipe(batch_size=1, **STEADY)


def test_training_stops_when_validation_worsens_and_keeps_the_best_epoch():
    model = Level()
    history = train(model, constant(1.0), constant(0.1), RECIPE)
    assert (history.best_epoch, len(history.epochs)) == (2, 2 + RECIPE.patience)
    assert model.level.item() == pytest.approx(0.1, abs=1e-4)


def test_the_kept_weights_are_the_running_average():
    model = Level()
    train(model, constant(1.0), constant(1.0), replace(RECIPE, epochs=2, averaging=0.8))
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


def test_missing_targets_teach_nothing():
    series = torch.ones(51, 1)
    series[1:40] = torch.nan  # counted as zeros, these would hold the level at 0
    model = Level()
    history = train(model, Windows(series, 1, 1), constant(1.0), Recipe(2, batch_size=64, **STEADY))
    assert model.level.item() == pytest.approx(0.002, abs=1e-6)
    assert history.epochs[0]["train_mae"] == 1


@pytest.mark.parametrize(
    ("arrange", "fused"),
    [(lambda w: w, True), (lambda w: w.T, False), (lambda w: w[:, :16], False), (lambda w: w * 1j, False)],
    ids=["dense", "transposed", "sliced", "complex"],
)
def test_adam_is_the_plain_one_in_any_layout_with_idle_weights_and_across_a_checkpoint(arrange, fused):
    start = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    ours = [nn.Parameter(arrange(start.clone())) for _ in range(2)]
    theirs = [nn.Parameter(arrange(start.clone()).contiguous()) for _ in range(2)]
    reference, optimiser = torch.optim.Adam(theirs, 0.1), adam(ours, 0.1)
    for step in range(4):
        for weights, each in ((ours, optimiser), (theirs, reference)):
            sum((weight - 1).abs().pow(3).sum() for weight in weights[: 1 + step % 2]).backward()
            each.step()
            each.zero_grad()
        saved, optimiser = storable_copies(flat_state(optimiser, "")), adam(ours, 0.1)
        load_flat_state(optimiser, saved)
    torch.testing.assert_close(ours, theirs)
    assert bool(optimiser.param_groups[0]["fused"]) == fused


def fit_waves(checkpoint=None, seed=0, shift=0.0):
    """With dropout and batch statistics, which a checkpoint must bring back too."""
    series = torch.sin(torch.arange(60.0)[:, None] * torch.tensor([0.5, 0.9])) + shift
    with seeded(seed, torch.device("cpu")):
        model = PatchTST(24, 4, 2, d_model=4, num_heads=1, num_layers=1, hidden=4)
        windows = Windows(series[:45], 24, 4), Windows(series[25:], 24, 4)
        history = train(model, *windows, Recipe(epochs=4, batch_size=8), checkpoint=checkpoint)
    return model.state_dict(), history


@pytest.fixture
def killed(tmp_path, monkeypatch):
    """The checkpoint of a run that was stopped in the middle of its third epoch."""
    path, step = tmp_path / "checkpoint.safetensors", Learner.step

    def step_or_stop(self, *batch):
        if self.steps == 7:
            raise KeyboardInterrupt
        return step(self, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", step_or_stop)
        patch.setattr(Checkpoint, "is_due", lambda _: True)
        with pytest.raises(KeyboardInterrupt):
            fit_waves(path)
    return path


def test_a_resumed_run_does_only_the_rest_and_ends_as_an_unbroken_one(killed, monkeypatch):
    weights, history = fit_waves()
    taken, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda self, *batch: taken.append(self.steps) or step(self, *batch))
    resumed_weights, resumed_history = fit_waves(killed)
    assert taken == list(range(6, 12))
    assert resumed_history == history
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)


@pytest.mark.parametrize("change", [{"seed": 1}, {"shift": 1e-3}], ids=str)
def test_another_runs_checkpoint_is_refused(killed, change):
    with pytest.raises(ValueError, match="written for other data or other settings"):
        fit_waves(killed, **change)


def test_a_damaged_checkpoint_is_refused(killed):
    whole = killed.read_bytes()
    renumbered = whole.replace(b'best_epoch\\": 2', b'best_epoch\\": 1')
    for damaged in (b"", whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), renumbered):
        killed.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            fit_waves(killed)
