// How a DPR call is cut into tiles and blocks, and where its pieces lie in the workspace.
//
// Tiles run over the flattened token axis, so short sequences waste no lanes; masks keep sequences apart.
#pragma once

#include <cuda_runtime.h>

#include "dpr/problem.h"

namespace dpr::cuda {

constexpr int kWarps = 4;  // small blocks, several to an SM, so that one computes while another loads
constexpr int kThreads = 32 * kWarps;
constexpr int kWarpRows = 16;                  // the height of a tensor-core product
constexpr int kTileRows = kWarps * kWarpRows;  // tokens in a tile
constexpr int kPanel = 64;                     // channels or context features at a time: 32 sums a thread

constexpr int kMaxChannels = 2048;
constexpr int kMaxContext = 512;  // the last backward kernel holds 16 rows this long in shared memory
constexpr int kMaxPatterns = 32;  // a token's routing stays in registers
constexpr int kMaxWidth = 15;     // the halo must fit in shared memory beside an fp32 tile

constexpr int kSpareTaps = 3;  // a convolution reads, and ignores, up to this many taps past its last
constexpr int kTapRows = kMaxWidth + kSpareTaps;

// A block of the weight gradient: 8 channels a warp, and lags enough for 112 sums a thread.
constexpr int kLagChannels = 8 * kWarps;
constexpr int kLagsInBlock = 7;
// Tensor cores truncate, so a running sum shrinks by up to 2^-24 a step. This many tiles keep that near 1e-4.
constexpr int kMaxTilesInRange = 256;

// An array in the workspace, by its offset in bytes.
struct Buffer {
  int64_t offset = -1;
  DPR_INLINE explicit operator bool() const { return offset >= 0; }
};

struct Plan {
  Shape shape;
  bool backward;
  bool exact;     // floats may not be rounded to TF32
  DType operand;  // of the projection's products

  int channel_panels, context_panels;
  int pattern_frags;  // K in eights
  // Each output row of a convolution sees `span` input rows, `before` of them earlier than itself, and
  // branch b starts at the start[b]-th. Backward runs the convolutions mirrored.
  int before, span, start[kMaxBranches];

  int routing_blocks;
  int lags;        // offsets between x and dh to correlate: `span`, or 0 if only biases are trained
  int lag_ranges;  // parts that the token axis is cut into for that, or 0 if nothing needs it

  char* workspace;
  int64_t workspace_bytes;
  // Written by pack.cu.
  Buffer panels, taps, bias, onto_centroids, from_centroids, onto_basis, from_basis;
  // Passed between the backward kernels.
  Buffer dh, routing, routing_sums, lag_sums;

  template <class T>
  DPR_INLINE T* at(Buffer buffer) const {
    return reinterpret_cast<T*>(workspace + buffer.offset);
  }

  DPR_INLINE int64_t tiles() const { return ceil_div<int64_t>(shape.tokens(), kTileRows); }
  DPR_INLINE int padded_channels() const { return channel_panels * kPanel; }
  DPR_INLINE int padded_context() const { return context_panels * kPanel; }
  DPR_INLINE int padded_patterns() const { return pattern_frags * 8; }
  DPR_INLINE int operand_bytes() const { return operand == DType::f32 ? 4 : 2; }
  DPR_INLINE int panel_count() const { return context_panels * channel_panels * shape.branches; }
  DPR_INLINE int halo_rows() const { return kTileRows + span - 1 + kSpareTaps; }

  // One block's part of routing_sums: [channel, then context feature][pattern], then [warp][dtau, dgamma].
  DPR_INLINE int routing_scalars_at() const {
    return (padded_channels() + padded_context()) * padded_patterns();
  }
  DPR_INLINE int routing_sums_size() const { return routing_scalars_at() + 2 * kWarps; }

  // One range's part of lag_sums: [channel][lag][context feature], then the sum of dh.
  DPR_INLINE int dh_sum_at() const { return shape.channels * lags * padded_context(); }
  DPR_INLINE int lag_sums_size() const { return dh_sum_at() + padded_context(); }
  DPR_INLINE int lag_groups() const { return max_of(ceil_div(lags, kLagsInBlock), 1); }
  DPR_INLINE int lag_blocks_in_range() const {
    return (lags ? ceil_div(shape.channels, kLagChannels) : 1) * context_panels * lag_groups();
  }

