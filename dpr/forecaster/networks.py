"""The module that a Forecaster trains: a built-in one, or a copy of the user's."""

import contextlib
import inspect
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpr.common.deepcopy import copy_module
from dpr.common.messages import argument
from dpr.forecaster.run_format import as_json
from dpr.layer import DPR, dpr_layers
from dpr.models import MODELS, DPRNet
from dpr.training.windows import Windows


@dataclass(frozen=True)
class Blueprint:
    """How to build a network, once its sizes are known."""

    model: str | nn.Module
    options: dict[str, Any]  # a built-in model's
    adapter: dict[str, Any] | bool  # whether DPR is to be attached, or `attach_dpr`'s options for it
    wide_patches: bool = False  # so that a look-back past 96 rows costs no more than 96

    def __post_init__(self) -> None:
        if isinstance(self.model, str):
            _check_options(self.model, self.options)
        elif not isinstance(self.model, nn.Module):
            raise TypeError(f"model is {self.model!r:.80}, but should be a name or an instance of nn.Module")
        elif self.options:
            raise ValueError("model_options are for the built-in models; build your module with its own")
        as_json([self.options, self.adapter])  # what cannot be saved is refused before training

    @property
    def name(self) -> str:
        name = self.model if isinstance(self.model, str) else type(self.model).__name__
        return name if self.adapter is False else f"{name} + DPR"

    def build(
        self, lookback: int, horizon: int, channels: int, device: torch.device, backend: str
    ) -> nn.Module:
        if isinstance(self.model, str):
            patches = {}
            if self.wide_patches and "patch_length" not in self.options and "stride" not in self.options:
                stride = 8 * math.ceil(lookback / 96)
                patches = {"patch_length": 2 * stride, "stride": stride}
            network = MODELS[self.model](lookback, horizon, channels, **self.options, **patches)
        else:
            network = copy_module(self.model)
        if self.adapter is not False:
            from dpr.adapter import attach_dpr

            attach_dpr(network, **({} if self.adapter is True else self.adapter))
        if backend != "auto":
            for layer in dpr_layers(network):
                layer.backend = backend
        return network.to(device).float().eval()  # `to(float32)` would make complex weights real


def choose_device(name: torch.device | str | None) -> torch.device:
    if name is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        raise ValueError(f"{argument('device')} is {str(name)!r}, but should be 'cpu', 'cuda' or 'cuda:N'")
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise ValueError(f"{argument('device')} is {str(device)!r}, but PyTorch sees {gpus} GPUs")
    return device


def _check_options(model: str, options: Mapping[str, Any]) -> None:
    makers = [MODELS[model], DPR] if MODELS[model] is DPRNet else [MODELS[model]]
    known = {
        name: None
        for maker in makers
        for name, parameter in inspect.signature(maker).parameters.items()
        if parameter.default is not parameter.empty and name not in ("backend", "device", "dtype")
    }
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"model {model!r} has no option {unknown[0]!r}; it has {', '.join(known)}")


@contextlib.contextmanager
def shapes_checked(network: nn.Module, windows: Windows) -> Iterator[None]:
    """Try `network` on one window, and while entered refuse any output that would only broadcast."""
    horizon = windows.horizon

    def check(_: nn.Module, arguments: tuple[Tensor, ...], output: object) -> None:
        expected = [len(arguments[0]), horizon, arguments[0].shape[2]]
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if found != expected:
            raise ValueError(f"the model returned {found}, but should return [B, horizon, C] = {expected}")

    inputs, _ = next(windows.batches(1))
    with network.register_forward_hook(check):
        try:
            network(inputs)  # a forced back end refuses here too, before any progress bar
        except (RuntimeError, TypeError, IndexError) as error:
            shape = list(inputs.shape)
            raise ValueError(f"the model cannot take [B, lookback, C] = {shape}: {error}") from error
        yield
