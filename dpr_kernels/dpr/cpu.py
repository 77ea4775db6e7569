"""The `cpu` back end: the SIMD kernels of `csrc/dpr/cpu/`, on torch's threads."""

from collections.abc import Callable

import torch
from torch import Tensor

from dpr_kernels.dpr import native
from dpr_kernels.dpr.operands import Flat, Options, Sizes
from dpr_kernels.runtime import cpu


def refusal(x: Tensor, sizes: Sizes) -> str | None:
    return cpu.device_refusal(x) or native.refusal(sizes)


def _launch(kernel: Callable[..., None], call: tuple, options: Options, cu_seqlens: Tensor | None) -> None:
    bf16_products = cpu.bf16_products and torch.bfloat16 in (call[0].dtype, options.autocast)
    # Read on every call: a new Python thread's OpenMP does not inherit torch's setting.
    kernel(cpu.instruction_set, call, cu_seqlens, bf16_products, torch.get_num_threads(), cpu.workspace)


def forward(
    x: Tensor,
    mask: Tensor | None,
    params: Flat,
    sizes: Sizes,
    options: Options,
    y: Tensor,
    routing: Tensor | None,
    preact: Tensor | None,
    cu_seqlens: Tensor | None = None,
) -> None:
    _launch(cpu.kernels.forward, (x, mask, params, sizes, options, y, routing, preact), options, cu_seqlens)


def backward(
    x: Tensor,
    mask: Tensor | None,
    params: Flat,
    sizes: Sizes,
    options: Options,
    preact: Tensor,
    dy: Tensor,
    drouting: Tensor | None,
    dx: Tensor | None,
    grads: Flat,
    cu_seqlens: Tensor | None = None,
) -> None:
    call = x, mask, params, sizes, options, preact, dy, drouting, dx, grads
    _launch(cpu.kernels.backward, call, options, cu_seqlens)