  Buffer reserve(int64_t bytes) {
    const Buffer buffer{workspace_bytes};
    workspace_bytes += round_up<int64_t>(bytes, 128);  // whole cache lines
    return buffer;
  }

  Buffer reserve_pattern_matrix(int columns) { return reserve(4 * columns * padded_patterns()); }
};

inline Plan make_common_plan(const Shape& shape, bool backward, bool exact) {
  Plan plan{};
  plan.shape = shape;
  plan.backward = backward;
  plan.exact = exact;
  // Gradients can leave fp16's range at either end. TF32 has the same precision, and fp32's range.
  plan.operand = backward && shape.dtype == DType::f16 ? DType::f32 : shape.dtype;
  plan.channel_panels = ceil_div(shape.channels, kPanel);
  plan.context_panels = ceil_div(shape.context, kPanel);
  plan.pattern_frags = ceil_div(shape.patterns, 8);

  auto earlier = [&](int b) { return backward ? shape.width[b] - 1 - shape.left(b) : shape.left(b); };
  for (int b = 0; b < shape.branches; ++b) plan.before = max_of(plan.before, earlier(b));
  for (int b = 0; b < shape.branches; ++b) {
    plan.start[b] = plan.before - earlier(b);
    plan.span = max_of(plan.span, plan.start[b] + shape.width[b]);
  }
  plan.onto_centroids = plan.reserve_pattern_matrix(plan.padded_context());
  return plan;
}

// What it takes to convolve, project and modulate, in either direction.
inline void reserve_weights(Plan& plan) {
  plan.panels = plan.reserve(plan.panel_count() * kPanel * kPanel * plan.operand_bytes());
  plan.taps = plan.reserve(4 * plan.shape.branches * kTapRows * plan.padded_channels());
  plan.from_basis = plan.reserve_pattern_matrix(plan.padded_channels());
}

inline Plan make_plan(const Forward& call, int /*multiprocessors*/, bool exact) {
  Plan plan = make_common_plan(call.shape, false, exact);
  reserve_weights(plan);
  plan.bias = plan.reserve(4 * plan.padded_context());
  return plan;
}

inline Plan make_plan(const Backward& call, int multiprocessors, bool exact) {
  Plan plan = make_common_plan(call.shape, true, exact);
  const int64_t tokens = call.shape.tokens();
  bool weights = call.grads.proj_weight.data, biases = call.grads.proj_bias.data;
  for (int b = 0; b < call.shape.branches; ++b) {
    weights |= call.grads.conv_weight[b].data != nullptr;
    biases |= call.grads.conv_bias[b].data != nullptr;
  }

  plan.routing_blocks = int(min_of<int64_t>(plan.tiles(), 3 * multiprocessors));  // as many as are resident
  plan.routing_sums = plan.reserve(int64_t{4} * plan.routing_blocks * plan.routing_sums_size());
  plan.onto_basis = plan.reserve_pattern_matrix(plan.padded_channels());
  plan.from_centroids = plan.reserve_pattern_matrix(plan.padded_context());
  if (call.dx || weights || biases) {
    plan.dh = plan.reserve(tokens * plan.padded_context() * plan.operand_bytes());
  }
  if (call.dx) {
    reserve_weights(plan);
    plan.routing = plan.reserve(4 * tokens * call.shape.patterns);
  }
  if (weights || biases) {
    plan.lags = weights ? plan.span : 0;
    // Two blocks an SM, unless that leaves them too few tiles to pay for writing their sums.
    const int resident = 2 * multiprocessors / plan.lag_blocks_in_range();
    auto ranges_of = [&](int tiles) { return int(ceil_div<int64_t>(plan.tiles(), tiles)); };
    plan.lag_ranges = max_of(min_of(resident, ranges_of(2)), ranges_of(kMaxTilesInRange));
    plan.lag_sums = plan.reserve(int64_t{4} * plan.lag_ranges * plan.lag_sums_size());
  }
  return plan;
}

void run_pack(const Params& params, const Plan& plan, cudaStream_t stream);
void run_forward(const Forward& call, const Plan& plan, cudaStream_t stream);
void run_backward(const Backward& call, const Plan& plan, cudaStream_t stream);

}  // namespace dpr::cuda
