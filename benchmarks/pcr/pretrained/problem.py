"""One model on one data set: the windows that every method gets, and the frozen model's pass over them."""

import copy
import time
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import datasets
from benchmarks.pcr.pretrained.backbones import BACKBONES
from dpr.tables.splits import split_rows

MOST_SERIES = 21
MOST_ROWS = {"training": 4096, "validation": 2048, "test": 2048}
INFERENCE_ROWS = 16  # in a batch


class Rows(NamedTuple):
    """Windows of single series in their own units, oldest first."""

    contexts: Tensor  # padded with NaN before the start of the series
    targets: Tensor
    series: Tensor


class Frozen(NamedTuple):
    """What the frozen model makes of a split's rows, and the CPU time that this took."""

    features: Tensor
    location: Tensor
    scale: Tensor
    seconds: float


class Problem:
    def __init__(self, model: str, name: str, data: Path, cache: Path) -> None:
        self.backbone, self._cache = BACKBONES[model], cache / f"{model}-{name}.pt"
        values = torch.tensor(datasets.read(name, data).to_numpy().T[:MOST_SERIES], dtype=torch.float32)
        context, shortest, horizon = self.backbone.context, self.backbone.shortest, self.backbone.horizon
        parts = split_rows(values.shape[1], shortest, horizon, "tslib", datasets.SOURCES[name].file)
        self.deviations = values[:, parts.train].std(1)
        windows = F.pad(values, (context, 0), value=torch.nan).unfold(1, context + horizon, 1)
        generator, self.rows = torch.Generator().manual_seed(0), {}
        for (split, most), part in zip(MOST_ROWS.items(), parts, strict=True):
            choices = part.stop - horizon + 1 - (part.start + shortest)
            drawn = torch.stack([torch.randperm(choices, generator=generator) for _ in values])
            drawn = part.start + shortest + drawn[:, : most // len(values)]
            origins, order = drawn.flatten().sort(stable=True)
            series = order // drawn.shape[1]
            contexts, targets = windows[series, origins].split([context, horizon], 1)
            self.rows[split] = Rows(contexts, targets, series)

    def errors(self, forecast: Tensor, split: str) -> dict[str, list[float]]:
        """Each series' mean errors."""
        _, targets, series = self.rows[split]
        squared = (forecast[:, forecast.shape[1] // 2] - targets).square().mean(1)
        errors = {"mse": squared, "loss": self.backbone.loss(forecast, targets)}
        return {name: (series.bincount(rows) / series.bincount()).tolist() for name, rows in errors.items()}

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

    def batches(self, split: str) -> list[tuple[Tensor, ...]]:
        """What `PCR.fit` takes."""
        parts = zip(*(each.split(256) for each in self.rows[split]), strict=True)
        return [(self.backbone.inputs(contexts), targets, series) for contexts, targets, series in parts]

    def replay(self, model: Any) -> float:
        """Let the model reuse the frozen pass if it can, and return the seconds that this saves a fit."""
        known = {
            _key(row): features
            for split, rows in self.rows.items()
            for row, features in zip(rows.contexts, self.frozen[split].features, strict=True)
        }

        def features(rows: Tensor) -> Tensor:
            return torch.stack([known[_key(row)] for row in rows])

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
        model, rows, features = self.model(), self.rows[split].contexts, []
        head = model.get_submodule(self.backbone.head)
        head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
        started = time.process_time()
        for batch in rows.split(INFERENCE_ROWS):
            self.call(model, batch)
        seconds = time.process_time() - started
        return Frozen(torch.cat(features), *self.backbone.location_and_scale(model, rows), seconds)


def _key(row: Tensor) -> bytes:
    return row[row.isfinite()].numpy().tobytes()
