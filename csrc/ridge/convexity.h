// Tests of whether a local minimum is the global one, on a CPU.
#pragma once

#include <cfloat>
#include <cmath>
#include <memory>

#include "ridge/search.h"

namespace dpr::ridge {

// The relative error that an entry of gram may have: 32 times fp32's epsilon, and 256 times fp64's. An fp32
// product of constant experts over 200,000 steps needed 24.
constexpr double kSingleRoundoff = 0x1p-18, kDoubleRoundoff = 0x1p-44;
constexpr int kMaxRows = kMaxExperts + 1;  // is_semidefinite() adds an anchor

// The largest triangle, of 4 MB, would not fit on a stack.
struct HeapFactor : Factor<double, kMaxRows> {
  std::unique_ptr<double[]> memory;

  DPR_INLINE void reserve(int rows) { memory.reset(triangle = new double[rows * (rows - 1) / 2]); }
};

// Whether the objective is convex on the simplex, up to fp64's rounding, so that a singular gram passes.
template <class Problem>
DPR_INLINE bool is_convex(const Problem& p, int experts, HeapFactor& f) {
  f.place[0] = 0;
  f.extend(p, 0);
  for (int i = 1; i < experts; ++i) {
    f.place[i] = i;
    auto left = f.eliminate(p, i);
    left.pivot += kSmallestPivot * magnitude(p.gram(i, i));
    if (!(left.pivot > 0 && left.pivot < kInfinity)) return false;
    f.divide(p, i, left, 0);
  }
  return true;
}

// By its values and not by its dtype, so that `gram.double()` gives what `gram` does.
DPR_INLINE bool is_single_precision(const Call& call, int64_t n) {
  for (int i = 0; i < call.experts; ++i) {
    for (int j = 0; j < call.experts; ++j) {
      if (float(call.gram(n, i, j)) != call.gram(n, i, j)) return false;
    }
  }
  return true;
}

// gram scaled to a unit diagonal, behind a zero expert. With that as the anchor, H is the matrix itself.
struct Correlations {
  Staged<double> problem;
  double unit[kMaxRows], slack[kMaxRows];

  DPR_INLINE double rhs(int) const { return 0; }
  DPR_INLINE double gram(int i, int j) const {
    return j == 0 ? 0 : problem.gram(i - 1, j - 1) * unit[i] * unit[j] + (i == j ? slack[i] : 0);
  }
};

// Whether problem n, staged as `p` at this scale, is positive semi-definite but for the rounding of its
// entries. By Gershgorin's theorem, their errors are covered by that share of each row's sum on the diagonal.
DPR_INLINE bool is_semidefinite(const Call& call, int64_t n, Staged<double> p, double scale, HeapFactor& f) {
  const bool single = is_single_precision(call, n);
  const double roundoff = single ? kSingleRoundoff : kDoubleRoundoff;
  const double underflow = max_of((single ? FLT_MIN : DBL_MIN) * scale, DBL_MIN);
  Correlations c{p, {}, {}};
  for (int i = 1; i <= call.experts; ++i) {
    c.unit[i] = 1 / std::sqrt(magnitude(p.gram(i - 1, i - 1)) + underflow);
    c.slack[i] = roundoff * (1 + magnitude(c.gram(i, i)));
    for (int j = 1; j < i; ++j) {
      const double error = roundoff * magnitude(c.gram(i, j));
      c.slack[i] += error, c.slack[j] += error;
    }
  }
  return is_convex(c, call.experts + 1, f);
}

}  // namespace dpr::ridge
