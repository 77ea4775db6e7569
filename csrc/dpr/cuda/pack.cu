// The first kernel of each pass rewrites the parameters, whatever their dtypes, as the others want them:
// padded with zeros, and in the order of tensor-core fragments. A warp then loads an operand straight from
// L1 with one coalesced instruction, and shared memory is left to the activations.
//
//   panels           proj_weight in 64 x 64 panels [context][channel][branch]; transposed for backward
//   taps             [channel panel][branch][tap][64]; mirrored for backward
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

// A panel is [depth step][pair of fragments][lane][4 words].
DPR_DEVICE void pack_panels(const Plan& plan, const Array& proj_weight) {
  const Shape& s = plan.shape;
  const int panel_words = kPanel * kPanel * plan.operand_bytes() / 4;
  fill<uint32_t>(plan, plan.panels, plan.panel_count() * panel_words, [&](int i) {
    const int panel = i / panel_words, step = i % panel_words / 512, g = i / 16 % 8, t = i / 4 % 4;
    const int n = Strip::column_of(i / 128 % 4 * 2 + i / 2 % 2, g), word = 8 * step + t + i % 2 * 4;
    auto weight = [&](int k) {
      const int channel = panel / s.branches % plan.channel_panels * kPanel + (plan.backward ? n : k);
      const int feature = panel / s.branches / plan.channel_panels * kPanel + (plan.backward ? k : n);
      if (channel >= s.channels || feature >= s.context) return 0.0f;
      return element(proj_weight, (feature * s.branches + panel % s.branches) * s.channels + channel);
    };
    if (plan.operand == DType::f32) return __float_as_uint(weight(word));
    const float low = weight(2 * word), high = weight(2 * word + 1);
    return plan.operand == DType::f16 ? pack_pair(Half{}, low, high) : pack_pair(BFloat{}, low, high);
  });
}

DPR_DEVICE void pack_taps(const Plan& plan, const Params& params) {
  const Shape& s = plan.shape;
  fill<float>(plan, plan.taps, s.branches * kTapRows * plan.padded_channels(), [&](int i) {
    const int tap = i / kPanel % kTapRows, group = i / kPanel / kTapRows;
    const int branch = group % s.branches, channel = group / s.branches * kPanel + i % kPanel;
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

// `matrix` is [K, columns], and scale(value, k) rescales its row k. The result is [fragment of columns]
// [fragment of patterns][lane][2], with the patterns as the product's width (`onto`) or as its depth.
template <class Scale>
DPR_DEVICE void pack_patterns(const Plan& plan, Buffer buffer, bool onto, const Array& matrix, int columns,
                              Scale scale) {
  fill<float>(plan, buffer, round_up(columns, kPanel) * plan.padded_patterns(), [&](int i) {
    const int across = i / 8 % 8, depth = i % 8, frag = i / 64;
    const int k = frag % plan.pattern_frags * 8 + (onto ? across : depth);
    const int column = Strip::column_of(frag / plan.pattern_frags, onto ? depth : across);
    if (k >= plan.shape.patterns || column >= columns) return 0.0f;
    return scale(element(matrix, k * columns + column), k);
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
