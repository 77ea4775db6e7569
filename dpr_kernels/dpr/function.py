"""The one autograd Function over every kernel back end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dpr.operands import Params, unflatten
from dpr_kernels.dpr.ops import dpr_backward, dpr_forward
from dpr_kernels.dpr.reference import reference
from dpr_kernels.modes import backward_needs_plain_pytorch


class FusedDPR(torch.autograd.Function):
    """Saves only its inputs and the pre-activation, d_c values a token; backward recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, options: tuple[int, bool, str, bool], x: Tensor, *flat: Tensor | None) -> Any:
        branches, causal, backend, return_routing = ctx.options = options
        params = unflatten(flat, branches)
        *outputs, preact = dpr_forward(x, *params, causal, backend, return_routing, True)
        ctx.save_for_backward(preact, x, *flat)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, drouting: Tensor | None = None) -> Any:
        branches, causal, backend, _ = ctx.options
        preact, *inputs = ctx.saved_tensors
        x, wanted = inputs[0], ctx.needs_input_grad[1:]
        if dy is None:
            dy = x.new_zeros(()).expand_as(x)
        if backward_needs_plain_pytorch(dy, drouting):
            gradients = _reference_backward(inputs, wanted, branches, causal, dy, drouting)
        else:
            params = unflatten(inputs[1:], branches)
            gradients = dpr_backward(x, *params, causal, backend, preact, dy, drouting, wanted)
        in_order = iter(gradients)
        return None, *[next(in_order) if want else None for want in wanted]


def _reference_backward(
    inputs: list[Any], wanted: Sequence[bool], branches: int, causal: bool, dy: Tensor, drouting: Tensor | None
) -> Sequence[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases give partial derivatives even where one input is, or was computed from, another.
        inputs = [t.view_as(t) if want else t for t, want in zip(inputs, wanted, strict=True)]
        y, routing = reference(inputs[0], unflatten(inputs[1:], branches), causal, None)
    targets = [t for t, want in zip(inputs, wanted, strict=True) if want]
    if drouting is None or not routing.requires_grad:
        return torch.autograd.grad(y, targets, dy, create_graph=create_graph)
    return torch.autograd.grad((y, routing), targets, (dy, drouting), create_graph=create_graph)


def run_kernels(
    x: Tensor, params: Params[Tensor], causal: bool, backend: str, return_routing: bool
) -> Sequence[Tensor]:
    """Return y, then the routing weights where asked for. Nothing is saved unless a gradient can be."""
    if torch.is_grad_enabled():
        flat = params.flat()
        if x.requires_grad or any(t is not None and t.requires_grad for t in flat):
            return FusedDPR.apply((len(params.conv_weights), causal, backend, return_routing), x, *flat)
    return dpr_forward(x, *params, causal, backend, return_routing, False)
