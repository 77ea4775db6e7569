"""The native CUDA module: which GPUs it runs on, and launches on a tensor's device and current stream."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import dpr_kernels._cuda as kernels

DEVICE_TYPE = "cuda"  # the host tests, which emulate a GPU, set "cpu"


@functools.cache
def device_refusal(device: torch.device) -> str | None:
    if device.type != DEVICE_TYPE:
        return f"the input is on {device}, not on a GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (7, 5):
        return f"{device} has compute capability {major}.{minor}, and it needs 7.5"
    number = 10 * major + minor
    built = [int(n) for n in kernels.architectures.split()]
    if any(10 * major <= n <= number for n in built):  # machine code runs on later GPUs of its major version
        return None
    # PTX runs on any later GPU. csrc/build.py embeds that of the first architecture from sm_80 on.
    ptx = next((n for n in built if n >= 80), built[-1])
    advice = f"reinstall with TORCH_CUDA_ARCH_LIST={major}.{minor}"
    if number < ptx:
        return f"it was not built for {device}: {advice}"
    if kernels.driver_version() < kernels.runtime_version:  # a driver cannot read a later toolkit's PTX
        problem = f"it has only PTX for {device}, and the driver is older than the nvcc that wrote it"
        return f"{problem}: update the driver, or {advice}"
    return None


def launch(kernel: Callable[..., None], tensor: Tensor, call: tuple, *rest: object) -> None:
    device = tensor.get_device()
    with torch.cuda.device(device):
        kernel(call, device, torch.cuda.current_stream(device).cuda_stream, *rest)
