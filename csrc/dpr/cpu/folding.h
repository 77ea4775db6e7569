// A lone convolution of width 1 is z = w * x + b, which folds into the projection, so no tile forms z or dz:
//
//   h = x @ (W * w).T + (proj_bias + W @ b)
//   with G = dh.T @ x:   dW = G * w + outer(dproj_bias, b),   dw = the column sums of G * W
#pragma once

#include "dpr/cpu/sums.h"

namespace dpr::DPR_ISA {

// Changes the forward pass's packed weights.
inline void fold(const Plan& plan, const Weights& w) {
  const Panels projection = w.projection[0];
  multiply_add(1, plan.context, plan.channels, {w.conv_bias[0], 0, 1}, projection,
               Panels::row_major(w.proj_bias, 0));
  for (Index j = 0; j < plan.context; j += kPanel) {
    const Index columns = min_of(kPanel, plan.context - j);
    for (Index c = 0; c < plan.channels; ++c) scale(projection.at(c, j), columns, w.taps[0][c]);
  }
}

// Turns one part's G, in sums.projection, into dW and dw.
inline void unfold(const Plan& plan, const Weights& w, const Sums& sums) {
  for (Index c = 0; c < plan.channels; c += kLanes) {
    const Vec tap = load(w.taps[0] + c), bias = load(w.conv_bias[0] + c);
    Vec dtap{};
    for (Index j = 0; j < plan.context; ++j) {
      float* g = sums.projection[0].at(j, c);
      dtap += load(g) * load(w.projection[0].at(j, c));
      store(g, load(g) * tap + sums.proj_bias[j] * bias);
    }
    store(sums.taps[0] + c, dtap);
  }
}

}  // namespace dpr::DPR_ISA
