"""A model's errors over a set of windows, and what its DPR layers did there."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpr.layer import DPR, dpr_layers
from dpr.training.windows import Windows

_Observer = Callable[[Tensor, Tensor], None]


class Errors:
    """Sums of absolute and squared errors. Every known target counts the same, whatever its batch."""

    def __init__(self, windows: Windows) -> None:
        self._has_gaps = windows.has_gaps
        channels = windows.view.shape[2]
        self._squared = windows.view.new_zeros(channels, dtype=torch.float64)
        self._absolute = torch.zeros_like(self._squared)
        self._known_targets = torch.zeros_like(self._squared)
        self._scored_windows = windows.view.new_zeros((), dtype=torch.int64)

    def add(self, errors: Tensor, targets: Tensor) -> None:
        """Count a batch's absolute errors, [B, H, C]."""
        windows, horizon, _ = errors.shape
        self._known_targets += windows * horizon
        self._scored_windows += windows
        if self._has_gaps:  # masked by the targets, so that a NaN forecast still shows
            missing = targets.isnan()
            errors = errors.masked_fill(missing, 0)
            self._known_targets -= missing.sum((0, 1))
            self._scored_windows -= missing.flatten(1).all(1).count_nonzero()
        errors = errors.double()
        self._squared += errors.square().sum((0, 1))
        self._absolute += errors.sum((0, 1))

    def means(self) -> dict[str, float]:
        """The MSE, the MAE, and the number of windows that have a known target."""
        count = self._known_targets.sum()
        return {
            "mse": float(self._squared.sum() / count),
            "mae": float(self._absolute.sum() / count),
            "windows": int(self._scored_windows),
        }

    def by_channel(self) -> np.ndarray:
        """Each channel's MSE and MAE, [2, C]."""
        return (torch.stack([self._squared, self._absolute]) / self._known_targets).cpu().numpy()


@torch.no_grad()
def errors_of(
    model: nn.Module, windows: Windows, batch_size: int, observe: _Observer | None = None
) -> Errors:
    """`observe` is given each batch's inputs and absolute errors, which are NaN where a target is missing."""
    model.eval()
    sums = Errors(windows)
    for inputs, targets in windows.batches(batch_size):
        forecast = model(inputs.clone() if observe else inputs)  # a user's model may write to its inputs
        errors = (forecast - targets).abs_()
        if observe:
            observe(inputs, errors)
        sums.add(errors, targets)
    return sums


def score(
    model: nn.Module, windows: Windows, batch_size: int, observe: _Observer | None = None
) -> dict[str, float]:
    return errors_of(model, windows, batch_size, observe).means()


class DPRWatch(contextlib.ExitStack):
    """While entered, records the back ends that a model's DPR layers run on, and their mean |gamma * m|."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._backends: set[str] = set()
        self._total, self._count = 0.0, 0
        for layer in dpr_layers(model):
            self.enter_context(layer.register_forward_pre_hook(self._record, with_kwargs=True))

    def _record(self, layer: DPR, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
        x = arguments[0] if arguments else keywords["x"]
        modulation = layer.modulation(x, mask=keywords.get("mask"))
        self._backends.add(layer.backend_for(x))
        self._total += modulation.abs().sum().item()
        self._count += modulation.numel()

    def summary(self) -> dict[str, Any]:
        if not self._count:
            return {"backend": None, "mean_modulation": None}
        return {"backend": "+".join(sorted(self._backends)), "mean_modulation": self._total / self._count}
