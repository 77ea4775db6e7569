"""The one autograd Function over every kernel back end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.checks import check_storages
from dpr_kernels.dpr import launch
from dpr_kernels.dpr.checks import names
from dpr_kernels.dpr.operands import Params, unflatten
from dpr_kernels.dpr.ops import admit, dpr_backward, dpr_forward
from dpr_kernels.dpr.reference import reference
from dpr_kernels.modes import backward_needs_plain_pytorch, differentiate_plainly, is_recorded, with_memory
from dpr_kernels.ordinary import direct_apply, recall


def _forward(
    job: launch.Job | None, x: Tensor, params: Params[Tensor], causal: bool, backend: str, *outputs: bool
) -> list[Tensor]:
    if job:
        return launch.forward(job, x, params, causal, *outputs)
    return dpr_forward(x, *params, causal, backend, *outputs)


class FusedDPR(torch.autograd.Function):
    """Saves only its inputs and the pre-activation, d_c values a token; backward recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, options: tuple, x: Tensor, *flat: Any) -> Any:
        job, branches, causal, backend, return_routing = options
        *outputs, preact = _forward(job, x, unflatten(flat, branches), causal, backend, return_routing, True)
        ctx.options = branches, causal, backend
        ctx.save_for_backward(x, *flat, preact)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, drouting: Tensor | None = None) -> Any:
        branches, causal, backend = ctx.options
        *inputs, preact = ctx.saved_tensors
        x, wanted = inputs[0], ctx.needs_input_grad[1:]
        if dy is None:
            dy = x.new_zeros(()).expand_as(x)
        tensors = (*inputs, preact, dy, drouting)
        # Checked afresh: hooks and `.data` can put other tensors in the place of those saved.
        if not torch.is_grad_enabled() and (job := recall(admit, tensors, branches, backend, True)):
            return None, *launch.backward(job, tensors, causal, wanted)
        params = unflatten(inputs[1:], branches)
        if backward_needs_plain_pytorch(dy, drouting):
            check_storages(names(params), with_memory(tensors))

            def plainly(x: Tensor, *flat: Any) -> Sequence[Tensor]:
                return reference(x, unflatten(flat, branches), causal, None)

            gradients = differentiate_plainly(plainly, inputs, wanted, (dy, drouting))
        else:
            gradients = dpr_backward(x, *params, causal, backend, preact, dy, drouting, wanted)
        in_order = iter(gradients)
        return None, *[next(in_order) if want else None for want in wanted]


_apply_directly = direct_apply(FusedDPR)


def run_kernels(
    job: launch.Job | None,
    inputs: Sequence[Any],
    params: Params[Tensor],
    causal: bool,
    backend: str,
    return_routing: bool,
) -> Sequence[Tensor]:
    """Return y, then the routing weights where asked for. Only an ordinary call brings its `job`."""
    if is_recorded(*inputs):
        options = (job, len(params.conv_weights), causal, backend, return_routing)
        return (_apply_directly if job else FusedDPR.apply)(options, *inputs)
    return _forward(job, inputs[0], params, causal, backend, return_routing, False)
