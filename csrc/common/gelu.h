// Exact GELU, h * Phi(h), and its slope, for a float or a SIMD vector of floats.
//
// The op normalises GELU's outputs, so when all of a token's are tiny their *relative* error counts.
// 0.5 * (1 + erf) loses it for negative h. Phi(-|h|) = exp(-h*h/2) * t * P(t), t = 1 / (1 + 0.3|h|), keeps
// it: P is a minimax fit with relative error 1.2e-7 for |h| <= 13, past which the exponential underflows.
#pragma once

#include "common/array.h"

namespace dpr {

constexpr float kLog2e = 1.44269504f;

template <class V>
struct Gelu {
  V value, slope;
};

template <class V>
DPR_INLINE V if_negative(V test, V then, V otherwise) {
  return test < 0.0f ? then : otherwise;
}

// `Math` supplies abs(v), reciprocal(v), and exp2(v) for v <= 0.
template <class Math, class V>
DPR_INLINE Gelu<V> gelu(V h) {
  const V t = Math::reciprocal(1.0f + 0.3f * Math::abs(h));
  const V bell = Math::exp2((-0.5f * kLog2e) * h * h);
  V p = 3.619470850e-02f * t - 1.593776631e-01f;
  p = p * t + 2.101172253e-01f;
  p = p * t - 5.716624769e-02f;
  p = p * t + 1.304158421e-01f;
  p = p * t + 9.934731526e-02f;
  p = p * t + 1.208454987e-01f;
  p = p * t + 1.196232648e-01f;
  const V tail = bell * t * p;
  const V cdf = if_negative(h, tail, 1.0f - tail);
  return {h * cdf, cdf + 0.398942280f * h * bell};
}

}  // namespace dpr
