"""The public face of the DPR op."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.availability import warn_once
from dpr_kernels.checks import check_storages
from dpr_kernels.choice import choose, load
from dpr_kernels.dpr.checks import check, check_options, names, reference_only
from dpr_kernels.dpr.function import run_kernels
from dpr_kernels.dpr.launch import Job, is_readable
from dpr_kernels.dpr.operands import Params, unflatten
from dpr_kernels.dpr.ops import OPERANDS
from dpr_kernels.dpr.reference import reference
from dpr_kernels.library import define_composite
from dpr_kernels.modes import compile_cache_tag, needs_plain_pytorch, undisturbed, with_memory
from dpr_kernels.ordinary import recall


def fused_dpr(
    x: Tensor,
    conv_weights: Sequence[Tensor],
    conv_biases: Sequence[Tensor | None] | None,
    proj_weight: Tensor,
    proj_bias: Tensor | None,
    centroids: Tensor,
    basis: Tensor,
    tau: Tensor | float,
    gamma: Tensor | float,
    causal: bool = False,
    top_k: int | None = None,
    return_routing: bool = False,
    backend: str = "auto",
) -> Any:
    """Rescale each token's features from its local context.

        z  = concat_i dwconv(x, conv_weights[i], conv_biases[i])
        c  = gelu(z @ proj_weight.T + proj_bias)
        pi = softmax(tau * normalize(c) @ normalize(centroids).T)
        y  = x * (1 + gamma * (pi @ basis))

    Args:
        x: [..., L, d]. The convolutions run along L, with zero padding.
        conv_weights: n tensors [d, 1, k_i], as `nn.Conv1d(groups=d)` stores them.
        conv_biases: n tensors [d], or None.
        proj_weight: [d_c, n*d], as `nn.Linear` stores it.
        proj_bias: [d_c], or None.
        centroids: [K, d_c].
        basis: [K, d].
        tau: the routing's sharpness, a one-element tensor or a float.
        gamma: the modulation's strength, likewise.
        causal: pad on the left only, so that no position sees a later one.
        top_k: take the softmax over each token's k best logits. Runs on the reference.
        return_routing: also return pi, [..., L, K], differentiable and in at least fp32.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        y, with x's shape and dtype; or (y, pi).
    """
    params = _gather(x, conv_weights, conv_biases, proj_weight, proj_bias, centroids, basis, tau, gamma)
    if torch.compiler.is_dynamo_compiling() and not needs_plain_pytorch():
        # Dynamo records one node, and never has to trace back-end probes or the autograd Function.
        options = (causal, top_k, return_routing, backend, compile_cache_tag())
        outputs = torch.ops.dpr_kernels.fused_dpr(x, *params, *options)
    else:
        outputs = undisturbed(_run, x, params, causal, top_k, return_routing, backend)
    return (outputs[0], outputs[1]) if return_routing else outputs[0]


def backend_for(
    x: Tensor,
    conv_weights: Sequence[Tensor],
    conv_biases: Sequence[Tensor | None] | None,
    proj_weight: Tensor,
    proj_bias: Tensor | None,
    centroids: Tensor,
    basis: Tensor,
    tau: Tensor | float,
    gamma: Tensor | float,
    causal: bool = False,
    top_k: int | None = None,
    return_routing: bool = False,
    backend: str = "auto",
) -> str:
    """Name the back end that `fused_dpr` would use for these arguments, without running it."""
    params = _gather(x, conv_weights, conv_biases, proj_weight, proj_bias, centroids, basis, tau, gamma)
    arguments = (x, *params.flat()), len(params.conv_weights), causal, top_k, return_routing, backend
    return _plan(*arguments, plain=needs_plain_pytorch())[0]


def _as_list(name: str, tensors: Any) -> list[Any]:
    if type(tensors) is list:
        return tensors
    if isinstance(tensors, Tensor) or not hasattr(tensors, "__iter__"):
        raise TypeError(f"{name} is a {type(tensors).__name__}, but should be a list of tensors")
    return list(tensors)


def _as_tensor(scalar: Any, x: Tensor) -> Any:
    if isinstance(scalar, Tensor) or not isinstance(scalar, Real) or not isinstance(x, Tensor):
        return scalar  # right as it is, or about to be refused by name
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    if torch.compiler.is_dynamo_compiling():
        return x.new_ones((), dtype=dtype) * scalar  # torch.full would recompile for each new value
    return torch.full((), float(scalar), dtype=dtype, device=x.device)


def _gather(x: Tensor, conv_weights: Any, conv_biases: Any, *rest: Any) -> Params[Tensor]:
    proj_weight, proj_bias, centroids, basis, tau, gamma = rest
    weights = _as_list("conv_weights", conv_weights)
    biases = [] if conv_biases is None else _as_list("conv_biases", conv_biases)
    if biases and biases[0] is None and all(bias is None for bias in biases):
        biases = []  # what Conv1d(bias=False) layers give
    tau, gamma = _as_tensor(tau, x), _as_tensor(gamma, x)
    return Params(weights, biases, proj_weight, proj_bias, centroids, basis, tau, gamma)


def _plan(
    inputs: Sequence[Any], branches: int, *options: Any, plain: bool = False
) -> tuple[str, str | None, Job | None]:
    """Check a call. Return its back end, why `auto` passed over a faster one, and the job for a kernel."""
    x, (causal, top_k, return_routing, backend) = inputs[0], options
    sizes = check(x, unflatten(inputs[1:], branches))
    check_options(causal, top_k, return_routing, sizes.patterns)
    backend, passed_over = choose("dpr", backend, x, sizes, plain, reference_only(x, top_k))
    job = None if backend == "reference" else Job(load("dpr", backend), sizes, is_readable(inputs[1:]))
    return backend, passed_over, job


def _run(
    x: Tensor, params: Params[Tensor], causal: bool, top_k: int | None, return_routing: bool, backend: str
) -> Sequence[Tensor]:
    inputs = (x, *params.flat())
    arguments = inputs, len(params.conv_weights), causal, top_k, return_routing, backend
    ordinary = recall(_plan, *arguments)
    backend, passed_over, job = ordinary or _plan(*arguments, plain=needs_plain_pytorch())
    if passed_over:
        warn_once(f"fused_dpr takes the slower back end {backend!r}, because {passed_over}")
    if job:
        return run_kernels(job if ordinary else None, inputs, params, causal, backend, return_routing)
    if not ordinary:
        check_storages(names(params), with_memory(inputs))
    return reference(x, params, causal, top_k)[: 1 + return_routing]


def _composite(x: Tensor, *arguments: Any) -> list[Tensor]:
    return list(_run(x, Params(*arguments[:8]), *arguments[8:12]))


define_composite(
    f"fused_dpr({OPERANDS}, bool causal, int? top_k, bool return_routing, str backend, "
    "str cache_tag='') -> Tensor[]",
    _composite,
)
