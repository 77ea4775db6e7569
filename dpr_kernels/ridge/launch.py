"""Allocates a checked call's outputs and hands it to a back end. With no back end it only allocates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpr_kernels.ridge.operands import Backend, Problems

_OWN_AXES = (2, 1, 0)  # of gram, rhs and ridge


class Options(NamedTuple):
    shift: float  # a ridge that is a plain number
    k: int


class Checked(NamedTuple):
    sizes: int  # k, at most E
    experts: int
    batch: torch.Size
    flat: bool  # every tensor has the one batch axis that kernels take


def _own_shape(tensor: Tensor, axes: int) -> torch.Size:
    return tensor.shape[tensor.dim() - axes :]


def flatten(checked: Checked, inputs: Sequence[Any], options: Options) -> Problems:
    if not checked.flat:
        inputs = [
            t
            if t is None
            else t.expand(checked.batch + _own_shape(t, axes)).reshape(-1, *_own_shape(t, axes))
            for t, axes in zip(inputs, _OWN_AXES, strict=True)
        ]
    gram, rhs, ridge = inputs
    return Problems(gram, rhs, ridge, options.shift, checked.sizes)


def forward(
    kernels: Backend | None, checked: Checked, inputs: Sequence[Any], options: Options, save: bool
) -> list[Tensor]:
    w = inputs[1].new_empty(*checked.batch, checked.experts)  # torch parses separate sizes fastest
    if kernels and w.numel():
        kernels.forward(flatten(checked, inputs, options), w if checked.flat else w.view(-1, checked.experts))
    return [w]


def backward(
    kernels: Backend | None,
    checked: Checked,
    inputs: Sequence[Any],
    options: Options,
    extras: Sequence[Any],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of gram, rhs and ridge where they are wanted, else None."""
    problems = flatten(checked, inputs, options)
    pairs: Any = zip(problems[:3], wanted, strict=True)
    grads = [t.new_empty(*t.shape) if want else None for t, want in pairs]
    if kernels and problems.rhs.numel():
        w, dw = extras if checked.flat else [t.reshape(-1, checked.experts) for t in extras]
        kernels.backward(problems, w, dw, grads)
    if checked.flat:
        return grads
    return [
        g if g is None else g.view(checked.batch + g.shape[1:]).sum_to_size(t.shape)
        for g, t in zip(grads, inputs, strict=True)
    ]
