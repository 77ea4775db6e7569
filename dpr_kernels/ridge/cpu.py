"""The `cpu` back end: `csrc/ridge/cpu.cpp`, on torch's threads."""

import threading

import torch
from torch import Tensor

from dpr_kernels.ridge.operands import Problems, not_semidefinite
from dpr_kernels.runtime import cpu


def refusal(gram: Tensor, k: int) -> str | None:
    return cpu.device_refusal(gram)


def _on_main_thread() -> bool:
    """Python runs signal handlers there alone, so only there does a kernel stop to look for Ctrl-C."""
    return threading.get_ident() == threading.main_thread().ident


def forward(problems: Problems, w: Tensor) -> None:
    call = *problems, w
    refused = cpu.kernels.ridge_forward(cpu.instruction_set, call, torch.get_num_threads(), _on_main_thread())
    if refused is not None:
        raise not_semidefinite(refused, problems.k)


def backward(problems: Problems, w: Tensor, dw: Tensor, grads: list[Tensor | None]) -> None:
    call = *problems, w, dw, *grads
    cpu.kernels.ridge_backward(cpu.instruction_set, call, torch.get_num_threads(), _on_main_thread())
