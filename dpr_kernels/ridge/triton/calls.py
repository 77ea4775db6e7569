"""The host side of a call: its limits, tile and launch."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from dpr_kernels.ridge.checks import size_refusal
from dpr_kernels.ridge.operands import Problems, count_supports
from dpr_kernels.ridge.triton.kernels import gradient_kernel, search_kernel
from dpr_kernels.runtime.triton import INTERPRETED, blocks, device_refusal, launcher_for

MAX_EXPERTS = 16  # their order is one 64-bit word
MAX_K = 8  # a support's factor stays in registers
_SUPPORTS_PER_THREAD = 16  # at least, before a problem gets more warps
_MAX_WARPS = 4
# The interpreter's time goes by the tile, not by the element, so it gets large ones.
_INTERPRETED_PROBLEMS, _INTERPRETED_SUPPORTS = 32, 1024


class Plan(NamedTuple):
    experts: int
    k: int
    supports: int
    columns: int  # E, rounded up to a power of two
    problems: int  # in a program
    lanes: int  # supports of each problem that are tried at once
    warps: int
    stages: int = 1
    wgmma: bool = False


@functools.cache
def make_plan(experts: int, k: int) -> Plan:
    """A thread for each support in flight, so that even a few hundred problems spread over the GPU."""
    supports, columns = count_supports(experts, k), triton.next_power_of_2(experts)
    enough = triton.next_power_of_2(supports)
    if INTERPRETED:
        return Plan(
            experts, k, supports, columns, _INTERPRETED_PROBLEMS, min(enough, _INTERPRETED_SUPPORTS), 1
        )
    warps = min(max(enough // (32 * _SUPPORTS_PER_THREAD), 1), _MAX_WARPS)
    lanes = min(enough, 32 * warps)
    return Plan(experts, k, supports, columns, 32 * warps // lanes, lanes, warps)


def refusal(gram: Tensor, k: int) -> str | None:
    return size_refusal(gram, k, MAX_EXPERTS, MAX_K) or device_refusal(gram.device)


def _launch(kernel: Any, plan: Plan, problems: Problems, tensors: list[Tensor | None], *strides: int) -> None:
    gram, rhs, ridge, shift, _ = problems
    ridge_stride = 0 if ridge is None else ridge.stride(0)
    inputs = (gram, *gram.stride(), rhs, *rhs.stride(), ridge, ridge_stride, shift, gram.shape[0])
    launch = launcher_for(plan, gram, rhs, ridge, *tensors)
    with torch.cuda.device_of(gram):
        launch(kernel, blocks(gram.shape[0], plan.problems), plan, *inputs, *tensors, *strides, plan)


def forward(problems: Problems, w: Tensor) -> None:
    _launch(search_kernel, make_plan(w.shape[1], problems.k), problems, [w])


@functools.cache
def _gradient_plan(experts: int, k: int) -> Plan:
    """One warp, with a thread for each entry of w."""
    plan = make_plan(experts, k)
    return plan if INTERPRETED else plan._replace(problems=32 // plan.columns, warps=1)


def backward(problems: Problems, w: Tensor, dw: Tensor, grads: list[Tensor | None]) -> None:
    plan = _gradient_plan(w.shape[1], problems.k)
    _launch(gradient_kernel, plan, problems, [w.contiguous(), dw, *grads], *dw.stride())
