"""One model on one data set: the windows that every method gets, and the frozen model's pass over them."""

import copy
import time
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.pcr.pretrained.backbones import BACKBONES, rows_of
from benchmarks.pcr.tasks import SETS, Task, read_values

MOST_CHANNELS = 21
MOST_ROWS = {"training": 8192, "validation": 2048, "test": 4096}
BATCH_ROWS = 64


class Frozen(NamedTuple):
    """What the frozen model makes of a split's rows, and the CPU time that this took."""

    features: Tensor
    location: Tensor
    scale: Tensor
    seconds: float


class Problem:
    def __init__(self, model: str, name: str, data: Path, cache: Path) -> None:
        self.backbone, self._cache = BACKBONES[model], cache / f"{model}-{name}.pt"
        values = read_values(data, name)[:, :MOST_CHANNELS]
        task = Task.of(values, self.backbone.lookback, self.backbone.horizon, SETS[name][0])
        self.channels = values.shape[1]
        self.windows = {  # inputs [B, L, C] and targets [B, H, C], oldest first
            split: next(getattr(task, split).sample(most, most // self.channels))
            for split, most in MOST_ROWS.items()
        }
        self.rows = {split: tuple(map(rows_of, pair)) for split, pair in self.windows.items()}

    def model(self) -> Any:
        """A frozen copy of the pretrained model, with dropout off."""
        return copy.deepcopy(self._pretrained)

    def call(self, model: Any, rows: Tensor) -> Tensor:
        return self.backbone.forecast(model(self.backbone.inputs(rows)))

    def through_head(self, model: Any, split: str, rows: Tensor) -> Tensor:
        """The forecast of a model that differs from the frozen one only in its head."""
        features, location, scale = (each[rows] for each in self.frozen[split][:3])
        head = model.get_submodule(self.backbone.head)
        return self.backbone.from_features(head, features) * scale[..., None] + location[..., None]

    def batches(self, split: str) -> list[tuple[Any, ...]]:
        parts = (each.split(BATCH_ROWS // self.channels) for each in self.windows[split])
        return list(map(self.backbone.batch, *parts))

    def replay(self, model: Any) -> float:
        """Let the model reuse the frozen pass if it can, and return the seconds that this saves a fit."""
        known = {
            row.numpy().tobytes(): features
            for split, (rows, _) in self.rows.items()
            for row, features in zip(rows, self.frozen[split].features, strict=True)
        }

        def features(rows: Tensor) -> Tensor:
            return torch.stack([known[row.numpy().tobytes()] for row in rows])

        return self.frozen_seconds if self.backbone.replay(model, features) else 0.0

    @property
    def frozen_seconds(self) -> float:
        """The frozen pass is shared, but each method that needs it is charged for it."""
        return self.frozen["training"].seconds + self.frozen["validation"].seconds

    @cached_property
    def frozen(self) -> dict[str, Frozen]:
        if not self._cache.exists():
            torch.save({split: tuple(self._freeze(split)) for split in self.rows}, self._cache)
        return {split: Frozen(*values) for split, values in torch.load(self._cache).items()}

    @cached_property
    def _pretrained(self) -> Any:
        return self.backbone.load().eval().requires_grad_(False)

    @torch.no_grad()
    def _freeze(self, split: str) -> Frozen:
        model, rows, features = self.model(), self.rows[split][0], []
        head = model.get_submodule(self.backbone.head)
        head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
        started = time.process_time()
        for batch in rows.split(BATCH_ROWS):
            self.call(model, batch)
        seconds = time.process_time() - started
        return Frozen(torch.cat(features), *self.backbone.location_and_scale(model, rows), seconds)
