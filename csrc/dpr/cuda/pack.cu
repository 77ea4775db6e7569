// The first kernel of each pass rewrites the parameters, whatever their dtypes, as the others want them:
// padded with zeros, rounded, and in the order of tensor-core fragments. A warp then loads an operand with
// one instruction, coalesced from L1 and free of bank conflicts from shared memory.
//
//   panels           proj_weight, as strips.cuh reads it or, for backward, as context.cuh does
//   taps             as Plan::tap_index says; mirrored for backward
//   bias             proj_bias + proj_weight @ conv_biases
//   onto_*, from_*   the unit centroids and the basis, for routing.cuh; from_basis is scaled by gamma
#include "cuda/launch.h"
#include "cuda/memory.cuh"
#include "dpr/cuda/plan.h"

namespace dpr::cuda {

constexpr int kPackThreads = 256, kPackWarps = kPackThreads / 32;

struct PackShared {
  float bias_parts[kPackWarps];
  float norms[kMaxPatterns];
};

struct PackArgs {
  Plan plan;
  Params params;
};

template <class T, class Value>
DPR_DEVICE void fill(const Plan& plan, Buffer buffer, int count, Value value) {
  if (!buffer) return;
#pragma unroll 1
  for (int i = blockIdx.x * kPackThreads + threadIdx.x; i < count; i += gridDim.x * kPackThreads) {
    plan.at<T>(buffer)[i] = value(i);
  }
}

// One word of a right operand, from one or two of value(0), value(1).
template <class Value>
DPR_DEVICE uint32_t operand_word(Precision precision, Value value) {
  const float first = value(0);
  if (precision == Precision::tf32x3) return __float_as_uint(first);
  if (precision == Precision::tf32) return round_to_tf32(__float_as_uint(first));
  const float second = value(1);
  return precision == Precision::f16 ? pack_pair(Half{}, first, second) : pack_pair(BFloat{}, first, second);
}

// The result is [panel of features][block of channels][branch][step of 8 words in depth][pair of fragments]
// [lane][4 words]. Forward the depth is a group of channels; backward it is the features, by 64 channels.
DPR_DEVICE void pack_panels(const Plan& plan, const Array& proj_weight) {
  const Shape& s = plan.shape;
  const int in_word = 4 / plan.operand_bytes(), in_block = plan.backward ? kPanel : kGroup;
  const int steps = in_block / in_word / 8, blocks = plan.padded_channels() / in_block;
  fill<uint32_t>(plan, plan.panels, plan.weight_bytes() / 4, [&](int i) {
    const int g = i / 16 % 8, t = i / 4 % 4, step = i / 512 % steps, outer = i / 512 / steps;
    const int branch = outer % s.branches, block = outer / s.branches % blocks;
    const int top = outer / s.branches / blocks * kPanel;
    const int n = Slice::column_of(i / 128 % 4 * 2 + i / 2 % 2, g);
    return operand_word(plan.precision, [&](int j) {
      // Forward, a thread's successive operands are the channels of its successive 16 bytes of x.
      const int run = 16 / plan.element_bytes(), nth = 4 * block + (2 * step + i % 2) * in_word + j;
      const int channel = plan.backward ? block * kPanel + n : (nth / run * 4 + t) * run + nth % run;
      const int feature = top + (plan.backward ? (8 * step + t + i % 2 * 4) * in_word + j : n);
      if (channel >= s.channels || feature >= s.context) return 0.0f;
      return element(proj_weight, (feature * s.branches + branch) * s.channels + channel);
    });
  });
}

DPR_DEVICE void pack_taps(const Plan& plan, const Params& params) {
  const Shape& s = plan.shape;
  fill<float>(plan, plan.taps, s.branches * kTapRows * plan.padded_channels(), [&](int i) {
    const int tap = i / kGroup % kTapRows, outer = i / kGroup / kTapRows;
    const int branch = outer % s.branches, channel = outer / s.branches * kGroup + i % kGroup;
    const int width = s.width[branch];
    if (channel >= s.channels || tap >= width) return 0.0f;
    return element(params.conv_weight[branch], channel * width + (plan.backward ? width - 1 - tap : tap));
  });
}

// A whole block finds one feature's.
DPR_DEVICE void pack_bias(const Plan& plan, const Params& params, int feature, float* parts) {
  const Shape& s = plan.shape;
  const int inputs = s.branches * s.channels, share = ceil_div(inputs, kPackWarps), first = warp() * share;
  const bool exists = feature < s.context;
  const int count = exists && params.conv_bias[0].data ? min_of(share, inputs - first) : 0;
  const float part = warp_sum(count, [&](int i) {
    const float bias = element(params.conv_bias[(first + i) / s.channels], (first + i) % s.channels);
    return element(params.proj_weight, feature * inputs + first + i) * bias;
  });
  if (lane() == 0) parts[warp()] = part;
  __syncthreads();
  if (threadIdx.x > 0) return;
  float sum = exists && params.proj_bias.data ? element(params.proj_bias, feature) : 0.0f;
  for (int w = 0; w < kPackWarps; ++w) sum += parts[w];
  plan.at<float>(plan.bias)[feature] = sum;
}

// `matrix` is [K, columns], and scale(value, k) rescales its row k. The result is [slice of columns][fragment
// of patterns][half of the slice][lane][4], with the patterns as the product's width (`onto`) or its depth.
template <class Scale>
DPR_DEVICE void pack_patterns(const Plan& plan, Buffer buffer, bool onto, const Array& matrix, int columns,
                              Scale scale) {
  const Precision precision = min_of(plan.precision, Precision::tf32);
  fill<uint32_t>(plan, buffer, round_up(columns, kPanel) * plan.padded_patterns(), [&](int i) {
    const int across = i / 16 % 8, depth = i / 4 % 4 * 2 + i % 2, block = i / 256;
    const int k = block % plan.pattern_frags * 8 + (onto ? across : depth);
    const int frag = block / plan.pattern_frags * 4 + i / 128 % 2 * 2 + i / 2 % 2;
    const int column = Slice::column_of(frag, onto ? depth : across);
    if (k >= plan.shape.patterns || column >= columns) return 0u;
    return operand_word(precision, [&](int) { return scale(element(matrix, k * columns + column), k); });
  });
}

__global__ void __launch_bounds__(kPackThreads) pack_kernel(const __grid_constant__ PackArgs args) {
  const Plan& plan = args.plan;
  const Params& params = args.params;
  const Shape& s = plan.shape;
  PackShared& shared = *reinterpret_cast<PackShared*>(shared_memory());
  pack_panels(plan, params.proj_weight);
  pack_taps(plan, params);
  const int block = blockIdx.x;
  if (plan.bias && block < plan.padded_context()) pack_bias(plan, params, block, shared.bias_parts);
  auto times_gamma = [gamma = element(params.gamma, 0)](float v, int) { return gamma * v; };
  pack_patterns(plan, plan.onto_basis, true, params.basis, s.channels, [](float v, int) { return v; });
  pack_patterns(plan, plan.from_basis, false, params.basis, s.channels, times_gamma);

  if (block * kPackThreads >= plan.padded_context() * plan.padded_patterns()) return;
  for (int k = warp(); k < s.patterns; k += kPackWarps) {
    const float norm = row_norm(params.centroids, k, s.context);
    if (lane() == 0) shared.norms[k] = fmaxf(norm, kNormEps);
  }
  __syncthreads();
  auto unit = [&](float v, int k) { return v / shared.norms[k]; };
  pack_patterns(plan, plan.onto_centroids, true, params.centroids, s.context, unit);
  pack_patterns(plan, plan.from_centroids, false, params.centroids, s.context, unit);
}

void run_pack(const Params& params, const Plan& plan, cudaStream_t stream) {
  // A word or two of the panels for each thread, and a block for each feature's bias.
  const int blocks = max_of(8 * plan.panel_count(), plan.padded_context());
  launch("pack_kernel", pack_kernel, {blocks, kPackThreads, sizeof(PackShared)}, stream, {plan, params});
}

}  // namespace dpr::cuda
