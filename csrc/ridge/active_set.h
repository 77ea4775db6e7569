// A primal active-set method for the minimiser on the whole simplex, on a CPU.
//
// The factor holds a basis: experts on which the objective is strictly convex. One more expert at a time
// enters. Where the objective curves upwards along its direction, the step is Newton's. Where it is flat, or
// by rounding curves downwards, the step runs on until a weight reaches 0. Either way an expert whose weight
// reaches 0 leaves, so a singular gram never makes the factor singular. A step costs O(E^2).
//
// dpr_kernels/ridge/active_set.py is the same method in PyTorch.
#pragma once

#include <algorithm>

#include "cpu/simd.h"
#include "ridge/convexity.h"

namespace dpr::ridge {

// The checks allow for rounding in proportion to the objective's terms, so they prove little if those cancel.
constexpr double kMostCancellation = 256;
// A smaller weight may be rounding's version of 0, which would put its expert into the support and the
// gradient. It is dropped; if it was needed after all, its expert enters again.
constexpr double kSmallestWeight = 0x1p-23;
constexpr double kSmallestInvertible = 0x1p-1000;
// A new anchor means a new factor, so an expert takes over only if its G_jj is this many times smaller.
constexpr double kAnchorRatio = 16;

template <class Problem>
class ActiveSet {
 public:
  // A pivot under `smallest_pivot` times its expert's G_jj counts as flat. `factor` is scratch.
  DPR_INLINE ActiveSet(Problem p, int experts, double smallest_pivot, HeapFactor& factor)
      : p_{p}, experts_(experts), smallest_pivot_(smallest_pivot), f_(factor) {}

  // Finds a local minimiser, unless `give_up()`, which is asked before each expert enters, says otherwise.
  template <class GiveUp>
  DPR_INLINE bool minimise(GiveUp give_up) {
    start_at_best_vertex();
    for (double least = kInfinity, polished_terms = kInfinity;;) {
      find_slopes();
      int entering = steepest();
      if (entering < 0) {
        // Polish the answer. Huge experts that cancel hide their own error, so go on while the terms shrink.
        if (!(level_terms_ < polished_terms / 2)) return true;
        polished_terms = level_terms_, least = kInfinity;
        if (prune()) {
          find_slopes();
        } else if (!terms_cancel()) {
          return true;
        }
      } else {
        if (give_up()) return false;
        // Rounding could make experts enter and leave for ever. Each that enters while the objective stands
        // still needs twice the slope next time, so the loop ends.
        if (!(objective_ < least)) tolerance_[entering] *= 2, relaxed_ = true;
        least = min_of(least, objective_);
        if (std::count(f_.place, f_.place + size_, entering)) entering = -1;  // the step only refines
      }
      while (!step(entering)) find_slopes();
    }
  }

  // Whether the result is stationary to within rounding, with terms that do not hide a better one.
  DPR_INLINE bool is_accurate() const { return !relaxed_ && !terms_cancel(); }
  DPR_INLINE int size() const { return size_; }
  DPR_INLINE double weight(int place) const { return w_[place]; }

 private:
  struct Symmetric : Problem {
    DPR_INLINE double gram(int i, int j) const { return Problem::gram(max_of(i, j), min_of(i, j)); }
  };

  DPR_INLINE bool terms_cancel() const {
    return !(level_terms_ <= kMostCancellation * magnitude(objective_));
  }

  DPR_INLINE void start_at_best_vertex() {
    int vertex = 0;
    for (int i = 0; i < experts_; ++i) {
      w_[i] = 0, tolerance_[i] = kSmallestPivot;
      if (p_.gram(i, i) - 2 * p_.rhs(i) < p_.gram(vertex, vertex) - 2 * p_.rhs(vertex)) vertex = i;
    }
    w_[vertex] = 1, f_.place[0] = vertex, size_ = 1;
  }

  // Half the gradient, G w - b, and the size of the terms that each of its entries sums.
  DPR_INLINE void find_slopes() {
    int used[kMaxExperts], count = 0;
    double total = 0;
    for (int i = 0; i < experts_; ++i) used[count] = i, count += w_[i] > 0, total += w_[i];
    for (int t = 0; t < count; ++t) w_[used[t]] /= total;
    for (int i = 0; i < experts_; ++i) slope_[i] = -p_.rhs(i), terms_[i] = std::fabs(p_.rhs(i));
    const Problem& lower = p_;
    for (int t = 0; t < count; ++t) {
      const int j = used[t];
      const double weight = w_[j];
      auto add = [&](int i, double term) DPR_LAMBDA { slope_[i] += term, terms_[i] += std::fabs(term); };
      for (int i = 0; i < j; ++i) add(i, lower.gram(j, i) * weight);
      for (int i = j; i < experts_; ++i) add(i, lower.gram(i, j) * weight);
    }
    level_ = level_terms_ = objective_ = 0;
    for (int t = 0; t < count; ++t) {
      const int i = used[t];
      level_ += w_[i] * slope_[i], level_terms_ += w_[i] * terms_[i];
      objective_ += w_[i] * (slope_[i] - p_.rhs(i));
    }
  }

