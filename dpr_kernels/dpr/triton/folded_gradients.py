"""From the pre-activation's gradient to dx and the gradients of the convolutions and the projection.

dz is never formed. The convolutions and the projection fold
into one dense convolution, whose gradients are two plain matrix products. With s a tap's shift, f a context
feature, and window[t, (s, f)] = dpreact[t + s, f], zero outside t's sequence:

    folded[c, (s, f)]      = sum_i conv_i[c, left_i - s] * proj_i[f, c]       [d, window]
    dx                     = dy * gain + window @ folded.T                    [T, d]
    correlation[(s, f), c] = (window.T @ x)[(s, f), c]                        [window, d]
    dproj_i[f, c]          = sum_s conv_i[c, left_i - s] * correlation[(s, f), c] + bias_i[c] * dbias[f]
    dconv_i[c, left_i - s] = sum_f proj_i[f, c] * correlation[(s, f), c]

A token's window is one contiguous run of dpreact, so it is read in place.
"""

import triton
import triton.language as tl

from dpr_kernels.dpr.triton.routing import modulate
from dpr_kernels.dpr.triton.tiles import (
    dot,
    is_real,
    load_matrix,
    load_rows,
    load_tap,
    load_tokens,
    load_vector,
    long_dot,
    projection_tile,
    rounded,
    store_rows,
)

FOLD_TILE = tl.constexpr(64)
UNFOLD_CHANNELS = tl.constexpr(16)  # unfolding waits on memory, so many narrow programs share it


@triton.jit
def fold(program: tl.tensor, params: tl.tuple, folded: tl.tensor, plan: tl.constexpr) -> None:
    blocks: tl.constexpr = (plan.channels + FOLD_TILE - 1) // FOLD_TILE
    channels = program % blocks * FOLD_TILE + tl.arange(0, FOLD_TILE)
    step = program // blocks
    for first in range(0, plan.padded_context, FOLD_TILE):
        features = first + tl.arange(0, FOLD_TILE)
        total = tl.full((FOLD_TILE, FOLD_TILE), 0, tl.float32)
        for branch in tl.static_range(tl.constexpr(plan.branches)):
            tap = plan.lefts[branch] + plan.lookahead - step
            if (tap >= 0) & (tap < plan.widths[branch]):
                weights = load_tap(params, branch, tap, channels, plan)
                offsets, inside = projection_tile(branch, features, channels, plan)
                total += tl.load(params.proj_weight + offsets, inside, 0.0).to(tl.float32) * weights
        target = folded + step * plan.padded_context + features[:, None] + channels[None, :] * plan.window
        stored = (features < plan.padded_context)[:, None] & (channels < plan.channels)[None, :]
        tl.store(target, rounded(total, plan.wide_precision), stored)


