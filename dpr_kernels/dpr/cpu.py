"""The `cpu` back end: the SIMD kernels of `csrc/dpr/cpu/`, on torch's threads."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dpr_kernels.dpr import native
from dpr_kernels.dpr.operands import Options, Params, Sizes
from dpr_kernels.runtime import cpu

_workspace_floats = functools.lru_cache(maxsize=256)(cpu.kernels.workspace)


def refusal(x: Tensor, sizes: Sizes) -> str | None:
    return cpu.device_refusal(x) or native.refusal(sizes)


def _launch(kernel: Callable[..., None], x: Tensor, call: tuple, is_backward: bool) -> None:
    # Read on every call: a new Python thread's OpenMP does not inherit torch's setting.
    threads = torch.get_num_threads()
    floats = _workspace_floats(cpu.instruction_set, call[0], threads, is_backward)
    workspace = cpu.workspace(x, floats)
    kernel(cpu.instruction_set, call, threads, workspace.data_ptr())


def forward(
    x: Tensor,
    mask: Tensor | None,
    params: Params[Tensor],
    sizes: Sizes,
    options: Options,
    y: Tensor,
    routing: Tensor | None,
    preact: Tensor | None,
) -> None:
    call = native.inputs(x, mask, params, sizes, options) + native.forward_rest(y, routing, preact)
    _launch(cpu.kernels.forward, x, call, False)


def backward(
    x: Tensor,
    mask: Tensor | None,
    params: Params[Tensor],
    sizes: Sizes,
    options: Options,
    preact: Tensor,
    dy: Tensor,
    drouting: Tensor | None,
    dx: Tensor | None,
    grads: Params[Tensor | None],
) -> None:
    rest = native.backward_rest(preact, dy, drouting, dx, grads)
    call = native.inputs(x, mask, params, sizes, options) + rest
    _launch(cpu.kernels.backward, x, call, True)
