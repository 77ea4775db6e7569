"""Starts kernels. Triton's own dispatch examines every argument on every launch; this does so once a call."""

import functools
import threading
from collections.abc import Hashable
from typing import Any, Protocol

import torch
import triton
from torch import Tensor

from dpr_kernels.dispatch.availability import triton_gpu_refusal

INTERPRETED: bool = triton.knobs.runtime.interpret

# The interpreter keeps the running program in globals, and a kernel's first launch loads it unguarded.
_DISPATCHING = threading.Lock()


@functools.cache
def device_refusal(device: torch.device) -> str | None:
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"the input is on device {device}, but should be on an NVIDIA GPU unless TRITON_INTERPRET=1"
    return triton_gpu_refusal(device)


def blocks(size: int, block: int) -> int:
    return -(-size // block)  # triton.cdiv costs microseconds a call


class Options(Protocol):
    @property
    def warps(self) -> int: ...

    @property
    def stages(self) -> int: ...

    @property
    def wgmma(self) -> bool: ...


def _lowering(options: Options) -> str:
    """The architecture whose instructions Triton picks. It still assembles them for the GPU at hand.

    Triton 3.6 to 3.8 can miscompile, or crash on, chained products with the instructions of sm_90 and sm_100.
    Those of sm_80 run on every later GPU. docs/triton.md has the reports.
    """
    if options.wgmma and not INTERPRETED and triton.runtime.driver.active.get_current_target().arch == 90:
        return "sm90"
    return "sm80"


class Launcher:
    """Launches on the current device and stream, for calls that Triton would specialise alike."""

    def __init__(self) -> None:
        self._binaries: dict[str, Any] = {}

    def __call__(self, kernel: Any, programs: int, options: Options, *arguments: Any) -> None:
        binary = self._binaries.get(kernel.__name__)
        if binary is not None:
            binary[programs, 1, 1](*arguments)
            return
        with _DISPATCHING:
            # The interpreter returns no binary, so it always comes this way.
            self._binaries[kernel.__name__] = kernel[(programs,)](
                *arguments,
                num_warps=options.warps,
                num_stages=options.stages,
                enable_fp_fusion=True,  # no longer the default in Triton 3.9
                arch=_lowering(options),
            )


_launchers: dict[tuple, Launcher] = {}


def launcher_for(plan: Hashable, first: Tensor, *tensors: Tensor | None) -> Launcher:
    """`plan` holds the constants. Triton also specialises on each operand's dtype and 16-byte alignment."""
    kinds = [None if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in (first, *tensors)]
    key = (plan, first.get_device(), *kinds)
    return _launchers.get(key) or _launchers.setdefault(key, Launcher())
