"""The DPR layer: `fused_dpr` with its parameters, and the regulariser of its basis."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpr.common.checks import check_counts, check_range
from dpr_kernels import backend_for, fused_dpr

torch.fx.wrap("fused_dpr")  # `symbolic_trace` records one call, and does not look inside

_HALF_TYPES = (torch.float16, torch.bfloat16)
_OPERANDS = ("proj_weight", "proj_bias", "centroids", "basis", "tau", "gamma")
# Each parameter's name in the code of the paper's authors, and here.
_AUTHORS_NAMES = {
    "context_mlp.0.weight": "proj_weight",
    "context_mlp.0.bias": "proj_bias",
    "route_centroids": "centroids",
    "mode_table": "basis",
    "routing_scale": "tau",
}


class DPR(nn.Module):
    """Dynamic Pattern Recalibration: rescale each token's features from its local context.

    Maps [..., L, d_model] to the same shape. With the default `gamma` a fresh layer is exactly the identity.
    `load_state_dict` also takes the weights of a layer trained with the authors' code.

    Args:
        d_model: the number of features, d.
        num_patterns: the number of response patterns, K.
        kernel_sizes: the width of each depthwise convolution along L.
        context_dim: the size d_c of the routing query; max(16, d // 4) unless given.
        causal: no position sees a later one.
        top_k: route each token to its k best patterns only.
        tau: the initial sharpness of the routing.
        gamma: the initial strength of the modulation. Starting above zero made little difference in training.
        backend: as for `fused_dpr`.
    """

    _records: tuple[list[Tensor], ...] = ()  # one for each open `record_routing`
    keeps_fp32 = False  # whatever half type its model is cast to or loaded from; `attach_dpr` sets it

    def __init__(
        self,
        d_model: int,
        num_patterns: int = 8,
        kernel_sizes: Sequence[int] = (3, 7),
        *,
        context_dim: int | None = None,
        causal: bool = False,
        top_k: int | None = None,
        tau: float = 1.0,
        gamma: float = 0.0,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(d_model=d_model, num_patterns=num_patterns)
        check_range(-math.inf, tau=tau, gamma=gamma)
        if not isinstance(kernel_sizes, Sequence) or not kernel_sizes:
            raise ValueError(f"kernel_sizes is {kernel_sizes!r}, but should list one or more widths")
        context_dim = max(16, d_model // 4) if context_dim is None else context_dim
        check_counts(context_dim=context_dim, **{f"kernel_sizes[{i}]": k for i, k in enumerate(kernel_sizes)})

        self.d_model, self.num_patterns, self.kernel_sizes = d_model, num_patterns, tuple(kernel_sizes)
        self.causal, self.top_k, self.backend = causal, top_k, backend
        self._conv_keys = _list_keys(kernel_sizes)
        self.initial_tau, self.initial_gamma = tau, gamma

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        # Bare parameters: a Conv1d or Linear that is never called would mislead hooks, LoRA and quantisers.
        self.conv_weights = nn.ParameterList(parameter(d_model, 1, k) for k in kernel_sizes)
        self.conv_biases = nn.ParameterList(parameter(d_model) for _ in kernel_sizes)
        self.proj_weight = parameter(context_dim, len(kernel_sizes) * d_model)
        self.proj_bias = parameter(context_dim)
        self.centroids = parameter(num_patterns, context_dim)
        self.basis = parameter(num_patterns, d_model)
        self.tau = parameter(1)  # not 0-d, which FSDP cannot shard
        self.gamma = parameter(1)
        self.reset_parameters()
        # The op's own checks refuse a bad option now, rather than at the first call.
        weights, _, *rest = self._operands()
        shapes: list[Any] = [[w.to("meta") for w in weights], None, *(p.to("meta") for p in rest)]
        backend_for(torch.empty(1, d_model, device="meta", dtype=dtype), *shapes, **self._options())

    def reset_parameters(self) -> None:
        for weight in self.conv_weights:
            nn.init.kaiming_normal_(weight)
        for bias in (*self.conv_biases, self.proj_bias):
            nn.init.zeros_(bias)
        for matrix in (self.proj_weight, self.centroids, self.basis):
            nn.init.normal_(matrix, std=0.02)
        nn.init.constant_(self.tau, self.initial_tau)
        nn.init.constant_(self.gamma, self.initial_gamma)

    def forward(
        self,
        x: Tensor,
        return_routing: bool = False,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Any:
        """Return y, or y and each token's routing weights [..., L, K].

        `mask` is bool [..., L], and true for real tokens. Padding then has no effect on them.
        `cu_seqlens` gives the boundaries of sequences that are packed end to end, as for `fused_dpr`.
        """
        if not self._records:
            return self._apply_op(x, return_routing, mask, cu_seqlens)
        y, routing = self._record(*self._apply_op(x, True, mask, cu_seqlens))
        return (y, routing) if return_routing else y

    def step(
        self, x: Tensor, state: Tensor | None = None, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run a causal layer on the next chunk [B, L, d] of each stream, and return y and the new state.

        The state is None at the start, and afterwards the latest inputs, [B, max(kernel_sizes) - 1, d].
        Padding on either side of a chunk is not part of its stream. There may be several batch axes.
        """
        if isinstance(x, Tensor) and x.ndim == 2:
            raise ValueError(
                f"x has shape {list(x.shape)}, but should have shape [B, L, d]: add the length axis with "
                "x[:, None] for one token of each stream, or the batch axis with x[None] for one stream"
            )
        *outputs, state = self._apply_op(x, bool(self._records), mask, None, state, True)
        return self._record(*outputs)[0] if self._records else outputs[0], state

    def modulation(
        self, x: Tensor, *, mask: Tensor | None = None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """Return gamma * m, the relative change that the layer makes to each element of x."""
        routing = self._apply_op(x, True, mask, cu_seqlens)[1]
        return self.gamma * (routing @ self.basis.to(routing.dtype))

    def backend_for(self, x: Tensor) -> str:
        """Name the back end that this layer uses for x."""
        return backend_for(x, *self._operands(), **self._options())

    def extra_repr(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options().items())
        return f"{self.d_model}, num_patterns={self.num_patterns}, kernel_sizes={self.kernel_sizes}{options}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_records": ()}  # a copy would go on recording for ever

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_conv_keys": _list_keys(state["kernel_sizes"]), **state})  # 0.2.0 saved none

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def unrounded(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device, torch.float32) if result.dtype in _HALF_TYPES else result

        return super()._apply(unrounded if self.keeps_fp32 else fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = dict(_AUTHORS_NAMES)
        for i in range(len(self.kernel_sizes)):
            names[f"conv_layers.{i}.weight"] = f"conv_weights.{i}"
            names[f"conv_layers.{i}.bias"] = f"conv_biases.{i}"
        for theirs, ours in names.items():
            if prefix + theirs in state_dict and prefix + ours not in state_dict:
                state_dict[prefix + ours] = state_dict.pop(prefix + theirs)
        for key, value in state_dict.items() if self.keeps_fp32 else ():
            if key.startswith(prefix) and getattr(value, "dtype", None) in _HALF_TYPES:
                state_dict[key] = value.float()  # as `assign=True` would take its dtype
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply_op(
        self,
        x: Tensor,
        return_routing: bool,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        state: Tensor | None = None,
        return_state: bool = False,
    ) -> Any:
        options = self.causal, self.top_k, return_routing, self.backend, mask, state, return_state, cu_seqlens
        arguments: Any = *self._operands(), *options
        return fused_dpr(x, *arguments)

    def _record(self, y: Tensor, routing: Tensor) -> tuple[Tensor, Tensor]:
        for record in self._records:
            record.append(routing.detach())
        return y, routing

    def _operands(self) -> tuple[Any, ...]:
        lists: Any = self._modules
        own, keys = self._parameters, self._conv_keys
        weights, biases = lists["conv_weights"]._parameters, lists["conv_biases"]._parameters
        try:  # reading these as attributes would double the time of a small call
            return [weights[k] for k in keys], [biases[k] for k in keys], *[own[name] for name in _OPERANDS]
        except KeyError:  # as in a replica, or under a parametrisation
            return list(self.conv_weights), list(self.conv_biases), *(getattr(self, n) for n in _OPERANDS)

    def _options(self) -> dict[str, Any]:
        return {"causal": self.causal, "top_k": self.top_k, "backend": self.backend}


def _list_keys(items: Sequence[Any]) -> tuple[str, ...]:
    """The names that a ParameterList gives to as many parameters."""
    return tuple(map(str, range(len(items))))


def dpr_layers(model: nn.Module) -> list[DPR]:
    """Return a model's DPR layers, a shared one once."""
    return [module for module in model.modules() if isinstance(module, DPR)]


@contextmanager
def record_routing(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the routing weights [..., L, K] of each call of a model's DPR layers, detached, in order.

    Compiled models run eagerly inside the block: a graph that added to the list would recompile on each call.
    """
    layers = dpr_layers(model)
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no DPR layer whose routing could be recorded")
    record: list[Tensor] = []
    for layer in layers:
        layer._records += (record,)
    try:
        with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
            yield record
    finally:
        for layer in layers:
            layer._records = tuple(other for other in layer._records if other is not record)


def orthogonal_loss(model: nn.Module) -> Tensor:
    """Sum ||M Mᵀ - I||² / K over a model's DPR layers, where M is the basis with rows of unit length.

    Add it to the training loss with a small weight (the paper's is 1e-4) to keep the patterns distinct.
    It is computed in at least fp32, and is zero for a model without DPR.
    """
    terms = [_overlap(layer.basis) for layer in dpr_layers(model)]
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


def _overlap(basis: Tensor) -> Tensor:
    rows = F.normalize(basis.to(torch.promote_types(basis.dtype, torch.float32)), dim=-1)
    gram = (rows[:, None] * rows).sum(-1)  # not a matmul, which autocast would round to half precision
    identity = torch.eye(len(rows), device=rows.device, dtype=rows.dtype)
    return (gram - identity).square().sum() / len(rows)
