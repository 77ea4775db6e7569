// pi = softmax(tau * normalize(gelu(h)) @ unit_centroids.T) for one warp's 16 tokens, all in registers.
//
// The routing's products take TF32 operands at the least, whatever the projection's are.
#pragma once

#include "common/gelu.h"
#include "cuda/memory.cuh"
#include "dpr/cuda/plan.h"

namespace dpr::cuda {

constexpr int kSlicesInPanel = kPanel / Slice::kColumns;

template <class Operand>
using AtLeastTf32 = std::conditional_t<std::is_same_v<Operand, Tf32x3>, Tf32x3, Tf32>;

// Calls body(x's type, the operands' type). Only the forward pass has fp16 operands.
template <bool kForward, class Body>
void with_types(const Plan& plan, Body body) {
  using ForHalf = std::conditional_t<kForward, Half, Tf32>;
  if (plan.shape.dtype == DType::f16) return body(Half{}, ForHalf{});
  if (plan.shape.dtype == DType::bf16) return body(BFloat{}, BFloat{});
  if (plan.precision == Precision::f16) return body(float{}, ForHalf{});
  if (plan.precision == Precision::bf16) return body(float{}, BFloat{});
  if (plan.precision == Precision::tf32) return body(float{}, Tf32{});
  body(float{}, Tf32x3{});
}

struct FastMath {
  static DPR_DEVICE float abs(float v) { return fabsf(v); }
  static DPR_DEVICE float reciprocal(float v) { return fast_reciprocal(v); }
  static DPR_DEVICE float exp2(float v) { return fast_exp2(v); }
};

// Bit r of `rows`, for r under `count`, stands for row first + r. Clears those of padded rows.
DPR_DEVICE uint32_t without_padding(uint32_t rows, const uint8_t* mask, int64_t first, int count) {
  DPR_ROLLED
  for (int r = 0; r < count; ++r) {
    if (rows >> r & 1 && !mask[first + r]) rows ^= 1u << r;
  }
  return rows;
}

// The same rows, of which the padded ones do not exist.
DPR_DEVICE Rows without_padding(Rows rows, const uint8_t* mask) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (mask && rows.exists[half]) rows.exists[half] = mask[rows.index[half]];
  }
  return rows;
}

// 16 tokens x K. A quad holds rows g and g + 8.
struct PerPattern {
  static constexpr int kFrags = kMaxPatterns / 8;
  static DPR_DEVICE int pattern(unsigned i) { return i / 2 * 8 + 2 * quad_lane() + i % 2; }

  FragC frag[kFrags];

  DPR_DEVICE float& at(int half, int i) { return frag[i / 2].value[2 * half + i % 2]; }
};

// Calls body(f) for each fragment in use. Unrolled, as registers cannot be indexed at run time.
template <class Body>
DPR_DEVICE void for_pattern_frags(int frags, Body body) {
#pragma unroll
  for (int f = 0; f < PerPattern::kFrags; ++f) {
    if (f > 0 && f >= frags) break;
    body(f);
  }
}

// Calls body(half, i) for each of a thread's values, padding included: row g + 8 * half, pattern(i).
template <class Body>
DPR_DEVICE void for_patterns(int frags, Body body) {
  for_pattern_frags(frags, [&](int f) {
#pragma unroll
    for (int n = 0; n < 4; ++n) body(n / 2, 2 * f + n % 2);
  });
}

// Calls body(value, its place) where `values` overlaps a [tokens, K] array.
template <class T, class Body>
DPR_DEVICE void for_stored_patterns(const Plan& plan, PerPattern& values, T* array, const Rows& rows,
                                    Body body) {
  const int patterns = plan.shape.patterns;
  for_patterns(plan.pattern_frags, [&](int half, int i) {
    const int k = PerPattern::pattern(i);
    if (rows.exists[half] && k < patterns) body(values.at(half, i), array[rows.index[half] * patterns + k]);
  });
}

DPR_DEVICE PerPattern load_patterns(const Plan& plan, const float* array, const Rows& rows) {
  PerPattern values{};
  for_stored_patterns(plan, values, array, rows, [](float& value, float stored) { value = stored; });
  return values;
}

DPR_DEVICE void store_patterns(const Plan& plan, float* array, const Rows& rows, PerPattern values) {
  for_stored_patterns(plan, values, array, rows, [](float value, float& stored) { stored = value; });
}

// The centroids or the basis, as pack.cu wrote them.
struct PatternMatrix {
  const uint4* words;
  int frags;

  DPR_DEVICE PatternMatrix(const Plan& plan, Buffer buffer)
      : words(plan.at<uint4>(buffer)), frags(plan.pattern_frags) {}

  // Calls body(f, j, b), where b holds the right operands of the f-th fragment of patterns, for the
  // fragments j and j + 1 of the slice from column `left`.
  template <class Operand, class Body>
  DPR_DEVICE void for_operands(unsigned left, Body body) const {
    const uint4* mine = words + (left / Slice::kColumns * frags * 64 + lane());
    auto pair = [](uint32_t first, uint32_t second) {
      return Pair<Operand>::as_given(__uint_as_float(first), __uint_as_float(second));
    };
    for_pattern_frags(frags, [&](int f) {
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const uint4 four = __ldg(mine + (2 * f + j / 2) * 32);
        const Pair<Operand> b[2] = {pair(four.x, four.y), pair(four.z, four.w)};
        body(f, j, b);
      }
    });
  }
};

// A Slice as a product's operand.
template <class Operand>
struct SliceOperand {
  Pair<Operand> pair[2][4];  // [half][fragment]

