"""The one autograd Function over every kernel back end."""

from typing import Any

import torch
from torch import Tensor

from dpr_kernels.checks import check_storages
from dpr_kernels.choice import load
from dpr_kernels.modes import backward_needs_plain_pytorch, differentiate_plainly, is_recorded, with_memory
from dpr_kernels.ordinary import direct_apply, recall
from dpr_kernels.ridge import ops
from dpr_kernels.ridge.checks import NAMES
from dpr_kernels.ridge.operands import Problems
from dpr_kernels.ridge.reference import reference


def _forward(problems: Problems, backend: str, ordinary: bool) -> Tensor:
    return (
        ops.forward(load("ridge", backend), problems) if ordinary else ops.ridge_forward(*problems, backend)
    )


class SparseRidgeSolve(torch.autograd.Function):
    """Saves its inputs and its output, whose non-zeros are the support; backward factors that again."""

    @staticmethod
    def forward(ctx: Any, options: tuple, gram: Tensor, rhs: Tensor, ridge: Tensor | None) -> Tensor:
        shift, k, backend, ordinary = ctx.options = options
        w = _forward(Problems(gram, rhs, ridge, shift, k), backend, ordinary)
        ctx.save_for_backward(gram, rhs, ridge, w)
        return w

    @staticmethod
    def backward(ctx: Any, dw: Tensor) -> Any:
        shift, k, backend, _ = ctx.options
        gram, rhs, ridge, w, _ = tensors = (*ctx.saved_tensors, dw)
        problems, wanted = Problems(gram, rhs, ridge, shift, k), ctx.needs_input_grad[1:]
        if backward_needs_plain_pytorch(dw):
            check_storages(NAMES, with_memory(tensors))

            def on_support(gram: Tensor, rhs: Tensor, ridge: Tensor | None) -> list[Tensor]:
                return [reference(Problems(gram, rhs, ridge, shift, k), w.detach())]

            gradients = differentiate_plainly(on_support, problems[:3], wanted, [dw])
        # Checked afresh: hooks and `.data` can put other tensors in the place of those saved.
        elif kernels := recall(ops.admit, tensors, k, backend):
            gradients = ops.backward(kernels, problems, w, dw, wanted)
        else:
            gradients = ops.ridge_backward(*problems, backend, w, dw, wanted)
        in_order = iter(gradients)
        return None, *[next(in_order) if want else None for want in wanted]


_apply_directly = direct_apply(SparseRidgeSolve)


def run_kernels(problems: Problems, backend: str, ordinary: bool) -> Tensor:
    """Nothing is saved unless a gradient can be. An ordinary call skips the dispatcher."""
    gram, rhs, ridge, shift, k = problems
    if is_recorded(gram, rhs, ridge):
        apply = _apply_directly if ordinary else SparseRidgeSolve.apply
        return apply((shift, k, backend, ordinary), gram, rhs, ridge)
    return _forward(problems, backend, ordinary)
