// Operands in bf16 for gemm.h's product, which still sums in fp32.
//
// vdpbf16ps multiplies two pairs of bf16 numbers in each lane, and adds both products to a float. A pair is
// two neighbours along the product's depth, and takes the room of one float. To everything but the
// multiply-add, a matrix of pairs is therefore an fp32 matrix of half the depth.
#pragma once

#include "cpu/convert.h"
#include "cpu/features.h"
#include "cpu/gemm.h"

namespace dpr::DPR_ISA {

#if DPR_LANES == 16 && defined(__AVX512F__) && DPR_KNOWS_BF16
// Not every CPU with AVX-512 has these instructions, so only functions with this mark may hold them.
#define DPR_USES_BF16 __attribute__((target("avx512bf16")))
constexpr bool kHasPairs = true;

DPR_INLINE bool can_multiply_pairs() { return has_bf16_instructions(); }

// The lanes of `low` and then those of `high`, rounded to bf16.
DPR_USES_BF16 inline Vec round_to_bf16(Vec low, Vec high) { return Vec(_mm512_cvtne2ps_pbh(high, low)); }

DPR_USES_BF16 inline Vec add_pair_products(Vec sum, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#else
// The same in plain arithmetic. Only the tests' build of sixteen lanes runs it.
#define DPR_USES_BF16
#ifdef __AVX512F__
constexpr bool kHasPairs = false;
#else
constexpr bool kHasPairs = kLanes == 16;
#endif

DPR_INLINE bool can_multiply_pairs() { return kHasPairs; }

DPR_INLINE Vec round_to_bf16(Vec low, Vec high) {
  BFloat16 rounded[2 * kLanes];
  store(rounded, low);
  store(rounded + kLanes, high);
  Vec pairs;
  std::memcpy(&pairs, rounded, sizeof pairs);
  return pairs;
}

DPR_INLINE Vec add_pair_products(Vec sum, Vec a, Vec b) {
  auto first = [](Vec pairs) DPR_LAMBDA { return Vec(BitsVec(pairs) << 16); };
  auto second = [](Vec pairs) DPR_LAMBDA { return Vec(BitsVec(pairs) & 0xffff0000); };
  return sum + second(a) * second(b) + first(a) * first(b);
}
#endif

// See Floats in gemm.h.
struct Bf16Pairs {
  // As an integer: a pair may look like a denormal or a NaN, which arithmetic could change.
  static DPR_INLINE Vec broadcast(const float* pair) {
    uint32_t bits;
    std::memcpy(&bits, pair, sizeof bits);
    return Vec(BitsVec{} + bits);
  }

  static DPR_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return add_pair_products(sum, a, b); }
};

DPR_INLINE Index pairs_in(Index depth) { return ceil_div<Index>(depth, 2); }

// `gemm` for an A from pair_columns and a B from pair_rows. `depth` counts numbers, not pairs.
template <class A, class Sink>
[[gnu::noinline]] DPR_USES_BF16 void gemm_of_pairs(Index rows, Index columns, Index depth, A a, Panels b,
                                                   Sink sink, Prefetcher& ahead) {
  gemm<Bf16Pairs>(rows, columns, pairs_in(depth), a, b, sink, ahead);
}

// Pairs neighbouring columns. The rows of `from` are padded with zeros to whole vectors. `to` may be `from`.
[[gnu::noinline]] DPR_USES_BF16 inline void pair_columns(Index rows, Index columns, const float* from,
                                                         Index from_pitch, float* to, Index to_pitch) {
  for (Index r = 0; r < rows; ++r, from += from_pitch, to += to_pitch) {
    for (Index c = 0; c < columns; c += 2 * kLanes) {
      const Vec high = c + kLanes < columns ? load(from + c + kLanes) : Vec{};
      store(to + c / 2, round_to_bf16(load(from + c), high));
    }
  }
}

// The first (or second) halves of two vectors, taking turns lane by lane.
template <bool Second>
struct Zip {
  static constexpr int source(int lane) { return lane % 2 * kLanes + Second * kLanes / 2 + lane / 2; }
  static DPR_INLINE Vec of(Vec a, Vec b) {
    return shuffle<Zip>(a, b, std::make_integer_sequence<int, kLanes>{});
  }
};

// Pairs neighbouring rows, and an odd last one with zeros. `to` may be `from`.
[[gnu::noinline]] DPR_USES_BF16 inline void pair_rows(Index rows, Index columns, const Panels from,
                                                      const Panels to) {
  for (Index left = 0; left < columns; left += kPanel) {
    const Index width = min_of(kPanel, columns - left);
    const float* in = from.at(0, left);
    float* out = to.at(0, left);
    for (Index r = 0; r < rows; r += 2, in += 2 * from.row_step, out += to.row_step) {
      for (Index c = 0; c < width; c += kLanes) {
        const Vec upper = load(in + c), lower = r + 1 < rows ? load(in + from.row_step + c) : Vec{};
        store(out + c, round_to_bf16(Zip<false>::of(upper, lower), Zip<true>::of(upper, lower)));
      }
    }
  }
}

}  // namespace dpr::DPR_ISA
