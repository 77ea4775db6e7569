"""A model's errors over a set of windows, and what its DPR layers did there."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpr.layer import DPR, dpr_layers
from dpr.training.windows import Windows


@torch.no_grad()
def score(
    model: nn.Module,
    windows: Windows,
    batch_size: int,
    observe: Callable[[Tensor, Tensor], None] | None = None,
) -> dict[str, float]:
    """Return the mean squared and absolute errors. Every known target counts the same, whatever its batch.

    "windows" counts those that have a known target.
    `observe` is given each batch's inputs and absolute errors, which are NaN where the target is missing.
    """
    model.eval()
    sums = torch.zeros(4, dtype=torch.float64, device=windows.view.device)
    for inputs, targets in windows.batches(batch_size):
        errors = (model(inputs.clone() if observe else inputs) - targets).abs_()  # it may write to them
        if observe:
            observe(inputs, errors)
        sums[2] += errors.numel()
        sums[3] += len(errors)
        if windows.has_gaps:  # masked by the targets, so that a NaN forecast still shows
            missing = targets.isnan()
            errors = errors.masked_fill(missing, 0)
            sums[2] -= missing.count_nonzero()
            sums[3] -= missing.flatten(1).all(1).count_nonzero()
        errors = errors.double()
        sums[1] += errors.sum()
        sums[0] += errors.square_().sum()
    mse, mae = (sums[:2] / sums[2]).tolist()
    return {"mse": mse, "mae": mae, "windows": int(sums[3])}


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
