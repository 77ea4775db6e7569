// The one matrix product behind every projection and gradient: C = A @ B, a register tile at a time.
//
// Elements of A are broadcast, so A is never packed or transposed. Rows of B are read as vectors. Each
// finished vector of C goes to a sink, which fuses what follows: see RegisterTile::visit.
#pragma once

#include "cpu/memory.h"

namespace dpr::DPR_ISA {

// Three quarters of the registers accumulate; the rest hold a row of B and an element of A.
constexpr int kAccumulators = kRegisters * 3 / 4;
constexpr int kPanelVectors = kAccumulators / 6;
constexpr Index kPanel = kPanelVectors * kLanes;  // columns of a full register tile
constexpr Index kTileRows = 12;                   // rows of the tallest one; a multiple of any full one's
constexpr Index kLongStrip = 256 * kPanel;

// Hides how an address was made, where compilers would derive it anew in each turn of a loop.
DPR_INLINE const float* opaque(const float* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// The forms of A. Each fixes a step when compiling, which spares the inner loop its address arithmetic.
template <class Pitch = Index>
struct RowMajor {
  const float* data;
  Pitch pitch;
  static constexpr Index depth_step = 1;

  DPR_INLINE RowMajor from(Index row) const { return {opaque(data + row * pitch), pitch}; }
  DPR_INLINE const float* row(Index r) const {
    return std::is_same_v<Pitch, Index> ? opaque(data + r * pitch) : data + r * pitch;
  }
};

struct ColumnMajor {
  const float* data;
  Index depth_step;

  DPR_INLINE ColumnMajor from(Index row) const { return {opaque(data + row), depth_step}; }
  DPR_INLINE const float* row(Index r) const { return data + r; }
};

// Contiguous rows that may each lie anywhere.
struct RowList {
  const float* const* rows;
  Index column;
  static constexpr Index depth_step = 1;

  DPR_INLINE const float* row(Index r) const { return opaque(rows[r] + column); }
  DPR_INLINE RowList from(Index row) const { return {rows + row, column}; }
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

// What A and B hold: these, or the pairs of bf16_pairs.h.
struct Floats {
  static DPR_INLINE Vec broadcast(const float* element) { return splat(*element); }
  static DPR_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
};

// A piece of C, in registers. It starts from zero.
template <int Rows, int Vectors>
struct RegisterTile {
  static constexpr int kRows = Rows;
  Index row, column;
  Vec c[Rows][Vectors] = {};

  template <class Operands = Floats, class A, class Ahead>
  DPR_INLINE void add_product(Index depth, A a, Panels b, Ahead ahead) {
    const float* a_rows[Rows];
    a = a.from(row);
    DPR_UNROLL for (int r = 0; r < Rows; ++r) a_rows[r] = a.row(r);
    const float* b_at = b.at(0, column);
    if (depth < 1) __builtin_unreachable();
    _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k, b_at += b.row_step) {
      Vec b_row[Vectors];
      DPR_UNROLL for (int v = 0; v < Vectors; ++v) b_row[v] = load(b_at + v * kLanes);
      DPR_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec a_element = Operands::broadcast(a_rows[r] + k * a.depth_step);
        DPR_UNROLL for (int v = 0; v < Vectors; ++v) {
          c[r][v] = Operands::multiply_add(c[r][v], a_element, b_row[v]);
        }
      }
      ahead.step();
    }
  }

  // Calls visitor(row, column)(offset from that column, vector) on each vector.
  template <class Visitor>
  DPR_INLINE void visit(Visitor visitor) {
    DPR_UNROLL for (int r = 0; r < Rows; ++r) {
      const auto in_row = visitor(row + r, column);
      DPR_UNROLL for (int v = 0; v < Vectors; ++v) in_row(v * kLanes, c[r][v]);
    }
  }
};

template <int Rows, int Vectors, class Body>
DPR_INLINE void strip(Index row, Index rows, Index column, Body body) {
  // Eight rows go as 4 + 4 rather than 6 + 2: two rows cannot hide the FMA's latency.
  for (; row + Rows <= rows && !(Rows == 6 && rows - row == 8); row += Rows) {
    RegisterTile<Rows, Vectors> tile{row, column};
    body(tile);
  }
  if constexpr (Rows > 1) strip<(Rows > 8 ? 8 : Rows > 4 ? 4 : 1), Vectors>(row, rows, column, body);
}

// `columns` is rounded up to whole vectors.
template <int Vectors = kPanelVectors, class Body>
DPR_INLINE void for_each_register_tile(Index rows, Index columns, Body body, Index column = 0) {
  constexpr int kRows = min_of<int>(kTileRows, kAccumulators / Vectors);
  for (; column + (Vectors - 1) * kLanes < columns; column += Vectors * kLanes) {
    strip<kRows, Vectors>(0, rows, column, body);
  }
  if constexpr (Vectors > 1) for_each_register_tile<Vectors / 2>(rows, columns, body, column);
}

// About how many steps of a Prefetcher a product of this size takes.
DPR_INLINE Index prefetch_steps(Index rows, Index columns, Index depth) {
  return ceil_div(rows * whole_vectors(columns) * depth, kAccumulators * kLanes);
}

// Packed strips this long belong to a matrix that is not in cache, so a strip's tiles share out fetching the
// next.
template <int Rows, int Vectors>
DPR_INLINE void fetch_next_strip(const RegisterTile<Rows, Vectors>& tile, Index rows, Index depth, Panels b) {
  if (Rows != 6 || b.panel_step <= kLongStrip) return;
  const Index share = ceil_div(depth, rows) * kPanel;
  const float* next = b.at(0, tile.column + kPanel) + tile.row * share;
  const Index floats = min_of(Rows * share, depth * kPanel - tile.row * share);
  for (Index i = 0; i < floats; i += kLineFloats) __builtin_prefetch(next + i, 0, 2);
}

template <class Operands = Floats, class A, class Sink, class Ahead = NoPrefetch>
DPR_INLINE void gemm(Index rows, Index columns, Index depth, A a, Panels b, Sink sink, Ahead&& ahead = {}) {
  for_each_register_tile(rows, columns, [&](auto& tile) DPR_LAMBDA {
    if constexpr (!std::is_same_v<Ahead, NoPrefetch>) fetch_next_strip(tile, rows, depth, b);
    tile.template add_product<Operands>(depth, a, b, ahead.take(depth));
    tile.visit(sink);
  });
}

DPR_INLINE auto storing_to(Panels c) {
  return [c](Index r, Index column)
             DPR_LAMBDA { return [to = c.at(r, column)](Index j, Vec v) DPR_LAMBDA { store(to + j, v); }; };
}

DPR_INLINE auto adding_to(Panels c) {
  return [c](Index r, Index column)
             DPR_LAMBDA { return [to = c.at(r, column)](Index j, Vec v) DPR_LAMBDA { add_to(to + j, v); }; };
}

// C += A @ B. Each sum starts from zero, which keeps long accumulations accurate.
template <class A, class Ahead = NoPrefetch>
[[gnu::noinline]] void multiply_add(Index rows, Index columns, Index depth, A a, Panels b, Panels c,
                                    Ahead&& ahead = {}) {
  gemm(rows, columns, depth, a, b, adding_to(c), std::forward<Ahead>(ahead));
}

}  // namespace dpr::DPR_ISA
