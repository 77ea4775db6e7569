// One warp's tensor-core product, c[16, 8] += a[16, depth] @ b[depth, 8], for every operand type.
//
// Counted in 32-bit words the depth is always 8 (16 halves, or 8 floats), and lane 4g + t holds
//   a: words [g][t], [g + 8][t], [g][t + 4], [g + 8][t + 4]
//   b: words [t][g], [t + 4][g]
//   c: floats [g][2t], [g][2t + 1], [g + 8][2t], [g + 8][2t + 1]
// A product does not mind the order of its depth axis, so callers permute it freely, alike in a and b.
#pragma once

#include <type_traits>

#include "cuda/warp.cuh"

namespace dpr::cuda {

struct FragA {
  uint32_t word[4];
};

struct FragB {
  uint32_t word[2];
};

struct FragC {
  float value[4];
};

// Operand types, beside Half and BFloat.
struct Tf32 {};    // floats rounded to 11 bits
struct Tf32x3 {};  // floats split in two, for nearly all of fp32's accuracy from three products

DPR_DEVICE FragA float_a(float a0, float a1, float a2, float a3) {
  return {{__float_as_uint(a0), __float_as_uint(a1), __float_as_uint(a2), __float_as_uint(a3)}};
}

DPR_DEVICE FragB float_b(float b0, float b1) { return {{__float_as_uint(b0), __float_as_uint(b1)}}; }

// One product's result as the next one's left side. Depth t is column 2t, and depth t + 4 column 2t + 1.
DPR_DEVICE FragA as_left(const FragC& c) { return float_a(c.value[0], c.value[2], c.value[1], c.value[3]); }

// The float product for sm_75, in full fp32 on the CUDA cores.
DPR_DEVICE void mma_by_shuffles(FragC& c, const FragA& a, const FragB& b) {
  auto from = [](uint32_t word, int g, int t) {
    return __shfl_sync(kAllLanes, __uint_as_float(word), 4 * g + t);
  };
#pragma unroll 1
  for (int t = 0; t < 4; ++t) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const float upper = from(a.word[2 * k], quad(), t), lower = from(a.word[2 * k + 1], quad(), t);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const float right = from(b.word[k], 2 * quad_lane() + n, t);
        c.value[n] += upper * right;
        c.value[2 + n] += lower * right;
      }
    }
  }
}

template <class Frag, class Change>
DPR_DEVICE Frag map_words(Frag frag, Change change) {
#pragma unroll
  for (uint32_t& word : frag.word) word = change(word);
  return frag;
}

DPR_DEVICE void mma(Tf32, FragC& c, const FragA& a, const FragB& b) {
  if (!has_ampere_mma()) return mma_by_shuffles(c, a, b);
  auto rounded = [](uint32_t word) { return round_to_tf32(word); };
  mma_tf32(c.value, map_words(a, rounded).word, map_words(b, rounded).word);
}

// For a few steps only: tensor cores truncate their sums, and over a long product that bias would pass 1e-5.
DPR_DEVICE void mma_split(FragC& c, const FragA& a, const FragB& b) {
  if (!has_ampere_mma()) return mma_by_shuffles(c, a, b);
  auto high = [](uint32_t word) { return word & 0xffffe000u; };
  auto low = [=](uint32_t word) {
    return __float_as_uint(__uint_as_float(word) - __uint_as_float(high(word)));
  };
  mma_tf32(c.value, map_words(a, low).word, map_words(b, high).word);
  mma_tf32(c.value, map_words(a, high).word, map_words(b, low).word);
  mma_tf32(c.value, map_words(a, high).word, map_words(b, high).word);
}

DPR_DEVICE void mma(Tf32x3, FragC& c, const FragA& a, const FragB& b) {
  FragC step{};
  mma_split(step, a, b);
#pragma unroll
  for (int i = 0; i < 4; ++i) c.value[i] += step.value[i];
}

DPR_DEVICE void mma(Half, FragC& c, const FragA& a, const FragB& b) {
  if (has_ampere_mma()) return mma_f16(c.value, a.word, b.word);
  mma_f16_k8(c.value, a.word[0], a.word[1], b.word[0]);
  mma_f16_k8(c.value, a.word[2], a.word[3], b.word[1]);
}

DPR_DEVICE void mma(BFloat, FragC& c, const FragA& a, const FragB& b) {
  if (has_ampere_mma()) return mma_bf16(c.value, a.word, b.word);
  auto low = [](uint32_t word) { return word << 16; };
  auto high = [](uint32_t word) { return word & 0xffff0000u; };
  mma_by_shuffles(c, map_words(a, low), map_words(b, low));
  mma_by_shuffles(c, map_words(a, high), map_words(b, high));
}

// Calls body(operand type) for a product of tensors stored as T. `exact` forbids rounding floats to TF32.
template <class T, class Body>
DPR_DEVICE void with_operand_type(bool exact, Body body) {
  if constexpr (!std::is_same_v<T, float>) {
    body(T{});
  } else if (exact && has_ampere_mma()) {
    body(Tf32x3{});
  } else {
    body(Tf32{});
  }
}

}  // namespace dpr::cuda
