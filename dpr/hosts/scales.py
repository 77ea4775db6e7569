"""How hosts normalise their windows.

Each rule takes the model, its window [B, L, C] and its output. It returns the factor [B, C] by which the
model multiplies what leaves its head, or None if this model's options turn the normalisation off.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpr.hosts.module_paths import attribute_at


class Deviation(NamedTuple):
    """The window's standard deviation, unless the model has an `option` that differs from `value`."""

    eps: float
    option: str = ""
    value: object = True

    def __call__(self, model: nn.Module, window: Tensor, output: Any) -> Tensor | None:
        if self.option and getattr(model, self.option) != self.value:
            return None
        window = window.to(torch.promote_types(window.dtype, torch.float32))
        return ((window - window.mean(1, keepdim=True)).square().mean(1) + self.eps).sqrt()


class ObservedDeviation(Deviation):
    """The deviation of the values that are there, for a model that may take NaN for a missing input."""

    def __call__(self, model: nn.Module, window: Tensor, output: Any) -> Tensor:
        window = window.to(torch.promote_types(window.dtype, torch.float32))
        observed = ~window.isnan()
        count = observed.sum(1, keepdim=True).clamp(min=1)
        centred = (window - window.where(observed, 0).sum(1, keepdim=True) / count).where(observed, 0)
        return (centred.square().sum(1) / count[:, 0] + self.eps).sqrt()


class RevIN(NamedTuple):
    """The deviation over the learned weight, as the module at `path` has them, if there is one."""

    path: str
    weight: str = "affine_weight"
    eps: float = 0.0  # for a module that does not hold its own

    def __call__(self, model: nn.Module, window: Tensor, output: Any) -> Tensor | None:
        norm = attribute_at(model, self.path)
        if norm is None or getattr(norm, "non_norm", False):
            return None
        eps, weight = getattr(norm, "eps", self.eps), getattr(norm, self.weight, None)
        deviation = Deviation(eps)(model, window, output)
        return deviation if weight is None else deviation / (weight.flatten() + eps**2)


class Reported(NamedTuple):
    """What the model returns as its scale, [B, 1, C]."""

    key: str = "scale"

    def __call__(self, model: nn.Module, window: Tensor, output: Any) -> Tensor | None:
        return output[self.key][:, 0]


class OwnScaler:
    """What the model's scaler gives for the window, where the output does not report it."""

    def __call__(self, model: Any, window: Tensor, output: Any, mask: Tensor | None = None) -> Tensor:
        _, _, scale = model.scaler(window, torch.ones_like(window) if mask is None else mask)
        return scale[:, 0, model.prediction_channel_indices or slice(None)]


Scale = Deviation | RevIN | Reported | OwnScaler
