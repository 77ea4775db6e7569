"""The routing and the gain, which forward and backward both compute.

    cosines = (c @ centroids.T) / (|c| |centroid|)        gain = 1 + gamma * (pi @ basis)

Dividing by the norms last lets the context axis be walked in tiles, so d_c has no bearing on registers.
"""

import triton
import triton.language as tl

from dpr_kernels.dpr.operands import NORM_EPS
from dpr_kernels.dpr.triton.tiles import dot, load_matrix, pinned, rounded

EPS = tl.constexpr(NORM_EPS)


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
def no_overlaps(tokens: tl.constexpr, patterns: tl.constexpr) -> tl.tuple:
    """Empty sums of c @ centroids.T, |c|^2 and |centroid|^2."""
    return (
        tl.full((tokens, patterns), 0, tl.float32),
        tl.full((tokens,), 0, tl.float32),
        tl.full((patterns,), 0, tl.float32),
    )


@triton.jit
def add_overlaps(
    overlaps: tl.tuple, preact: tl.tensor, centroids: tl.tensor, features: tl.tensor, plan: tl.constexpr
) -> tl.tuple:
    products, context_squares, centroid_squares = overlaps
    context = pinned(gelu(preact)[0])
    centres = load_matrix(
        centroids, tl.arange(0, plan.padded_patterns), features, plan.patterns, plan.context
    )
    return (
        dot(context, tl.trans(centres), products, "tf32x3"),
        context_squares + tl.sum(context * context, 1),
        centroid_squares + tl.sum(centres * centres, 1),
    )


@triton.jit
def inverse_norm(squares: tl.tensor) -> tl.tensor:
    return 1.0 / tl.maximum(tl.sqrt(squares), EPS, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def route(overlaps: tl.tuple, tau: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """The cosines and pi; both are zero for the patterns that pad the tile."""
    products, context_squares, centroid_squares = overlaps
    cosines = products * inverse_norm(context_squares)[:, None] * inverse_norm(centroid_squares)[None, :]
    real = tl.arange(0, plan.padded_patterns) < plan.patterns
    # tau multiplies last: fused into the subtraction, a huge tau would leave a huge rounding error there.
    scores = tl.where(real[None, :], cosines * tl.where(tau < 0, -1.0, 1.0), float("-inf"))
    weights = tl.where(real[None, :], tl.exp(tl.abs(tau) * (scores - tl.max(scores, 1)[:, None])), 0.0)
    return cosines, weights / tl.sum(weights, 1)[:, None]


@triton.jit
def gain(
    pi: tl.tensor, params: tl.tuple, channels: tl.tensor, plan: tl.constexpr, precision: tl.constexpr
) -> tl.tensor:
    basis = load_matrix(
        params.basis, tl.arange(0, plan.padded_patterns), channels, plan.patterns, plan.channels
    )
    mixed = dot(rounded(pi, precision), rounded(basis, precision), None, precision)
    return 1.0 + tl.load(params.gamma).to(tl.float32) * mixed
