"""The public functions of the DPR op."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled

from dpr_kernels.dispatch.plan import plan_call
from dpr_kernels.dispatch.route import call
from dpr_kernels.dispatch.torch_compat import without_modes
from dpr_kernels.dpr.checks import check
from dpr_kernels.dpr.function import OP
from dpr_kernels.dpr.operands import Options, Params, unflatten
from dpr_kernels.dpr.packed import with_gaps
from dpr_kernels.dpr.streaming import Chunk, in_given_order, next_state, with_state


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
    cu_seqlens: Tensor | None = None,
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
            In such a stream, padding on either side of a chunk is not part of the sequence.
        return_state: also return the state after x: the last max(k_i) - 1 inputs, [..., max(k_i) - 1, d].
        cu_seqlens: for sequences packed end to end in an x of shape [T, d] or [1, T, d], their boundaries:
            int32 or int64 [sequences + 1], rising from 0 to T. No convolution crosses one. Other values
            raise an error, or make y NaN on a GPU and in an exported graph. A stream cannot be packed.

    Returns:
        y, with x's shape and dtype; or a tuple of y and then those of pi and the state that were asked for.
    """
    params = conv_weights, conv_biases, proj_weight, proj_bias, centroids, basis, tau, gamma
    flags = causal, top_k, return_routing, return_state
    inputs, options, chunk = _describe(x, mask, cu_seqlens, state, params, flags)
    if cu_seqlens is not None and _needs_gaps(x, backend):
        outputs = without_modes(_call_with_gaps, inputs, options, backend)
    else:
        outputs = call(OP, inputs, options, backend)
    if chunk is not None:
        outputs = in_given_order(outputs, chunk)
        if return_state:
            return *outputs, next_state(chunk)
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
    cu_seqlens: Tensor | None = None,
) -> str:
    """Name the back end that `fused_dpr` would use for these arguments, without running it."""
    params = conv_weights, conv_biases, proj_weight, proj_bias, centroids, basis, tau, gamma
    flags = causal, top_k, return_routing, return_state
    inputs, options, _ = _describe(x, mask, cu_seqlens, state, params, flags)
    if cu_seqlens is not None and _needs_gaps(x, backend):  # the kernels then see a masked call
        OP.check(inputs, options, ())
        inputs = x.contiguous(), x.new_ones(x.shape[:-1], dtype=torch.bool), None, *inputs[3:]
    return plan_call(OP, inputs, options, backend).backend


def _needs_gaps(x: Any, backend: str) -> bool:
    """The `cpu` kernels and the reference take `cu_seqlens`. The GPU kernels know only masks."""
    return backend in ("triton", "cuda") or (backend == "auto" and isinstance(x, Tensor) and x.is_cuda)


def _call_with_gaps(inputs: tuple[Any, ...], options: Options, backend: str) -> Sequence[Tensor]:
    def masked(x: Tensor, mask: Tensor, params: Params) -> Sequence[Tensor]:
        return call(OP, (x, mask, None, *params.flat()), options, backend)

    x, mask, cu_seqlens, *flat = inputs
    params = unflatten(flat, options.branches)
    check(x, mask, cu_seqlens, params, options)
    return with_gaps(masked, x, mask, cu_seqlens, params, options.causal)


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
    x: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    state: Tensor | None,
    params: tuple,
    flags: tuple,
) -> tuple[tuple[Any, ...], Options, Chunk | None]:
    """The op's flat inputs, its options and a stream's chunk. This runs on every call, so it calls little."""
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
    chunk, history = None, 0
    if state is not None or return_state is not False:
        if cu_seqlens is not None:
            raise ValueError("cu_seqlens is given, but should be None with a state: pad the batch instead")
        chunk = with_state(x, mask, state, weights, causal, return_state)
        x, mask, history, _ = chunk
    device = "cuda" if isinstance(x, Tensor) and x.is_cuda else "cpu"
    autocast = torch.get_autocast_dtype(device) if is_autocast_enabled(device) else None
    inputs = x, mask, cu_seqlens, *weights, *biases, proj_weight, proj_bias, centroids, basis, tau, gamma
    return inputs, Options(len(weights), causal, top_k, return_routing, history, autocast), chunk