  DPR_DEVICE explicit SliceOperand(Slice slice, bool round = true) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const float first = slice.at(n / 4, n % 4 * 2), second = slice.at(n / 4, n % 4 * 2 + 1);
      pair[n / 4][n % 4] = round ? Pair<Operand>::of(first, second) : Pair<Operand>::as_given(first, second);
    }
  }
};

// out += slice @ matrix[:, left : left + 32].T
template <class Operand>
DPR_DEVICE void onto_patterns(PerPattern& out, const SliceOperand<Operand>& slice, PatternMatrix matrix,
                              int left) {
  const auto &upper = slice.pair[0], &lower = slice.pair[1];
  matrix.for_operands<Operand>(left, [&](int f, int j, const auto& b) {
    mma<Operand>(out.frag[f], {upper[j], upper[j + 1]}, {lower[j], lower[j + 1]}, b);
  });
}

// weights @ matrix[:, left : left + 32]
template <class Operand>
DPR_DEVICE Slice from_patterns(const PerPattern& weights, PatternMatrix matrix, int left) {
  using Floats = Pair<AtLeastTf32<Operand>>;
  Slice out{};
  matrix.for_operands<AtLeastTf32<Operand>>(left, [&](int f, int j, const auto& b) {
    const FragA a = Floats::of(weights.frag[f], 0).above(Floats::of(weights.frag[f], 1));
    mma(AtLeastTf32<Operand>{}, out.frag[j], a, b[0].right());
    mma(AtLeastTf32<Operand>{}, out.frag[j + 1], a, b[1].right());
  });
  return out;
}

// slice * (1 + gamma * pi @ basis[:, left : left + 32]) in the real rows. The others are left as they are,
// where a gain of zero would turn inf into NaN.
template <class Operand>
DPR_DEVICE Slice modulate(Slice slice, const bool (&real)[2], const PerPattern& pi, PatternMatrix basis,
                          int left) {
  Slice gain = from_patterns<Operand>(pi, basis, left);
  for_slice([&](int half, int i) {
    if (real[half]) slice.at(half, i) += slice.at(half, i) * gain.at(half, i);
  });
  return slice;
}

// Sets all but each token's k largest logits to -inf. They are taken out of a copy one by one, and of equal
// ones the first is taken.
DPR_DEVICE void keep_largest(PerPattern& logits, int frags, int k) {
  PerPattern rest = logits;
  DPR_ROLLED
  do {
    float largest[2] = {-INFINITY, -INFINITY};
    int at[2] = {};
    for_patterns(frags, [&](int half, int i) {
      at[half] = rest.at(half, i) > largest[half] ? i : at[half];
      largest[half] = fmaxf(largest[half], rest.at(half, i));
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float pattern = PerPattern::pattern(at[half]);
      const float earliness = largest[half] == quad_max(largest[half]) ? -pattern : -INFINITY;
      at[half] = quad_max(earliness) == earliness ? at[half] : -1;
    }
    for_patterns(frags, [&](int half, int i) {
      if (i == at[half]) rest.at(half, i) = -INFINITY;
    });
  } while (--k > 0);
  for_patterns(frags, [&](int half, int i) {
    if (logits.at(half, i) == rest.at(half, i)) logits.at(half, i) = -INFINITY;  // so a NaN stays
  });
}

// Takes h a slice at a time. The norm is divided out last, so no slice has to be kept.
template <class Operand>
struct Router {
  static constexpr float kLeastSquare = kNormEps * kNormEps;

  PerPattern cosine{};
  float square[2] = {};  // of gelu(h)'s norm; until route(), this thread's share of it

  DPR_DEVICE float inverse_norm(int half) const { return fast_rsqrt(fmaxf(square[half], kLeastSquare)); }

  DPR_DEVICE void add(Slice h, const Plan& plan, int left) {
    for_slice([&](int half, int i) {
      const float c = h.at(half, i) = gelu<FastMath>(h.at(half, i)).value;
      square[half] += c * c;
    });
    // softmax() applies the truncation factor, to far fewer numbers.
    onto_patterns(cosine, SliceOperand<AtLeastTf32<Operand>>(h, false), {plan, plan.onto_centroids}, left);
  }

  DPR_DEVICE PerPattern route(const Plan& plan, float tau) {
    const Shape& s = plan.shape;
    return s.patterns <= 8 ? softmax(1, s, tau) : softmax(PerPattern::kFrags, s, tau);
  }

 private:
  DPR_DEVICE PerPattern softmax(int frags, const Shape& shape, float tau) {
    PerPattern pi = cosine;  // for the zeros of its unused fragments
    float largest[2] = {-INFINITY, -INFINITY}, total[2] = {};
    for (float& s : square) s = quad_sum(s);
    for_patterns(frags, [&](int half, int i) {
      cosine.at(half, i) *= inverse_norm(half) * truncation_factor(AtLeastTf32<Operand>{});
      // Rounded here: fused into the subtraction below, a huge tau's rounding error would overflow.
      const float logit = __fmul_rn(tau, cosine.at(half, i));
      pi.at(half, i) = PerPattern::pattern(i) < shape.patterns ? logit : -INFINITY;
      largest[half] = fmaxf(largest[half], pi.at(half, i));
    });
    if (shape.top_k) keep_largest(pi, frags, shape.top_k);
    for (float& l : largest) l = quad_max(l);
    for_patterns(frags, [&](int half, int i) {
      total[half] += pi.at(half, i) = fast_exp2(kLog2e * (pi.at(half, i) - largest[half]));
    });
    for (float& t : total) t = fast_reciprocal(quad_sum(t));
    for_patterns(frags, [&](int half, int i) { pi.at(half, i) *= total[half]; });
    return pi;
  }
};

}  // namespace dpr::cuda
