"""The settings of a training run."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dpr.common.checks import check_counts, check_range

# An epoch of a short series is a handful of steps, so both limits on training have a floor in steps.
_DEFAULT_EPOCHS, _DEFAULT_STEPS = 20, 1000
_PATIENCE_STEPS = 100
_USUAL_RATE = 1e-3
# With fewer training series than this (windows times channels), the usual rate is too slow to finish.
_FEW_SERIES = 20_000
_RATE_FOR_FEW = 4e-3  # it lowered the validation error on five small data sets, and not on ETTh1


class Schedule(NamedTuple):
    """A recipe, worked out for one set of training windows."""

    batch_size: int
    steps_per_epoch: int
    epochs: int
    patience: int
    learning_rate: float


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. There is no weight decay: it drives gamma and the basis to zero together.

    Attributes:
        epochs: the most passes over the training windows; by default 20, or enough for 1,000 steps.
        patience: stop after this many epochs, and at least 100 steps, with no better validation MAE.
        batch_size: windows a step; by default 64, or fewer to keep a batch within 4,096 series.
        learning_rate: Adam's; by default 1e-3, or 4e-3 for under 20,000 windows times channels.
        averaging: the decay of the weights' running average, which is what is validated and kept.
        orthogonal_weight: the weight of `orthogonal_loss`.
    """

    epochs: int | None = None
    patience: int = 3
    batch_size: int | None = None
    learning_rate: float | None = None
    averaging: float = 0.995
    orthogonal_weight: float = 1e-4

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_counts(epochs=self.epochs)
        if self.batch_size is not None:
            check_counts(batch_size=self.batch_size)
        if self.learning_rate is not None:
            check_range(0, learning_rate=self.learning_rate)
        check_counts(patience=self.patience)
        check_range(0, orthogonal_weight=self.orthogonal_weight)
        check_range(0, 1, averaging=self.averaging)

    def windows_per_batch(self, channels: int) -> int:
        return int(self.batch_size or max(1, min(64, 4096 // channels)))

    def schedule(self, windows: int, channels: int) -> Schedule:
        batch_size = self.windows_per_batch(channels)
        steps = math.ceil(windows / batch_size)
        epochs = self.epochs or max(_DEFAULT_EPOCHS, math.ceil(_DEFAULT_STEPS / steps))
        patience = max(self.patience, math.ceil(_PATIENCE_STEPS / steps))
        rate = self.learning_rate
        if rate is None:
            rate = _RATE_FOR_FEW if windows * channels < _FEW_SERIES else _USUAL_RATE
        return Schedule(batch_size, steps, int(epochs), int(patience), float(rate))
