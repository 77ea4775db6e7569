// What one compilation of kernels.cpp offers.
#pragma once

#include "dpr/problem.h"
#include "ridge/problem.h"

namespace dpr {

// Runs Python's signal handlers, and returns whether one raised. Null where there are none to run.
using SignalCheck = bool (*)();

struct CpuKernels {
  // Workspaces are counted in floats, and start on a cache line.
  int64_t (*workspace)(const Shape& shape, int threads, bool backward);
  void (*forward)(const Forward& call, int threads, float* workspace);
  void (*backward)(const Backward& call, int threads, float* workspace);
  // Runs nothing but independent multiply-adds on each thread, and returns how many FLOPs that was.
  double (*saturate)(int64_t rounds, int threads);
  // Returns the first problem of a dense call that is not positive semi-definite, or else their number.
  int64_t (*ridge_forward)(const ridge::Call& call, int threads, SignalCheck check);
  void (*ridge_backward)(const ridge::Call& call, int threads, SignalCheck check);
};

// clang-format off
namespace baseline { extern const CpuKernels kernels; }
namespace avx2 { extern const CpuKernels kernels; }
namespace avx512 { extern const CpuKernels kernels; }
// clang-format on

#ifdef DPR_ISA
namespace DPR_ISA {  // from ridge/cpu.cpp
int64_t ridge_forward(const ridge::Call& call, int threads, SignalCheck check);
void ridge_backward(const ridge::Call& call, int threads, SignalCheck check);
}  // namespace DPR_ISA
#endif

}  // namespace dpr
