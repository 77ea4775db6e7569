"""The training loop: Adam on the absolute error, a running average of the weights, early stopping."""

import contextlib
import copy
import math
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from dpr.checks import check_counts, check_range
from dpr.data.windows import Windows
from dpr.layer import orthogonal_loss
from dpr.scoring import score

# An epoch of a short series is a handful of steps, so both limits on training have a floor in steps.
_DEFAULT_EPOCHS, _DEFAULT_STEPS = 20, 1000
_PATIENCE_STEPS = 100


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. There is no weight decay: it drives gamma and the basis to zero together.

    Attributes:
        epochs: the most passes over the training windows; by default 20, or enough for 1,000 steps.
        patience: stop after this many epochs, and at least 100 steps, with no better validation MAE.
        batch_size: windows a step; by default 64, or fewer to keep a batch within 4,096 series.
        learning_rate: Adam's.
        averaging: the decay of the weights' running average, which is what is validated and kept.
        orthogonal_weight: the weight of `orthogonal_loss`.
    """

    epochs: int | None = None
    patience: int = 3
    batch_size: int | None = None
    learning_rate: float = 1e-3
    averaging: float = 0.995
    orthogonal_weight: float = 1e-4

    def __post_init__(self) -> None:
        optional = {"epochs": self.epochs, "batch_size": self.batch_size}
        check_counts(patience=self.patience, **{k: v for k, v in optional.items() if v is not None})
        check_range(0, learning_rate=self.learning_rate, orthogonal_weight=self.orthogonal_weight)
        check_range(0, 1, averaging=self.averaging)

    def windows_per_batch(self, channels: int) -> int:
        return int(self.batch_size or max(1, min(64, 4096 // channels)))


@dataclass(frozen=True)
class History:
    epochs: list[dict[str, float]]  # "train_mae", "validation_mse" and "validation_mae" of each
    best_epoch: int  # counted from 1


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device`, and put the caller's states back afterwards."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed every GPU
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@torch.enable_grad()
def train(
    model: nn.Module, training: Windows, validation: Windows, recipe: Recipe, progress: bool = False
) -> History:
    """Train `model` in place, and leave it with the averaged weights that did best on `validation`."""
    batch_size = recipe.windows_per_batch(training.view.shape[-1])
    steps_per_epoch = math.ceil(len(training) / batch_size)
    most_epochs = recipe.epochs or max(_DEFAULT_EPOCHS, math.ceil(_DEFAULT_STEPS / steps_per_epoch))
    patience = max(recipe.patience, math.ceil(_PATIENCE_STEPS / steps_per_epoch))

    optimiser = torch.optim.Adam(model.parameters(), recipe.learning_rate, fused=True)
    average = _Average(model, recipe.averaging)
    # Its own generator, so that the order of the windows does not depend on what dropout draws.
    shuffle = torch.Generator().manual_seed(torch.initial_seed())
    epochs: list[dict[str, float]] = []
    best_mae, best_epoch, best_state = math.inf, 0, None

    with _progress_bar(most_epochs * steps_per_epoch, progress) as bar:
        for epoch in range(1, most_epochs + 1):
            model.train()
            total = torch.zeros((), device=training.view.device)
            for inputs, targets in training.batches(batch_size, shuffle):
                error = F.l1_loss(model(inputs), targets)
                (error + recipe.orthogonal_weight * orthogonal_loss(model)).backward()
                optimiser.step()
                optimiser.zero_grad()
                average.update(model)
                total += error.detach() * len(inputs)
                bar.update()

            scores = score(average.model, validation, batch_size)
            record = {
                "train_mae": total.item() / len(training),
                "validation_mse": scores["mse"],
                "validation_mae": scores["mae"],
            }
            if not all(map(math.isfinite, record.values())):
                problem = f"training diverged in epoch {epoch}: the loss is not finite"
                if best_state is None:
                    raise RuntimeError(f"{problem}; try a lower learning rate")
                warnings.warn(f"{problem}; keeping epoch {best_epoch}", stacklevel=2)
                break
            epochs.append(record)
            if scores["mae"] < best_mae:
                best_mae, best_epoch = scores["mae"], epoch
                best_state = copy.deepcopy(average.model.state_dict())
            bar.set_postfix_str(f"epoch {epoch}, best validation MAE {best_mae:.4f}", refresh=False)
            if epoch - best_epoch >= patience:
                break
        bar.total = bar.n  # stopping early is finishing

    assert best_state is not None
    model.load_state_dict(best_state)
    model.eval()
    return History(epochs, best_epoch)


class _Average:
    """A copy of a model whose weights are an exponential average of the original's."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay, self.steps = copy.deepcopy(model), decay, 0

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        self.steps += 1
        # A shorter memory at first, or a short run would average in mostly the random start.
        weight = max(1 - self.decay, 2 / (self.steps + 1))
        for mean, parameter in zip(self.model.parameters(), model.parameters(), strict=True):
            mean.lerp_(parameter, weight)
        for copied, buffer in zip(self.model.buffers(), model.buffers(), strict=True):
            copied.copy_(buffer)


def _progress_bar(steps: int, shown: bool) -> tqdm:
    return tqdm(
        total=steps,
        desc="training",
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        disable=not shown,
        mininterval=0.2 if sys.stderr.isatty() else 10,  # a log keeps every redraw
    )
