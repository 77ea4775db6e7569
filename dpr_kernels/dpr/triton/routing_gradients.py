"""From dy back to the pre-activation, with the gradients of the small parameters on the way.

    dpi      = gamma * (dy * x) @ basis.T + drouting                          [T, K]
    dcosines = tau * pi * (dpi - sum(pi * dpi))                               [T, K]
    dpreact  = gelu'(preact) * normalize'(c, dcosines @ unit centroids)       [T, d_c]

A program walks a fixed set of token tiles, and leaves its sums in a row of partial sums that is its alone.
A later launch adds the rows in order. The sums stay in registers until the last tile, and GELU runs once a
token. Only where d or d_c is too large for that are a block's sums added to the row on every tile.
Just the sums of frozen parameters are guarded here: the compiler drops whatever no sum or store needs.
"""

import triton
import triton.language as tl

from dpr_kernels.dpr.triton.routing import (
    EPS,
    add_overlaps,
    centroid_squares,
    gelu,
    inverse_norm,
    load_basis,
    no_overlaps,
    route,
    unit_centroids,
)
from dpr_kernels.dpr.triton.tiles import (
    dot,
    is_real,
    load_matrix,
    load_rows,
    load_tokens,
    long_dot,
    pinned,
    rounded,
    store_rows,
)

SUM_ROWS = tl.constexpr(64)  # an H100's rows of partial sums take nine steps
SUM_COLUMNS = tl.constexpr(128)


@triton.jit
def _add_to(
    sums: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    started: tl.tensor,
) -> None:
    """Adds `values` [columns, rows] to sums [height, width] in memory, or starts them."""
    rows = tl.arange(0, values.shape[1])
    pointers = sums + columns[:, None] + rows[None, :] * width
    inside = (columns < width)[:, None] & (rows < height)[None, :]
    if started:
        values += tl.load(pointers, inside, 0.0)
    tl.store(pointers, values, inside)


