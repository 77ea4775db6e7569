// Depthwise convolutions along L on one staged block, with vectors across channels.
//
// The taps stay in registers while a window of rows slides past, so each loaded row feeds several outputs.
#pragma once

#include "dpr/cpu/tile.h"

namespace dpr::DPR_ISA {

// Eight taps, six sums and a row fit 16 registers. Wider convolutions take several passes.
constexpr int kMaxTaps = 8;
constexpr int kConvRows = 6;

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls body(first tap, number of taps as a constant) for each pass over `taps`.
template <int Taps = kMaxTaps, class Body>
DPR_INLINE void for_each_pass(Index taps, Body body, Index first = 0) {
  for (; first + Taps <= taps; first += Taps) body(first, Constant<Taps>{});
  if constexpr (Taps > 1) for_each_pass<Taps - 1>(taps, body, first);
}

// Calls body(row among the tile's own, slot, number of rows as a constant) over the tile's own tokens.
template <class Body>
DPR_INLINE void for_each_window(const Tile& tile, Body body) {
  tile.for_each_span(tile.own, [&](Run run) DPR_LAMBDA {
    Index i = 0;
    for (; i + kConvRows <= run.count; i += kConvRows) body(run.row + i, run.slot + i, Constant<kConvRows>{});
    for (; i < run.count; ++i) body(run.row + i, run.slot + i, Constant<1>{});
  });
}

// Tap j of a filter is the row at `taps + j * step`, and meets the input `j - before` positions away.
struct Filter {
  const float* taps;
  Index step, count, before;

  // The filter that carries a gradient back to the input.
  Filter reversed() const { return {taps + (count - 1) * step, -step, count, count - 1 - before}; }
};

// out[row] = start + the filter applied to `staged`, for the tile's own rows. `start` is one row (a bias)
// if start_pitch is 0, and may be `out` itself.
[[gnu::noinline]] inline void convolve(const Tile tile, Index width, const Filter filter, const float* staged,
                                       const float* start, Index start_pitch, float* out) {
  for_each_pass(filter.count, [&](Index first, auto count) DPR_LAMBDA {
    constexpr int taps = count;
    for (Index c = 0; c < width; c += kLanes) {
      Vec weight[taps];
      DPR_UNROLL for (int j = 0; j < taps; ++j) weight[j] = load(filter.taps + (first + j) * filter.step + c);
      for_each_window(tile, [&](Index row, Index slot, auto height) DPR_LAMBDA {
        constexpr int rows = height;
        const float* in = staged + (slot + first - filter.before) * kBlockPitch + c;
        Vec sum[rows];
        DPR_UNROLL for (int r = 0; r < rows; ++r) sum[r] = load(start + (row + r) * start_pitch + c);
        DPR_UNROLL for (int i = 0; i < rows + taps - 1; ++i) {
          const Vec value = load(in + i * kBlockPitch);
          DPR_UNROLL for (int r = 0; r < rows; ++r) {
            if (i >= r && i - r < taps) sum[r] += weight[i - r] * value;
          }
        }
        DPR_UNROLL for (int r = 0; r < rows; ++r) store(out + (row + r) * kBlockPitch + c, sum[r]);
      });
    }
    start = out;
    start_pitch = kBlockPitch;
  });
}

// The taps' gradient: dtaps[j] += the sum over the tile's own tokens t of dz[t] * x[t + j - before].
[[gnu::noinline]] inline void correlate(const Tile tile, Index width, const Branch branch, const float* x,
                                        const float* dz, float* dtaps, Index pitch) {
  for_each_pass(branch.taps, [&](Index first, auto count) DPR_LAMBDA {
    constexpr int taps = count;
    for (Index c = 0; c < width; c += kLanes) {
      Vec sum[taps] = {};
      for_each_window(tile, [&](Index, Index slot, auto height) DPR_LAMBDA {
        constexpr int rows = height;
        const float* in = x + (slot + first - branch.before) * kBlockPitch + c;
        Vec gradient[rows];
        DPR_UNROLL for (int r = 0; r < rows; ++r) gradient[r] = load(dz + (slot + r) * kBlockPitch + c);
        DPR_UNROLL for (int i = 0; i < rows + taps - 1; ++i) {
          const Vec value = load(in + i * kBlockPitch);
          DPR_UNROLL for (int r = 0; r < rows; ++r) {
            if (i >= r && i - r < taps) sum[i - r] += gradient[r] * value;
          }
        }
      });
      DPR_UNROLL for (int j = 0; j < taps; ++j) add_to(dtaps + (first + j) * pitch + c, sum[j]);
    }
  });
}

}  // namespace dpr::DPR_ISA
