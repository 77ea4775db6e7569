"""The forward pass.

    x [T, d] -> z_i [T, d] -> preact [T, d_c] -> pi [T, K] -> y [T, d]        T = N * L tokens

A strip is STRIP consecutive tokens of one sequence. Each row of a tile has a strip of its own, and there is
one tile for each position that the strips' convolutions read. So a tap is another variable, not another
load, and the ends of a sequence, its padding and its history only decide whether a row is loaded.
z exists for one block of channels at a time.
"""

import triton
import triton.language as tl

from dpr_kernels.dpr.triton.packing import packed_projection, packed_taps
from dpr_kernels.dpr.triton.plan import STRIP
from dpr_kernels.dpr.triton.routing import (
    add_overlaps,
    centroid_squares,
    gelu,
    inverse_norm,
    modulate,
    no_overlaps,
    route,
)
from dpr_kernels.dpr.triton.tiles import dot, is_real, load_tokens, load_vector, pinned, rounded, store_rows


@triton.jit
def _convolve(
    window: tl.tuple,
    packed: tl.tensor,
    branch: tl.constexpr,
    channels: tl.tensor,
    strip: tl.constexpr,
    before: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tensor:
    """One branch's z, with each strip's tokens in adjacent rows. A strip starts at `window[before]`."""
    row = packed_taps(packed, plan) + plan.tap_rows[branch] * plan.packed_channels + channels[None, :]
    width: tl.constexpr = plan.widths[branch]
    first: tl.constexpr = before - plan.lefts[branch]
    z: tl.tuple = ()
    for token in tl.static_range(first, first + strip):
        total = tl.broadcast_to(tl.load(row), window[0].shape)
        for at in tl.static_range(token, token + width):
            if at >= 0 and at < len(window):
                total = tl.fma(window[at], tl.load(row + (1 + at - token) * plan.packed_channels), total)
        z += (rounded(total, plan.precision),)
    rows = z[0]
    if strip > 1:
        tl.static_assert(strip == 4)
        joined = tl.permute(tl.join(tl.join(z[0], z[2]), tl.join(z[1], z[3])), (0, 2, 3, 1))
        rows = tl.reshape(joined, (z[0].shape[0] * strip, z[0].shape[1]))
    # Where Triton 3.6 sees a join, it gives the product a layout that doubles this loop's instructions.
    return pinned(rows)


@triton.jit
def _project(
    x: tl.tuple,
    params: tl.tuple,
    packed: tl.tensor,
    starts: tl.tensor,
    loaded: tl.tuple,
    features: tl.tensor,
    strip: tl.constexpr,
    before: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tensor:
    preact = tl.full((starts.shape[0] * strip, plan.forward.features), 0, tl.float32)
    for first in range(0, plan.channels, plan.forward.channels):
        channels = first + tl.arange(0, plan.forward.channels)
        window: tl.tuple = ()
        for at in tl.static_range(len(loaded)):
            values = load_tokens(x, starts, at - before, loaded[at], channels, plan.channels, plan.x_layout)
            window += (values.to(plan.conv_dtype),)
        for branch in tl.static_range(tl.constexpr(plan.branches)):
            z = _convolve(window, packed, branch, channels, strip, before, plan)
            weights = tl.load(packed_projection(packed, branch, features, channels, plan))
            preact = dot(z, tl.trans(weights), preact, plan.precision)
    if params.proj_bias is not None:
        preact += load_vector(params.proj_bias, features, plan.context)[None, :]
    return preact


@triton.jit
def _forward(
    x: tl.tuple,
    mask: tl.tensor,
    params: tl.tuple,
    packed: tl.tensor,
    outputs: tl.tuple,
    sequences: tl.tensor,
    length: tl.tensor,
    strip: tl.constexpr,
    before: tl.constexpr,
    after: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """`before` and `after` are how many rows on either side of a strip its convolutions can meet."""
    y, routing, saved = outputs
    count: tl.constexpr = plan.forward.tokens // strip
    each, rows_each = tl.cdiv(length, strip), length + plan.history

    strips = tl.program_id(0) * count + tl.arange(0, count)
    sequence, position = strips // each, strips % each * strip + plan.history
    starts = sequence * rows_each + position
    loaded: tl.tuple = ()
    for shift in tl.static_range(-before, strip + after):
        inside = (sequence < sequences) & (position + shift >= 0) & (position + shift < rows_each)
        loaded += (is_real(mask, starts + shift, inside),)

    # From here on, a tile's rows are tokens.
    lanes = tl.arange(0, plan.forward.tokens)
    strips = tl.program_id(0) * count + lanes // strip
    sequence, position = strips // each, strips % each * strip + lanes % strip
    tokens = pinned(tl.where((sequence < sequences) & (position < length), sequence * length + position, -1))
    exists, sources = tokens >= 0, tokens
    if plan.history:
        sources = pinned(tokens + (sequence + 1) * plan.history)
    real = is_real(mask, sources, exists)

    scales = inverse_norm(centroid_squares(params, plan.forward.features, plan))
    overlaps = no_overlaps(plan.forward.tokens, plan.padded_patterns)
    for first in range(0, plan.context, plan.forward.features):
        features = first + tl.arange(0, plan.forward.features)
        preact = _project(x, params, packed, starts, loaded, features, strip, before, plan)
        if saved is not None:
            store_rows(saved, tokens, exists, features, plan.context, preact)
        overlaps = add_overlaps(overlaps, gelu(preact)[0], params, scales, features, plan)

    _, pi = route(overlaps, tl.load(params.tau).to(tl.float32), plan)
    if mask is not None:
        pi = tl.where(real[:, None], pi, 0.0)
    if routing is not None:
        store_rows(routing, tokens, exists, tl.arange(0, plan.padded_patterns), plan.patterns, pi)

    pi = rounded(pi, plan.wide_precision)
    for first in range(0, plan.channels, plan.modulated_channels):
        channels = first + tl.arange(0, plan.modulated_channels)
        values = load_tokens(x, sources, 0, exists, channels, plan.channels, plan.x_layout)
        scaled = modulate(values, pi, params, channels, plan)
        if mask is not None:
            scaled = tl.where(real[:, None], scaled, values)
        store_rows(y, tokens, exists, channels, plan.channels, scaled)


@triton.jit(do_not_specialize=["x_sequence", "x_position", "x_channel", "sequences", "length"])
def forward_kernel(
    x_data: tl.tensor,
    x_sequence: tl.int64,
    x_position: tl.int64,
    x_channel: tl.int64,
    mask: tl.tensor,
    parameters: tl.tuple,  # Triton's binder keeps the name "params" for itself
    packed: tl.tensor,
    y: tl.tensor,
    routing: tl.tensor,
    saved: tl.tensor,
    sequences: tl.int32,
    length: tl.int32,
    plan: tl.constexpr,
) -> None:
    x, outputs = (x_data, x_sequence, x_position, x_channel, length + plan.history), (y, routing, saved)
    # One binary holds both, so that no length compiles anything. `Plan.strip` makes the same choice.
    if plan.lookback + plan.lookahead == 0:
        _forward(x, mask, parameters, packed, outputs, sequences, length, 1, 0, 0, plan)
    elif length == 1:
        _forward(x, mask, parameters, packed, outputs, sequences, length, 1, plan.history, 0, plan)
    else:
        _forward(
            x,
            mask,
            parameters,
            packed,
            outputs,
            sequences,
            length,
            STRIP,
            plan.lookback,
            plan.lookahead,
            plan,
        )
