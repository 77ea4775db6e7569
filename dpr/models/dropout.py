"""Dropout that draws one random number for each dropped element, instead of one for every element."""

import math

import torch
from torch import Tensor, nn

from dpr.common.tracing import is_tracing

_FEWEST_DROPPED = 1000  # below this, the extra calls cost more than the draws that they save


class Dropout(nn.Dropout):
    """The distribution of `nn.Dropout`, whose draws take up to a third of a training step on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        sparse = self.training and x.is_cpu and self.p < 1
        # A graph would keep one size's number of draws for every other size.
        if not sparse or torch.compiler.is_compiling() or is_tracing():
            return super().forward(x)
        if x.numel() * self.p < _FEWEST_DROPPED:
            return super().forward(x)
        scaled = x.reshape(-1) * (1 / (1 - self.p))
        return scaled.index_fill_(0, _dropped(x.numel(), self.p), 0).view_as(x)


def _dropped(size: int, p: float) -> Tensor:
    """Positions in range(size), each there with probability p: the gaps between them are geometric."""
    draws = int(size * p + 8 * math.sqrt(size * p))  # eight deviations to spare: too few once in 1e14 calls
    uniform = torch.rand(draws, dtype=torch.float32, device="cpu")
    gaps = uniform.neg_().log1p_().div_(math.log1p(-p)).long().add_(1)  # 1 + log(1 - u) / log(1 - p)
    positions = gaps.cumsum(0).sub_(1)
    return positions.where(positions < size, positions[0])  # spare draws drop the first position again
