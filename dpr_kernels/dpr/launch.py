"""Allocates a checked call's outputs and hands it to a back end. With no back end it only allocates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpr_kernels.dpr.operands import Backend, Params, Sizes, unflatten


class Job(NamedTuple):
    """What the checks found."""

    kernels: Backend | None
    sizes: Sizes
    readable: bool  # no tensor has to be copied first


def is_readable(tensors: Sequence[Tensor | None]) -> bool:
    """Only x and dy may have strides, and only tau and gamma can be fp64 here."""
    return all(t is None or (t.is_contiguous() and t.dtype is not torch.float64) for t in tensors)


def _made_readable(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [t if t is None else (t.float() if t.dtype is torch.float64 else t).contiguous() for t in tensors]


def _sequences(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x.reshape(-1, *x.shape[-2:])


def _like(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return torch.empty_like(x)  # the keyword costs a microsecond
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _per_token(x: Tensor, width: int) -> Tensor:
    *tokens, _ = x.shape
    return x.new_empty(*tokens, width, dtype=torch.float32)  # torch parses separate sizes fastest


def forward(
    job: Job, x: Tensor, params: Params[Tensor], causal: bool, want_routing: bool, want_preact: bool
) -> list[Tensor]:
    """Return y, then the routing weights and the pre-activation where asked for."""
    kernels, sizes, readable = job
    if not readable:
        params = unflatten(_made_readable(params.flat()), len(sizes.widths))
    y = _like(x)
    routing = _per_token(x, sizes.patterns) if want_routing else None
    preact = _per_token(x, sizes.context) if want_preact else None
    if kernels and y.numel():
        kernels.forward(_sequences(x), params, sizes, causal, y, routing, preact)
    return [output for output in (y, routing, preact) if output is not None]


def backward(job: Job, tensors: Sequence[Any], causal: bool, wanted: Sequence[bool]) -> list[Tensor | None]:
    """Return the gradient of x and of each flattened parameter where it is wanted, else None."""
    kernels, sizes, readable = job
    x, *flat, preact, dy, drouting = tensors
    if not readable:
        *flat, preact, drouting = _made_readable((*flat, preact, drouting))
    dx = _like(x) if wanted[0] else None
    pairs = zip(flat, wanted[1:], strict=True)
    grads = [torch.empty_like(t) if want and t is not None else None for t, want in pairs]
    if kernels and not x.numel():
        grads = [None if gradient is None else gradient.zero_() for gradient in grads]
    elif kernels:
        params, slots = unflatten(flat, len(sizes.widths)), unflatten(grads, len(sizes.widths))
        kernels.backward(_sequences(x), params, sizes, causal, preact, _sequences(dy), drouting, dx, slots)
    return [dx, *grads]
