"""What a DPR call is made of, and what a back end must provide.

Axes: N sequences, L positions, d channels, n branches, d_c context features, K patterns.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
NORM_EPS = 1e-12  # as F.normalize


class Params(NamedTuple, Generic[T]):
    """One value for each of the op's parameters: the tensors themselves, or their gradients."""

    conv_weights: Sequence[T]  # n of [d, 1, k_i]
    conv_biases: Sequence[T]  # n of [d], or none at all
    proj_weight: T  # [d_c, n*d]
    proj_bias: T | None  # [d_c]
    centroids: T  # [K, d_c]
    basis: T  # [K, d]
    tau: T  # one element
    gamma: T  # one element

    def flat(self) -> tuple[T | None, ...]:
        return (*self[0], *self[1], *self[2:])


Flat = Sequence[Tensor | None]  # as `Params.flat` gives them


def unflatten(flat: Sequence, branches: int) -> Params:
    """The inverse of `Params.flat`."""
    return Params(flat[:branches], flat[branches:-6], *flat[-6:])


class Sizes(NamedTuple):
    length: int  # L
    channels: int  # d
    context: int  # d_c
    patterns: int  # K
    widths: tuple[int, ...]  # k_i


class Options(NamedTuple):
    branches: int  # n
    causal: bool
    top_k: int | None
    return_routing: bool
    history: int  # rows at the start of each sequence of x that only the convolutions read
    autocast: torch.dtype | None  # as it was when the forward pass ran


def left_padding(width: int, causal: bool) -> int:
    """How many earlier positions a convolution sees. Even widths lean right, as "same" padding does."""
    return width - 1 if causal else (width - 1) // 2


class Backend(Protocol):
    """A back end is a module with these three functions.

    Its arguments are checked, on one device, and hold at least one token. `x` and `dy` are [N, L, d] with
    any strides. All else is contiguous, though aligned only to its element size. Each parameter is fp32,
    fp16 or bf16 whatever the others are, and its gradient has its dtype. `y`, `dy` and `dx` have x's dtype;
    `routing` (N*L x K), its gradient and `preact` (N*L x d_c) are fp32. Outputs arrive uninitialised,
    and one that is None is not wanted.

    `mask` is None, or a bool for each row of x. The convolutions read a padded token as zero. Its y is its x,
    its dx is its dy, its routing is zero and its preact is finite. It adds to no other gradient, whatever
    its x, dy and drouting hold.

    With `options.history`, which only a causal forward pass has, x and the mask have history + L rows a
    sequence, and the outputs have L. `options.top_k` keeps the largest logits, the first of equal ones.
    Under `options.autocast` the large products take the operands that an x of that dtype would get.

    Only `cpu` gets packed sequences, whose `cu_seqlens` is then one more argument to either pass.
    """

    def refusal(self, x: Tensor, sizes: Sizes) -> str | None:
        """Why this back end cannot take the call. `x` may be a fake tensor with symbolic sizes."""

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        params: Flat,
        sizes: Sizes,
        options: Options,
        y: Tensor,
        routing: Tensor | None,
        preact: Tensor | None,
    ) -> None:
        """Fill `y`, `routing`, and `preact`, the projection's output before the GELU."""

    def backward(
        self,
        x: Tensor,
        mask: Tensor | None,
        params: Flat,
        sizes: Sizes,
        options: Options,
        preact: Tensor,
        dy: Tensor,
        drouting: Tensor | None,
        dx: Tensor | None,
        grads: Flat,
    ) -> None:
        """Fill `dx` and `grads`."""
