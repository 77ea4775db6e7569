"""Rewrites the convolutions and the projection as the forward kernel reads them, anew for each call.

    taps [sum(k_i + 1), D]      for each branch its bias and then its taps, in the dtype that convolves
    projection [n, D_c, D]      in the operands' dtype

D and D_c are d and d_c padded with zeros to whole tiles, so that every load is a whole, unmasked vector.
"""

import triton
import triton.language as tl

from dpr_kernels.dpr.triton.tiles import load_tap, load_vector, projection_tile, rounded


@triton.jit
def packed_taps(packed: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return packed.to(tl.pointer_type(plan.conv_dtype))


@triton.jit
def packed_projection(
    packed: tl.tensor, branch: tl.constexpr, features: tl.tensor, channels: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """The addresses of a tile [features, channels]."""
    start = (packed + plan.projection_at).to(tl.pointer_type(plan.operand_dtype))
    return (
        start + (branch * plan.packed_context + features[:, None]) * plan.packed_channels + channels[None, :]
    )


@triton.jit
def pack_kernel(parameters: tl.tuple, packed: tl.tensor, plan: tl.constexpr) -> None:
    channels = tl.program_id(0) % plan.pack_across * plan.pack.channels + tl.arange(0, plan.pack.channels)
    first = tl.program_id(0) // plan.pack_across * plan.pack.features
    features, stored = first + tl.arange(0, plan.pack.features), (channels < plan.packed_channels)[None, :]
    for branch in tl.static_range(tl.constexpr(plan.branches)):
        offsets, inside = projection_tile(branch, features, channels, plan)
        weights = rounded(tl.load(parameters.proj_weight + offsets, inside, 0.0), plan.precision)
        tl.store(packed_projection(packed, branch, features, channels, plan), weights, stored)
        if first == 0:
            row = packed_taps(packed, plan) + plan.tap_rows[branch] * plan.packed_channels + channels[None, :]
            bias = tl.full((plan.pack.channels,), 0, tl.float32)
            if parameters.conv_biases[branch] is not None:
                bias = load_vector(parameters.conv_biases[branch], channels, plan.channels)
            tl.store(row, bias[None, :], stored)
            for tap in range(plan.widths[branch]):
                values = load_tap(parameters, branch, tap, channels, plan)
                tl.store(row + (1 + tap) * plan.packed_channels, values, stored)
