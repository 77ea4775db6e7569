"""The kernels as `torch.ops.dpr_kernels.ridge_forward` and `ridge_backward`, which `function.py` joins.

`forward` and `backward` allocate a checked call's outputs and hand it to a back end, if there is one.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dpr_kernels.checks import check_storages
from dpr_kernels.choice import require
from dpr_kernels.library import define_kernel
from dpr_kernels.ordinary import recall
from dpr_kernels.ridge.checks import NAMES, check_flat
from dpr_kernels.ridge.operands import Backend, Problems

OPERANDS = "Tensor gram, Tensor rhs, Tensor? ridge, float shift, int k"


def forward(kernels: Backend | None, problems: Problems) -> Tensor:
    w = problems.rhs.new_empty(*problems.rhs.shape)  # torch parses separate sizes fastest
    if kernels and w.numel():
        kernels.forward(problems, w)
    return w


def backward(
    kernels: Backend | None, problems: Problems, w: Tensor, dw: Tensor, wanted: Sequence[bool]
) -> list[Tensor]:
    """Return just the gradients that `wanted` marks, of gram, rhs and ridge."""
    inputs = zip(problems[:3], wanted, strict=True)
    grads = [t.new_empty(*t.shape) if want and t is not None else None for t, want in inputs]
    if kernels and w.numel():
        kernels.backward(problems, w, dw, grads)
    return [gradient for gradient in grads if gradient is not None]


def admit(tensors: Sequence[Any], k: int, backend: str, real: bool = True) -> Backend | None:
    """Check gram, rhs and ridge, which for a backward pass w and dw follow."""
    check_flat(tensors, k)
    if not real:
        return None
    check_storages(NAMES, tensors)
    return require("ridge", backend, tensors[0], k)


def _forward(real: bool, *arguments: Any) -> Tensor:
    problems = Problems(*arguments[:5])
    call = problems[:3], problems.k, arguments[5]
    return forward(recall(admit, *call) or admit(*call, real), problems)


def _backward(real: bool, *arguments: Any) -> list[Tensor]:
    problems, (backend, w, dw, wanted) = Problems(*arguments[:5]), arguments[5:]
    if len(wanted) != 3:
        raise ValueError(f"wanted has length {len(wanted)}, but should have 3")
    call = (*problems[:3], w, dw), problems.k, backend
    return backward(recall(admit, *call) or admit(*call, real), problems, w, dw, wanted)


ridge_forward = define_kernel(f"ridge_forward({OPERANDS}, str backend) -> Tensor", _forward)
ridge_backward = define_kernel(
    f"ridge_backward({OPERANDS}, str backend, Tensor w, Tensor dw, bool[] wanted) -> Tensor[]", _backward
)
