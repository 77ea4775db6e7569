"""The native CPU module, and the compilation of it that calls get."""

import torch
from torch import Tensor

import dpr_kernels._cpu as kernels

# As torch's own kernels, so that ATEN_CPU_CAPABILITY limits both. Tests set each in turn.
_torchs = torch.backends.cpu.get_cpu_capability().lower()
instruction_set: str = _torchs if _torchs in kernels.instruction_sets() else "baseline"


def device_refusal(tensor: Tensor) -> str | None:
    return None if tensor.is_cpu else f"the input is on {tensor.device}, not on the CPU"
