"""The forward pass, in one launch.

    x [T, d] -> z_i [T, d] -> preact [T, d_c] -> pi [T, K] -> y [T, d]        T = N * L tokens

A program takes a tile of the flattened token axis, so short sequences waste no lanes, and masks each tap
by the token's position in its sequence. z exists only in registers, one block of channels at a time.
"""

import triton
import triton.language as tl

from dpr_kernels.dpr.triton.routing import add_overlaps, gain, no_overlaps, route
from dpr_kernels.dpr.triton.tiles import (
    dot,
    load_tap,
    load_tokens,
    load_vector,
    pinned,
    projection_tile,
    rounded,
    store_matrix,
)

MOST_UNROLLED = tl.constexpr(8)  # taps; the loads of more would not fit in registers together


@triton.jit
def _convolve(
    x: tl.tuple,
    params: tl.tuple,
    branch: tl.constexpr,
    tokens: tl.tensor,
    channels: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    length = x[4]
    position = tokens % length
    width: tl.constexpr = plan.widths[branch]
    z = tl.full((plan.forward.tokens, plan.forward.channels), 0, tl.float32)
    if params.conv_biases[branch] is not None:
        z += load_vector(params.conv_biases[branch], channels, plan.channels)[None, :]
    for tap in tl.range(width, loop_unroll_factor=width if width <= MOST_UNROLLED else 1):
        shift = tap - plan.lefts[branch]
        inside = (position + shift >= 0) & (position + shift < length)
        shifted = load_tokens(x, tokens, shift, inside, channels, plan.channels, plan.x_layout)
        z += shifted.to(tl.float32) * load_tap(params, branch, tap, channels, plan)
    return z


@triton.jit
def _project(
    x: tl.tuple, params: tl.tuple, tokens: tl.tensor, features: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    preact = tl.full((plan.forward.tokens, plan.forward.features), 0, tl.float32)
    for first in range(0, plan.channels, plan.forward.channels):
        channels = first + tl.arange(0, plan.forward.channels)
        for branch in tl.static_range(tl.constexpr(plan.branches)):
            z = pinned(rounded(_convolve(x, params, branch, tokens, channels, plan), plan.precision))
            offsets, inside = projection_tile(branch, features, channels, plan)
            weights = pinned(rounded(tl.load(params.proj_weight + offsets, inside, 0.0), plan.precision))
            preact = dot(z, tl.trans(weights), preact, plan.precision)
    if params.proj_bias is not None:
        preact += load_vector(params.proj_bias, features, plan.context)[None, :]
    return preact


@triton.jit(do_not_specialize=["x_sequence", "x_position", "x_channel", "count", "length"])
def forward_kernel(
    x_data: tl.tensor,
    x_sequence: tl.int64,
    x_position: tl.int64,
    x_channel: tl.int64,
    parameters: tl.tuple,  # Triton's binder keeps the name "params" for itself
    y: tl.tensor,
    routing: tl.tensor,
    saved: tl.tensor,
    count: tl.int32,
    length: tl.int32,
    plan: tl.constexpr,
) -> None:
    x, params = (x_data, x_sequence, x_position, x_channel, length), parameters
    tokens = tl.program_id(0) * plan.forward.tokens + tl.arange(0, plan.forward.tokens)
    rows = tokens.to(tl.int64)
    # Rows past the end repeat the last token, and are never stored.
    clamped = tl.minimum(tokens, count - 1)

    overlaps = no_overlaps(plan.forward.tokens, plan.padded_patterns)
    for first in range(0, plan.context, plan.forward.features):
        features = first + tl.arange(0, plan.forward.features)
        preact = _project(x, params, clamped, features, plan)
        if saved is not None:
            store_matrix(saved, rows, features, count, plan.context, preact)
        overlaps = add_overlaps(overlaps, preact, params.centroids, features, plan)

    _, pi = route(overlaps, tl.load(params.tau).to(tl.float32), plan)
    if routing is not None:
        store_matrix(routing, rows, tl.arange(0, plan.padded_patterns), count, plan.patterns, pi)

    for first in range(0, plan.channels, plan.forward.channels):
        channels = first + tl.arange(0, plan.forward.channels)
        values = load_tokens(x, tokens, 0, tokens < count, channels, plan.channels, plan.x_layout)
        values = values.to(tl.float32) * gain(pi, params, channels, plan, "tf32x3")
        store_matrix(y, rows, channels, count, plan.channels, values)
