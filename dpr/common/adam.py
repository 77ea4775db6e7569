"""`torch.optim.Adam` in its quickest safe form."""

from collections.abc import Sequence

import torch
from torch import Tensor


def adam(parameters: Sequence[Tensor], learning_rate: float) -> torch.optim.Adam:
    """The fused kernel takes no complex tensor, and walks memory in order, whatever the strides are."""
    fused = all(p.is_contiguous() and p.is_floating_point() for p in parameters)
    return torch.optim.Adam(parameters, learning_rate, fused=fused or None)
