"""The DPR op's argument checks."""

from typing import Any

import torch
from torch import Tensor

from dpr_kernels.checks import check_tensor, wrong_shape
from dpr_kernels.dpr.operands import Params, Sizes

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_DOUBLE = (torch.float64,)
_FLOATS = KERNEL_DTYPES + _DOUBLE


def check(x: Tensor, params: Params[Tensor]) -> Sizes:
    """Raise unless the arguments make a valid call, and return its sizes."""
    shape = check_tensor("x", x, _FLOATS, None)
    if len(shape) < 2 or shape[-1] == 0:
        raise wrong_shape("x", shape, "[..., L, d] with d >= 1")
    length, d = shape[-2], shape[-1]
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

    return Sizes(length, d, context, patterns, tuple(widths))


def check_backward(
    x: Tensor, params: Params[Tensor], preact: Tensor, dy: Tensor, drouting: Tensor | None
) -> Sizes:
    """As `check`, with what a backward pass takes besides."""
    sizes = check(x, params)
    per_token = [("preact", preact, sizes.context, torch.float32), ("dy", dy, sizes.channels, x.dtype)]
    if drouting is not None:
        per_token.append(("drouting", drouting, sizes.patterns, torch.float32))
    for name, tensor, width, dtype in per_token:
        expected = (*x.shape[:-1], width)
        if check_tensor(name, tensor, (dtype,), x.device) != expected:
            raise wrong_shape(name, tensor.shape, str(list(expected)))
    return sizes


def names(params: Params) -> list[str]:
    """Of x, the flattened parameters, and what a backward pass takes besides."""
    lists = [f"{name}[{i}]" for name in Params._fields[:2] for i in range(len(getattr(params, name)))]
    return ["x", *lists, *Params._fields[2:], "preact", "dy", "drouting"]


def reference_only(x: Tensor, top_k: int | None) -> str | None:
    """Why no kernel takes a valid call."""
    if x.dtype is torch.float64:
        return "x has dtype torch.float64, which only the reference takes"
    return None if top_k is None else "top_k runs only on the reference"


def check_options(causal: Any, top_k: Any, return_routing: Any, patterns: int) -> None:
    for name, flag in (("causal", causal), ("return_routing", return_routing)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}, but should be True or False")
    if top_k is None:
        return
    if isinstance(top_k, bool) or not isinstance(top_k, int):
        raise TypeError(f"top_k is {top_k!r}, but should be an int or None")
    if not 1 <= top_k <= patterns:
        raise ValueError(f"top_k is {top_k}, but should be between 1 and K = {patterns}")
