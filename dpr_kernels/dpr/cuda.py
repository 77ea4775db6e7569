"""The `cuda` back end: the kernels of `csrc/dpr/cuda/`, on x's device and its current stream."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dpr_kernels.dispatch import self_check
from dpr_kernels.dispatch.torch_compat import tf32_allowed
from dpr_kernels.dpr import native
from dpr_kernels.dpr.operands import Flat, Options, Sizes
from dpr_kernels.runtime import cuda

_TF32X3, _TF32, _F16, _BF16 = range(4)  # Precision in csrc/dpr/cuda/plan.h
_HALF_PRECISIONS = {torch.float16: _F16, torch.bfloat16: _BF16}
_SELF_CHECK_MULTIPROCESSORS = 2  # more than one block, and more than one tile a warp


def refusal(x: Tensor, sizes: Sizes) -> str | None:
    for name, size, limit in (
        ("d", sizes.channels, cuda.kernels.max_channels),
        ("d_c", sizes.context, cuda.kernels.max_context),
        ("K", sizes.patterns, cuda.kernels.max_patterns),
        ("a convolution's width", max(sizes.widths), cuda.kernels.max_width),
    ):
        if size > limit:
            return f"{name} is {size}, and it takes at most {limit}"
    return native.refusal(sizes) or cuda.device_refusal(x.device)


@functools.cache
def _multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _launch(kernel: Callable[..., None], x: Tensor, options: Options, call: tuple) -> None:
    precision = _HALF_PRECISIONS.get(options.autocast or x.dtype) or (_TF32 if tf32_allowed() else _TF32X3)
    allocate = functools.partial(x.new_empty, dtype=torch.uint8)
    processors = _SELF_CHECK_MULTIPROCESSORS if self_check.is_running() else _multiprocessors(x.get_device())
    cuda.launch(kernel, x, call, processors, precision, allocate)


def _mixes_half_types(x: Tensor, options: Options) -> bool:
    """No kernel is built for so rare a call, so it goes through copies in fp32."""
    return x.dtype is not torch.float32 and options.autocast not in (None, x.dtype)


def forward(
    x: Tensor,
    mask: Tensor | None,
    params: Flat,
    sizes: Sizes,
    options: Options,
    y: Tensor,
    routing: Tensor | None,
    preact: Tensor | None,
) -> None:
    if _mixes_half_types(x, options):
        wide = torch.empty_like(y, dtype=torch.float32)
        forward(x.float(), mask, params, sizes, options, wide, routing, preact)
        y.copy_(wide)
        return
    x = x.contiguous()  # the kernels take any alignment, but no strides
    call = x, mask, params, sizes, options, y, routing, preact
    _launch(cuda.kernels.dpr_forward, x, options, call)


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
) -> None:
    if _mixes_half_types(x, options):
        wide = None if dx is None else torch.empty_like(dx, dtype=torch.float32)
        backward(x.float(), mask, params, sizes, options, preact, dy.float(), drouting, wide, grads)
        if dx is not None and wide is not None:
            dx.copy_(wide)
        return
    x, dy = x.contiguous(), dy.contiguous()
    call = x, mask, params, sizes, options, preact, dy, drouting, dx, grads
    _launch(cuda.kernels.dpr_backward, x, options, call)
