"""The `cuda` back end: the kernels of `csrc/dpr/cuda/`, on x's device and its current stream."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import dpr_kernels._cuda as kernels
from dpr_kernels.dpr import native
from dpr_kernels.dpr.operands import Params, Sizes
from dpr_kernels.modes import tf32_allowed

DEVICE_TYPE = "cuda"  # the host tests, which emulate a GPU, set "cpu"


@functools.cache
def _device_refusal(device: torch.device) -> str | None:
    if device.type != DEVICE_TYPE:
        return f"x is on {device}, not on a GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (7, 5):
        return f"{device} has compute capability {major}.{minor}, and it needs 7.5"
    # Machine code runs on later GPUs of its major version, and the newest's PTX on any later GPU.
    built, number = [int(n) for n in kernels.architectures.split()], 10 * major + minor
    if number < built[-1] and not any(10 * major <= n <= number for n in built):
        return f"it was not built for {device}: reinstall with TORCH_CUDA_ARCH_LIST={major}.{minor}"
    return None


def refusal(x: Tensor, sizes: Sizes) -> str | None:
    for name, size, limit in (
        ("d", sizes.channels, kernels.max_channels),
        ("d_c", sizes.context, kernels.max_context),
        ("K", sizes.patterns, kernels.max_patterns),
        ("a convolution's width", max(sizes.widths), kernels.max_width),
    ):
        if size > limit:
            return f"{name} is {size}, and it takes at most {limit}"
    return native.refusal(sizes) or _device_refusal(x.device)


@functools.cache
def _multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _launch(kernel: Callable[..., None], x: Tensor, call: tuple) -> None:
    device, exact = x.get_device(), x.dtype is torch.float32 and not tf32_allowed()
    allocate = functools.partial(x.new_empty, dtype=torch.uint8)
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream(device).cuda_stream
        kernel(call, device, _multiprocessors(device), stream, exact, allocate)


def forward(
    x: Tensor,
    params: Params[Tensor],
    sizes: Sizes,
    causal: bool,
    y: Tensor,
    routing: Tensor | None,
    preact: Tensor | None,
) -> None:
    x = x.contiguous()  # the kernels take any alignment, but no strides
    call = native.inputs(x, params, sizes, causal) + native.forward_rest(y, routing, preact)
    _launch(kernels.dpr_forward, x, call)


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
    x, dy = x.contiguous(), dy.contiguous()
    call = native.inputs(x, params, sizes, causal) + native.backward_rest(preact, dy, drouting, dx, grads)
    _launch(kernels.dpr_backward, x, call)
