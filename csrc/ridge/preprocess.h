// Brings one problem into the form that the search reads: fp64, symmetric, with the ridge added, clear of
// overflow, and with its experts in order of rising norm.
//
// A `Team` shares the work: team.rank() of team.size() members, who meet at team.sync(). It is a block on a
// GPU, and a lone thread on a CPU.
#pragma once

#include <cstddef>
#include <cstring>

#include "ridge/problem.h"

namespace dpr::ridge {

// Squares of entries never arise, so this much room at each end of fp64's range is plenty.
constexpr double kRescale = 0x1p100;
constexpr double kInfinity = __builtin_huge_val(), kNaN = __builtin_nan("");

// Expert i's rhs, then its row of gram up to the diagonal. `kPitch` lets problems interleave, a lane each.
template <class Real, int kPitch = 1>
struct Staged {
  Real* data;

  static DPR_INLINE constexpr int size(int experts) { return experts * (experts + 3) / 2; }
  DPR_INLINE Real& rhs(size_t i) const { return data[i * (i + 3) / 2 * kPitch]; }
  DPR_INLINE Real& gram(size_t i, size_t j) const { return (&rhs(i))[(1 + j) * kPitch]; }  // j <= i
};

template <int kExperts>
struct Ordering {
  uint64_t diagonal[kExperts], row_largest[kExperts];  // scratch
  int expert[kExperts];                                // the caller's number for each place
};

// Magnitudes as integers: totally ordered, with inf and then NaN on top.
DPR_INLINE uint64_t magnitude_bits(double value) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits << 1 >> 1;
}

// Returns the power of two that the problem was multiplied by, or 0 if it is not finite.
template <class Team, class Order, int kPitch>
DPR_INLINE double stage(const Call& call, int64_t n, Team team, Order& order, Staged<double, kPitch> to) {
  const int experts = call.experts;
  const double ridge = call.ridge.data ? call.ridge(n) + call.shift : call.shift;
  DPR_ROLLED for (int i = team.rank(); i < experts; i += team.size()) {
    order.diagonal[i] = magnitude_bits(call.gram(n, i, i) + ridge);
  }
  team.sync();
  DPR_ROLLED for (int i = team.rank(); i < experts; i += team.size()) {
    int place = 0;
    DPR_ROLLED for (int j = 0; j < experts; ++j) place += order.diagonal[j] < order.diagonal[i] + (j < i);
    order.expert[place] = i;
  }
  team.sync();
  DPR_ROLLED for (int i = team.rank(); i < experts; i += team.size()) {
    const int e = order.expert[i];
    uint64_t largest = max_of(magnitude_bits(to.rhs(i) = call.rhs(n, e)), order.diagonal[e]);
    DPR_ROLLED for (int j = 0; j < i; ++j) {
      const int f = order.expert[j];
      const double entry = to.gram(i, j) = 0.5 * call.gram(n, e, f) + 0.5 * call.gram(n, f, e);
      largest = max_of(largest, magnitude_bits(entry));
    }
    to.gram(i, i) = call.gram(n, e, e) + ridge;
    order.row_largest[i] = largest;
  }
  team.sync();

  uint64_t largest = 0;
  DPR_ROLLED for (int i = 0; i < experts; ++i) largest = max_of(largest, order.row_largest[i]);
  if (largest >= magnitude_bits(kInfinity)) return 0;
  if (largest >= magnitude_bits(1 / kRescale) && largest <= magnitude_bits(kRescale)) return 1;
  const double scale = largest > magnitude_bits(kRescale) ? 1 / kRescale : kRescale;
  DPR_ROLLED for (int i = team.rank(); i < to.size(experts); i += team.size()) to.data[i * kPitch] *= scale;
  team.sync();
  return scale;
}

// A dense call adds this share of each diagonal entry to it. Otherwise huge experts that cancel could beat a
// sound answer by their rounding error alone. The objective moves by no more than this share of its terms.
constexpr double kDenseRidge = 0x1p-47;

DPR_INLINE void add_dense_ridge(Staged<double> p, int experts) {
  for (int i = 0; i < experts; ++i) p.gram(i, i) *= 1 + kDenseRidge;
}

}  // namespace dpr::ridge
