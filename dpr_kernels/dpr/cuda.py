"""The `cuda` back end: the kernels of `csrc/dpr/cuda/`, on x's device and its current stream."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dpr_kernels.dispatch.torch_compat import tf32_allowed
from dpr_kernels.dpr import native
from dpr_kernels.dpr.operands import Options, Params, Sizes
from dpr_kernels.runtime import cuda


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


def _launch(kernel: Callable[..., None], x: Tensor, call: tuple) -> None:
    exact = x.dtype is torch.float32 and not tf32_allowed()
    allocate = functools.partial(x.new_empty, dtype=torch.uint8)
    cuda.launch(kernel, x, call, _multiprocessors(x.get_device()), exact, allocate)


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
    x = x.contiguous()  # the kernels take any alignment, but no strides
    call = native.inputs(x, mask, params, sizes, options) + native.forward_rest(y, routing, preact)
    _launch(cuda.kernels.dpr_forward, x, call)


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
    x, dy = x.contiguous(), dy.contiguous()
    call = native.inputs(x, mask, params, sizes, options) + native.backward_rest(
        preact, dy, drouting, dx, grads
    )
    _launch(cuda.kernels.dpr_backward, x, call)
