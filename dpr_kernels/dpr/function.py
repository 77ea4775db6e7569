"""The DPR op as the dispatch code sees it. Its inputs are x, the mask, cu_seqlens and the flat parameters."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpr_kernels.dispatch.library import register
from dpr_kernels.dispatch.op import Op, Sample, Tensors
from dpr_kernels.dispatch.route import KernelFunction
from dpr_kernels.dispatch.torch_compat import tf32_allowed
from dpr_kernels.dpr import launch
from dpr_kernels.dpr.checks import check, check_extras
from dpr_kernels.dpr.operands import Options, Params, unflatten
from dpr_kernels.dpr.packed import with_gaps
from dpr_kernels.dpr.reference import reference
from dpr_kernels.dpr.self_check_inputs import samples


class FusedDPR(KernelFunction):
    """Saves only its inputs and the pre-activation, d_c values a token; backward recomputes the rest."""


class DPROp(Op):
    name, package, max_outputs, function = "fused_dpr", "dpr", 2, FusedDPR
    schema = (
        "Tensor x, Tensor? mask, Tensor? cu_seqlens, Tensor[] conv_weights, Tensor[] conv_biases, "
        "Tensor proj_weight, Tensor? proj_bias, Tensor centroids, Tensor basis, Tensor tau, Tensor gamma, "
        "bool causal, int? top_k, bool return_routing, int history, ScalarType? autocast"
    )
    extras_schema = "Tensor preact, Tensor? dy, Tensor? drouting"
    forward, backward = staticmethod(launch.forward), staticmethod(launch.backward)

    def to_schema(self, inputs: Tensors, options: Options) -> tuple:
        return *inputs[:3], *unflatten(list(inputs[3:]), options.branches), *options[1:]

    def from_schema(self, arguments: Sequence[Any]) -> tuple[Tensors, Options]:
        params = Params(*arguments[3:11])
        return (*arguments[:3], *params.flat()), Options(len(params.conv_weights), *arguments[11:])

    def names(self, inputs: Tensors, options: Options) -> list[str]:
        params = unflatten(inputs[3:], options.branches)
        lists = [f"{name}[{i}]" for name in Params._fields[:2] for i in range(len(getattr(params, name)))]
        return ["x", "mask", "cu_seqlens", *lists, *Params._fields[2:], "preact", "dy", "drouting"]

    def count_outputs(self, options: Options) -> int:
        return 1 + options.return_routing

    def plan_key(self, options: Options) -> tuple:
        # With the types, or 1 would pass for True.
        return options, type(options.causal), type(options.top_k), type(options.return_routing)

    def check(self, inputs: Tensors, options: Options, extras: Tensors) -> launch.Checked:
        x, mask, cu_seqlens, *flat = inputs
        sizes = check(x, mask, cu_seqlens, unflatten(flat, options.branches), options)
        if extras:
            check_extras(x, sizes, *extras)
        tokens, like_x = (*x.shape[:-2], sizes.length), x.is_contiguous() and not options.history
        return launch.Checked(sizes, tokens, like_x, launch.is_readable((*inputs[1:], *extras[::2])))

    def reference_only(self, inputs: Tensors) -> str | None:
        is_double = inputs[0].dtype is torch.float64
        return "x has dtype torch.float64, which only the reference takes" if is_double else None

    def reference(self, inputs: Tensors, options: Options, saved: Tensor | None = None) -> Sequence[Tensor]:
        x, mask, cu_seqlens, *flat = inputs
        params, run = unflatten(flat, options.branches), functools.partial(reference, options=options)
        if cu_seqlens is None:
            return run(x, mask, params)[: self.count_outputs(options)]
        return with_gaps(run, x, mask, cu_seqlens, params, options.causal)[: self.count_outputs(options)]

    def configuration(self, checked: launch.Checked, options: Options) -> tuple[tuple, Options]:
        _, *sizes, widths = checked.sizes
        return (*map(int, sizes), tuple(map(int, widths))), options

    def samples(self, sizes: tuple, options: Options, present: Sequence[bool]) -> Iterator[Sample]:
        return samples(sizes, options, present)

    def coarsest_dtype(self, inputs: Tensors, options: Options) -> torch.dtype:
        dtypes = {t.dtype for t in inputs if t is not None} | {options.autocast}
        if torch.bfloat16 in dtypes:
            return torch.bfloat16
        return torch.float16 if torch.float16 in dtypes or tf32_allowed() else torch.float32


OP = DPROp()
register(OP)
