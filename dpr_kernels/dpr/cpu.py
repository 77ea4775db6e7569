"""The `cpu` back end: the SIMD kernels of `csrc/dpr/cpu/`, on torch's threads."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import dpr_kernels._cpu as kernels
from dpr_kernels.dpr import native
from dpr_kernels.dpr.operands import Params, Sizes

instruction_set: str = kernels.instruction_sets()[0]  # the best; tests set each in turn
_workspace_floats = functools.lru_cache(maxsize=256)(kernels.workspace)


def refusal(x: Tensor, sizes: Sizes) -> str | None:
    return native.refusal(sizes) if x.is_cpu else f"x is on {x.device}, not on the CPU"


def _launch(kernel: Callable[..., None], x: Tensor, call: tuple, is_backward: bool) -> None:
    # Read on every call: a new Python thread's OpenMP does not inherit torch's setting.
    threads = torch.get_num_threads()
    floats = _workspace_floats(instruction_set, call[0], threads, is_backward)
    workspace = x.new_empty(floats, dtype=torch.float32)
    kernel(instruction_set, call, threads, workspace.data_ptr())


def forward(
    x: Tensor,
    params: Params[Tensor],
    sizes: Sizes,
    causal: bool,
    y: Tensor,
    routing: Tensor | None,
    preact: Tensor | None,
) -> None:
    call = native.inputs(x, params, sizes, causal) + native.forward_rest(y, routing, preact)
    _launch(kernels.forward, x, call, False)


def backward(
    x: Tensor,
    params: Params[Tensor],
    sizes: Sizes,
    causal: bool,
    preact: Tensor,
    dy: Tensor,
    drouting: Tensor | None,
    dx: Tensor | None,
    grads: Params[Tensor | None],
) -> None:
    call = native.inputs(x, params, sizes, causal) + native.backward_rest(preact, dy, drouting, dx, grads)
    _launch(kernels.backward, x, call, True)
