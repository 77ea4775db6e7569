"""A model's errors over a set of windows, and what its DPR layers did there."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from dpr.data.windows import Windows
from dpr.layer import DPR, dpr_layers


@torch.no_grad()
def score(model: nn.Module, windows: Windows, batch_size: int) -> dict[str, float]:
    """Return the mean squared and absolute errors. Every window counts the same, whatever its batch."""
    model.eval()
    sums = torch.zeros(2, dtype=torch.float64, device=windows.view.device)
    count = 0
    for inputs, targets in windows.batches(batch_size):
        error = (model(inputs) - targets).double()
        sums += torch.stack([error.square().sum(), error.abs().sum()])
        count += error.numel()
    mse, mae = (sums / count).tolist()
    return {"mse": mse, "mae": mae, "windows": len(windows)}


class DPRWatch(contextlib.ExitStack):
    """While entered, records the back ends that a model's DPR layers run on, and their mean |gamma * m|."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._backends: set[str] = set()
        self._total, self._count = 0.0, 0
        for layer in dpr_layers(model):
            self.enter_context(layer.register_forward_pre_hook(self._record))

    def _record(self, layer: DPR, arguments: tuple[Tensor, ...]) -> None:
        modulation = layer.modulation(arguments[0])
        self._backends.add(layer.backend_for(arguments[0]))
        self._total += modulation.abs().sum().item()
        self._count += modulation.numel()

    def summary(self) -> dict[str, Any]:
        if not self._count:
            return {"backend": None, "mean_modulation": None}
        return {"backend": "+".join(sorted(self._backends)), "mean_modulation": self._total / self._count}
