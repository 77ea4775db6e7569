"""The sparse ridge solve for small E: gram [N, E, E], rhs [N, E] -> w [N, E], and its gradients.

A lane works out its support from its number alone, and solves it from scratch in registers, reading gram
through L1. Each keeps the best that it has met, so lanes talk only once, at the end.
"""

# The tuples grow as loops unroll, which mypy cannot follow.
# mypy: disable-error-code="assignment, misc"

import math

import triton
import triton.language as tl

from dpr_kernels.ridge import operands
from dpr_kernels.ridge.triton.subproblem import argsort_by_norm, factor, load_problems, rhs_at, substitute

SMALLEST_PIVOT = tl.constexpr(operands.SMALLEST_PIVOT)
ROUNDING = tl.constexpr(operands.ROUNDING)
_SIZES = ["gram_each", "gram_row", "gram_column", "rhs_each", "rhs_entry", "ridge_each", "count"]


@triton.constexpr_function
def _sets(experts: int, most: int) -> int:
    """How many sets there are of at most so many experts."""
    return sum([math.comb(experts, size) for size in range(most + 1)])


@triton.jit
def _support(ranks: tl.tensor, order: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """The experts of each support, numbered as the reference numbers them, and which of them are used."""
    support, used = (), ()
    for i in tl.static_range(tl.constexpr(plan.k)):
        place, skipped = tl.full(ranks.shape, plan.experts, tl.int32), tl.zeros_like(ranks)
        for c in tl.static_range(tl.constexpr(plan.experts - i)):
            passed = ranks >= _sets(c, plan.k - i)
            place = tl.where(passed, plan.experts - 1 - c, place)
            skipped = tl.where(passed, _sets(c, plan.k - i), skipped)
        ranks -= skipped
        used += (place < plan.experts,)
        support += ((order >> 4 * tl.where(used[i], place, 0) & 15).to(tl.int32),)
    return support, used


@triton.jit
def _score(problem: tl.tuple, scale: tl.tensor, support: tl.tuple, used: tl.tuple) -> tl.tuple:
    """The weights, and their objective plus a bound on its rounding error; inf where they are of no use."""
    lower, pivots, inverses, diagonal = factor(problem, scale, support, used)
    g = (scale * rhs_at(problem, support[0]),)
    for i in tl.static_range(1, len(support)):
        g += ((scale * rhs_at(problem, support[i]) - g[0]) - lower[i][0],)
    weights, gain = substitute(lower, inverses, g, used, tl.full(g[0].shape, 1, tl.float64))
    sound, size, spread = weights[0] > 0, 1, weights[0] * weights[0] * tl.abs(diagonal[0])
    edges = tl.zeros_like(spread)
    for i in tl.static_range(1, len(support)):
        # Constants on the right: on the left, Triton 3.8's interpreter turns the product into a constant.
        sound &= ((weights[i] > 0) & (pivots[i] > tl.abs(diagonal[i]) * SMALLEST_PIVOT)) | ~used[i]
        size += used[i].to(tl.int32)
        spread += weights[i] * weights[i] * tl.abs(diagonal[i])
        edges += weights[i] * tl.abs(lower[i][0])
    score = diagonal[0] - 2 * g[0] - gain + (spread * size + edges) * ROUNDING
    return weights, tl.where(sound, score, float("inf"))


@triton.jit(do_not_specialize=_SIZES)
def search_kernel(
    gram: tl.tensor,
    gram_each: tl.int64,
    gram_row: tl.int64,
    gram_column: tl.int64,
    rhs: tl.tensor,
    rhs_each: tl.int64,
    rhs_entry: tl.int64,
    ridge: tl.tensor,
    ridge_each: tl.int64,
    shift: tl.float64,
    count: tl.int64,
    w: tl.tensor,
    plan: tl.constexpr,
) -> None:
    inputs = gram, gram_each, gram_row, gram_column, rhs, rhs_each, rhs_entry, ridge, ridge_each, shift
    n, _, problem, finite, scale = load_problems(inputs, count, plan)
    experts = tl.arange(0, plan.columns)[None, :]
    order = argsort_by_norm(problem, experts < plan.experts, plan)

    least = tl.full((plan.problems, plan.lanes), float("inf"), tl.float64)
    best_rank, best = tl.zeros(least.shape, tl.int32), ()
    for _i in tl.static_range(tl.constexpr(plan.k)):
        best += (tl.zeros_like(least),)
    for first in range(0, plan.supports, plan.lanes):  # ranks fall, so that ties go to early experts
        ranks = tl.maximum(plan.supports - first - tl.arange(0, plan.lanes), 1)[None, :]
        weights, score = _score(problem, scale, *_support(ranks, order, plan))
        better, kept = score < least, ()
        least, best_rank = tl.where(better, score, least), tl.where(better, ranks, best_rank)
        for i in tl.static_range(tl.constexpr(plan.k)):
            kept += (tl.where(better, weights[i], best[i]),)
        best = kept

    rank = tl.max(tl.where(least == tl.min(least, 1, keep_dims=True), best_rank, 0), 1, keep_dims=True)
    support, used = _support(rank, order, plan)
    result = tl.full((plan.problems, plan.columns), 0, tl.float64)
    for i in tl.static_range(tl.constexpr(plan.k)):
        weight = tl.max(tl.where(best_rank == rank, best[i], 0.0), 1, keep_dims=True)
        result = tl.where(used[i] & (experts == support[i]), weight, result)
    result = tl.where(finite, result, float("nan"))
    tl.store(w + n * plan.experts + experts, result, (n < count) & (experts < plan.experts))


@triton.jit(do_not_specialize=[*_SIZES, "dw_each", "dw_entry"])
def gradient_kernel(
    gram: tl.tensor,
    gram_each: tl.int64,
    gram_row: tl.int64,
    gram_column: tl.int64,
    rhs: tl.tensor,
    rhs_each: tl.int64,
    rhs_entry: tl.int64,
    ridge: tl.tensor,
    ridge_each: tl.int64,
    shift: tl.float64,
    count: tl.int64,
    solution: tl.tensor,
    dw: tl.tensor,
    dgram: tl.tensor,
    drhs: tl.tensor,
    dridge: tl.tensor,
    dw_each: tl.int64,
    dw_entry: tl.int64,
    plan: tl.constexpr,
) -> None:
    """As csrc/ridge/backward.h."""
    inputs = gram, gram_each, gram_row, gram_column, rhs, rhs_each, rhs_entry, ridge, ridge_each, shift
    n, clamped, problem, finite, scale = load_problems(inputs, count, plan)
    experts = tl.arange(0, plan.columns)[None, :]
    w = tl.load(solution + clamped * plan.experts + experts, experts < plan.experts, 0.0).to(tl.float64)
    order, size = argsort_by_norm(problem, w > 0, plan), tl.sum((w > 0).to(tl.int32), 1, keep_dims=True)

    support, used, incoming, g = (), (), (), ()
    for i in tl.static_range(tl.constexpr(plan.k)):
        support += ((order >> 4 * i & 15).to(tl.int32),)
        used += (size > i,)
        incoming += (tl.load(dw + clamped * dw_each + support[i] * dw_entry).to(tl.float64),)
        g += (incoming[i] - incoming[0],)
    lower, _, inverses, _ = factor(problem, scale, support, used)
    x, _ = substitute(lower, inverses, g, used, tl.zeros_like(scale))
    v = tl.zeros_like(w)
    for i in tl.static_range(tl.constexpr(plan.k)):
        v = tl.where(used[i] & (experts == support[i]), scale * x[i], v)
    v = tl.where(finite, v, float("nan"))

    at, stored = n * plan.experts + experts, (n < count) & (experts < plan.experts)
    if dgram is not None:
        entries = -0.5 * (v[:, :, None] * w[:, None, :] + w[:, :, None] * v[:, None, :])
        inside = stored[:, :, None] & stored[:, None, :]
        tl.store(dgram + at[:, :, None] * plan.experts + experts[:, None, :], entries, inside)
    if drhs is not None:
        tl.store(drhs + at, v, stored)
    if dridge is not None:
        tl.store(dridge + n, -tl.sum(v * w, 1, keep_dims=True), n < count)
