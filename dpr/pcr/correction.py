"""The tensors that PCR adds to a backbone, and the correction that they make."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GATE_TENSORS = ("gate_in", "gate_bias", "gate_out", "offsets")


class Correction(nn.Module):
    """Head features [B, C, F] -> corrections [B, C, H]. Expert e maps z to `z @ down[e].T @ up[e]`.

    Sizes come from a fit or from a loaded state. A tensor that is not in use is empty.
    """

    alpha: Tensor  # []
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
        self.register_buffer("alpha", torch.ones(()))
        for name in ("down", "up", "weights", *GATE_TENSORS):
            self.register_buffer(name, tensors.get(name, torch.empty(0)))

    def mixture(self, features: Tensor, channels: Tensor | None = None) -> Tensor:
        """The weights for these windows: [C, E], or [B, C, E] with a gate. `channels` numbers named rows."""
        if not self.gate_in.numel():
            return self.weights if channels is None else self.weights[channels]
        hidden = F.linear(features, self.gate_in, self.gate_bias).relu()
        logits = F.linear(hidden, self.gate_out) + (
            self.offsets if channels is None else self.offsets[channels]
        )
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
        gains = self.alpha * self.mixture(features, channels)
        if scale is not None:
            gains = gains * scale.unsqueeze(-1)
        return (self.codes(features) * gains.unsqueeze(-1)).flatten(-2) @ self.up.flatten(0, 1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, buffer in list(self.named_buffers()):
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_zeros(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args)
