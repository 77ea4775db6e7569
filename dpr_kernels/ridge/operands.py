"""What a solver call is made of, and what a back end must provide.

Axes: N problems, E experts. A support is a set of at most k experts.
"""

import math
from typing import NamedTuple, Protocol

from torch import Tensor

MAX_EXPERTS = 1024
MAX_SUPPORTS = 10_000_000  # tens of milliseconds a problem on one core
MAX_SEARCHED_K = 23  # past this, even E = k has more supports than that

# csrc/ridge/search.h gives the reasons for these three.
SMALLEST_PIVOT = 2.0**-46
ROUNDING = 2.0**-50
RESCALE = 2.0**100


def count_supports(experts: int, k: int) -> int:
    """How many non-empty sets of at most k experts there are."""
    return sum([math.comb(experts, size) for size in range(1, k + 1)])


def not_semidefinite(problem: int, experts: int) -> ValueError:
    """The refusal of a dense call."""
    return ValueError(
        f"gram + ridge * I is not positive semi-definite in problem {problem} of the flattened batch, but "
        f"should be with k >= E = {experts}: any other problem needs an exact search, which is limited to "
        f"{MAX_SUPPORTS:,} supports. If rounding is the cause, add a ridge or use sparse_ridge_fit"
    )


class Problems(NamedTuple):
    """Tensors of one dtype, on one device, with any strides."""

    gram: Tensor  # [N, E, E]
    rhs: Tensor  # [N, E]
    ridge: Tensor | None  # [N]
    shift: float  # added to every ridge, so that a plain number needs no tensor
    k: int  # 1 to E; E itself if past MAX_SEARCHED_K, which makes the call dense


class Backend(Protocol):
    """A back end is a module with these three functions.

    Its arguments are checked, and hold at least one problem. `w` and `dw` are [N, E]. Inputs have any
    strides. Outputs are contiguous and arrive uninitialised; one that is None is not wanted.
    """

    def refusal(self, gram: Tensor, k: int) -> str | None:
        """Why this back end cannot take the call. `gram` may be a fake tensor."""

    def forward(self, problems: Problems, w: Tensor) -> None:
        """Fill `w`."""

    def backward(self, problems: Problems, w: Tensor, dw: Tensor, grads: list[Tensor | None]) -> None:
        """Fill the gradients of gram, rhs and ridge."""
