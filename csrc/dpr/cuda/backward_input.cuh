// dx = dy * (1 + gamma * pi @ basis) + sum_i mirrored_dwconv_i(dh @ proj_weight_i)
//
// A block multiplies 64 rows of dh. The outer ones are the convolutions' halo, so it finishes span - 1 fewer.
#pragma once

#include "dpr/cuda/context.cuh"

namespace dpr::cuda {

template <class T, class Operand>
struct InputGradient {
  using Dy = Tile<T, kPanel>;
  using Dz = Tile<Stored<Operand>, kPanel>;  // dh's tile is the same
  using Sum = Tile<float, kPanel>;       // takes dz's place after the last branch
  static constexpr int kDhAt = kMaskBytes + Dy::bytes(kTileRows), kDzAt = kDhAt + Dz::bytes(kTileRows);
  static constexpr int kBytes = kDzAt + max_of(Dz::bytes(kTileRows + kTapRows), Sum::bytes(kTileRows));

  static DPR_INLINE int rows(const Plan& plan) { return kTileRows - (plan.span - 1); }
  static int64_t blocks(const Plan& plan) { return ceil_div<int64_t>(plan.shape.tokens(), rows(plan)); }

  static DPR_DEVICE void run(const Plan& plan, const Backward& call, int block) {
    const Shape& s = plan.shape;
    const int64_t first = int64_t{block} * rows(plan);
    const auto dh = dh_matrix<const Stored<Operand>>(plan);
    const Matrix<const T> dy{static_cast<const T*>(call.dy.data), s.tokens(), s.channels};
    const Matrix<T> dx{static_cast<T*>(call.dx), s.tokens(), s.channels};
    const Rows mine = Rows::consecutive(first + warp_row(), min_of(s.tokens(), first + rows(plan)));
    const Rows real = without_padding(mine, call.mask);

    uint32_t* masks = reinterpret_cast<uint32_t*>(shared_memory());
    const Dy dy_tile(shared_memory() + kMaskBytes);
    const Dz dh_tile(shared_memory() + kDhAt), dz_tile(shared_memory() + kDzAt);
    const Sum sum_tile(shared_memory() + kDzAt);
    write_masks(masks, plan, call.mask, first, plan.before);
    const PerPattern pi = load_patterns(plan, plan.at<float>(plan.routing), mine);

    int staged = -1;
    for (int channel_panel = 0; channel_panel < plan.channel_panels; ++channel_panel) {
      stage<kThreads>(dy_tile, dy, first, channel_panel * kPanel, rows(plan));
      Patch sum{};
      for (int branch = 0; branch < s.branches; ++branch) {
        Slice dz[kSlicesInPanel] = {};
        for (int context_panel = 0; context_panel < plan.context_panels; ++context_panel) {
          if (context_panel != staged) {
            if (context_panel > 0) __syncthreads();  // every warp is done with the last panel of dh
            stage<kThreads>(dh_tile, dh, first - plan.before, context_panel * kPanel, kTileRows);
            wait_for_copies();
            __syncthreads();  // this one is whole
            staged = context_panel;
          }
          project<Operand>(dz, dh_tile, plan, context_panel, channel_panel, branch);
        }
#pragma unroll
        for (int n = 0; n < kSlicesInPanel; ++n) store_slice(dz_tile, warp_row(), n * Slice::kColumns, dz[n]);
        __syncthreads();  // dz is whole
        convolve(sum, dz_tile, masks, plan, channel_panel, branch);
        if (branch == s.branches - 1) wait_for_copies();
        __syncthreads();  // dz may be written again and, after the last branch, dy is whole
      }

      sum.store(sum_tile);
      __syncwarp();
#pragma unroll 1
      for (int left = 0; left < kPanel; left += Slice::kColumns) {
        const int channel = channel_panel * kPanel + left;
        const Slice incoming = load_slice(dy_tile, warp_row(), left);
        Slice direct = modulate<Operand>(incoming, real.exists, pi, {plan, plan.from_basis}, channel);
        Slice routed = load_slice(sum_tile, warp_row(), left);
        for_slice([&](int half, int i) { direct.at(half, i) += routed.at(half, i); });
        store_slice(RowView(dx, mine), channel, direct);
      }
      __syncthreads();  // dy and dz may be written again
    }
  }
};

}  // namespace dpr::cuda
