"""The paper's baseline: a sparse mixture of experts with noisy top-k gating (Shazeer et al., 2017)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BALANCE_WEIGHT = 0.01  # Switch Transformer's (Fedus et al., 2022), as is the form of that loss


class _AddLoss(torch.autograd.Function):
    """Return x, and backpropagate `loss` too. `Forecaster` computes its own loss from the forecast alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())


class MoE(nn.Module):
    """[..., d] -> the same: the gated sum of a token's `top_k` experts, each d -> d/2 -> d."""

    def __init__(self, d_model: int, top_k: int, num_experts: int = 8) -> None:
        super().__init__()
        self.top_k = top_k
        self.gate, self.noise = (nn.Linear(d_model, num_experts, bias=False) for _ in range(2))
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(d_model, d_model // 2), nn.GELU(), nn.Linear(d_model // 2, d_model))
            for _ in range(num_experts)
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        logits = self.gate(tokens)
        if self.training:
            logits = logits + torch.randn_like(logits) * F.softplus(self.noise(tokens))
        best, chosen = logits.topk(self.top_k)
        # Sorted by expert, so that each computes its own tokens and no others.
        order = chosen.flatten().argsort(stable=True)
        loads = chosen.flatten().bincount(minlength=len(self.experts))
        rows = order // self.top_k
        batches = tokens.index_select(0, rows).split(loads.tolist())
        outputs = torch.cat([expert(batch) for expert, batch in zip(self.experts, batches, strict=True)])
        gated = outputs * best.softmax(-1).flatten()[order, None]
        y = torch.zeros_like(tokens).index_add_(0, rows, gated).view_as(x)
        if not self.training:
            return y
        imbalance = len(self.experts) * (loads / len(rows) * logits.softmax(-1).mean(0)).sum()
        return _AddLoss.apply(y, BALANCE_WEIGHT * imbalance)
