"""The state of models and optimisers as flat tensors, which is all that safetensors stores."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor


def storable_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies, since safetensors refuses tied weights and strides."""
    for name, value in tensors.items():
        if not isinstance(value, Tensor):  # a module's `get_extra_state` may return anything
            raise TypeError(f"{name} is a {type(value).__name__}, but only tensors can be saved")
    return {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}


def strip_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo `state_dict(prefix=prefix)`."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def flat_state(optimiser: torch.optim.Adam, prefix: str) -> dict[str, Tensor]:
    state = optimiser.state_dict()["state"]
    return {f"{prefix}{index}.{name}": t for index, each in state.items() for name, t in each.items()}


def load_flat_state(optimiser: torch.optim.Adam, tensors: Mapping[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        index, _, name = key.partition(".")
        state[int(index)][name] = tensor
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
