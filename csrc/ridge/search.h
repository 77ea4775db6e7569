// The exact minimiser of w'Gw - 2b'w over w >= 0, sum(w) = 1 and at most k non-zeros, for host and device.
//
// Take a minimiser with as few non-zeros as possible. The objective is strictly convex on its face of the
// simplex, or else a flat or falling line would lead to a smaller face. So it is enough to solve each support
// that has positive pivots, and keep the best positive solution. This holds for any symmetric G. No bound
// prunes the search, so no inexact bound can lose the optimum, and all lanes can work in step.
//
// On a support, w = e_a + sum_i x_i (e_i - e_a), which leaves H x = g with
//   H_ij = (G_ij - G_ia) - (G_ja - G_aa),   g_j = (b_j - b_a) - (G_ja - G_aa).
// The anchor a is the support's expert of least norm. The error in H_ij is then of the order of
// eps * sqrt(G_ii G_jj), which an LDL' factor tolerates however far apart the norms are. Supports come in
// lexicographic order, so most share all but the last row of their factor with the one before.
//
// `Real` is double, or a SIMD vector with a problem in each lane; team.any(condition) asks of the lanes.
#pragma once

#include <type_traits>

#include "ridge/preprocess.h"

namespace dpr::ridge {

// A pivot below this share of its expert's G_jj is rounding noise: the expert repeats others. Leaving it out
// costs at most that share of w_j^2 G_jj, and keeps the gradient from dividing by noise.
constexpr double kSmallestPivot = 0x1p-46;
// A solution is charged this share of a bound on (sum_i w_i sqrt(G_ii))^2. Otherwise huge experts that cancel
// could beat a sound answer by their rounding error alone. An indefinite G's diagonal does not bound the
// other entries that went into H, so sum_i w_i |G_ia - G_aa| is charged too.
constexpr double kRounding = 0x1p-50;
constexpr int kLargestUnrolled = 4;  // up to this size a support's factor lives in registers
// Only larger supports make a search so slow that it must ask team.interrupted() on the way.
constexpr int kSupportsBetweenChecks = 1 << 15;

template <class Real>
DPR_INLINE Real magnitude(Real value) {
  return -value > value ? -value : value;
}

// A loop over rows: unrolled if the factor fits in registers.
#define DPR_ROWS(most) DPR_DEVICE_UNROLL(most <= kLargestUnrolled ? most : 1)

// H = L D L' on a support. Row 0 stands for the anchor.
template <class Real, int kMost>
struct Factor {
  int place[kMost];  // rising, unless the problem's gram(i, j) takes any i and j
  // A large triangle is a HeapFactor's. As a template parameter, this type crashes nvcc 13.0.
  std::conditional_t<(kMost > kMaxSupport), Real*, Real[kMost * (kMost - 1) / 2 + 1]> triangle;
  Real inverse[kMost];    // 1 / D
  Real step[kMost];       // D^-1 L^-1 g
  Real objective[kMost];  // the least on the first i + 1 experts, were weights free to be negative

  // L, below the diagonal. Column 0 holds G_ia.
  DPR_INLINE Real& lower(int i, int t) { return triangle[i * (i - 1) / 2 + t]; }

  struct Remainder {
    Real pivot, descent;  // what the rows above leave of H_jj and g_j
  };

