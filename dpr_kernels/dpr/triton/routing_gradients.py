"""From dy back to the pre-activation, with the gradients of the small parameters on the way.

    dpi      = gamma * (dy * x) @ basis.T + drouting                          [T, K]
    dcosines = tau * pi * (dpi - sum(pi * dpi))                               [T, K]
    dpreact  = gelu'(preact) * normalize'(c, dcosines @ unit centroids)       [T, d_c]

A program walks a fixed set of token tiles and adds into a row of partial sums that is its alone; the rows
are summed in order by a later launch. Only the stores of frozen parameters are guarded here: the compiler
drops whatever no store needs.
"""

import triton
import triton.language as tl

from dpr_kernels.dpr.triton.routing import EPS, add_overlaps, gelu, inverse_norm, no_overlaps, route
from dpr_kernels.dpr.triton.tiles import dot, load_matrix, load_tokens, pinned, rounded, store_matrix

SUM_ROWS = tl.constexpr(64)  # an H100's rows of partial sums take nine steps
SUM_COLUMNS = tl.constexpr(128)


@triton.jit
def _add_to(sums: tl.tensor, values: tl.tensor, inside: tl.tensor, started: tl.tensor) -> None:
    if started:
        values += tl.load(sums, inside, 0.0)
    tl.store(sums, values, inside)


@triton.jit
def _through_modulation(
    x: tl.tuple,
    dy: tl.tuple,
    params: tl.tuple,
    grads: tl.tuple,
    pi: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    started: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """Return (dy * x) @ basis.T, and add to the gradient of the basis."""
    patterns = tl.arange(0, plan.padded_patterns)
    dmixture = tl.full((plan.routing.tokens, plan.padded_patterns), 0, tl.float32)
    for first in range(0, plan.channels, plan.routing.channels):
        channels = first + tl.arange(0, plan.routing.channels)
        values = load_tokens(x, tokens, 0, tokens < count, channels, plan.channels, plan.x_layout)
        incoming = load_tokens(dy, tokens, 0, tokens < count, channels, plan.channels, plan.dy_layout)
        dgain = pinned(rounded(values.to(tl.float32) * incoming.to(tl.float32), plan.precision))
        basis = load_matrix(params.basis, patterns, channels, plan.patterns, plan.channels)
        dmixture = dot(dgain, tl.trans(rounded(basis, plan.precision)), dmixture, plan.precision)
        if grads.basis is not None:
            dbasis = dot(tl.trans(dgain), rounded(pi, plan.precision), None, plan.precision)
            dbasis *= tl.load(params.gamma).to(tl.float32)
            inside = (channels < plan.channels)[:, None] & (patterns < plan.patterns)[None, :]
            _add_to(sums + channels[:, None] + patterns[None, :] * plan.channels, dbasis, inside, started)
    return dmixture


@triton.jit
def _through_cosines(
    saved: tl.tensor,
    params: tl.tuple,
    grads: tl.tuple,
    work: tl.tuple,
    overlaps: tl.tuple,
    cosines: tl.tensor,
    dcosines: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    started: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Store dpreact, and add to the gradients of the centroids and the projection's bias."""
    patterns = tl.arange(0, plan.padded_patterns)
    _, context_squares, centroid_squares = overlaps
    context_scale, centroid_scale = inverse_norm(context_squares), inverse_norm(centroid_squares)
    # normalize removes the gradient's part along the vector itself, unless the norm was clamped.
    context_along = tl.where(tl.sqrt(context_squares) < EPS, 0.0, tl.sum(dcosines * cosines, 1))
    centroid_along = tl.where(tl.sqrt(centroid_squares) < EPS, 0.0, tl.sum(dcosines * cosines, 0))

    for first in range(0, plan.context, plan.routing.features):
        features = first + tl.arange(0, plan.routing.features)
        preact = load_matrix(saved, rows, features, count, plan.context)
        context, slope = gelu(preact)
        unit_context = pinned(context * context_scale[:, None])
        centres = load_matrix(params.centroids, patterns, features, plan.patterns, plan.context)
        unit_centres = centres * centroid_scale[:, None]

        dunit = dot(dcosines, unit_centres, None, "tf32x3") - unit_context * context_along[:, None]
        dpreact = dunit * pinned(context_scale[:, None] * slope)
        if work.dpreact is not None:
            operand = rounded(dpreact, plan.precision)
            store_matrix(work.dpreact, rows, features, count, plan.padded_context, operand)
        if work.dbias is not None:
            _add_to(sums + plan.bias_at + features, tl.sum(dpreact, 0), features < plan.context, started)
        if grads.centroids is not None:
            dcentres = dot(tl.trans(unit_context), dcosines, None, "tf32x3")
            dcentres = (dcentres - tl.trans(unit_centres) * centroid_along[None, :]) * centroid_scale[None, :]
            offsets = plan.centroids_at + features[:, None] + patterns[None, :] * plan.context
            inside = (features < plan.context)[:, None] & (patterns < plan.patterns)[None, :]
            _add_to(sums + offsets, dcentres, inside, started)


@triton.jit
def route_backward(
    program: tl.tensor,
    programs: tl.tensor,
    x: tl.tuple,
    dy: tl.tuple,
    saved: tl.tensor,
    drouting: tl.tensor,
    params: tl.tuple,
    grads: tl.tuple,
    work: tl.tuple,
    count: tl.tensor,
    plan: tl.constexpr,
) -> None:
    patterns = tl.arange(0, plan.padded_patterns)
    sums = work.partials + program * plan.partials
    tau, gamma = tl.load(params.tau).to(tl.float32), tl.load(params.gamma).to(tl.float32)

    for tile in tl.range(program, tl.cdiv(count, plan.routing.tokens), programs, disable_licm=True):
        started = tile > program
        tokens = tile * plan.routing.tokens + tl.arange(0, plan.routing.tokens)
        rows = tokens.to(tl.int64)

        overlaps = no_overlaps(plan.routing.tokens, plan.padded_patterns)
        for first in range(0, plan.context, plan.routing.features):
            features = first + tl.arange(0, plan.routing.features)
            preact = load_matrix(saved, rows, features, count, plan.context)
            overlaps = add_overlaps(overlaps, preact, params.centroids, features, plan)
        cosines, pi = route(overlaps, tau, plan)
        if work.pi is not None:
            store_matrix(work.pi, rows, patterns, count, plan.patterns, pi)

        dmixture = _through_modulation(x, dy, params, grads, pi, tokens, count, sums, started, plan)
        dpi = gamma * dmixture
        if drouting is not None:
            dpi += load_matrix(drouting, rows, patterns, count, plan.patterns)
        # In this form a one-hot pi gives exactly zero, however the compiler fuses the multiplications.
        dlogits = pi * dpi - pi * tl.sum(pi * dpi, 1)[:, None]
        if grads.gamma is not None:
            _add_to(sums + plan.gamma_at, tl.sum(tl.sum(pi * dmixture, 1), 0), True, started)
        if grads.tau is not None:
            _add_to(sums + plan.tau_at, tl.sum(tl.sum(dlogits * cosines, 1), 0), True, started)

        dcosines = tau * dlogits
        _through_cosines(
            saved, params, grads, work, overlaps, cosines, dcosines, rows, count, sums, started, plan
        )
        # The next tile reads these sums, perhaps from other threads than wrote them.
        tl.debug_barrier()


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
