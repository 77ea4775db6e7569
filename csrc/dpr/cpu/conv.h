// Depthwise convolutions along L on one staged block, with vectors across channels.
//
// A column of twelve rows stays in registers while the taps pass over it. That is one load from L1 for each
// multiply-add, which cores can sustain, and one loop serves every width.
#pragma once

#include "dpr/cpu/tile.h"

namespace dpr::DPR_ISA {

// Calls body(row among the tile's own, slot, number of rows as a constant) over the tile's own tokens.
template <class Body>
DPR_INLINE void for_each_column(const Tile& tile, Body body) {
  tile.for_each_span(tile.own, [&](Run run) DPR_LAMBDA {
    Index i = 0;
    auto take = [&](auto rows) DPR_LAMBDA {
      for (; i + rows <= run.count; i += rows) body(run.row + i, run.slot + i, rows);
    };
    take(std::integral_constant<int, kTileRows>{});
    take(std::integral_constant<int, 4>{});
    take(std::integral_constant<int, 2>{});
    take(std::integral_constant<int, 1>{});
  });
}

// Hides that consecutive taps read the same rows: compilers would carry them over, and run out of registers.
DPR_INLINE const float* opaque(const float* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Tap j of a filter is the row at `taps + j * step`, and meets the input `j - before` positions away.
struct Filter {
  const float* taps;
  Index step, count, before;

  // The filter that carries a gradient back to the input.
  Filter reversed() const { return {taps + (count - 1) * step, -step, count, count - 1 - before}; }
};

// out[row] = start + the filter applied to `staged`, for the tile's own rows. `start` is one row (a bias)
// if StartPitch is 0, and may be `out` itself.
template <Index StartPitch>
[[gnu::noinline]] void convolve(const Tile tile, Index width, const Filter filter, const float* staged,
                                const float* start, float* out) {
  for_each_column(tile, [&](Index row, Index slot, auto height) DPR_LAMBDA {
    constexpr int kRows = height;
    for (Index c = 0; c < width; c += kLanes) {
      Vec sum[kRows];
      DPR_UNROLL for (int r = 0; r < kRows; ++r) sum[r] = load(start + (row + r) * StartPitch + c);
      const float* in = staged + (slot - filter.before) * kBlockPitch + c;
      for (Index j = 0; j < filter.count; ++j, in = opaque(in + kBlockPitch)) {
        const Vec weight = load(filter.taps + j * filter.step + c);
        DPR_UNROLL for (int r = 0; r < kRows; ++r) sum[r] += weight * load(in + r * kBlockPitch);
      }
      DPR_UNROLL for (int r = 0; r < kRows; ++r) store(out + (row + r) * kBlockPitch + c, sum[r]);
    }
  });
}

// The taps' gradient: dtaps[j] += the sum over the tile's own tokens t of dz[t] * x[t + j - before].
// The row after them gets the sum of dz, which is the bias's.
// The tile is summed apart, in `partial` ([taps + 1][kBlockPitch]): many tiny additions to dtaps would drift.
[[gnu::noinline]] inline void correlate(const Tile tile, Index width, const Branch branch, const float* x,
                                        const float* dz, float* partial, float* dtaps, Index pitch) {
  zero_rows(partial, branch.taps + 1, width);
  for_each_column(tile, [&](Index, Index slot, auto height) DPR_LAMBDA {
    constexpr int kRows = height, kChains = ceil_div(kRows, 3);
    for (Index c = 0; c < width; c += kLanes) {
      Vec gradient[kRows];
      DPR_UNROLL for (int r = 0; r < kRows; ++r) gradient[r] = load(dz + (slot + r) * kBlockPitch + c);
      auto add_up = [&](Index j, auto term) DPR_LAMBDA {
        Vec sum[kChains];
        DPR_UNROLL for (int r = 0; r < kRows; ++r) sum[r % kChains] =
            r < kChains ? term(r) : sum[r % kChains] + term(r);
        DPR_UNROLL for (int i = 1; i < kChains; ++i) sum[0] += sum[i];
        add_to(partial + j * kBlockPitch + c, sum[0]);
      };
      const float* in = x + (slot - branch.before) * kBlockPitch + c;
      for (Index j = 0; j < branch.taps; ++j, in = opaque(in + kBlockPitch)) {
        add_up(j, [&](int r) DPR_LAMBDA { return gradient[r] * load(in + r * kBlockPitch); });
      }
      add_up(branch.taps, [&](int r) DPR_LAMBDA { return gradient[r]; });
    }
  });
  for (Index j = 0; j <= branch.taps; ++j) {
    for (Index c = 0; c < width; c += kLanes)
      add_to(dtaps + j * pitch + c, load(partial + j * kBlockPitch + c));
  }
}

}  // namespace dpr::DPR_ISA
