// Adds up the blocks' partial sums, in a fixed order, and writes each parameter's gradient in its own dtype.
// With G from backward_weights.cuh and B = sum(dh), for one channel and one branch:
//
//   dproj_weight[c] = sum_tap conv_weight[tap] * G[tap, c] + conv_bias * B[c]        dproj_bias = B
//   dconv_weight[tap] = sum_c proj_weight[c] * G[tap, c]           dconv_bias = sum_c proj_weight[c] * B[c]
//
// One block for each pattern, then one for tau and gamma, then one for each channel.
#pragma once

#include "dpr/cuda/backward_routing.cuh"

namespace dpr::cuda {

constexpr int kFinishThreads = 256, kFinishWarps = kFinishThreads / 32;

// A whole warp adds up one element of every block's routing sums.
DPR_DEVICE float routing_total(const Plan& plan, int index) {
  const float* sums = plan.at<float>(plan.routing_sums) + index;
  return warp_sum(plan.routing_blocks, [&](int b) { return sums[int64_t{b} * plan.routing_sums_size()]; });
}

DPR_DEVICE void finish_centroid(const Plan& plan, const Backward& call, int k) {
  const int context = plan.shape.context;
  float* dunit = reinterpret_cast<float*>(shared_memory());
  for (int c = warp(); c < context; c += kFinishWarps) {
    const float total = routing_total(plan, (plan.padded_channels() + c) * plan.padded_patterns() + k);
    if (lane() == 0) dunit[c] = total;
  }
  __syncthreads();
  const float norm = row_norm(call.params.centroids, k, context), divisor = fmaxf(norm, kNormEps);
  auto unit = [&](int c) { return element(call.params.centroids, k * context + c) / divisor; };
  const float radial = warp_sum(norm < kNormEps ? 0 : context, [&](int c) { return unit(c) * dunit[c]; });
  for (int c = threadIdx.x; c < context; c += kFinishThreads) {
    set_element(call.grads.centroids, k * context + c, (dunit[c] - unit(c) * radial) / divisor);
  }
}

DPR_DEVICE void finish_scalar(const Plan& plan, const Array& gradient, int which) {
  if (!gradient.data) return;
  float total = 0.0f;
  for (int w = 0; w < kWarps; ++w) total += routing_total(plan, plan.routing_scalars_at() + 2 * w + which);
  if (lane() == 0) set_element(gradient, 0, total);
}

DPR_DEVICE void finish_basis(const Plan& plan, const Backward& call, int channel) {
  const float gamma = element(call.params.gamma, 0);
  for (int k = warp(); k < plan.shape.patterns; k += kFinishWarps) {
    const float total = gamma * routing_total(plan, channel * plan.padded_patterns() + k);
    if (lane() == 0) set_element(call.grads.basis, k * plan.shape.channels + channel, total);
  }
}

DPR_DEVICE void finish_weights(const Plan& plan, const Backward& call, int channel) {
  const Shape& s = plan.shape;
  const Params &params = call.params, &grads = call.grads;
  const int pitch = plan.padded_context(), size = plan.lags * pitch;
  float* totals = reinterpret_cast<float*>(shared_memory());
  for (int i = threadIdx.x; i < size + pitch; i += kFinishThreads) {
    const int first = i < size ? channel * size + i : plan.dh_sum_at() + (i - size);
    const float* sums = plan.at<float>(plan.lag_sums) + first;
    float total = 0.0f;
    for (int r = 0; r < plan.lag_ranges; ++r) total += sums[int64_t{r} * plan.lag_sums_size()];
    totals[i] = total;
  }
  __syncthreads();
  const float* dbias = totals + size;
  if (channel == 0 && grads.proj_bias.data) {
    for (int c = threadIdx.x; c < s.context; c += kFinishThreads) set_element(grads.proj_bias, c, dbias[c]);
  }

  for (int b = 0; b < s.branches; ++b) {
    const int width = s.width[b];
    const float* by_tap = totals + (plan.span - plan.start[b] - width) * pitch;  // start[b] is mirrored
    auto index = [&](int c) { return (c * s.branches + b) * s.channels + channel; };
    for (int c = threadIdx.x; grads.proj_weight.data && c < s.context; c += kFinishThreads) {
      float total = params.conv_bias[b].data ? element(params.conv_bias[b], channel) * dbias[c] : 0.0f;
#pragma unroll 1
      for (int tap = 0; tap < width; ++tap) {
        total += element(params.conv_weight[b], channel * width + tap) * by_tap[tap * pitch + c];
      }
      set_element(grads.proj_weight, index(c), total);
    }
    for (int tap = warp(); tap <= width; tap += kFinishWarps) {
      const bool is_bias = tap == width;
      const Array& gradient = is_bias ? grads.conv_bias[b] : grads.conv_weight[b];
      if (!gradient.data) continue;
      const float* row = is_bias ? dbias : by_tap + tap * pitch;
      const float total =
          warp_sum(s.context, [&](int c) { return element(params.proj_weight, index(c)) * row[c]; });
      if (lane() == 0) set_element(gradient, is_bias ? channel : channel * width + tap, total);
    }
  }
}

__global__ void __launch_bounds__(kFinishThreads) finish_kernel(const __grid_constant__ BackwardArgs args) {
  const Plan& plan = args.plan;
  const Params& grads = args.call.grads;
  const int channel = int(blockIdx.x) - plan.shape.patterns - 1;
  if (channel >= 0) {
    if (grads.basis.data) finish_basis(plan, args.call, channel);
    if (plan.lag_sums) finish_weights(plan, args.call, channel);
  } else if (channel == -1) {
    if (warp() < 2) finish_scalar(plan, warp() == 0 ? grads.tau : grads.gamma, warp());
  } else if (grads.centroids.data) {
    finish_centroid(plan, args.call, blockIdx.x);
  }
}

}  // namespace dpr::cuda
