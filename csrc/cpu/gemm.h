// The one matrix product behind every projection and gradient: C = A @ B, a register tile at a time.
//
// Elements of A are broadcast, so A may have any strides and is never packed or transposed. Rows of B are
// read as vectors. Each finished vector of C goes to sink(row, column, vector), which fuses what follows.
#pragma once

#include "cpu/memory.h"

namespace dpr::DPR_ISA {

// Three quarters of the registers accumulate; the rest hold a row of B and an element of A.
constexpr int kAccumulators = kRegisters * 3 / 4;
constexpr int kPanelVectors = kAccumulators / 6;
constexpr Index kPanel = kPanelVectors * kLanes;  // columns of a full register tile
constexpr Index kTileRows = 12;                   // rows of the tallest one; a multiple of any full one's
constexpr Index kLongStrip = 256 * kPanel;

struct Scalars {
  const float* data;
  Index row_step, depth_step;
};

// A matrix read in strips of kPanel columns. Weights are packed so that each strip is contiguous.
struct Panels {
  float* data;
  Index row_step, panel_step;

  static DPR_INLINE Panels row_major(float* data, Index pitch) { return {data, pitch, kPanel}; }

  static DPR_INLINE Index packed_size(Index rows, Index columns) {
    return rows * (columns < kPanel ? whole_vectors(columns) : round_up(columns, kPanel));
  }

  static DPR_INLINE Panels packed(float* data, Index rows, Index columns) {
    return {data, min_of(kPanel, whole_vectors(columns)), rows * kPanel};
  }

  DPR_INLINE float* at(Index row, Index column) const {
    return data + size_t(column) / kPanel * panel_step + row * row_step + size_t(column) % kPanel;
  }

  // The part from (row, column) on; `column` is a multiple of kPanel.
  DPR_INLINE Panels from(Index row, Index column) const { return {at(row, column), row_step, panel_step}; }
};

template <int Rows, int Vectors, class Sink, class Ahead>
DPR_INLINE void register_tile(Index row, Index column, Index depth, Scalars a, Panels b, Sink sink,
                              Ahead& ahead) {
  const float* a_at = a.data + row * a.row_step;
  const float* b_at = b.at(0, column);
  Vec c[Rows][Vectors] = {};
  if (depth < 1) __builtin_unreachable();
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) {
    Vec b_row[Vectors];
    DPR_UNROLL for (int v = 0; v < Vectors; ++v) b_row[v] = load(b_at + v * kLanes);
    DPR_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec a_element = splat(a_at[r * a.row_step]);
      DPR_UNROLL for (int v = 0; v < Vectors; ++v) c[r][v] += a_element * b_row[v];
    }
    a_at += a.depth_step;
    b_at += b.row_step;
    ahead.step();
  }
  DPR_UNROLL for (int r = 0; r < Rows; ++r) {
    DPR_UNROLL for (int v = 0; v < Vectors; ++v) sink(row + r, column + v * kLanes, c[r][v]);
  }
}

template <int Rows, int Vectors, class Sink, class Ahead>
DPR_INLINE void strip(Index row, Index rows, Index column, Index depth, Scalars a, Panels b, Sink sink,
                      Ahead& ahead) {
  // Packed strips this long belong to a matrix that is not in cache, so the tiles share out fetching the
  // next.
  const bool fetches = std::is_same_v<Ahead, Prefetcher> && Rows == 6 && b.panel_step > kLongStrip;
  const Index lines = fetches ? ceil_div(Rows * depth * kPanel, rows * kLineFloats) : 0;
  const float* next = b.at(0, column + kPanel);
  // Eight rows go as 4 + 4 rather than 6 + 2: two rows cannot hide the FMA's latency.
  for (; row + Rows <= rows && !(Rows == 6 && rows - row == 8); row += Rows) {
    for (Index i = 0; i < lines; ++i, next += kLineFloats) __builtin_prefetch(next, 0, 2);
    register_tile<Rows, Vectors>(row, column, depth, a, b, sink, ahead);
  }
  if constexpr (Rows > 1)
    strip<(Rows > 8 ? 8 : Rows > 4 ? 4 : 1), Vectors>(row, rows, column, depth, a, b, sink, ahead);
}

// Spreads the fetching of two spans over a product of this size.
DPR_INLINE Prefetcher prefetch_during(Index rows, Index columns, Index depth, Span first, Span second = {}) {
  return {first, second, ceil_div(rows * whole_vectors(columns) * depth, kAccumulators * kLanes)};
}

// `columns` is rounded up to whole vectors.
template <int Vectors = kPanelVectors, class Sink, class Ahead = NoPrefetch>
DPR_INLINE void gemm(Index rows, Index columns, Index depth, Scalars a, Panels b, Sink sink, Ahead ahead = {},
                     Index column = 0) {
  constexpr int kRows = min_of<int>(kTileRows, kAccumulators / Vectors);
  for (; column + (Vectors - 1) * kLanes < columns; column += Vectors * kLanes) {
    strip<kRows, Vectors>(0, rows, column, depth, a, b, sink, ahead);
  }
  if constexpr (Vectors > 1) gemm<Vectors / 2>(rows, columns, depth, a, b, sink, ahead, column);
}

// C += A @ B. Each sum starts from zero, which keeps long accumulations accurate.
template <class Ahead = NoPrefetch>
[[gnu::noinline]] void multiply_add(Index rows, Index columns, Index depth, Scalars a, Panels b, Panels c,
                                    Ahead ahead = {}) {
  gemm(rows, columns, depth, a, b, [c](Index r, Index j, Vec v) DPR_LAMBDA { add_to(c.at(r, j), v); }, ahead);
}

}  // namespace dpr::DPR_ISA