  // The expert that is furthest from the optimality conditions, or -1 if none is by more than rounding.
  DPR_INLINE int steepest() const {
    int found = -1;
    double most = 0;
    for (int i = 0; i < experts_; ++i) {
      const double fall = w_[i] > 0 ? std::fabs(level_ - slope_[i]) : level_ - slope_[i];
      if (fall > most && fall > tolerance_[i] * (terms_[i] + level_terms_)) found = i, most = fall;
    }
    return found;
  }

  // Moves towards the minimiser on the basis and `entering`, which is -1 for none. Returns whether it got
  // there; if not, an expert has left.
  DPR_INLINE bool step(int& entering) {
    const int rows = size_ + (entering >= 0);
    double direction[kMaxExperts], pivot = 0;
    if (entering >= 0) f_.place[size_] = entering, pivot = factor_row(size_);
    direction[0] = -slope_[f_.place[0]];
    for (int i = 1; i < rows; ++i) direction[i] = -slope_[f_.place[i]];
    f_.substitute_forward(rows, direction);
    // A Newton step of more than 1 would leave the simplex in any case, and might overflow.
    const double descent = entering >= 0 ? direction[size_] : 0;
    const bool flat = entering >= 0 && pivot <= max_of(least_pivot(size_), magnitude(descent));
    for (int i = 1; i < rows; ++i) direction[i] = flat ? 0 : direction[i] * f_.inverse[i];
    if (flat) direction[size_] = descent > 0 ? 1 : -1;
    f_.substitute_back(rows, direction, 0, direction);

    double reach = flat ? kInfinity : 1;
    int blocking = -1;
    for (int i = 0; i < rows; ++i) {
      const double now = w_[f_.place[i]];
      if (direction[i] < 0 && now <= reach * -direction[i]) reach = now / -direction[i], blocking = i;
    }
    for (int i = 0; i < rows; ++i) w_[f_.place[i]] = max_of(w_[f_.place[i]] + reach * direction[i], 0.0);
    if (blocking < 0) {
      size_ = rows;
      if (entering >= 0 && kAnchorRatio * norm(size_ - 1) < norm(0)) refactor();
      return true;
    }
    w_[f_.place[blocking]] = 0;
    if (blocking == size_) {
      entering = -1;
    } else if (size_ == 1) {
      f_.place[0] = entering, entering = -1;
    } else {
      remove(blocking);
    }
    return false;
  }

  // Returns whether it dropped any weight.
  DPR_INLINE bool prune() {
    const int before = size_;
    for (int i = size_ - 1; i >= 0; --i) {
      if (w_[f_.place[i]] < kSmallestWeight) w_[f_.place[i]] = 0, remove(i);
    }
    return size_ < before;
  }

  DPR_INLINE double norm(int row) const { return magnitude(p_.gram(f_.place[row], f_.place[row])); }

  DPR_INLINE double least_pivot(int row) const {
    return max_of(smallest_pivot_ * max_of(norm(row), norm(0)), kSmallestInvertible);
  }

  DPR_INLINE double factor_row(int row) {
    const double pivot = f_.eliminate(p_, row).pivot;
    f_.inverse[row] = 1 / max_of(pivot, least_pivot(row)), f_.step[row] = 0;
    return pivot;
  }

  // Makes the expert of least norm the anchor.
  DPR_INLINE void refactor() {
    std::iter_swap(f_.place, std::min_element(f_.place, f_.place + size_));
    for (int i = 1; i < size_; ++i) factor_row(i);
  }

  // Takes a row out of the basis. Its column of L goes into the rows below as a rank-one update.
  DPR_INLINE void remove(int row) {
    std::copy(f_.place + row + 1, f_.place + size_, f_.place + row);
    --size_;
    if (row == 0) return refactor();
    double column[kMaxExperts], kept[kMaxExperts], gained[kMaxExperts], weight = 1 / f_.inverse[row];
    for (int i = row; i < size_; ++i) {
      std::copy_n(&f_.lower(i + 1, 0), row, &f_.lower(i, 0));
      double left = f_.lower(i + 1, row);
      for (int t = row; t < i; ++t) {
        const double entry = f_.lower(i + 1, t + 1);
        f_.lower(i, t) = kept[t] * entry + gained[t] * left;
        left -= column[t] * entry;
      }
      const double pivot = 1 / f_.inverse[i + 1];
      f_.inverse[i] = 1 / (pivot + weight * left * left);
      column[i] = left, kept[i] = pivot * f_.inverse[i], gained[i] = weight * left * f_.inverse[i];
      weight *= kept[i];
    }
  }

  const Symmetric p_;
  const int experts_;
  const double smallest_pivot_;
  HeapFactor& f_;
  int size_;
  bool relaxed_ = false;
  double level_, level_terms_, objective_;  // the first two are the means of slope_ and terms_, by weight
  double w_[kMaxRows], slope_[kMaxRows], terms_[kMaxRows], tolerance_[kMaxRows];
};

}  // namespace dpr::ridge
