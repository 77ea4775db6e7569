"""Packed sequences for code that knows only masks: padding goes between them, and comes out again after."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dpr_kernels.dispatch.tensor_checks import has_memory
from dpr_kernels.dispatch.torch_compat import needs_reference
from dpr_kernels.dpr.autocast import without_autocast
from dpr_kernels.dpr.operands import Params, left_padding


def with_gaps(
    run: Callable[[Tensor, Tensor, Params[Tensor]], Sequence[Tensor]],
    x: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor,
    params: Params[Tensor],
    causal: bool,
) -> list[Tensor]:
    """Return what `run(x, mask, params)` gives each token when no convolution can cross a boundary.

    No size depends on the boundaries' values, so this never synchronises, and it compiles and exports.
    """
    tokens = x.shape[-2]
    widest = max([int(weight.shape[-1]) for weight in params.conv_weights])
    gap = max(left_padding(widest, causal), widest // 2)  # the farthest that a convolution reaches
    starts = cu_seqlens.long().clamp(0, tokens)
    gaps_before = starts.new_zeros(tokens + 1).scatter_add(0, starts, torch.ones_like(starts)).cumsum(0)[:-1]
    places = torch.arange(tokens, device=x.device) + gap * gaps_before

    rows = (*x.shape[:-2], tokens + gap * starts.shape[0])
    real = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
    with without_autocast(x):
        spread = x.new_zeros(*rows, x.shape[-1]).index_copy(-2, places, x)
        real = real.new_zeros(rows).index_copy(-1, places, real)
    gamma = params.gamma.where(_are_valid(cu_seqlens, tokens), torch.nan)
    outputs = run(spread, real, Params(*params[:-1], gamma))
    return [output.index_select(-2, places) for output in outputs]


def _are_valid(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Raise for wrong boundaries where it costs nothing to look at them. Elsewhere they make y NaN."""
    previous = F.pad(cu_seqlens, (1, 0))[:-1]  # a slice that might hold one element would tie a graph to it
    valid = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens) & (cu_seqlens >= previous).all()
    is_eager = not (torch.compiler.is_compiling() or needs_reference([valid]))
    if is_eager and valid.is_cpu and has_memory(valid) and not valid:
        raise ValueError(f"cu_seqlens is {cu_seqlens}, but should rise from 0 to T = {tokens}")
    return valid
