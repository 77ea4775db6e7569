// Where no tap sees a neighbour (L = 1, or only widths of 1), branch i is z_i = w_i * x + b_i. The branches
// then fold into one projection, so no tile forms z or dz:
//
//   F = sum_i W_i * w_i      h = x @ F.T + (proj_bias + sum_i W_i @ b_i)      dx += dh @ F
//   with G = dh.T @ x:   dW_i = G * w_i + outer(dproj_bias, b_i),   db_i = dproj_bias @ W_i,
//                        dw_i = the column sums of G * W_i
#pragma once

#include "dpr/cpu/gradient_sums.h"

namespace dpr::DPR_ISA {

// Fills a part's share of `folded`; forward, it also changes the bias.
template <Pass pass>
void fold(const Plan& plan, const Weights& w, int part) {
  constexpr bool kForward = pass == Pass::forward;
  const Index rows = kForward ? plan.channels : plan.context,
              columns = kForward ? plan.context : plan.channels;
  const Range mine = share(ceil_div(columns, kPanel), part % plan.sharers(), plan.sharers());
  for (Index left = mine.begin * kPanel; left < mine.end * kPanel; left += kPanel) {
    const Index width = min_of(kPanel, columns - left);
    for (int i = 0; i < plan.branches; ++i) {
      const Panels from = w.projection[i].from(0, left), to = w.folded.from(0, left);
      if (kForward) {
        multiply_add(1, width, rows, RowMajor<>{w.conv_bias[i], 0}, from,
                     Panels::row_major(w.proj_bias + left, 0));
      }
      for (Index r = 0; r < rows; ++r) {
        for (Index c = 0; c < width; c += kLanes) {
          const Vec term =
              load(from.at(r, c)) * (kForward ? splat(w.taps[i][r]) : load(w.taps[i] + left + c));
          store(to.at(r, c), i ? load(to.at(r, c)) + term : term);
        }
      }
    }
  }
}

// Turns one part's G, in the first branch's sums.projection, into each branch's dW, dw and db.
inline void unfold(const Plan& plan, const Weights& w, const Sums& sums) {
  for (Index c = 0; c < plan.channels; c += kLanes) {
    for (int i = plan.branches - 1; i >= 0; --i) {
      const Vec tap = load(w.taps[i] + c), bias = load(w.conv_bias[i] + c);
      Vec dtap{}, dbias{};
      for (Index j = 0; j < plan.context; ++j) {
        const Vec g = load(sums.projection[0].at(j, c)), weight = load(w.projection[i].at(j, c));
        dtap += g * weight;
        dbias += sums.proj_bias[j] * weight;
        store(sums.projection[i].at(j, c), g * tap + sums.proj_bias[j] * bias);
      }
      store(sums.convolution[i] + c, dtap);
      store(sums.convolution[i] + w.channel_pitch + c, dbias);
    }
  }
}

}  // namespace dpr::DPR_ISA
