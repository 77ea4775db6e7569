// Depthwise convolutions along L on a band of slots, with vectors across channels.
//
// A few taps stay in registers while all the tokens pass under them. Wider filters take several passes.
#pragma once

#include "dpr/cpu/tile.h"

namespace dpr::DPR_ISA {

constexpr int kMostTaps = 7;  // in one pass, as many as 16 registers allow

// Tap j of a filter is the row at `taps + j * step`, and meets the input `j - before` positions away.
struct Filter {
  const float* taps;
  Index step, count, before;

  // The filter that carries a gradient back to the input.
  Filter reversed() const { return {taps + (count - 1) * step, -step, count, count - 1 - before}; }
  Filter after(Index done) const { return {taps + done * step, step, count - done, before - done}; }
};

// The tokens to compute, and the band's channels.
struct Targets {
  const Index* offsets;  // of each one's slot
  Index tokens, width;
};

// Calls body(count as a constant), or with the most that one pass takes.
template <int Taps = kMostTaps, class Body>
DPR_INLINE void with_taps(Index count, Body body) {
  if constexpr (Taps > 1) {
    if (count < Taps) return with_taps<Taps - 1>(count, body);
  }
  body(std::integral_constant<int, Taps>{});
}

// Calls body(a slot's offset, a constant count of tokens whose slots follow one another from there).
template <class Body>
DPR_INLINE void for_each_group(const Targets& targets, Body body) {
  for (Index t = 0; t < targets.tokens;) {
    const Index slot = targets.offsets[t];
    auto take = [&](auto rows) DPR_LAMBDA {
      const Index last = t + rows - 1;
      if (last >= targets.tokens || targets.offsets[last] != slot + (rows - 1) * kPanel) return false;
      body(slot, rows);
      t += rows;
      return true;
    };
    if (__builtin_expect(take(std::integral_constant<int, 4>{}), true)) continue;
    if (!take(std::integral_constant<int, 2>{})) take(std::integral_constant<int, 1>{});
  }
}

// Calls body(row, tap, the input that they meet at), loading each input once.
template <int Rows, int Taps, Index Pitch, class Body>
DPR_INLINE void for_each_meeting(const float* first, Body body) {
  first = opaque(first);
  DPR_UNROLL for (int i = 0; i < Rows + Taps - 1; ++i) {
    const Vec input = load(first + i * Pitch);
    DPR_UNROLL for (int r = 0; r < Rows; ++r) {
      if (0 <= i - r && i - r < Taps) body(r, i - r, input);
    }
  }
}

// out = start + the filter applied to `slots`, whose rows are `Pitch` apart. `start` may be `out` itself, or
// one row (a bias) with no step.
template <Index Pitch = kPanel>
[[gnu::noinline]] void convolve(const Targets targets, Filter filter, const Panels slots, Panels start,
                                const Panels out) {
  for (; filter.count > 0; filter = filter.after(kMostTaps), start = out) {
    with_taps(filter.count, [&](auto taps) DPR_LAMBDA {
      constexpr int kTaps = decltype(taps)::value;
      for (Index c = 0; c < targets.width; c += kLanes) {
        Vec weight[kTaps];
        DPR_UNROLL for (int j = 0; j < kTaps; ++j) weight[j] = load(filter.taps + j * filter.step + c);
        const float *column = slots.at(-filter.before, c), *from = start.at(0, c);
        float* to = out.at(0, c);
        for_each_group(targets, [&](Index slot, auto rows) DPR_LAMBDA {
          constexpr int kRows = decltype(rows)::value;
          Vec sum[kRows];
          DPR_UNROLL for (int r = 0; r < kRows; ++r, from += start.row_step) sum[r] = load(from);
          for_each_meeting<kRows, kTaps, Pitch>(column + size_t(slot) / kPanel * Pitch,
                                                [&](int r, int j, Vec input)
                                                    DPR_LAMBDA { sum[r] += weight[j] * input; });
          DPR_UNROLL for (int r = 0; r < kRows; ++r, to += out.row_step) store(to, sum[r]);
        });
      }
    });
  }
}

// The filter's gradient, laid out as its taps are: dtaps[j] += the sum over targets t of
// dz[t] * x[t + j - before]. The row after them gets the sum of dz, which is the bias's.
[[gnu::noinline]] inline void correlate(const Targets targets, Filter filter, const Panels x, const Panels dz,
                                        float* dtaps) {
  for (; filter.count > 0; filter = filter.after(kMostTaps), dtaps += kMostTaps * filter.step) {
    with_taps(filter.count, [&](auto taps) DPR_LAMBDA {
      constexpr int kTaps = decltype(taps)::value;
      for (Index c = 0; c < targets.width; c += kLanes) {
        Vec total[kTaps + 1] = {};
        const float *x_column = x.at(-filter.before, c), *dz_column = dz.at(0, c);
        for_each_group(targets, [&](Index slot, auto rows) DPR_LAMBDA {
          constexpr int kRows = decltype(rows)::value;
          Vec gradient[kRows], sum[kTaps + 1] = {};
          DPR_UNROLL for (int r = 0; r < kRows; ++r) {
            gradient[r] = load(dz_column + slot + r * kPanel);
            sum[kTaps] = r ? sum[kTaps] + gradient[r] : gradient[r];
          }
          total[kTaps] += sum[kTaps];
          // With few taps, each group is summed apart: their totals alone cannot hide the FMA's latency.
          for_each_meeting<kRows, kTaps, kPanel>(x_column + slot, [&](int r, int j, Vec input) DPR_LAMBDA {
            if constexpr (kTaps > 4) {
              total[j] += gradient[r] * input;
            } else {
              sum[j] = r ? sum[j] + gradient[r] * input : gradient[r] * input;
              if (r == kRows - 1) total[j] += sum[j];
            }
          });
        });
        DPR_UNROLL for (int j = 0; j < kTaps; ++j) add_to(dtaps + j * filter.step + c, total[j]);
        if (filter.count == kTaps) add_to(dtaps + kTaps * filter.step + c, total[kTaps]);
      }
    });
  }
}

}  // namespace dpr::DPR_ISA
