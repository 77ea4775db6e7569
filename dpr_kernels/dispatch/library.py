"""Registers an op in `torch.ops.dpr_kernels`: whole, for Dynamo, and as its two kernels.

Going through the dispatcher resolves lazy views, and shows the kernels to compilers, profilers and modes.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.op import Op, Tensors
from dpr_kernels.dispatch.plan import plan_launch
from dpr_kernels.dispatch.route import run

_library = torch.library.Library("dpr_kernels", "FRAGMENT")


def _kernels(op: Op, real: bool, inputs: Tensors, options: Any, backend: str, extras: Tensors) -> tuple:
    """The back end's module, or None where outputs are only to be allocated, and what the checks found."""
    if not real:
        return None, op.check(inputs, options, extras)
    plan = plan_launch(op, inputs, options, backend, extras)
    if plan.recorded:  # as in a graph from make_fx; torch would warn, and drop the gradient
        name = f"{op.package}_{'backward' if extras else 'forward'}"
        raise RuntimeError(f"dpr_kernels::{name} has no derivative: run it under torch.no_grad()")
    return plan.kernels, plan.checked


def register(op: Op) -> None:
    own, count_extras = op.schema.count(",") + 1, 1 + op.max_outputs

    def whole(*arguments: Any) -> list[Tensor]:
        return list(run(op, *op.from_schema(arguments[:own]), arguments[own]))

    def forward(real: bool, *arguments: Any) -> list[Tensor]:
        (inputs, options), (backend, save) = op.from_schema(arguments[:own]), arguments[own:]
        kernels, checked = _kernels(op, real, inputs, options, backend, ())
        return op.forward(kernels, checked, inputs, options, save)

    def backward(real: bool, *arguments: Any) -> list[Tensor]:
        """Return just the gradients that are wanted."""
        (inputs, options), backend = op.from_schema(arguments[:own]), arguments[own]
        extras, wanted = arguments[-1 - count_extras : -1], arguments[-1]
        if len(wanted) != len(inputs):
            raise ValueError(f"wanted has length {len(wanted)}, but should have {len(inputs)}")
        wanted = [want and t is not None for t, want in zip(inputs, wanted, strict=True)]
        kernels, checked = _kernels(op, real, inputs, options, backend, extras)
        return [g for g in op.backward(kernels, checked, inputs, options, extras, wanted) if g is not None]

    def define(name: str, *rest: str) -> str:
        return _library.define(f"{name}({', '.join([op.schema, 'str backend', *rest])}) -> Tensor[]")

    # Dynamo records this as one node, which is traced through afterwards.
    _library.impl(define(op.name, "str cache_tag=''"), whole, "CompositeImplicitAutograd")
    for name, body in (
        (define(f"{op.package}_forward", "bool save"), forward),
        (define(f"{op.package}_backward", op.extras_schema, "bool[] wanted"), backward),
    ):
        _library.impl(name, functools.partial(body, True), "CompositeExplicitAutograd")
        torch.library.register_fake(f"dpr_kernels::{name}", functools.partial(body, False), lib=_library)
