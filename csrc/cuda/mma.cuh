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

  DPR_DEVICE void operator+=(const FragC& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) value[i] += other.value[i];
  }
};

// Operand types, beside Half and BFloat.
struct Tf32 {};    // floats rounded to 11 bits
struct Tf32x3 {};  // floats split in two, for nearly all of fp32's accuracy from three products

// How such an operand is kept in memory.
template <class Operand>
using Stored = std::conditional_t<sizeof(Operand) == 2, Operand, float>;

DPR_DEVICE FragA float_a(float a0, float a1, float a2, float a3) {
  return {{__float_as_uint(a0), __float_as_uint(a1), __float_as_uint(a2), __float_as_uint(a3)}};
}

DPR_DEVICE FragB float_b(float b0, float b1) { return {{__float_as_uint(b0), __float_as_uint(b1)}}; }

// The float product for sm_75, in full fp32 on the CUDA cores. Inlined, it would double the time to compile.
DPR_DEVICE_CALLED FragC mma_by_shuffles(FragC c, FragA a, FragB b) {
  auto from = [](uint32_t word, int g, int t) { return __uint_as_float(from_lane(word, 4 * g + t)); };
#pragma unroll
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
  return c;
}

template <class Frag, class Change>
DPR_DEVICE Frag map_words(Frag frag, Change change) {
#pragma unroll
  for (uint32_t& word : frag.word) word = change(word);
  return frag;
}

// Tensor cores truncate a TF32 operand, which on average takes 2^-11 / (2 ln 2) of it. This factor gives that
// back, so it is as good as rounding, and costs one instruction where rounding costs three.
template <class Operand>
DPR_DEVICE float truncation_factor(Operand) {
  return std::is_same_v<Operand, Tf32> && has_ampere_mma() ? 1.000352f : 1.0f;
}

// The factor is less than any step of TF32, so an exact operand stays exact.
template <class Operand, class Frag>
DPR_DEVICE Frag rounded(Operand operand, const Frag& frag) {
  if constexpr (!std::is_same_v<Operand, Tf32>) return frag;
  auto scaled = [&](uint32_t word) { return truncation_factor(operand) * __uint_as_float(word); };
  return map_words(frag, [&](uint32_t word) { return __float_as_uint(scaled(word)); });
}

DPR_DEVICE void mma(Tf32, FragC& c, const FragA& a, const FragB& b) {
  if (has_ampere_mma()) return mma_tf32(c.value, a.word, b.word);
  c = mma_by_shuffles(c, a, b);
}

// For a few steps only: tensor cores truncate their sums, and over a long product that bias would pass 1e-5.
DPR_DEVICE void mma_split(FragC& c, const FragA& a, const FragB& b) {
  if (!has_ampere_mma()) return mma(Tf32{}, c, a, b);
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
  c += step;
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
  c = mma_by_shuffles(c, map_words(a, low), map_words(b, low));
  c = mma_by_shuffles(c, map_words(a, high), map_words(b, high));
}

// A thread's share of an 8 x 8 matrix of operands: columns 2t and 2t + 1 of row g, as in half of a FragC.
// Products of pairs look alike for every operand type, and take one product's result as the next one's input.
template <class Operand>
struct Pair {
  static constexpr int kWords = sizeof(Stored<Operand>) / 2;

  uint32_t word[kWords];

  // Of floats that pack.cu has rounded to TF32, or whose truncation the caller makes up for.
  static DPR_DEVICE Pair as_given(float first, float second) {
    if constexpr (kWords == 1) {
      return {{pack_pair(Operand{}, first, second)}};
    } else {
      return {{__float_as_uint(first), __float_as_uint(second)}};
    }
  }

  static DPR_DEVICE Pair of(float first, float second) {
    return rounded(Operand{}, as_given(first, second));
  }

  static DPR_DEVICE Pair of(const FragC& c, int half) { return of(c.value[2 * half], c.value[2 * half + 1]); }

  // As the operands of a float product, whose depth is 8.
  DPR_DEVICE FragA above(Pair lower) const { return {{word[0], lower.word[0], word[1], lower.word[1]}}; }
  DPR_DEVICE FragB right() const { return {{word[0], word[1]}}; }

  DPR_DEVICE Pair transposed() const {
    if constexpr (kWords == 1) {
      return {{transpose_matrix(word[0])}};
    } else {  // the floats' halves travel as two matrices
      auto lows = [](uint32_t a, uint32_t b) { return (a & 0xffffu) | b << 16; };
      auto highs = [](uint32_t a, uint32_t b) { return a >> 16 | (b & 0xffff0000u); };
      const uint32_t low = transpose_matrix(lows(word[0], word[1]));
      const uint32_t high = transpose_matrix(highs(word[0], word[1]));
      return {{lows(low, high), highs(low, high)}};
    }
  }
};

// c += [upper; lower] @ b.T, of depth 16.
template <class Operand>
DPR_DEVICE void mma(FragC& c, const Pair<Operand> (&upper)[2], const Pair<Operand> (&lower)[2],
                    const Pair<Operand> (&b)[2]) {
  if constexpr (Pair<Operand>::kWords == 1) {
    const FragA a{{upper[0].word[0], lower[0].word[0], upper[1].word[0], lower[1].word[0]}};
    mma(Operand{}, c, a, {{b[0].word[0], b[1].word[0]}});
  } else if constexpr (std::is_same_v<Operand, Tf32>) {
    mma(Tf32{}, c, upper[0].above(lower[0]), b[0].right());
    mma(Tf32{}, c, upper[1].above(lower[1]), b[1].right());
  } else {
    FragC steps{};
    mma_split(steps, upper[0].above(lower[0]), b[0].right());
    mma_split(steps, upper[1].above(lower[1]), b[1].right());
    c += steps;
  }
}

}  // namespace dpr::cuda
