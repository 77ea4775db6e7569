"""Epochs: train, validate, keep the best, stop early, and pick up after a kill."""

import math
import sys
import warnings
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from dpr.common.deepcopy import copy_module
from dpr.common.seeding import seeded
from dpr.training import distributed
from dpr.training.checkpoint import Checkpoint
from dpr.training.learner import Learner
from dpr.training.recipe import Recipe, Schedule
from dpr.training.scoring import score
from dpr.training.windows import Windows

_FURTHER_STEPS = 100


@dataclass
class History:
    epochs: list[dict[str, float]] = field(default_factory=list)  # the errors after each
    best_epoch: int = 0  # counted from 1


@torch.enable_grad()
def train(
    model: nn.Module,
    training: Windows,
    validation: Windows,
    recipe: Recipe,
    progress: bool = False,
    checkpoint: Path | None = None,
    resume: bool = True,
) -> History:
    """Train `model` in place, and leave it with the averaged weights that did best on `validation`.

    The state is saved to the file `checkpoint` between epochs. With `resume`, training continues from the
    one that is there, and ends as it would have without the break. In a process group, every process must
    call this, and only the leader's `resume` counts.
    """
    seed = torch.initial_seed()
    schedule = recipe.schedule(len(training), channels=training.view.shape[-1])
    learner = Learner(model, recipe, schedule.learning_rate)
    history = History()
    file = None
    if checkpoint:
        data = [*_rows(training), *_rows(validation)]
        file = Checkpoint(checkpoint, (seed, recipe, model), [*model.state_dict().values(), *data])
        if saved := distributed.from_leader(lambda: file.read() if resume else None):
            record, tensors = saved
            history = History(**record)
            learner.restore(tensors)

    shown = progress and distributed.is_leader()
    with progress_bar("training", schedule.epochs * schedule.steps_per_epoch, shown, learner.steps) as bar:
        while (done := len(history.epochs)) < min(schedule.epochs, history.best_epoch + schedule.patience):
            train_mae = _run_epoch(learner, training, schedule.batch_size, _derived_seed(seed, done), bar)
            scores = distributed.from_leader(lambda: score(learner.average, validation, schedule.batch_size))
            errors = {
                "train_mae": train_mae,
                "validation_mse": scores["mse"],
                "validation_mae": scores["mae"],
            }
            if not all(map(math.isfinite, errors.values())):
                _report_divergence(history)
                break
            if done == 0 or scores["mae"] < _best_mae(history):
                history.best_epoch = done + 1
                learner.keep_average()
            history.epochs.append(errors)
            if file and distributed.is_leader() and file.is_due():
                file.write(asdict(history), learner.tensors())
            status = f"epoch {done + 1}, best validation MAE {_best_mae(history):.4f}"
            bar.set_postfix_str(status, refresh=False)
        bar.total = bar.n  # so that the bar is full after an early stop

    # The leader's batch statistics are the ones that were validated.
    model.load_state_dict(distributed.from_leader(learner.best.cpu().state_dict))
    model.eval()
    return history


@torch.enable_grad()
def train_further(model: nn.Module, windows: Windows, recipe: Recipe, plan: Schedule, done: int) -> nn.Module:
    """Return a copy of a `model` that was trained for `done` epochs, after gentle steps on `windows`."""
    learner = Learner(copy_module(model).train(), recipe, plan.learning_rate / 3)
    steps = min(_FURTHER_STEPS, done * plan.steps_per_epoch)
    shuffle = torch.Generator().manual_seed(0)
    epochs = (windows.batches(plan.batch_size, shuffle) for _ in range(steps))  # more than enough
    for batch in islice(chain.from_iterable(epochs), steps):
        learner.step(*batch)
    return learner.average.eval()


def _run_epoch(learner: Learner, windows: Windows, batch_size: int, seed: int, bar: tqdm) -> float:
    """Return the training MAE. Each epoch has a seed, so a checkpoint needs no generator's state."""
    device = windows.view.device
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    learner.model.train()
    # All processes see one order of the windows, and each draws its own dropout.
    with seeded(_derived_seed(seed, distributed.rank()), device):
        for batch in windows.batches(batch_size, torch.Generator().manual_seed(seed)):
            totals += learner.step(*batch)
            bar.update()
    distributed.average_in_place(totals)
    error, count = totals
    return float(error / count)


def _derived_seed(seed: int, *purpose: int) -> int:
    """A seed that is unrelated to that of any other purpose."""
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1)[0])


def _rows(windows: Windows) -> tuple[torch.Tensor, torch.Tensor]:
    """Every row that the windows cover, once."""
    return windows.view[:, 0], windows.view[-1, 1:]


def _best_mae(history: History) -> float:
    return history.epochs[history.best_epoch - 1]["validation_mae"]


def _report_divergence(history: History) -> None:
    problem = f"training diverged in epoch {len(history.epochs) + 1}: the loss is not finite"
    if not history.epochs:
        raise RuntimeError(f"{problem}; try a lower learning rate")
    warnings.warn(f"{problem}; keeping epoch {history.best_epoch}", stacklevel=4)


def progress_bar(title: str, steps: int, shown: bool, done: int = 0) -> tqdm:
    return tqdm(
        initial=done,
        total=steps,
        desc=title,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        disable=not shown,
        mininterval=0.2 if sys.stderr.isatty() else 10,  # a log keeps every redraw
    )
