"""How each routing chooses a channel's weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from dpr_kernels import sparse_ridge_solve

ROUTINGS = ("persistent", "global", "random", "input", "identity-input", "grouped")

_WEIGHT_RIDGE = 1e-6  # of a Gram matrix's mean diagonal: it settles ties, and covers fp32 rounding


class Bank(NamedTuple):
    """The experts that a routing really has, and how many of them a channel uses."""

    routing: str
    experts: int
    rank: int
    k: int

    @classmethod
    def of(cls, routing: str, experts: int, rank: int, k: int) -> "Bank":
        if routing == "global":
            return cls(routing, 1, experts * rank, 1)
        return cls(routing, experts, rank, 1 if routing == "grouped" else k)

    @property
    def gated(self) -> bool:
        return self.routing in ("input", "identity-input")

    @property
    def drawn(self) -> bool:
        """Whether a channel's weights owe nothing to its data."""
        return self.routing in ("random", "global")

    @property
    def solved(self) -> bool:
        """Whether the fit solves for weights. A gate starts from solved ones."""
        return self.routing == "persistent" or self.gated


def solve_weights(gram: Tensor, rhs: Tensor, k: int) -> Tensor:
    """[C, E, E], [C, E] -> [C, E], in fp64."""
    gram, rhs = gram.double(), rhs.double()
    size = gram.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
    size = size.where(size > 0, 1)
    return sparse_ridge_solve(gram / size[..., None], rhs / size, k, ridge=_WEIGHT_RIDGE)


def random_weights(channels: int, bank: Bank) -> Tensor:
    chosen = torch.rand(channels, bank.experts).topk(bank.k).indices
    return torch.zeros(channels, bank.experts).scatter_(1, chosen, 1 / bank.k)


def zero_unobserved(weights: Tensor, counts: Tensor, bank: Bank) -> Tensor:
    """A channel that had no target takes no expert, since any choice would be a guess."""
    return weights if bank.drawn else weights * (counts > 0)[:, None]
