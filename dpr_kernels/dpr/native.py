"""Describes a call to the native modules, in the tuples that `csrc/dpr/binding.h` reads."""

import torch
from torch import Tensor

from dpr_kernels.dpr.operands import Options, Params, Sizes

MAX_BRANCHES = 8  # kMaxBranches in csrc/dpr/problem.h
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def refusal(sizes: Sizes) -> str | None:
    if len(sizes.widths) > MAX_BRANCHES:
        return f"it takes at most {MAX_BRANCHES} convolutions"
    return None


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _strided(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.data_ptr(), *tensor.stride())


def _arrays(params: Params) -> list[int]:
    words: list[int] = []
    for tensor in params.flat():
        words += (0, 0) if tensor is None else (tensor.data_ptr(), _DTYPE_CODES[tensor.dtype])
    return words


def inputs(x: Tensor, mask: Tensor | None, params: Params[Tensor], sizes: Sizes, options: Options) -> tuple:
    """The start of both a forward and a backward call; its first item is the shape."""
    shape = x.shape[0], *sizes, options.causal, _DTYPE_CODES[x.dtype], options.top_k or 0, options.history
    return shape, _arrays(params), _strided(x), _address(mask)


def forward_rest(y: Tensor, routing: Tensor | None, preact: Tensor | None) -> tuple:
    return y.data_ptr(), _address(routing), _address(preact)


def backward_rest(
    preact: Tensor, dy: Tensor, drouting: Tensor | None, dx: Tensor | None, grads: Params[Tensor | None]
) -> tuple:
    return preact.data_ptr(), _strided(dy), _address(drouting), _address(dx), _arrays(grads)
