// Compiled once an instruction set, with DPR_ISA naming it.
#include "cpu/kernels.h"

#include "dpr/cpu/backward.h"
#include "dpr/cpu/forward.h"

namespace dpr::DPR_ISA {
namespace {

int64_t workspace(const Shape& shape, int threads, bool for_backward) {
  const Plan plan(shape, for_backward ? Pass::backward : Pass::forward, threads);
  Arena counter(nullptr);
  if (for_backward) {
    BackwardSpace(plan, counter);
  } else {
    ForwardSpace(plan, counter);
  }
  return counter.used();
}

double saturate(int64_t rounds, int threads) {
  run_phases(threads, threads, [rounds](int) {
    volatile float opaque = 0.5f;
    const Vec half = splat(opaque);
    Vec sums[kAccumulators];
    DPR_UNROLL for (Vec& sum : sums) sum = splat(opaque);
    for (int64_t round = 0; round < rounds; ++round) {
      DPR_UNROLL for (Vec& sum : sums) sum = sum * half + half;
    }
    DPR_UNROLL for (Vec& sum : sums) opaque = sum_lanes(sum);
  });
  return 2.0 * kLanes * kAccumulators * rounds * threads;
}

}  // namespace

const CpuKernels kernels{workspace, forward, backward, saturate, ridge_forward, ridge_backward};

}  // namespace dpr::DPR_ISA
