// A thread's place in its warp, and sums across lanes, always in one order.
#pragma once

#include "cuda/hardware.cuh"

namespace dpr::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

DPR_DEVICE int warp() { return threadIdx.x / 32; }
DPR_DEVICE int lane() { return threadIdx.x % 32; }
// Tensor cores see a warp as 8 quads of 4 lanes. The layouts call these two g and t.
DPR_DEVICE int quad() { return lane() / 4; }
DPR_DEVICE int quad_lane() { return lane() % 4; }

DPR_DEVICE uint32_t from_lane(uint32_t word, int source) {
  return __float_as_uint(__shfl_sync(kAllLanes, __uint_as_float(word), source));
}

// As warp(), but the compiler then knows that all lanes agree, and that a loop from here cannot diverge.
DPR_DEVICE int uniform_warp() { return from_lane(warp(), 0); }

template <int kLanes>
DPR_DEVICE float sum_across(float v) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) v += __shfl_xor_sync(kAllLanes, v, step);
  return v;
}

DPR_DEVICE float quad_sum(float v) { return sum_across<4>(v); }

DPR_DEVICE float quad_max(float v) {
  v = fmaxf(v, __shfl_xor_sync(kAllLanes, v, 1));
  return fmaxf(v, __shfl_xor_sync(kAllLanes, v, 2));
}

// term(0) + ... + term(count - 1), shared out over a warp. Every lane gets the sum.
template <class Term>
DPR_DEVICE float warp_sum(int count, Term term) {
  float sum = 0.0f;
  for (int i = lane(); i < count; i += 32) sum += term(i);
  return sum_across<32>(sum);
}

}  // namespace dpr::cuda
