"""The tensors that PCR adds to a backbone, and the correction that they make."""

import copy
import math
import statistics
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpr.pcr.coverage import empty_ranges, unbounded_ranges

GATE_TENSORS = ("gate_in", "gate_bias", "gate_out", "offsets")
_BY_CHANNEL = ("alpha", "validated", "weights", "offsets")


class Correction(nn.Module):
    """Head features [B, C, F] -> corrections [B, C, H]. Expert e maps z to `z @ down[e].T @ up[e]`.

    Sizes come from a fit or from a loaded state. A tensor that is not in use is empty.
    """

    alpha: Tensor  # [C]: each channel's strength
    validated: Tensor  # [C, 2, 3]: see `dpr.pcr.coverage`
    down: Tensor  # [E, r, F]
    up: Tensor  # [E, r, H]
    weights: Tensor  # [C, E]; with a gate, only a record of its mean choice
    gate_in: Tensor  # [hidden, F]
    gate_bias: Tensor  # [hidden]
    gate_out: Tensor  # [E, hidden]
    offsets: Tensor  # [C, E], added to the gate's logits

    def __init__(self, k: int, **tensors: Tensor) -> None:
        super().__init__()
        self.k = k
        for name in ("down", "up", "weights", *GATE_TENSORS):
            self.register_buffer(name, tensors.get(name, torch.empty(0)))
        self.register_buffer("alpha", self.weights.new_ones(len(self.weights)))
        self.register_buffer("validated", empty_ranges(len(self.weights), self.weights.device))

    @property
    def mean_alpha(self) -> float:
        return statistics.fmean(self.alpha.tolist() or [0.0])

    @property
    def size(self) -> int:
        """The number of learned values."""
        return sum(tensor.numel() for tensor in self.buffers() if tensor.is_floating_point())

    def with_channels(self, channels: Sequence[int]) -> Self:
        """A copy that has only these channels, in this order."""
        chosen = copy.deepcopy(self)
        for name in _BY_CHANNEL:
            if (tensor := self.get_buffer(name)).numel():
                setattr(chosen, name, tensor[list(channels)])
        return chosen

    def joined(self, other: "Correction") -> Self:
        """A copy that also has the channels of `other`, whose experts are the same."""
        both = copy.deepcopy(self)
        for name in _BY_CHANNEL:
            setattr(both, name, torch.cat([self.get_buffer(name), other.get_buffer(name)]))
        return both

    def mixture(self, features: Tensor, channels: Tensor | None = None) -> Tensor:
        """The weights for these windows: [C, E], or [B, C, E] with a gate. `channels` numbers named rows."""
        if not self.gate_in.numel():
            return of_rows(self.weights, channels)
        hidden = F.linear(features, self.gate_in, self.gate_bias).relu()
        logits = F.linear(hidden, self.gate_out) + of_rows(self.offsets, channels)
        kept = torch.full_like(logits, -math.inf).scatter(-1, logits.topk(self.k).indices, 0.0)
        mixture = (logits + kept).softmax(-1)
        if self.k > 1:
            return mixture
        soft = logits.softmax(-1)  # a lone weight is always 1, so it borrows the dense softmax's gradient
        return mixture + (soft - soft.detach())

    def codes(self, features: Tensor) -> Tensor:
        """[..., F] -> [..., E, r]"""
        down = self.down
        return F.linear(features, down.flatten(0, 1)).view(features.shape[:-1] + down.shape[:2])

    def forward(self, features: Tensor, scale: Tensor | None, channels: Tensor | None = None) -> Tensor:
        # For one window, each call here costs more than its arithmetic, so there are as few as can be.
        gains = of_rows(self.alpha, channels).unsqueeze(-1) * self.mixture(features, channels)
        if scale is not None:
            gains = gains * scale.unsqueeze(-1)
        return (self.codes(features) * gains.unsqueeze(-1)).flatten(-2) @ self.up.flatten(0, 1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _upgrade(state_dict, prefix)
        for name, buffer in list(self.named_buffers()):
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_zeros(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _upgrade(self._buffers, "")


def of_rows(values: Tensor, channels: Tensor | None) -> Tensor:
    """The `values` [C, ...] of these channels; all of them, for rows that are in the channels' order."""
    return values if channels is None else values[channels]


def _upgrade(tensors: dict[str, Any], prefix: str) -> None:
    """Up to 0.2.0, a saved correction had one strength, and applied to any input."""
    alpha = tensors.get(f"{prefix}alpha")
    if alpha is not None and alpha.dim() == 0:
        channels = len(tensors[f"{prefix}weights"])
        tensors[f"{prefix}alpha"] = alpha.repeat(channels)
        tensors[f"{prefix}validated"] = unbounded_ranges(channels, alpha.device)
