"""The `cuda` back end: `csrc/ridge/cuda.cu`, on gram's device and its current stream."""

from torch import Tensor

from dpr_kernels.ridge.checks import size_refusal
from dpr_kernels.ridge.operands import MAX_SEARCHED_K, Problems
from dpr_kernels.runtime import cuda

MAX_EXPERTS = 64  # a block stages its problem in shared memory


def refusal(gram: Tensor, k: int) -> str | None:
    return size_refusal(gram, k, MAX_EXPERTS, MAX_SEARCHED_K) or cuda.device_refusal(gram.device)


def forward(problems: Problems, w: Tensor) -> None:
    cuda.launch(cuda.kernels.ridge_forward, w, (*problems, w))


def backward(problems: Problems, w: Tensor, dw: Tensor, grads: list[Tensor | None]) -> None:
    cuda.launch(cuda.kernels.ridge_backward, w, (*problems, w, dw, *grads))
