"""The two pretrained models, behind one interface. Both forecast each row, one series' window, on its own."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Backbone:
    """Forecasts are [rows, quantiles, H]. A point forecast is one quantile."""

    repository: str
    context: int  # the most steps that a row has
    shortest: int  # the least, near the start of a series
    horizon: int
    head: str
    lora_targets: tuple[str, ...]

    def load(self) -> Any:
        raise NotImplementedError

    def inputs(self, rows: Tensor) -> Tensor:
        """What the model takes for rows [rows, L]."""
        raise NotImplementedError

    def forecast(self, output: Any) -> Tensor:
        raise NotImplementedError

    def location_and_scale(self, model: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, 1] each: how the model normalises these rows [rows, L]."""
        raise NotImplementedError

    def from_features(self, head: nn.Module, features: Tensor) -> Tensor:
        """The normalised forecast, from what enters the head."""
        raise NotImplementedError

    def replay(self, model: Any, features: Callable[[Tensor], Tensor]) -> bool:
        """Make a slow model look up what enters its head for given rows. Return whether it now does."""
        return False

    def loss(self, forecast: Tensor, targets: Tensor) -> Tensor:
        """[rows]: the kind of loss that the model was pretrained on, in the targets' units."""
        raise NotImplementedError


class ChronosBolt(Backbone):
    repository, shortest, horizon = "amazon/chronos-bolt-tiny", 256, 64
    head, lora_targets = "output_patch_embedding", ("q", "k", "v", "o")

    def __init__(self, context: int) -> None:
        self.context = context

    def load(self) -> Any:
        library = importlib.import_module("chronos.chronos_bolt")
        model = library.ChronosBoltModelForForecasting.from_pretrained(self.repository, use_kernels=False)
        model._input_embed_layer = "shared"  # peft asks for it
        return model

    def inputs(self, rows: Tensor) -> Tensor:
        return rows[:, rows.isfinite().any(0).int().argmax() :]  # padding that every row has only costs time

    def forecast(self, output: Any) -> Tensor:
        return output.quantile_preds

    def location_and_scale(self, model: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        return model.instance_norm(rows)[1]

    def from_features(self, head: nn.Module, features: Tensor) -> Tensor:
        return head(features).view(len(features), -1, self.horizon)

    def replay(self, model: Any, features: Callable[[Tensor], Tensor]) -> bool:
        model.encode = lambda context, mask: (features(context), model.instance_norm(context)[1], None, None)
        model.decode = lambda embeddings, mask, hidden: hidden
        return True

    def loss(self, forecast: Tensor, targets: Tensor) -> Tensor:
        error, levels = targets[:, None] - forecast, torch.linspace(0.1, 0.9, 9)[:, None]
        return 2 * torch.maximum(levels * error, (levels - 1) * error).mean((1, 2))


class TinyTimeMixer(Backbone):
    repository, context, shortest, horizon = "ibm-granite/granite-timeseries-ttm-r2", 512, 512, 96
    head, lora_targets = "head", ("fc1", "fc2")

    def load(self) -> Any:
        library = importlib.import_module("tsfm_public.models.tinytimemixer")
        return library.TinyTimeMixerForPrediction.from_pretrained(self.repository, use_kernels=False)

    def inputs(self, rows: Tensor) -> Tensor:
        return rows[..., None]

    def forecast(self, output: Any) -> Tensor:
        return output.prediction_outputs.mT

    def location_and_scale(self, model: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        return model.backbone.scaler(rows, torch.ones_like(rows))[1:]

    def from_features(self, head: nn.Module, features: Tensor) -> Tensor:
        return head(features, past_values=None).mT

    def loss(self, forecast: Tensor, targets: Tensor) -> Tensor:
        return (forecast[:, 0] - targets).square().mean(1)


BACKBONES = {
    "chronos-bolt-tiny": ChronosBolt(2048),  # all that it reads by default
    "chronos-bolt-tiny-256": ChronosBolt(256),
    "ttm-r2": TinyTimeMixer(),
}
