// How a DPR call is cut into tiles and blocks, and where its pieces lie in the workspace.
#pragma once

#include <cuda_runtime.h>

#include "dpr/problem.h"

namespace dpr::cuda {

constexpr int kPanel = 64;  // channels or context features at a time

// Forward, a warp takes 8 strips, one for each quad. strips.cuh says what a strip is.
constexpr int kStripTokens = 4;  // two tensor-core products high: 64 sums a thread
constexpr int kStripsInWarp = 8;
constexpr int kForwardWarps = 8;  // all the registers of an SM, so one block and one copy of the weights
constexpr int kForwardThreads = 32 * kForwardWarps;
constexpr int kGroup = 16;        // channels in a product

// Backward, a tile is consecutive tokens of the flattened token axis.
constexpr int kWarps = 4;  // small blocks, several to an SM, so that one computes while another loads
constexpr int kThreads = 32 * kWarps;
constexpr int kWarpRows = 16;                  // the height of a tensor-core product
constexpr int kTileRows = kWarps * kWarpRows;  // tokens in a tile

// Float operands need more registers than three blocks an SM would leave them.
DPR_INLINE constexpr int blocks_in_sm(int operand_bytes) { return operand_bytes == 2 ? 3 : 2; }

constexpr int kMaxChannels = 2048;
constexpr int kMaxContext = 512;  // the last backward kernel holds 16 rows this long in shared memory
constexpr int kMaxPatterns = 32;  // a token's routing stays in registers
constexpr int kMaxWidth = 15;     // the halo must fit in shared memory beside an fp32 tile

constexpr int kSpareTaps = 3;  // dx's convolution reads, and ignores, up to this many taps past its last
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

struct Gpu {
  int multiprocessors;
  int shared_limit;  // bytes that a block may ask for
};

// Of the large products' operands. A half-precision x goes with its own.
enum class Precision : int { tf32x3, tf32, f16, bf16 };

struct Plan {
  Shape shape;
  Gpu gpu;
  bool backward;
  Precision precision;

  int channel_panels, context_panels;
  int pattern_frags;  // K in eights
  // Each output row of a convolution sees `span` input rows, `before` of them earlier than itself, and
  // branch b starts at the start[b]-th. Backward runs the convolutions mirrored.
  int before, span, start[kMaxBranches];

  int64_t strip_length, strips_in_sequence, strips;  // the first is L, as far as strips are concerned
  int forward_blocks;
  int forward_warps;  // that take strips: all of a block's, unless their rows of history would not fit
  int slab_rows;      // the most that one of them stages
  int slab;           // channels of x that a warp of the forward kernel stages at a time; a power of two
  int slab_pitch;     // in bytes
  bool weights_in_shared;

  int routing_blocks;
  int lags;        // offsets between x and dh to correlate: `span`, or 0 if only biases are trained
  int lag_ranges;  // parts that the token axis is cut into for that, or 0 if nothing needs it

  char* workspace;
  int64_t workspace_bytes;
  // Written by pack.cu.
  Buffer panels, taps, bias, onto_centroids, from_centroids, onto_basis, from_basis;
  Buffer carried;  // the forward kernel's sums, from one panel of context features to the next
  // Passed between the backward kernels.
  Buffer dh, routing, routing_sums, lag_sums;
  Buffer warp_sums;  // the routing kernel's own, if shared memory has no room for them

  template <class T>
  DPR_INLINE T* at(Buffer buffer) const {
    return reinterpret_cast<T*>(workspace + buffer.offset);
  }

  DPR_INLINE int64_t tiles() const { return ceil_div<int64_t>(shape.tokens(), kTileRows); }
  DPR_INLINE int padded_channels() const { return channel_panels * kPanel; }
  DPR_INLINE int padded_context() const { return context_panels * kPanel; }
  DPR_INLINE int padded_patterns() const { return pattern_frags * 8; }
  DPR_INLINE int operand_bytes() const { return precision < Precision::f16 ? 4 : 2; }
  DPR_INLINE int element_bytes() const { return shape.dtype == DType::f32 ? 4 : 2; }
  DPR_INLINE int panel_count() const { return context_panels * channel_panels * shape.branches; }
  DPR_INLINE int weight_bytes() const { return panel_count() * kPanel * kPanel * operand_bytes(); }

  // taps is [group of channels][branch][tap][channel].
  DPR_INLINE int tap_index(int branch, unsigned channel) const {
    return (channel / kGroup * shape.branches + branch) * kTapRows * kGroup + channel % kGroup;
  }

  DPR_INLINE int carried_by_thread() const { return kStripTokens * (2 * pattern_frags + 1); }

