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
        self._sums = windows.view.new_zeros(3, dtype=torch.float64)
        self._by_channel = windows.view.new_zeros(3, windows.view.shape[2], dtype=torch.float64)

    def add(self, errors: Tensor, targets: Tensor) -> None:
        sums, known = self._sums, errors.new_tensor(errors[..., 0].numel(), dtype=torch.int64)
        sums[2] += len(errors)
        if self._has_gaps:  # masked by the targets, so that a NaN forecast still shows
            missing = targets.isnan()
            errors, known = errors.masked_fill(missing, 0), known - missing.sum((0, 1))
            sums[2] -= missing.flatten(1).all(1).count_nonzero()
        errors = errors.double()
        self._by_channel[2] += known
        for row, terms in enumerate((errors.square(), errors)):
            sums[row] += terms.sum()
            self._by_channel[row] += terms.sum((0, 1))

    def means(self) -> dict[str, float]:
        """The MSE, the MAE, and the number of windows that have a known target."""
        mse, mae = (self._sums[:2] / self._by_channel[2].sum()).tolist()
        return {"mse": mse, "mae": mae, "windows": int(self._sums[2])}

    def by_channel(self) -> np.ndarray:
        """Each channel's MSE and MAE, [2, C]."""
        return (self._by_channel[:2] / self._by_channel[2]).cpu().numpy()


@torch.no_grad()
def errors_of(
    model: nn.Module, windows: Windows, batch_size: int, observe: _Observer | None = None
) -> Errors:
    """`observe` is given each batch's inputs and absolute errors, which are NaN where a target is missing."""
    model.eval()
    sums = Errors(windows)
    for inputs, targets in windows.batches(batch_size):
        errors = (model(inputs.clone() if observe else inputs) - targets).abs_()  # it may write to them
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
        modulation = layer.modulation(x)
        self._backends.add(layer.backend_for(x))
        self._total += modulation.abs().sum().item()
        self._count += modulation.numel()

    def summary(self) -> dict[str, Any]:
        if not self._count:
            return {"backend": None, "mean_modulation": None}
        return {"backend": "+".join(sorted(self._backends)), "mean_modulation": self._total / self._count}
