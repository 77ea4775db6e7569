"""The native CPU module, the compilation of it that calls get, and their scratch memory."""

import threading

import torch
from torch import Tensor

import dpr_kernels._cpu as kernels

# As torch's own kernels, so that ATEN_CPU_CAPABILITY limits both. Tests set each in turn.
_torchs = torch.backends.cpu.get_cpu_capability().lower()
instruction_set: str = _torchs if _torchs in kernels.instruction_sets() else "baseline"
bf16_products: bool = kernels.bf16_is_faster  # for bf16 calls; tests force it wherever the CPU has them

# malloc often gives a freed workspace back to the system, and faulting it in again can add a third to a call.
KEPT_FLOATS = 16 << 20
_this_thread = threading.local()


def workspace(like: Tensor, floats: int) -> Tensor:
    """Scratch memory with any contents, good until this thread asks again."""
    if floats > KEPT_FLOATS:
        return like.new_empty(floats, dtype=torch.float32)
    kept = getattr(_this_thread, "workspace", None)
    if kept is None or kept.numel() < floats:
        kept = _this_thread.workspace = like.new_empty(floats, dtype=torch.float32)
    return kept


def device_refusal(tensor: Tensor) -> str | None:
    return None if tensor.is_cpu else f"the input is on {tensor.device}, not on the CPU"
