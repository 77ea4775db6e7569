"""The routing and the gain, which forward and backward both compute.

    cosines = (c @ unit centroids.T) / |c|        gain = 1 + pi @ (gamma * basis)

Dividing by |c| last lets the context axis be walked in tiles, so d_c has no bearing on registers.
"""

import triton
import triton.language as tl

from dpr_kernels.dpr.operands import NORM_EPS
from dpr_kernels.dpr.triton.tiles import dot, load_matrix, rounded

EPS = tl.constexpr(NORM_EPS)
LOG2_E = tl.constexpr(1.4426950409)


@triton.jit
def gelu(h: tl.tensor) -> tl.tuple:
    """Exact GELU and its slope, by the fit that csrc/common/gelu.h explains."""
    u = 1.0 + 0.3 * tl.abs(h)
    t = tl.rsqrt(u * u)  # 1 / u, without the range checks of a division
    bell = tl.exp2(-0.7213475204 * h * h)
    p = 3.619470850e-02 * t - 1.593776631e-01
    p = p * t + 2.101172253e-01
    p = p * t - 5.716624769e-02
    p = p * t + 1.304158421e-01
    p = p * t + 9.934731526e-02
    p = p * t + 1.208454987e-01
    p = p * t + 1.196232648e-01
    tail = bell * t * p
    cdf = tl.where(h < 0, tail, 1.0 - tail)
    return h * cdf, cdf + 0.398942280 * h * bell


@triton.jit
def inverse_norm(squares: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.maximum(squares, EPS * EPS, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def _load_centroids(params: tl.tuple, features: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    patterns = tl.arange(0, plan.padded_patterns)
    return load_matrix(params.centroids, patterns, features, plan.patterns, plan.context)


@triton.jit
def centroid_squares(params: tl.tuple, block: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    squares = tl.full((plan.padded_patterns,), 0, tl.float32)
    for first in range(0, plan.context, block):
        centroids = _load_centroids(params, first + tl.arange(0, block), plan)
        squares += tl.sum(centroids * centroids, 1)
    return squares


@triton.jit
def unit_centroids(params: tl.tuple, scales: tl.tensor, features: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return _load_centroids(params, features, plan) * scales[:, None]


@triton.jit
def no_overlaps(tokens: tl.constexpr, patterns: tl.constexpr) -> tl.tuple:
    """Empty sums of c @ unit centroids.T and |c|^2."""
    return tl.full((tokens, patterns), 0, tl.float32), tl.full((tokens,), 0, tl.float32)


@triton.jit
def add_overlaps(
    overlaps: tl.tuple,
    context: tl.tensor,
    params: tl.tuple,
    scales: tl.tensor,
    features: tl.tensor,
    plan: tl.constexpr,
) -> tl.tuple:
    products, squares = overlaps
    centroids = rounded(unit_centroids(params, scales, features, plan), plan.wide_precision)
    operand = rounded(context, plan.wide_precision)
    products = dot(operand, tl.trans(centroids), products, plan.wide_precision)
    return products, squares + tl.sum(context * context, 1)


@triton.jit
def _largest(scores: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Marks each row's `top_k` largest scores, the first of equal ones, and any NaN."""
    patterns = tl.arange(0, plan.padded_patterns)[None, :]
    left = scores
    for _ in range(plan.top_k):
        first = tl.min(tl.where(left == tl.max(left, 1)[:, None], patterns, plan.padded_patterns), 1)
        left = tl.where(patterns == first[:, None], float("-inf"), left)
    return left != scores


@triton.jit
def route(overlaps: tl.tuple, tau: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """The cosines and pi; both are zero for the patterns that pad the tile."""
    products, squares = overlaps
    cosines = products * inverse_norm(squares)[:, None]
    kept = (tl.arange(0, plan.padded_patterns) < plan.patterns)[None, :]
    # tau multiplies last: fused into the subtraction, a huge tau would leave a huge rounding error there.
    sign = tl.where(tau < 0, -1.0, tl.where(tau > 0, 1.0, 0.0))
    scores = tl.where(kept, cosines * sign, float("-inf"))
    if plan.top_k < plan.patterns:
        kept = _largest(scores, plan)
    weights = tl.where(kept, tl.exp2((tl.abs(tau) * LOG2_E) * (scores - tl.max(scores, 1)[:, None])), 0.0)
    return cosines, weights * (1.0 / tl.sum(weights, 1))[:, None]


@triton.jit
def load_basis(params: tl.tuple, channels: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    patterns = tl.arange(0, plan.padded_patterns)
    return load_matrix(params.basis, patterns, channels, plan.patterns, plan.channels)


@triton.jit
def modulate(
    values: tl.tensor, pi: tl.tensor, params: tl.tuple, channels: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """values * gain in the dtype of `values`, for a `pi` that is already rounded."""
    basis = tl.load(params.gamma).to(tl.float32) * load_basis(params, channels, plan)
    change = dot(pi, rounded(basis, plan.wide_precision), None, plan.wide_precision)
    return tl.fma(values, change.to(values.dtype), values)
