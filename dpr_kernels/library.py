"""`torch.ops.dpr_kernels`, where every op registers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dpr_kernels.modes import is_recorded

_library = torch.library.Library("dpr_kernels", "FRAGMENT")


def define_kernel(schema: str, body: Callable[..., Any]) -> Any:
    """An op with no derivative of its own. `body(real, *arguments)` only allocates unless `real`."""
    name = _library.define(schema)

    def run(*arguments: Any) -> Any:
        outputs = body(True, *arguments)
        if is_recorded(*arguments):  # as in a graph from make_fx; torch would warn, and drop the gradient
            raise RuntimeError(f"dpr_kernels::{name} has no derivative: run it under torch.no_grad()")
        return outputs

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dpr_kernels::{name}", functools.partial(body, False), lib=_library)
    return getattr(torch.ops.dpr_kernels, name).default


def define_composite(schema: str, body: Callable[..., Any]) -> None:
    """An op that Dynamo records as one node, and that is traced through afterwards."""
    _library.impl(_library.define(schema), body, "CompositeImplicitAutograd")
