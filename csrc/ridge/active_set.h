// Spares a long search where the sparsity limit does not bind.
//
// An active-set method looks for the minimiser on the whole simplex. Nothing rests on its being right: its
// answer counts only if it is k-sparse, no expert offers descent from it, and the objective is convex, each
// checked afresh from the data. On any doubt the search runs.
#pragma once

#include "ridge/search.h"

namespace dpr::ridge {

// The checks allow for rounding in proportion to the objective's terms, so they prove little if those cancel.
constexpr double kMostCancellation = 256;
// A smaller weight may be rounding's version of 0, which would put its expert into the support and the
// gradient. It is dropped; if it was needed after all, the checks fail and the search decides.
constexpr double kSmallestWeight = 0x1p-23;

template <class Problem>
class ActiveSet {
 public:
  DPR_INLINE ActiveSet(Problem p, int experts) : p_(p), experts_(experts) {}

  // If this returns true, `weight(place)` is the solution.
  DPR_INLINE bool solve(int k) {
    int vertex = 0;
    for (int i = 0; i < experts_; ++i) {
      w_[i] = 0;
      if (p_.gram(i, i) - 2 * p_.rhs(i) < p_.gram(vertex, vertex) - 2 * p_.rhs(vertex)) vertex = i;
    }
    w_[vertex] = 1, f_.place[0] = vertex, size_ = 1;
    f_.extend(p_, 0);
    // Experts seldom leave once in, so a support far past k is not worth following.
    for (int round = 0; round < 2 * k + 2; ++round) {
      const int entering = steepest();
      if (entering < 0) return size_ <= k && little_cancellation_ && is_convex();
      if (w_[entering] > 0 || !admit(entering)) break;
    }
    return false;
  }

  DPR_INLINE double weight(int place) const { return w_[place]; }

 private:
  // The expert towards which the objective falls fastest, or -1 if none does by more than rounding.
  DPR_INLINE int steepest() {
    double slope[kMaxExperts], terms[kMaxExperts], level = 0, level_terms = 0, objective = 0;
    for (int i = 0; i < experts_; ++i) {
      slope[i] = -p_.rhs(i), terms[i] = magnitude(p_.rhs(i));
      for (int t = 0; t < size_; ++t) {
        const int j = f_.place[t];
        const double term = p_.gram(max_of(i, j), min_of(i, j)) * w_[j];
        slope[i] += term, terms[i] += magnitude(term);
      }
      level += w_[i] * slope[i], level_terms += w_[i] * terms[i];
      objective += w_[i] * (slope[i] - p_.rhs(i));
    }
    little_cancellation_ = level_terms <= kMostCancellation * magnitude(objective);
    int found = -1;
    for (int i = 0; i < experts_; ++i) {
      const bool falls = slope[i] - level < -kSmallestPivot * (terms[i] + level_terms);
      if (falls && (found < 0 || slope[i] < slope[found])) found = i;
    }
    return found;
  }

  // Adds an expert and moves to the support's minimiser, dropping each expert whose weight ends on the way.
  DPR_INLINE bool admit(int entering) {
    int changed = size_++;
    for (; changed > 0 && f_.place[changed - 1] > entering; --changed)
      f_.place[changed] = f_.place[changed - 1];
    f_.place[changed] = entering;
    for (;; --size_) {
      for (int i = changed; i < size_; ++i) f_.extend(p_, i);
      double target[kMaxExperts], reach = 1;
      f_.substitute_back(size_, f_.step, 1, target);
      if (!(magnitude(target[0]) < kInfinity)) return false;
      changed = -1;
      for (int i = 0; i < size_; ++i) {
        if (magnitude(target[i]) < kSmallestWeight) target[i] = 0;
        const double now = w_[f_.place[i]], ends_at = now > 0 ? now / (now - target[i]) : 0;
        if (target[i] <= 0 && ends_at <= reach) reach = ends_at, changed = i;
      }
      for (int i = 0; i < size_; ++i) w_[f_.place[i]] = (1 - reach) * w_[f_.place[i]] + reach * target[i];
      if (changed < 0) return true;
      w_[f_.place[changed]] = 0;
      for (int i = changed; i + 1 < size_; ++i) f_.place[i] = f_.place[i + 1];
    }
  }

  // Up to rounding, so that a singular gram passes. Overwrites the support.
  DPR_INLINE bool is_convex() {
    f_.place[0] = 0;
    for (int i = 1; i < experts_; ++i) {
      f_.place[i] = i;
      auto left = f_.eliminate(p_, i);
      left.pivot += kSmallestPivot * magnitude(p_.gram(i, i));
      if (!(left.pivot > 0)) return false;
      f_.divide(p_, i, left, 0);
    }
    return true;
  }

  Problem p_;
  int experts_, size_;
  bool little_cancellation_;
  double w_[kMaxExperts];
  Factor<double, kMaxExperts> f_;
};

}  // namespace dpr::ridge
