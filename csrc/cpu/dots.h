// C += A @ B.T with B read where it lies, in its own dtype: each entry is the dot product of two rows.
//
// B needs no packing, but adding up the lanes takes time. Only with long rows is it as fast as gemm.h's
// product.
#pragma once

#include "cpu/convert.h"
#include "cpu/gemm.h"

namespace dpr::DPR_ISA {

constexpr int kDots = 4;  // rows of B in a register tile
typedef float Dots __attribute__((vector_size(4 * kDots), aligned(4)));

// In each four lanes, the even (or odd) ones of a and then of b. On x86 that is one instruction.
template <bool Odd>
struct Alternate {
  static constexpr int source(int lane) {
    return (lane & 2 ? kLanes : 0) + (lane & ~3) + (lane & 1) * 2 + Odd;
  }
};

DPR_INLINE Vec add_pairs(Vec a, Vec b) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>{};
  return shuffle<Alternate<false>>(a, b, kEach) + shuffle<Alternate<true>>(a, b, kEach);
}

DPR_INLINE Dots sum_each(const Vec (&sums)[kDots]) {
  const Vec mixed = add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
  Dots total{mixed[0], mixed[1], mixed[2], mixed[3]};
  DPR_UNROLL for (int i = kDots; i < kLanes; i += kDots) {
    total += Dots{mixed[i], mixed[i + 1], mixed[i + 2], mixed[i + 3]};
  }
  return total;
}

// Only the first `valid` of b's rows count. The next rows of B lie `next_bytes` after these.
template <int Rows, class T>
DPR_INLINE void dot_rows(Index rows, Index depth, const float* a, Index a_pitch, const T* const (&b)[kDots],
                         Index valid, Index next_bytes, float* c, Index c_pitch) {
  for (; rows >= Rows; rows -= Rows, a += Rows * a_pitch, c += Rows * c_pitch) {
    Vec sums[Rows][kDots] = {};
    // The tiles take turns to fetch one of the next rows.
    Stream ahead{uintptr_t(b[rows / Rows % kDots]) + next_bytes, kLanes * sizeof(T)};
    auto step = [&](Index k, auto load_b) DPR_LAMBDA {
      Vec a_part[Rows];
      DPR_UNROLL for (int r = 0; r < Rows; ++r) a_part[r] = load(a + r * a_pitch + k);
      DPR_UNROLL for (int j = 0; j < kDots; ++j) {
        const Vec b_part = load_b(b[j] + k);
        DPR_UNROLL for (int r = 0; r < Rows; ++r) sums[r][j] += a_part[r] * b_part;
      }
      ahead.step();
    };
    Index k = 0;
    for (; k + kLanes <= depth; k += kLanes) step(k, [](const T* at) DPR_LAMBDA { return load(at); });
    if (k < depth) step(k, [&](const T* at) DPR_LAMBDA { return load_some(at, depth - k); });
    DPR_UNROLL for (int r = 0; r < Rows; ++r) {
      *reinterpret_cast<Dots*>(c + r * c_pitch) +=
          Dots{0, 1, 2, 3} < float(valid) ? sum_each(sums[r]) : Dots{};
    }
  }
  if constexpr (Rows > 1) dot_rows<Rows / 2>(rows, depth, a, a_pitch, b, valid, next_bytes, c, c_pitch);
}

// The rows of `a` and `c` are padded to whole vectors, a's with zeros. Those of `b` are contiguous.
[[gnu::noinline]] inline void add_dots(Index rows, const float* a, Index a_pitch, const View& b, float* c,
                                       Index c_pitch) {
  with_type(b.array.data, b.array.dtype, [=](const auto* data) {
    auto row = [&](Index j) DPR_LAMBDA { return data + b.offset + min_of(j, b.rows - 1) * b.row_step; };
    const Index next_bytes = kDots * b.row_step * sizeof *data;
    for (Index j = 0; j < b.rows; j += kDots) {
      const decltype(data) some[kDots] = {row(j), row(j + 1), row(j + 2), row(j + 3)};
      dot_rows<kAccumulators / kDots>(rows, b.columns, a, a_pitch, some, min_of<Index>(kDots, b.rows - j),
                                      next_bytes, c + j, c_pitch);
    }
  });
}

}  // namespace dpr::DPR_ISA
