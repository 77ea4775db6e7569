"""Allocates a checked call's outputs and hands it to a back end. With no back end it only allocates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, empty_like

from dpr_kernels.dpr.operands import Backend, Options, Sizes


@dataclass(frozen=True, slots=True)
class Checked:
    """What is worked out once for a plan, and not on each call."""

    sizes: Sizes
    tokens: tuple[int, ...]  # y's shape, less its last axis
    like_x: bool  # y has x's shape and strides, so the quickest way to allocate it will do
    readable: bool  # no tensor has to be copied first


def is_readable(tensors: Sequence[Tensor | None]) -> bool:
    """Only x and dy may have strides, and only tau and gamma can be fp64 here."""
    return all(t is None or (t.is_contiguous() and t.dtype is not torch.float64) for t in tensors)


def _made_readable(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [t if t is None else (t.float() if t.dtype is torch.float64 else t).contiguous() for t in tensors]


def _sequences(x: Tensor) -> Tensor:
    return x.reshape(-1, *x.shape[-2:])


def forward(
    kernels: Backend | None, checked: Checked, inputs: Sequence[Any], options: Options, save: bool
) -> list[Tensor]:
    """Return y, then the routing weights and the pre-activation where asked for."""
    x, mask, cu_seqlens, *params = inputs if checked.readable else (inputs[0], *_made_readable(inputs[1:]))
    sizes, tokens = checked.sizes, checked.tokens
    y = empty_like(x) if checked.like_x else x.new_empty(*tokens, sizes.channels)
    outputs, routing, preact = [y], None, None
    if options.return_routing:
        outputs.append(routing := x.new_empty(*tokens, sizes.patterns, dtype=torch.float32))
    if save:
        outputs.append(preact := x.new_empty(*tokens, sizes.context, dtype=torch.float32))
    if kernels and all(tokens):
        packed = () if cu_seqlens is None else (cu_seqlens,)
        x = x if len(tokens) == 2 else _sequences(x)
        kernels.forward(x, mask, params, sizes, options, y, routing, preact, *packed)
    return outputs


def backward(
    kernels: Backend | None,
    checked: Checked,
    inputs: Sequence[Any],
    options: Options,
    extras: Sequence[Any],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradient of each input where it is wanted, else None."""
    x, mask, cu_seqlens, *params = inputs
    sizes, tokens = checked.sizes, checked.tokens
    if history := options.history:
        # A row of history has the gradients of a token whose outputs nothing used.
        extras = [None if t is None else F.pad(t, (0, 0, history, 0)) for t in extras]
        sizes, options = sizes._replace(length=sizes.length + history), options._replace(history=0)
    preact, dy, drouting = extras
    if dy is None:
        dy = x.new_zeros(()).expand_as(x)
    if not checked.readable:
        mask, cu_seqlens, *params, preact, drouting = _made_readable((*inputs[1:], preact, drouting))

    dx = None
    if wanted[0]:
        dx = empty_like(x) if checked.like_x else x.new_empty(x.shape)
    grads = [empty_like(t) if want else None for t, want in zip(params, wanted[3:], strict=True)]
    if kernels and not x.numel():
        grads = [None if gradient is None else gradient.zero_() for gradient in grads]
    elif kernels:
        packed = () if cu_seqlens is None else (cu_seqlens,)
        x, dy = (x, dy) if len(tokens) == 2 else (_sequences(x), _sequences(dy))
        kernels.backward(x, mask, params, sizes, options, preact, dy, drouting, dx, grads, *packed)
    return [dx, None, None, *grads]
