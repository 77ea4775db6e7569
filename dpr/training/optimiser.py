"""`torch.optim.Adam` in its quickest safe form, and its state as flat tensors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def adam(parameters: Sequence[Tensor], learning_rate: float) -> torch.optim.Adam:
    """The fused kernel takes no complex tensor, and walks memory in order, whatever the strides are."""
    fused = all(p.is_contiguous() and p.is_floating_point() for p in parameters)
    return torch.optim.Adam(parameters, learning_rate, fused=fused or None)


def flat_state(optimiser: torch.optim.Adam, prefix: str) -> dict[str, Tensor]:
    state = optimiser.state_dict()["state"]
    return {f"{prefix}{index}.{name}": t for index, each in state.items() for name, t in each.items()}


def load_flat_state(optimiser: torch.optim.Adam, tensors: Mapping[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        index, _, name = key.partition(".")
        state[int(index)][name] = tensor
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