@triton.jit
def _keep(
    total: tl.tensor,
    sums: tl.tensor,
    features: tl.tensor,
    height: tl.constexpr,
    started: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """A sum with a context axis: itself where it stays in registers, else zero once it has gone to memory."""
    if not plan.holds_context:
        _add_to(sums, total, features, height, plan.context, started)
        total = tl.full(total.shape, 0, tl.float32)
    return total


@triton.jit
def _activation(
    saved: tl.tensor, tokens: tl.tensor, real: tl.tensor, features: tl.tensor, plan: tl.constexpr
) -> tl.tuple:
    """c, and then c and GELU's slope as they are kept. Unpinned, they would be computed for each product."""
    context, slope = gelu(load_rows(saved, tokens, real, features, plan.context))
    context = pinned(context)
    return context, context.to(plan.wide_dtype), pinned(slope).to(plan.wide_dtype)


@triton.jit
def _through_modulation(
    sources: tl.tuple,
    params: tl.tuple,
    pi: tl.tensor,
    channels: tl.tensor,
    dmixture: tl.tensor,
    dbasis: tl.tensor,
    plan: tl.constexpr,
) -> tl.tuple:
    """For one block of channels, adds (dy * x) @ basis.T to `dmixture` and (dy * x).T @ pi to `dbasis`."""
    x, dy, tokens, real = sources
    values = load_tokens(x, tokens, 0, real, channels, plan.channels, plan.x_layout)
    incoming = load_tokens(dy, tokens, 0, real, channels, plan.channels, plan.dy_layout)
    if values.dtype != tl.bfloat16 or plan.wide_precision != "bf16":  # else one packed product rounds alike
        values, incoming = values.to(tl.float32), incoming.to(tl.float32)
    dgain = pinned(rounded(values * incoming, plan.wide_precision))
    basis = rounded(load_basis(params, channels, plan), plan.wide_precision)
    dmixture = dot(dgain, tl.trans(basis), dmixture, plan.wide_precision)
    return dmixture, long_dot(tl.trans(dgain), pi, dbasis, plan.wide_precision)


@triton.jit
def _through_cosines(
    activation: tl.tuple,
    centroids: tl.tensor,
    dcosines: tl.tensor,
    along: tl.tensor,
    dcentroids: tl.tensor,
    plan: tl.constexpr,
) -> tl.tuple:
    """For one block of features: dpreact, and the sum for the unit centroids with this tile's added."""
    _, context, slope = activation
    # dcosines comes divided by |c|, and `along` by |c|^2, so that c need not be normalised.
    dcontext = dot(dcosines, rounded(centroids, plan.wide_precision), None, plan.wide_precision)
    dpreact = tl.fma(context, (-along).to(slope.dtype)[:, None], dcontext.to(slope.dtype)) * slope
    operand = rounded(context, plan.wide_precision)
    return dpreact, long_dot(tl.trans(operand), dcosines, dcentroids, plan.wide_precision)


@triton.jit
def route_backward(
    program: tl.tensor,
    programs: tl.tensor,
    x: tl.tuple,
    dy: tl.tuple,
    mask: tl.tensor,
    saved: tl.tensor,
    drouting: tl.tensor,
    params: tl.tuple,
    grads: tl.tuple,
    work: tl.tuple,
    count: tl.tensor,
    plan: tl.constexpr,
) -> None:
    patterns, block = tl.arange(0, plan.padded_patterns), tl.arange(0, plan.routing.features)
    sums = work.partials + program * plan.partials
    tau, gamma = tl.load(params.tau).to(tl.float32), tl.load(params.gamma).to(tl.float32)
    squares = centroid_squares(params, plan.routing.features, plan)
    scales = inverse_norm(squares)

    dbasis: tl.tuple = (tl.full((plan.routing.channels, plan.padded_patterns), 0, tl.float32),)
    for _ in tl.static_range(1, tl.constexpr(plan.held_channel_blocks)):
        dbasis += (dbasis[0],)
    dcentroids = tl.full((plan.routing.features, plan.padded_patterns), 0, tl.float32)
    dbias = dcentroids
    # A product with ones adds up the rows in far fewer instructions than shuffles do.
    ones = rounded(tl.full((plan.routing.tokens, plan.padded_patterns), 1, tl.float32), plan.wide_precision)
    dtau = tl.full((plan.routing.tokens, plan.padded_patterns), 0, tl.float32)
    dgamma = tl.full((plan.routing.tokens,), 0, tl.float32)

    for step in tl.range(program, tl.cdiv(count, plan.routing.tokens), programs, disable_licm=True):
        started = step > program
        tokens = step * plan.routing.tokens + tl.arange(0, plan.routing.tokens)
        exists = tokens < count
        real = is_real(mask, tokens, exists)

        overlaps = no_overlaps(plan.routing.tokens, plan.padded_patterns)
        if plan.holds_context:
            activation = _activation(saved, tokens, real, block, plan)
            overlaps = add_overlaps(overlaps, activation[0], params, scales, block, plan)
        else:
            for first in range(0, plan.context, plan.routing.features):
                context = _activation(saved, tokens, real, first + block, plan)[0]
                overlaps = add_overlaps(overlaps, context, params, scales, first + block, plan)
        cosines, pi = route(overlaps, tau, plan)
        if mask is not None:
            pi = tl.where(real[:, None], pi, 0.0)
        if work.pi is not None:
            store_rows(work.pi, tokens, exists, patterns, plan.patterns, pi)

        sources, operand = (x, dy, tokens, real), rounded(pi, plan.wide_precision)
        dmixture = tl.full((plan.routing.tokens, plan.padded_patterns), 0, tl.float32)
        for first in range(0, plan.channels, plan.routing.channels):
            channels = first + tl.arange(0, plan.routing.channels)
            dmixture, total = _through_modulation(
                sources, params, operand, channels, dmixture, dbasis[0], plan
            )
            if grads.basis is not None and plan.held_channel_blocks:
                # In rotation, as registers cannot be indexed.
                dbasis = dbasis[1:] + (total,)  # noqa: RUF005
            elif grads.basis is not None:
                _add_to(sums, gamma * total, channels, plan.patterns, plan.channels, started)

        dpi = gamma * dmixture
        if drouting is not None:
            dpi += load_rows(drouting, tokens, real, patterns, plan.patterns)
        # In this form a one-hot pi gives exactly zero, however the compiler fuses the multiplications.
        dlogits = pi * dpi - pi * tl.sum(pi * dpi, 1)[:, None]
        dgamma += tl.sum(pi * dmixture, 1)
        dtau += dlogits * cosines

        # normalize removes the gradient's part along the vector itself, unless the norm was clamped.
        scale = inverse_norm(overlaps[1])
        along = tl.where(overlaps[1] < EPS * EPS, 0.0, tau * tl.sum(dlogits * cosines, 1) * scale * scale)
        dcosines = rounded(tau * dlogits * scale[:, None], plan.wide_precision)
        for first in range(0, plan.context, plan.routing.features):
            features = first + block
            if not plan.holds_context:
                activation = _activation(saved, tokens, real, features, plan)
            centroids = unit_centroids(params, scales, features, plan)
            dpreact, added = _through_cosines(activation, centroids, dcosines, along, dcentroids, plan)
            dpreact = rounded(dpreact, plan.wide_precision)
            if work.dpreact is not None:
                store_rows(work.dpreact, tokens, exists, features, plan.padded_context, dpreact)
            summed = long_dot(tl.trans(dpreact), ones, dbias, plan.wide_precision)
            if grads.centroids is not None:
                dcentroids = _keep(added, sums + plan.centroids_at, features, plan.patterns, started, plan)
            if work.dbias is not None:
                dbias = _keep(summed, sums + plan.bias_at, features, 1, started, plan)
        if not (plan.holds_context and plan.held_channel_blocks):
            tl.debug_barrier()  # the sums in memory are read next, perhaps by other threads than wrote them

    if grads.basis is not None:
        for i in tl.static_range(tl.constexpr(plan.held_channel_blocks)):
            channels = i * plan.routing.channels + tl.arange(0, plan.routing.channels)
            _add_to(sums, gamma * dbasis[i], channels, plan.patterns, plan.channels, False)
    if grads.centroids is not None:
        along = tl.where(squares < EPS * EPS, 0.0, tau * tl.sum(dtau, 0))
        for first in range(0, plan.context, plan.routing.features):
            features = first + block
            if not plan.holds_context:
                dcentroids = tl.trans(
                    load_matrix(sums + plan.centroids_at, patterns, features, plan.patterns, plan.context)
                )
                tl.debug_barrier()
            centroids = tl.trans(unit_centroids(params, scales, features, plan))
            finished = (dcentroids - centroids * along[None, :]) * scales[None, :]
            _add_to(sums + plan.centroids_at, finished, features, plan.patterns, plan.context, False)
    if work.dbias is not None and plan.holds_context:
        _add_to(sums + plan.bias_at, dbias, block, 1, plan.context, False)
    if grads.tau is not None:
        tl.store(sums + plan.tau_at, tl.sum(tl.sum(dtau, 1), 0))
    if grads.gamma is not None:
        tl.store(sums + plan.gamma_at, tl.sum(dgamma, 0))


@triton.jit
def _sum_section(
    gradient: tl.tensor,
    start: tl.constexpr,
    end: tl.constexpr,
    first: tl.tensor,
    partials: tl.tensor,
    height: tl.tensor,
    plan: tl.constexpr,
) -> None:
    if gradient is not None:  # noqa: SIM102 (decided at compile time, unlike the next)
        if (first < end) & (first + SUM_COLUMNS > start):
            columns = first + tl.arange(0, SUM_COLUMNS)
            total = tl.full((SUM_ROWS, SUM_COLUMNS), 0, tl.float32)
            for top in range(0, height, SUM_ROWS):
                total += load_matrix(partials, top + tl.arange(0, SUM_ROWS), columns, height, plan.partials)
            tl.store(gradient + (columns - start), tl.sum(total, 0), (columns >= start) & (columns < end))


@triton.jit
def sum_partials(
    program: tl.tensor, height: tl.tensor, grads: tl.tuple, work: tl.tuple, plan: tl.constexpr
) -> None:
    """Sum one block of columns of the partial sums into the gradients that it covers."""
    first = program * SUM_COLUMNS
    _sum_section(grads.basis, 0, plan.centroids_at, first, work.partials, height, plan)
    _sum_section(grads.centroids, plan.centroids_at, plan.bias_at, first, work.partials, height, plan)
    _sum_section(grads.proj_bias, plan.bias_at, plan.tau_at, first, work.partials, height, plan)
    _sum_section(work.dbias, plan.bias_at, plan.tau_at, first, work.partials, height, plan)
    _sum_section(grads.tau, plan.tau_at, plan.gamma_at, first, work.partials, height, plan)
    _sum_section(grads.gamma, plan.gamma_at, plan.gamma_at + 1, first, work.partials, height, plan)
