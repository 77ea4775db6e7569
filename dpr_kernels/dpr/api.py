"""The public functions of the DPR op."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.plan import plan_call
from dpr_kernels.dispatch.route import call
from dpr_kernels.dpr.function import OP
from dpr_kernels.dpr.operands import Options
from dpr_kernels.dpr.streaming import next_state, with_state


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
    mask: Tensor | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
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
        top_k: take the softmax over each token's k largest logits.
        return_routing: also return pi, [..., L, K], differentiable and in at least fp32.
        backend: "auto", "reference", "cpu", "triton" or "cuda".
        mask: bool [..., L], true for real tokens. The convolutions read a padded token as zero, whatever it
            holds. Its y is its x, its pi is zero, and it adds nothing to any parameter's gradient.
        state: what `return_state` gave for the chunk before x, or None at a sequence's start. Needs `causal`.
        return_state: also return the state after x: the last max(k_i) - 1 inputs, [..., max(k_i) - 1, d].

    Returns:
        y, with x's shape and dtype; or a tuple of y and then those of pi and the state that were asked for.
    """
    params = conv_weights, conv_biases, proj_weight, proj_bias, centroids, basis, tau, gamma
    inputs, options = _describe(x, mask, state, params, (causal, top_k, return_routing, return_state))
    outputs = call(OP, inputs, options, backend)
    if return_state:
        return *outputs, next_state(inputs[0], inputs[1], options.history)
    return tuple(outputs) if return_routing else outputs[0]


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
    mask: Tensor | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
) -> str:
    """Name the back end that `fused_dpr` would use for these arguments, without running it."""
    params = conv_weights, conv_biases, proj_weight, proj_bias, centroids, basis, tau, gamma
    inputs, options = _describe(x, mask, state, params, (causal, top_k, return_routing, return_state))
    return plan_call(OP, inputs, options, backend).backend


def _as_list(name: str, tensors: Any) -> list[Any]:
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


def _describe(
    x: Tensor, mask: Tensor | None, state: Tensor | None, params: tuple, flags: tuple
) -> tuple[tuple[Any, ...], Options]:
    """The op's flat inputs and its options. This runs on every call, so it calls little else."""
    weights, biases, proj_weight, proj_bias, centroids, basis, tau, gamma = params
    causal, top_k, return_routing, return_state = flags
    if type(weights) is not list:
        weights = _as_list("conv_weights", weights)
    if type(biases) is not list:
        biases = [] if biases is None else _as_list("conv_biases", biases)
    if biases and biases[0] is None and all(bias is None for bias in biases):
        biases = []  # what Conv1d(bias=False) layers give
    if not (isinstance(tau, Tensor) and isinstance(gamma, Tensor)):
        tau, gamma = _as_tensor(tau, x), _as_tensor(gamma, x)
    history = 0
    if state is not None or return_state is not False:
        x, mask, history = with_state(x, mask, state, weights, causal, return_state)
    device = "cuda" if isinstance(x, Tensor) and x.is_cuda else "cpu"
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    inputs = x, mask, *weights, *biases, proj_weight, proj_bias, centroids, basis, tau, gamma
    return inputs, Options(len(weights), causal, top_k, return_routing, history, autocast)
