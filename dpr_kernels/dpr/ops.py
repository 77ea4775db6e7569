"""The kernels as `torch.ops.dpr_kernels.dpr_forward` and `dpr_backward`, which allocate every output.

Going through the dispatcher resolves lazy views, and shows the calls to compilers, profilers and
dispatch modes. These two ops have no derivatives of their own: `function.py` joins them.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dpr.checks import check, check_storage, check_storages, check_tensor, wrong_shape
from dpr_kernels.dpr.choice import require
from dpr_kernels.dpr.operands import Params, unflatten

OPERANDS = (
    "Tensor x, Tensor[] conv_weights, Tensor[] conv_biases, Tensor proj_weight, Tensor? proj_bias, "
    "Tensor centroids, Tensor basis, Tensor tau, Tensor gamma"
)

library = torch.library.Library("dpr_kernels", "FRAGMENT")
library.define(f"dpr_forward({OPERANDS}, bool causal, str backend, bool routing, bool preact) -> Tensor[]")
library.define(
    f"dpr_backward({OPERANDS}, bool causal, str backend, Tensor preact, Tensor dy, Tensor? drouting, "
    "bool[] wanted) -> Tensor[]"
)


def _sequences(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x.reshape(-1, *x.shape[-2:])


def _readable(param: Tensor | None) -> Tensor | None:
    if param is None:
        return None
    # Only tau and gamma can be fp64 here.
    return (param.float() if param.dtype is torch.float64 else param).contiguous()


def _readable_params(params: Params[Tensor]) -> Params[Tensor]:
    return unflatten([_readable(param) for param in params.flat()], len(params.conv_weights))


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _per_token(x: Tensor, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=torch.float32)


def _forward(launch: bool, x: Tensor, *arguments: Any) -> list[Tensor]:
    """Return y, then the routing weights and the pre-activation where asked for."""
    params = Params(*arguments[:8])
    causal, backend, want_routing, want_preact = arguments[8:]
    sizes = check(x, params)
    y = _like(x)
    routing = _per_token(x, sizes.patterns) if want_routing else None
    preact = _per_token(x, sizes.context) if want_preact else None
    if launch:
        kernels = require(backend, x, sizes)
        check_storages(x, params)
        if y.numel():
            kernels.forward(_sequences(x), _readable_params(params), sizes, causal, y, routing, preact)
    return [output for output in (y, routing, preact) if output is not None]


def _check_per_token(name: str, tensor: Tensor, x: Tensor, width: int, dtype: torch.dtype) -> None:
    expected = (*x.shape[:-1], width)
    if check_tensor(name, tensor, (dtype,), x.device) != expected:
        raise wrong_shape(name, tensor.shape, str(list(expected)))


def _backward(launch: bool, x: Tensor, *arguments: Any) -> list[Tensor]:
    """Return the gradients that `wanted` marks, of x and then of the flattened parameters."""
    params = Params(*arguments[:8])
    causal, backend, preact, dy, drouting, wanted = arguments[8:]
    sizes = check(x, params)
    _check_per_token("preact", preact, x, sizes.context, torch.float32)
    _check_per_token("dy", dy, x, sizes.channels, x.dtype)
    if drouting is not None:
        _check_per_token("drouting", drouting, x, sizes.patterns, torch.float32)
    if launch:
        check_storages(x, params)
        for name, tensor in (("preact", preact), ("dy", dy), ("drouting", drouting)):
            if tensor is not None:
                check_storage(name, tensor)

    params = _readable_params(params)
    inputs = (x, *params.flat())
    if len(wanted) != len(inputs):
        raise ValueError(f"wanted has length {len(wanted)}, but should have {len(inputs)}")
    slots = [_like(t) if want and t is not None else None for t, want in zip(inputs, wanted, strict=True)]
    gradients = [slot for slot in slots if slot is not None]
    if launch:
        kernels = require(backend, x, sizes)
        if not x.numel():
            return [gradient.zero_() for gradient in gradients]
        dx, grads = slots[0], unflatten(slots[1:], len(sizes.widths))
        preact, drouting = preact.contiguous(), _readable(drouting)
        kernels.backward(_sequences(x), params, sizes, causal, preact, _sequences(dy), drouting, dx, grads)
    return gradients


for _name, _body in (("dpr_forward", _forward), ("dpr_backward", _backward)):
    library.impl(_name, functools.partial(_body, True), "CompositeExplicitAutograd")
    torch.library.register_fake(f"dpr_kernels::{_name}", functools.partial(_body, False), lib=library)

dpr_forward = torch.ops.dpr_kernels.dpr_forward.default
dpr_backward = torch.ops.dpr_kernels.dpr_backward.default
