"""Reading problems, and solving them on one support. csrc/ridge/search.h has the numerics.

Every value is a tile with a row for each problem. A vector or a triangle of such tiles is a tuple, unrolled
into registers. Supports are padded to k experts, and `used` says which of those count.
"""

# The tuples grow as loops unroll, which mypy cannot follow.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from dpr_kernels.ridge import operands

RESCALE = tl.constexpr(operands.RESCALE)
ABOVE_ALL = tl.constexpr(2**63 - 1)
_INFINITY_BITS = tl.constexpr(0x7FF << 52)


@triton.jit
def gram_at(problem: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Off the diagonal."""
    gram, row, column = problem[0], problem[1], problem[2]
    lower, upper = tl.load(gram + i * row + j * column), tl.load(gram + j * row + i * column)
    return 0.5 * lower.to(tl.float64) + 0.5 * upper.to(tl.float64)


@triton.jit
def diagonal_at(problem: tl.tuple, i: tl.tensor) -> tl.tensor:
    return tl.load(problem[0] + i * (problem[1] + problem[2])).to(tl.float64) + problem[5]


@triton.jit
def rhs_at(problem: tl.tuple, i: tl.tensor) -> tl.tensor:
    return tl.load(problem[3] + i * problem[4]).to(tl.float64)


@triton.jit
def magnitude_bits(value: tl.tensor) -> tl.tensor:
    """Totally ordered, with inf and then NaN on top."""
    return value.to(tl.int64, bitcast=True) & ABOVE_ALL


@triton.jit
def load_problems(inputs: tl.tuple, count: tl.int64, plan: tl.constexpr) -> tl.tuple:
    """Each row's number and problem, whether that is finite, and the factor that keeps it from overflow."""
    gram, gram_each, gram_row, gram_column, rhs, rhs_each, rhs_entry, ridge, ridge_each, shift = inputs
    n = tl.program_id(0).to(tl.int64) * plan.problems + tl.arange(0, plan.problems)[:, None]
    clamped = tl.minimum(n, count - 1)  # rows past the end repeat the last problem, and are never stored
    total = tl.zeros(n.shape, tl.float64) + shift
    if ridge is not None:
        total += tl.load(ridge + clamped * ridge_each).to(tl.float64)
    problem = (gram + clamped * gram_each, gram_row, gram_column, rhs + clamped * rhs_each, rhs_entry, total)

    experts = tl.minimum(tl.arange(0, plan.columns), plan.experts - 1)[None, :]
    bits = tl.maximum(magnitude_bits(diagonal_at(problem, experts)), magnitude_bits(rhs_at(problem, experts)))
    for i in range(plan.experts - 1):
        bits = tl.maximum(bits, tl.where(experts > i, magnitude_bits(gram_at(problem, experts, i)), 0))
    bits = tl.max(bits, 1, keep_dims=True)
    largest, one = bits.to(tl.float64, bitcast=True), tl.full(n.shape, 1, tl.float64)
    scale = tl.where(largest > RESCALE, one / RESCALE, tl.where(largest < 1 / RESCALE, one * RESCALE, one))
    return n, clamped, problem, bits < _INFINITY_BITS, scale


@triton.jit
def argsort_by_norm(problem: tl.tuple, wanted: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The wanted experts' numbers, four bits each, with that of the least norm lowest."""
    experts = tl.arange(0, plan.columns)[None, :]
    norms = magnitude_bits(diagonal_at(problem, tl.minimum(experts, plan.experts - 1)))
    mine, other = norms[:, :, None], norms[:, None, :]
    earlier = (other < mine) | ((other == mine) & (experts[:, None, :] < experts[:, :, None]))
    places = tl.sum((earlier & wanted[:, None, :]).to(tl.int64), 2)
    return tl.sum(tl.where(wanted, experts.to(tl.int64) << 4 * places, 0), 1, keep_dims=True)


@triton.jit
def factor(problem: tl.tuple, scale: tl.tensor, support: tl.tuple, used: tl.tuple) -> tl.tuple:
    """H = L D L'. Returns L's rows, which start with G_ja - G_aa, then D, 1 / D and G_jj. 0 is the anchor."""
    anchor = scale * diagonal_at(problem, support[0])
    lower, pivots, inverses, diagonal, sides = ((),), (anchor,), (anchor,), (anchor,), (anchor,)
    for i in tl.static_range(1, len(support)):
        diagonal += (scale * diagonal_at(problem, support[i]),)
        sides += (scale * gram_at(problem, support[i], support[0]),)
        edge = sides[i] - anchor
        pivot = (diagonal[i] - sides[i]) - edge
        entries, row = (edge,), (edge,)
        for t in tl.static_range(1, i):
            entry = (scale * gram_at(problem, support[i], support[t]) - sides[t]) - edge
            for q in tl.static_range(1, t):
                entry -= lower[t][q] * entries[q]
            entries += (entry,)
            row += (tl.where(used[i], entry * inverses[t], 0.0),)
            pivot -= row[t] * entry
        lower += (row,)
        pivots += (pivot,)
        inverses += (1 / tl.where(used[i], pivot, 1.0),)
    return lower, pivots, inverses, diagonal


@triton.jit
def substitute(
    lower: tl.tuple, inverses: tl.tuple, g: tl.tuple, used: tl.tuple, total: tl.tensor
) -> tl.tuple:
    """Solves H x = g, and gives the anchor what x leaves of `total`. Returns those weights, and g'x."""
    descents, gain = (total,), tl.zeros_like(total)
    for i in tl.static_range(1, len(g)):
        descent = tl.where(used[i], g[i], 0.0)
        for t in tl.static_range(1, i):
            descent -= lower[i][t] * descents[t]
        descents += (descent,)
        gain += descent * inverses[i] * descent
    backwards = ()
    for i in tl.static_range(len(g) - 1, 0, -1):
        value = descents[i] * inverses[i]
        for t in tl.static_range(len(g) - 1, i, -1):
            value -= lower[t][i] * backwards[len(g) - 1 - t]
        backwards += (value,)
        total -= value
    weights = (total,)
    for i in tl.static_range(1, len(g)):
        weights += (backwards[len(g) - 1 - i],)
    return weights, gain