  // Computes row i > 0 of L from those above it.
  template <class Problem>
  DPR_INLINE Remainder eliminate(const Problem& p, int i) {
    const int a = place[0], j = place[i];
    const Real edge = (lower(i, 0) = p.gram(j, a)) - p.gram(a, a);
    Remainder left{(p.gram(j, j) - lower(i, 0)) - edge, (p.rhs(j) - p.rhs(a)) - edge};
    Real row[kMost];  // of L D
    DPR_ROWS(kMost) for (int t = 1; t < i; ++t) {
      Real entry = (p.gram(j, place[t]) - lower(t, 0)) - edge;
      int q = 1;
      if constexpr (kMost > kMaxSupport) {  // in a long row, one chain of subtractions would set the pace
        Real sums[4] = {};
        for (; q + 4 <= t; q += 4) {
          DPR_UNROLL for (int r = 0; r < 4; ++r) sums[r] += lower(t, q + r) * row[q + r];
        }
        entry -= (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
      DPR_ROWS(kMost) for (; q < t; ++q) entry -= lower(t, q) * row[q];
      row[t] = entry;
      lower(i, t) = entry * inverse[t];
      left.pivot -= lower(i, t) * entry;
      left.descent -= step[t] * entry;
    }
    return left;
  }

  // Completes row i. A pivot no more than `smallest` times G_jj turns it, and every row below, into NaN.
  template <class Problem>
  DPR_INLINE void divide(const Problem& p, int i, Remainder left, double smallest = kSmallestPivot) {
    const Real least = smallest * magnitude(p.gram(place[i], place[i]));
    inverse[i] = 1 / (left.pivot > least ? left.pivot : Real{} + kNaN);
    step[i] = left.descent * inverse[i];
    objective[i] = objective[i - 1] - step[i] * left.descent;
  }

  template <class Problem>
  DPR_INLINE void extend(const Problem& p, int i, double smallest = kSmallestPivot) {
    if (i > 0) return divide(p, i, eliminate(p, i), smallest);
    objective[0] = p.gram(place[0], place[0]) - 2 * p.rhs(place[0]);
  }

  // Takes the anchor's entry of x from the others, and solves L y = x in place.
  DPR_INLINE void substitute_forward(int size, Real* x) {
    DPR_ROLLED for (int i = 1; i < size; ++i) {
      Real value = x[i] - x[0];
      DPR_ROLLED for (int t = 1; t < i; ++t) value -= lower(i, t) * x[t];
      x[i] = value;
    }
  }

  // Solves L'x = `from`, and gives the anchor what x leaves of `total`.
  DPR_INLINE void substitute_back(int size, const Real* from, double total, Real* x) {
    x[0] = Real{} + total;
    DPR_ROWS(kMost) for (int i = size - 1; i > 0; --i) {
      Real value = from[i];
      DPR_ROWS(kMost) for (int t = size - 1; t > i; --t) value -= lower(t, i) * x[t];
      x[0] -= x[i] = value;
    }
  }

  // The `rank`-th of the `count` supports of this size.
  DPR_INLINE void unrank(int experts, int size, unsigned rank, unsigned count) {
    int next = 0;
    DPR_ROWS(kMost) for (int i = 0; i < size; ++i, ++next) {
      for (;; ++next) {
        const unsigned with_next = count * (size - i) / (experts - next);
        if (rank < with_next) {
          count = with_next;
          break;
        }
        rank -= with_next, count -= with_next;
      }
      place[i] = next;
    }
  }

  // Moves to the next support, and returns the first row that changed.
  DPR_INLINE int advance(int experts, int size) {
    if (++place[size - 1] < experts) return size - 1;
    int changed = 0;
    DPR_ROWS(kMost) for (int i = 1; i < size - 1; ++i) changed = place[i] < experts - size + i ? i : changed;
    place[0] += changed == 0;
    DPR_ROWS(kMost)
    for (int i = 1; i < size; ++i) place[i] = i > changed ? place[i - 1] + 1 : place[i] + (i == changed);
    return changed;
  }
};

// The integers are kept as Real, so that one mask selects every field.
template <class Real, int kMost>
struct Best {
  Real score, size, place[kMost], weight[kMost];
};

// Tries this member's share of the `count` supports of one size. kSize is that size, or 0 for any.
template <int kSize, class Problem, class Team, class Real, int kMost>
DPR_INLINE void try_supports(const Problem& p, int experts, int any_size, unsigned count, Team team,
                             Best<Real, kMost>& best) {
  constexpr int kRows = kSize ? kSize : kMost;
  const int size = kSize ? kSize : any_size;
  const unsigned each = ceil_div<unsigned>(count, team.size()), first = each * team.rank();
  if (first >= count) return;
  Factor<Real, kRows> f;
  if constexpr (kSize > 0) f = {};
  f.unrank(experts, size, first, count);
  int changed = 0;
  for (int left = min_of(each, count - first); left > 0; --left, changed = f.advance(experts, size)) {
    if constexpr (kSize > 0) {  // constant indices, or the factor would leave its registers
      DPR_UNROLL for (int i = 0; i < kSize - 1; ++i) {
        if (i >= changed) f.extend(p, i);
      }
    } else {
      if (left % kSupportsBetweenChecks == 0 && team.interrupted(kSupportsBetweenChecks)) return;
      DPR_ROLLED for (int i = changed; i < size - 1; ++i) f.extend(p, i);
    }
    auto better = Real{} == 0;  // each lane keeps its own verdicts, so no result depends on a neighbour
    if (size == 1) {
      f.extend(p, 0);
    } else {
      // Most supports end here, before the division: the last weight is negative, or the gain too small.
      // Products that both overflow, or both underflow, are equal and let the support through.
      const auto last = f.eliminate(p, size - 1);
      const Real needed = f.objective[size - 2] - best.score;
      better = (last.descent > 0) & (last.descent * last.descent >= needed * last.pivot);
      if (!team.any(better)) continue;
      f.divide(p, size - 1, last);
    }
    better &= f.objective[size - 1] < best.score;
    Real w[kRows];
    f.substitute_back(size, f.step, 1, w);
    DPR_ROWS(kRows) for (int i = 0; i < size; ++i) better &= w[i] > 0;
    if (!team.any(better)) continue;

    const Real anchor = p.gram(f.place[0], f.place[0]);
    Real spread{}, edges{};
    DPR_ROWS(kRows)
    for (int i = 0; i < size; ++i) spread += w[i] * w[i] * magnitude(p.gram(f.place[i], f.place[i]));
    DPR_ROWS(kRows) for (int i = 1; i < size; ++i) edges += w[i] * magnitude(f.lower(i, 0) - anchor);
    const Real score = f.objective[size - 1] + kRounding * (double(size) * spread + edges);
    better &= score < best.score;
    best.score = better ? score : best.score;
    best.size = better ? Real{} + double(size) : best.size;
    DPR_ROWS(kRows) for (int i = 0; i < size; ++i) {
      best.place[i] = better ? Real{} + double(f.place[i]) : best.place[i];
      best.weight[i] = better ? w[i] : best.weight[i];
    }
  }
}

// The best of this member's supports, for k <= kMost, with code of its own for each size up to kUnrolled.
// Ties go to the smaller, then to the earlier. `best` may come with any values.
template <int kUnrolled, int kSize = 1, class Problem, class Team, class Real, int kMost>
DPR_INLINE void search(const Problem& p, int experts, int k, Team team, Best<Real, kMost>& best,
                       unsigned count = 1) {
  if constexpr (kSize == 1) best.score = Real{} + kInfinity;
  if constexpr (kSize <= kUnrolled) {
    count = count * (experts - kSize + 1) / kSize;
    try_supports<kSize>(p, experts, kSize, count, team, best);
    if (kSize < k) search<kUnrolled, kSize + 1>(p, experts, k, team, best, count);
  } else if constexpr (kSize <= kMost) {
    DPR_ROLLED for (int size = kSize; size <= k; ++size) {
      count = count * (experts - size + 1) / size;
      try_supports<0>(p, experts, size, count, team, best);
    }
  }
}

}  // namespace dpr::ridge