  // The forward kernel's shared memory: a row of zeros, each warp's rows of x, and maybe the weights.
  DPR_INLINE int slab_at(int warp) const { return (1 + warp * slab_rows) * slab_pitch; }
  DPR_INLINE int weights_at() const { return slab_at(forward_warps); }
  DPR_INLINE int forward_bytes() const { return weights_at() + (weights_in_shared ? weight_bytes() : 0); }

  // One block's part of routing_sums: [channel, then context feature][pattern], then [warp][dtau, dgamma].
  DPR_INLINE int routing_scalars_at() const {
    return (padded_channels() + padded_context()) * padded_patterns();
  }
  DPR_INLINE int routing_sums_size() const { return routing_scalars_at() + 2 * kWarps; }
  DPR_INLINE int warp_sums_bytes() const { return 4 * kWarps * routing_scalars_at(); }  // of one block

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

inline Plan make_common_plan(const Shape& shape, Gpu gpu, bool backward, Precision precision) {
  Plan plan{shape, gpu, backward, precision};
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
  plan.panels = plan.reserve(plan.weight_bytes());
  plan.taps = plan.reserve(4 * plan.shape.branches * kTapRows * plan.padded_channels());
  plan.from_basis = plan.reserve_pattern_matrix(plan.padded_channels());
}

// Takes the widest slab that fits, from `most` bytes a row down to `least`, and says if any does.
inline bool fit_slab(Plan& plan, int most, int least) {
  for (int bytes = most; bytes >= least; bytes /= 2) {
    plan.slab = bytes / plan.element_bytes();
    while (plan.slab > 32 && plan.slab / 2 >= plan.shape.channels) plan.slab /= 2;
    plan.slab_pitch = plan.slab * plan.element_bytes() + 16;  // puts neighbouring strips on different banks
    if (plan.forward_bytes() <= plan.gpu.shared_limit) return true;
  }
  return false;
}

inline Plan make_plan(const Forward& call, Gpu gpu, Precision precision) {
  Plan plan = make_common_plan(call.shape, gpu, false, precision);
  reserve_weights(plan);
  plan.bias = plan.reserve(4 * plan.padded_context());
  // Where no convolution looks past its own token, strips can run on from one sequence into the next.
  plan.strip_length = plan.span == 1 ? call.shape.tokens() : call.shape.length;
  plan.strips_in_sequence = ceil_div<int64_t>(plan.strip_length, kStripTokens);
  plan.strips = call.shape.tokens() / plan.strip_length * plan.strips_in_sequence;
  const int64_t warps = ceil_div<int64_t>(plan.strips, kStripsInWarp);
  plan.forward_blocks = int(min_of<int64_t>(warps, gpu.multiprocessors));
  if (plan.context_panels > 1) {
    plan.carried = plan.reserve(4 * plan.forward_blocks * kForwardThreads * plan.carried_by_thread());
  }
  // A warp's rows are consecutive in x, so they include the history of each sequence that starts among them.
  const int64_t tokens = kStripsInWarp * min_of<int64_t>(plan.strip_length, kStripTokens);
  const int64_t starts = ceil_div<int64_t>(kStripsInWarp - 1, plan.strips_in_sequence);
  plan.slab_rows = int(tokens + plan.span - 1 + starts * call.shape.history);
  plan.forward_warps = kForwardWarps;
  plan.weights_in_shared = true;
  if (!fit_slab(plan, 512, 256)) {
    plan.weights_in_shared = false;
    // Narrow, as what shared memory does not take is left to L1.
    while (!fit_slab(plan, 256, 128) && plan.forward_warps > 1) --plan.forward_warps;
  }
  return plan;
}

inline Plan make_plan(const Backward& call, Gpu gpu, Precision precision) {
  // Gradients can leave fp16's range at either end. TF32 has the same precision, and fp32's range.
  if (precision == Precision::f16) precision = Precision::tf32;
  Plan plan = make_common_plan(call.shape, gpu, true, precision);
  const int64_t tokens = call.shape.tokens();
  bool weights = call.grads.proj_weight.data, biases = call.grads.proj_bias.data;
  for (int b = 0; b < call.shape.branches; ++b) {
    weights |= call.grads.conv_weight[b].data != nullptr;
    biases |= call.grads.conv_bias[b].data != nullptr;
  }

  // With fewer than two blocks an SM, too few loads would be under way.
  const int room = gpu.shared_limit / plan.warp_sums_bytes();
  const int in_sm = min_of(max_of(room, 2), blocks_in_sm(plan.operand_bytes()));
  plan.routing_blocks = int(min_of<int64_t>(plan.tiles(), in_sm * gpu.multiprocessors));
  if (room < 2) plan.warp_sums = plan.reserve(int64_t{plan.routing_blocks} * plan.warp_sums_bytes());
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
    const int resident = 2 * gpu.multiprocessors / plan.lag_blocks_in_range();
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
