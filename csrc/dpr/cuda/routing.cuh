// pi = softmax(tau * normalize(gelu(h)) @ unit_centroids.T) for one warp's 16 tokens, all in registers.
//
// Products with a pattern axis are small, so they take three TF32 products and keep fp32's accuracy
// whatever x's dtype.
#pragma once

#include "common/gelu.h"
#include "cuda/memory.cuh"
#include "dpr/cuda/plan.h"

namespace dpr::cuda {

struct FastMath {
  static DPR_DEVICE float abs(float v) { return fabsf(v); }
  static DPR_DEVICE float reciprocal(float v) { return fast_reciprocal(v); }
  static DPR_DEVICE float exp2(float v) { return fast_exp2(v); }
};

// 16 tokens x K. A quad holds rows g and g + 8.
struct PerPattern {
  static constexpr int kFrags = kMaxPatterns / 8;
  static DPR_DEVICE int pattern(int i) { return i / 2 * 8 + 2 * quad_lane() + i % 2; }

  FragC frag[kFrags];

  DPR_DEVICE float& at(int half, int i) { return frag[i / 2].value[2 * half + i % 2]; }
};

// Calls body(f) for each fragment in use. Unrolled, as registers cannot be indexed at run time.
template <class Body>
DPR_DEVICE void for_pattern_frags(const Plan& plan, Body body) {
#pragma unroll
  for (int f = 0; f < PerPattern::kFrags; ++f) {
    if (f > 0 && f >= plan.pattern_frags) break;
    body(f);
  }
}

// Calls body(half, i) for each of a thread's values, padding included: row g + 8 * half, pattern(i).
template <class Body>
DPR_DEVICE void for_patterns(const Plan& plan, Body body) {
  for_pattern_frags(plan, [&](int f) {
#pragma unroll
    for (int n = 0; n < 4; ++n) body(n / 2, 2 * f + n % 2);
  });
}

// Calls body(value, its place) where `values` overlaps a [tokens, K] array, from row `top`.
template <class T, class Body>
DPR_DEVICE void for_stored_patterns(const Plan& plan, PerPattern& values, T* array, int64_t top, Body body) {
  const int patterns = plan.shape.patterns;
  for_patterns(plan, [&](int half, int i) {
    const int64_t token = top + quad() + 8 * half;
    const int k = PerPattern::pattern(i);
    if (token < plan.shape.tokens() && k < patterns) body(values.at(half, i), array[token * patterns + k]);
  });
}

DPR_DEVICE PerPattern load_patterns(const Plan& plan, const float* array, int64_t top) {
  PerPattern values{};
  for_stored_patterns(plan, values, array, top, [](float& value, float stored) { value = stored; });
  return values;
}

DPR_DEVICE void store_patterns(const Plan& plan, float* array, int64_t top, PerPattern values) {
  for_stored_patterns(plan, values, array, top, [](float value, float& stored) { stored = value; });
}

DPR_DEVICE FragB pattern_operand(const Plan& plan, Buffer matrix, int column_frag, int f) {
  const uint2 b = __ldg(plan.at<uint2>(matrix) + (column_frag * plan.pattern_frags + f) * 32 + lane());
  return {{b.x, b.y}};
}

// out += strip @ matrix[:, left : left + 32].T
DPR_DEVICE void onto_patterns(PerPattern& out, const Strip& strip, const Plan& plan, Buffer matrix,
                              int left) {
  for_pattern_frags(plan, [&](int f) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      mma(Tf32x3{}, out.frag[f], as_left(strip.frag[j]), pattern_operand(plan, matrix, left / 8 + j, f));
    }
  });
}

// start + weights @ matrix[:, left : left + 32]
DPR_DEVICE Strip from_patterns(float start, const PerPattern& weights, const Plan& plan, Buffer matrix,
                               int left) {
  Strip out;
  for_strip([&](int half, int i) { out.at(half, i) = start; });
  for_pattern_frags(plan, [&](int f) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      mma_split(out.frag[j], as_left(weights.frag[f]), pattern_operand(plan, matrix, left / 8 + j, f));
    }
  });
  return out;
}

// strip * (1 + gamma * pi @ basis[:, left : left + 32])
DPR_DEVICE Strip modulate(Strip strip, const PerPattern& pi, const Plan& plan, int left) {
  Strip gain = from_patterns(1.0f, pi, plan, plan.from_basis, left);
  for_strip([&](int half, int i) { strip.at(half, i) *= gain.at(half, i); });
  return strip;
}

// Takes h a strip at a time. The norm is divided out last, so no strip has to be kept.
struct Router {
  PerPattern cosine{};
  float norm[2] = {};  // of gelu(h); until route(), this thread's share of its square

  DPR_DEVICE float inverse_norm(int half) const { return fast_reciprocal(fmaxf(norm[half], kNormEps)); }

  DPR_DEVICE void add(Strip h, const Plan& plan, int left) {
    for_strip([&](int half, int i) {
      const float c = h.at(half, i) = gelu<FastMath>(h.at(half, i)).value;
      norm[half] += c * c;
    });
    onto_patterns(cosine, h, plan, plan.onto_centroids, left);
  }

  DPR_DEVICE PerPattern route(const Plan& plan, float tau) {
    PerPattern pi{};
    float largest[2] = {-INFINITY, -INFINITY}, total[2] = {};
    for (float& n : norm) n = sqrtf(quad_sum(n));
    for_patterns(plan, [&](int half, int i) {
      cosine.at(half, i) *= inverse_norm(half);
      // Rounded here: fused into the subtraction below, a huge tau's rounding error would overflow.
      const float logit = __fmul_rn(tau, cosine.at(half, i));
      pi.at(half, i) = PerPattern::pattern(i) < plan.shape.patterns ? logit : -INFINITY;
      largest[half] = fmaxf(largest[half], pi.at(half, i));
    });
    for (float& l : largest) l = quad_max(l);
    for_patterns(plan, [&](int half, int i) {
      total[half] += pi.at(half, i) = fast_exp2(kLog2e * (pi.at(half, i) - largest[half]));
    });
    for (float& t : total) t = 1.0f / quad_sum(t);
    for_patterns(plan, [&](int half, int i) { pi.at(half, i) *= total[half]; });
    return pi;
  }
};

}  // namespace dpr::cuda