@triton.jit
def _load_window(
    dpreact: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    source = (tokens % length - plan.lookahead)[:, None] + (columns // plan.padded_context)[None, :]
    inside = (source >= 0) & (source < length) & (tokens < count)[:, None] & (columns < plan.window)[None, :]
    rows = (tokens - plan.lookahead).to(tl.int64) * plan.padded_context
    return tl.load(dpreact + rows[:, None] + columns[None, :], inside, 0.0, cache_modifier=".ca")


@triton.jit
def correlate(
    program: tl.tensor,
    splits: tl.tensor,
    x: tl.tuple,
    mask: tl.tensor,
    work: tl.tuple,
    count: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """One tile of the correlation, over one split of the tokens. Neighbours share their tokens in L2."""
    across: tl.constexpr = (plan.channels + plan.correlate.channels - 1) // plan.correlate.channels
    down: tl.constexpr = (plan.window + plan.correlate.features - 1) // plan.correlate.features
    channels = program % across * plan.correlate.channels + tl.arange(0, plan.correlate.channels)
    columns = program // across % down * plan.correlate.features + tl.arange(0, plan.correlate.features)
    split = program // (across * down)

    total = tl.full((plan.correlate.features, plan.correlate.channels), 0, tl.float32)
    for tile in range(split, tl.cdiv(count, plan.correlate.tokens), splits):
        tokens = tile * plan.correlate.tokens + tl.arange(0, plan.correlate.tokens)
        window = _load_window(work.dpreact, tokens, columns, count, length, plan)
        real = is_real(mask, tokens, tokens < count)
        values = load_tokens(x, tokens, 0, real, channels, plan.channels, plan.x_layout)
        values = rounded(values, plan.wide_precision)
        total = long_dot(tl.trans(window), values, total, plan.wide_precision)
    target = work.correlation + split * (plan.window * plan.channels)
    store_rows(target, columns, columns < plan.window, channels, plan.channels, total)


@triton.jit
def input_gradient(
    program: tl.tensor,
    dy: tl.tuple,
    mask: tl.tensor,
    params: tl.tuple,
    dx: tl.tensor,
    work: tl.tuple,
    count: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
) -> None:
    across: tl.constexpr = (plan.channels + plan.dx.channels - 1) // plan.dx.channels
    channels = program % across * plan.dx.channels + tl.arange(0, plan.dx.channels)
    tokens = program // across * plan.dx.tokens + tl.arange(0, plan.dx.tokens)
    exists = tokens < count

    pi = load_rows(work.pi, tokens, exists, tl.arange(0, plan.padded_patterns), plan.patterns)
    incoming = load_tokens(dy, tokens, 0, exists, channels, plan.channels, plan.dy_layout)
    total = modulate(incoming.to(tl.float32), rounded(pi, plan.wide_precision), params, channels, plan)
    for first in range(0, plan.window, plan.dx.features):
        columns = first + tl.arange(0, plan.dx.features)
        window = _load_window(work.dpreact, tokens, columns, count, length, plan)
        inside = (columns < plan.window)[:, None] & (channels < plan.channels)[None, :]
        folded = tl.load(work.folded + columns[:, None] + channels[None, :] * plan.window, inside, 0.0)
        total = dot(window, folded, total, plan.wide_precision)
    if mask is not None:
        padding = exists & ~is_real(mask, tokens, exists)
        passed = load_tokens(dy, tokens, 0, padding, channels, plan.channels, plan.dy_layout)
        total = tl.where(padding[:, None], passed.to(tl.float32), total)
    store_rows(dx, tokens, exists, channels, plan.channels, total)


@triton.jit
def _sum_splits(
    correlation: tl.tensor,
    splits: tl.tensor,
    branch: tl.constexpr,
    features: tl.tensor,
    channels: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """The correlation at one branch's taps: [taps, features, channels]."""
    taps = tl.arange(0, plan.padded_width)[:, None]
    rows = (plan.lefts[branch] + plan.lookahead - taps) * plan.padded_context + features[None, :]
    real = (taps < plan.widths[branch]) & (features < plan.context)[None, :]
    offsets = rows[:, :, None] * plan.channels + channels[None, None, :]
    inside = real[:, :, None] & (channels < plan.channels)[None, None, :]
    total = tl.full(offsets.shape, 0, tl.float32)
    for split in range(splits):
        total += tl.load(correlation + split * (plan.window * plan.channels) + offsets, inside, 0.0)
    return total


@triton.jit
def unfold(
    block: tl.tensor,
    branch: tl.constexpr,
    splits: tl.tensor,
    params: tl.tuple,
    grads: tl.tuple,
    work: tl.tuple,
    plan: tl.constexpr,
) -> None:
    """One branch's gradients, for one block of channels."""
    width: tl.constexpr = plan.widths[branch]
    channels = block * UNFOLD_CHANNELS + tl.arange(0, UNFOLD_CHANNELS)
    taps = tl.arange(0, plan.padded_width)
    conv = load_matrix(params.conv_weights[branch], channels, taps, plan.channels, width)
    dconv = tl.full((UNFOLD_CHANNELS, plan.padded_width), 0, tl.float32)
    dconv_bias = tl.full((UNFOLD_CHANNELS,), 0, tl.float32)

    for first in range(0, plan.context, plan.unfold_features):
        features = first + tl.arange(0, plan.unfold_features)
        offsets, inside = projection_tile(branch, features, channels, plan)
        proj = tl.load(params.proj_weight + offsets, inside, 0.0).to(tl.float32)
        dproj = tl.full(offsets.shape, 0, tl.float32)
        if work.correlation is not None:
            correlation = _sum_splits(work.correlation, splits, branch, features, channels, plan)
            dproj += tl.sum(correlation * tl.trans(conv)[:, None, :], 0)
            dconv += tl.trans(tl.sum(correlation * proj[None, :, :], 1))
        if params.conv_biases[branch] is not None and work.dbias is not None:
            dbias = load_vector(work.dbias, features, plan.context)[:, None]
            dproj += dbias * load_vector(params.conv_biases[branch], channels, plan.channels)[None, :]
            dconv_bias += tl.sum(dbias * proj, 0)
        if grads.proj_weight is not None:
            tl.store(grads.proj_weight + offsets, dproj, inside)

    if grads.conv_weights[branch] is not None:
        store_rows(grads.conv_weights[branch], channels, channels < plan.channels, taps, width, dconv)
    if grads.conv_biases[branch] is not None:
        tl.store(grads.conv_biases[branch] + channels, dconv_bias, channels < plan.channels)
