"""Takes a call along the route that its plan gives, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dpr_kernels.dispatch.availability import warn_once
from dpr_kernels.dispatch.op import Op, Tensors
from dpr_kernels.dispatch.plan import DISPATCHER, FAST_PATH, REFERENCE, Plan, plan_call
from dpr_kernels.dispatch.torch_compat import allows_fast_path, fast_apply, needs_reference, without_modes


def call(op: Op, inputs: Tensors, options: Any, backend: str) -> Sequence[Tensor]:
    """The way in for a public function."""
    if allows_fast_path(inputs):
        return run(op, inputs, options, backend, True)
    if is_dynamo_compiling() and not needs_reference(inputs):
        # Dynamo records one node, and never has to trace back-end probes or the autograd Function.
        from dpr_kernels.dispatch.compile_tag import TAG

        return getattr(torch.ops.dpr_kernels, op.name)(*op.to_schema(inputs, options), backend, TAG)
    return without_modes(run, op, inputs, options, backend)


def run(op: Op, inputs: Tensors, options: Any, backend: str, eager: bool = False) -> Sequence[Tensor]:
    plan = plan_call(op, inputs, options, backend, (), eager)
    if plan.warning:
        _warn(op, plan)
    if plan.route is REFERENCE:
        return op.reference(inputs, options)
    if not plan.recorded:
        return _forward(op, plan, inputs, options, False)
    apply = fast_apply(op.function) if plan.route is FAST_PATH else op.function.apply
    return apply((op, plan, options, backend), *inputs)


def _warn(op: Op, plan: Plan) -> None:
    warn_once(f"{op.name} takes the back end {plan.backend!r}, because {plan.warning}")


def _through_dispatcher(op: Op, step: str, inputs: Tensors, options: Any, *rest: Any) -> list[Tensor]:
    return getattr(torch.ops.dpr_kernels, f"{op.package}_{step}").default(
        *op.to_schema(inputs, options), *rest
    )


def _forward(op: Op, plan: Plan, inputs: Tensors, options: Any, save: bool) -> list[Tensor]:
    if plan.route is FAST_PATH:
        return op.forward(plan.kernels, plan.checked, inputs, options, save)
    return _through_dispatcher(op, "forward", inputs, options, plan.backend, save)


def _differentiate_reference(
    op: Op, inputs: Tensors, options: Any, extras: Tensors, wanted: Sequence[bool]
) -> Sequence[Tensor]:
    saved, *incoming = extras
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases give partial derivatives even where one input is, or was computed from, another.
        inputs = [t.view_as(t) if want else t for t, want in zip(inputs, wanted, strict=True)]
        pairs = zip(op.reference(inputs, options, saved.detach()), incoming, strict=False)
    used = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
    targets = [t for t, want in zip(inputs, wanted, strict=True) if want]
    if not used:  # a loss on an output that no wanted input reaches
        return [torch.zeros_like(t) for t in targets]
    outputs, gradients = zip(*used, strict=True)
    return torch.autograd.grad(outputs, targets, gradients, create_graph=create_graph, materialize_grads=True)


class KernelFunction(torch.autograd.Function):
    """Joins a back end's two passes. Each op has a subclass, which names it in graphs and profiles."""

    @staticmethod
    def forward(ctx: Any, call: tuple, *inputs: Any) -> Any:
        op, plan, options, requested = call
        results = _forward(op, plan, inputs, options, True)
        ctx.call = op, options, requested, plan.backend
        ctx.save_for_backward(*inputs, results[-1])
        ctx.set_materialize_grads(False)
        return tuple(results[: op.count_outputs(options)])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        op, options, requested, backend = ctx.call
        *inputs, saved = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        if incoming[0] is None and incoming[-1] is None:  # an op has one output or two
            return (None,) * (1 + len(inputs))
        extras = (saved, *incoming, *[None] * (op.max_outputs - len(incoming)))

        if is_dynamo_compiling():  # compiled autograd, which cannot trace a plan
            route = REFERENCE if torch.is_grad_enabled() else DISPATCHER
        else:
            # Planned afresh: hooks and `.data` can put other tensors in the place of those saved.
            plan = plan_call(op, inputs, options, requested, extras)
            route, backend = plan.route, plan.backend
            if plan.warning:
                _warn(op, plan)
        if route is FAST_PATH:
            return None, *op.backward(plan.kernels, plan.checked, inputs, options, extras, wanted)
        if route is REFERENCE:
            gradients = iter(_differentiate_reference(op, inputs, options, extras, wanted))
        else:
            gradients = iter(_through_dispatcher(op, "backward", inputs, options, backend, *extras, wanted))
        return None, *[next(gradients) if want else None for want in wanted]
