"""Allocates a checked call's outputs and hands it to a back end. With no back end it only allocates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpr_kernels.dpr.operands import Backend, Options, Sizes, unflatten


class Checked(NamedTuple):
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


def _per_token(y: Tensor, width: int) -> Tensor:
    *tokens, _ = y.shape
    return y.new_empty(*tokens, width, dtype=torch.float32)  # torch parses separate sizes fastest


def forward(
    kernels: Backend | None, checked: Checked, inputs: Sequence[Any], options: Options, save: bool
) -> list[Tensor]:
    """Return y, then the routing weights and the pre-activation where asked for."""
    (sizes, readable), x = checked, inputs[0]
    if not readable:
        inputs = x, *_made_readable(inputs[1:])
    y = x.new_empty(*x.shape[:-2], sizes.length, sizes.channels) if options.history else _like(x)
    routing = _per_token(y, sizes.patterns) if options.return_routing else None
    preact = _per_token(y, sizes.context) if save else None
    if kernels and y.numel():
        params = unflatten(inputs[2:], options.branches)
        kernels.forward(_sequences(x), inputs[1], params, sizes, options, y, routing, preact)
    outputs = [y] if routing is None else [y, routing]
    return outputs if preact is None else [*outputs, preact]


def backward(
    kernels: Backend | None,
    checked: Checked,
    inputs: Sequence[Any],
    options: Options,
    extras: Sequence[Any],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradient of each input where it is wanted, else None."""
    (sizes, readable), (x, mask, *flat) = checked, inputs
    if history := options.history:
        # A row of history has the gradients of a token whose outputs nothing used.
        extras = [None if t is None else F.pad(t, (0, 0, history, 0)) for t in extras]
        sizes, options = sizes._replace(length=sizes.length + history), options._replace(history=0)
    preact, dy, drouting = extras
    if dy is None:
        dy = x.new_zeros(()).expand_as(x)
    if not readable:
        mask, *flat, preact, drouting = _made_readable((mask, *flat, preact, drouting))
    dx = _like(x) if wanted[0] else None
    pairs = zip(flat, wanted[2:], strict=True)
    grads = [torch.empty_like(t) if want and t is not None else None for t, want in pairs]
    if kernels and not x.numel():
        grads = [None if gradient is None else gradient.zero_() for gradient in grads]
    elif kernels:
        params, slots = unflatten(flat, options.branches), unflatten(grads, options.branches)
        x, dy = _sequences(x), _sequences(dy)
        kernels.backward(x, mask, params, sizes, options, preact, dy, drouting, dx, slots)
    return [dx, None, *grads]
