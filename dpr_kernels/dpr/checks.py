"""The DPR op's argument checks."""

from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.tensor_checks import check_tensor, wrong_shape
from dpr_kernels.dpr.operands import Options, Params, Sizes

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_DOUBLE = (torch.float64,)
_FLOATS = KERNEL_DTYPES + _DOUBLE


def check_tokens(x: Tensor, mask: Tensor | None) -> None:
    shape = check_tensor("x", x, _FLOATS, None)
    if len(shape) < 2 or shape[-1] == 0:
        raise wrong_shape("x", shape, "[..., L, d] with d >= 1")
    if mask is not None and check_tensor("mask", mask, (torch.bool,), x.device) != shape[:-1]:
        raise wrong_shape("mask", mask.shape, f"[..., L] = {list(shape[:-1])}")


def _check_packed(x: Tensor, cu_seqlens: Tensor, history: int) -> None:
    shape = check_tensor("cu_seqlens", cu_seqlens, (torch.int32, torch.int64), x.device)
    if len(shape) != 1 or shape[0] == 0:
        raise wrong_shape("cu_seqlens", shape, "[sequences + 1]")
    if x.shape[:-2] not in ((), (1,)):
        raise wrong_shape("x", x.shape, "[T, d] or [1, T, d] with cu_seqlens")
    if history:
        raise ValueError(f"history is {history}, but should be 0 with cu_seqlens")


def check(
    x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, params: Params[Tensor], options: Options
) -> Sizes:
    """Raise unless the arguments make a valid call, and return its sizes."""
    check_tokens(x, mask)
    if cu_seqlens is not None:
        _check_packed(x, cu_seqlens, options.history)
    rows, d = x.shape[-2:]
    device = x.device
    dtypes = _DOUBLE if x.dtype is torch.float64 else KERNEL_DTYPES

    widths = []
    for i, weight in enumerate(params.conv_weights):
        shape = check_tensor(f"conv_weights[{i}]", weight, dtypes, device)
        if len(shape) != 3 or shape[0] != d or shape[1] != 1 or shape[2] == 0:
            raise wrong_shape(f"conv_weights[{i}]", shape, f"[d, 1, k] = [{d}, 1, k] with k >= 1")
        widths.append(shape[2])
    n = len(widths)
    if n == 0:
        raise ValueError("conv_weights is empty, but should hold at least one tensor")

    if len(params.conv_biases) not in (0, n):
        raise ValueError(
            f"conv_biases has length {len(params.conv_biases)}, but should have {n}, as conv_weights has"
        )
    for i, bias in enumerate(params.conv_biases):
        shape = check_tensor(f"conv_biases[{i}]", bias, dtypes, device)
        if shape != (d,):
            raise wrong_shape(f"conv_biases[{i}]", shape, f"[d] = [{d}]")

    shape = check_tensor("proj_weight", params.proj_weight, dtypes, device)
    if len(shape) != 2 or shape[0] == 0 or shape[1] != n * d:
        raise wrong_shape("proj_weight", shape, f"[d_c, n*d] = [d_c, {n * d}] with d_c >= 1")
    context = shape[0]

    if params.proj_bias is not None:
        shape = check_tensor("proj_bias", params.proj_bias, dtypes, device)
        if shape != (context,):
            raise wrong_shape("proj_bias", shape, f"[d_c] = [{context}]")

    shape = check_tensor("centroids", params.centroids, dtypes, device)
    if len(shape) != 2 or shape[0] == 0 or shape[1] != context:
        raise wrong_shape("centroids", shape, f"[K, d_c] = [K, {context}] with K >= 1")
    patterns = shape[0]

    shape = check_tensor("basis", params.basis, dtypes, device)
    if shape != (patterns, d):
        raise wrong_shape("basis", shape, f"[K, d] = [{patterns}, {d}]")

    for name, scalar in (("tau", params.tau), ("gamma", params.gamma)):
        shape = check_tensor(name, scalar, _FLOATS, device)
        if scalar.numel() != 1:
            raise wrong_shape(name, shape, "[] or [1]: one element")

    _check_options(options, patterns)
    if options.history and not (options.causal and options.history == max(widths) - 1 <= rows):
        raise ValueError(f"history is {options.history}, but should be 0, or max(k_i) - 1 if causal")
    return Sizes(rows - options.history, d, context, patterns, tuple(widths))


def check_extras(x: Tensor, sizes: Sizes, preact: Tensor, dy: Tensor | None, drouting: Tensor | None) -> None:
    """What a backward pass takes besides."""
    for name, tensor, width, dtype in (
        ("preact", preact, sizes.context, torch.float32),
        ("dy", dy, sizes.channels, x.dtype),
        ("drouting", drouting, sizes.patterns, torch.float32),
    ):
        expected = (*x.shape[:-2], sizes.length, width)
        if tensor is not None and check_tensor(name, tensor, (dtype,), x.device) != expected:
            raise wrong_shape(name, tensor.shape, str(list(expected)))


def check_flag(name: str, flag: Any) -> None:
    if not isinstance(flag, bool):
        raise TypeError(f"{name} is {flag!r}, but should be True or False")


def _check_options(options: Options, patterns: int) -> None:
    check_flag("causal", options.causal)
    check_flag("return_routing", options.return_routing)
    if options.autocast not in (None, *KERNEL_DTYPES):
        raise TypeError(f"autocast has dtype {options.autocast}, but should have a half type")
    if (top_k := options.top_k) is None:
        return
    if isinstance(top_k, bool) or not isinstance(top_k, int):
        raise TypeError(f"top_k is {top_k!r}, but should be an int or None")
    if not 1 <= top_k <= patterns:
        raise ValueError(f"top_k is {top_k}, but should be between 1 and K = {patterns}")
