"""Allocates a checked call's outputs and hands it to a back end. With no back end it only allocates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dpr.operands import Backend, Params, Sizes, unflatten


def _sequences(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x.reshape(-1, *x.shape[-2:])


def _like(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return torch.empty_like(tensor)  # the keyword costs a microsecond, a dozen times a call
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _per_token(x: Tensor, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=torch.float32)


def forward(
    kernels: Backend | None,
    x: Tensor,
    params: Params[Tensor],
    sizes: Sizes,
    causal: bool,
    want_routing: bool,
    want_preact: bool,
) -> list[Tensor]:
    """Return y, then the routing weights and the pre-activation where asked for."""
    y = _like(x)
    routing = _per_token(x, sizes.patterns) if want_routing else None
    preact = _per_token(x, sizes.context) if want_preact else None
    if kernels and y.numel():
        kernels.forward(_sequences(x), params, sizes, causal, y, routing, preact)
    return [output for output in (y, routing, preact) if output is not None]


def backward(
    kernels: Backend | None,
    inputs: Sequence[Any],
    sizes: Sizes,
    causal: bool,
    preact: Tensor,
    dy: Tensor,
    drouting: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradient of each input (x, then the flattened parameters) that is wanted, else None."""
    gradients = [_like(t) if want and t is not None else None for t, want in zip(inputs, wanted, strict=True)]
    x, branches = inputs[0], len(sizes.widths)
    if kernels is None:
        return gradients
    if not x.numel():
        return [None if gradient is None else gradient.zero_() for gradient in gradients]
    params, grads = unflatten(inputs[1:], branches), unflatten(gradients[1:], branches)
    kernels.backward(
        _sequences(x), params, sizes, causal, preact, _sequences(dy), drouting, gradients[0], grads
    )
    return gradients
