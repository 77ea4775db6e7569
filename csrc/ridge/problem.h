// What a call of the sparse ridge solver is made of. Axes: N problems, E experts.
#pragma once

#include "common/array.h"

namespace dpr::ridge {

constexpr int kMaxExperts = 1024;
constexpr int kMaxGpuExperts = 64;  // a block stages its problem in shared memory
constexpr int kMaxSupport = 23;     // past this, even E = k has more supports than Python lets through

// fp32 or fp64, with up to three axes and any strides. A null `data` means absent or not wanted.
struct Operand {
  void* data;
  bool is_double;
  int64_t stride[3];

  DPR_INLINE int64_t offset(int64_t n, int i, int j) const {
    return n * stride[0] + i * stride[1] + j * stride[2];
  }
  DPR_INLINE double operator()(int64_t n, int i = 0, int j = 0) const {
    const int64_t at = offset(n, i, j);
    return is_double ? static_cast<const double*>(data)[at] : static_cast<const float*>(data)[at];
  }
  DPR_INLINE void set(double value, int64_t n, int i = 0, int j = 0) const {
    if (is_double) {
      static_cast<double*>(data)[offset(n, i, j)] = value;
    } else {
      static_cast<float*>(data)[offset(n, i, j)] = float(value);
    }
  }
};

struct Call {
  int64_t problems;
  int experts, k;
  double shift;  // added to every ridge
  Operand gram, rhs, ridge, w;
  Operand dw, dgram, drhs, dridge;  // for the backward pass alone

  // Too large to search. Then k = E, and an active-set method solves the problems that are convex.
  DPR_INLINE bool is_dense() const { return k > kMaxSupport; }

  // For a call that is not dense.
  DPR_INLINE int supports() const {
    int all = 0, of_size = 1;
    for (int size = 1; size <= k; ++size) all += of_size = of_size * (experts - size + 1) / size;
    return all;
  }
};

}  // namespace dpr::ridge
