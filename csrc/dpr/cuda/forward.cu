// y = x * (1 + gamma * pi @ basis), for x [tokens, d]. A block takes 64 tokens, and each warp 16 of them.
//
// The tile of x is staged in shared memory once, and serves both the convolutions and the modulation. After
// that the warps never wait for each other: z passes through a warp's own rows of shared memory on its way
// to the tensor cores, and h, the logits and pi stay in registers.
#include "cuda/launch.h"
#include "dpr/cuda/context.cuh"
#include "dpr/cuda/routing.cuh"

namespace dpr::cuda {

struct ForwardArgs {
  Plan plan;
  Array tau;
  const void* x;
  void* y;
  float *routing, *preact;
};

template <class T>
struct ForwardTiles {
  // Channels staged at a time: as many as leave room for three blocks an SM. Wider rows are staged in
  // slabs, and come from L2 when they are needed again.
  static constexpr int kSlab = 512 / sizeof(T);
  using X = Tile<T, kSlab>;
  using Z = Tile<T, kPanel>;
  static constexpr int kXAt = kMaskBytes + Z::bytes(kTileRows);
  static constexpr int bytes(int halo_rows) { return kXAt + X::bytes(halo_rows); }
  static_assert(bytes(kTileRows + kTapRows) <= kMaxSharedBytes);
};

template <class T>
__global__ void __launch_bounds__(kThreads, 3) forward_kernel(const __grid_constant__ ForwardArgs args) {
  using Tiles = ForwardTiles<T>;
  const Plan& plan = args.plan;
  const Shape& s = plan.shape;
  const Matrix<const T> x{static_cast<const T*>(args.x), s.tokens(), s.channels};
  const int64_t first = int64_t{blockIdx.x} * kTileRows, top = first + warp_row();

  uint32_t* masks = reinterpret_cast<uint32_t*>(shared_memory());
  const typename Tiles::Z z_tile(shared_memory() + kMaskBytes);
  const typename Tiles::X x_tile(shared_memory() + Tiles::kXAt);
  write_masks(masks, plan, first, plan.before);

  int staged = -1;
  auto x_from = [&](int channel) {
    const int left = channel / Tiles::kSlab * Tiles::kSlab;
    if (left != staged) {
      if (staged >= 0) __syncthreads();  // every warp is done with the last slab
      const int rows = kTileRows + plan.span - 1;
      stage<kThreads>(x_tile, x, first - plan.before, left, rows, plan.padded_channels() - left);
      wait_for_copies();
      __syncthreads();  // the slab is whole
      staged = left;
    }
    return typename Tiles::X(x_tile.at(0, channel - left));
  };

  Router router;
  for (int context_panel = 0; context_panel < plan.context_panels; ++context_panel) {
    Strip h[kStripsInPanel] = {};
    for (int channel_panel = 0; channel_panel < plan.channel_panels; ++channel_panel) {
      const auto in = x_from(channel_panel * kPanel);
      for (int branch = 0; branch < s.branches; ++branch) {
        Patch z{};
        convolve(z, in, masks, plan, channel_panel, branch);
        z.store(z_tile);
        __syncwarp();
        project(h, z_tile, plan, context_panel, channel_panel, branch);
        __syncwarp();
      }
    }
#pragma unroll
    for (int n = 0; n < kStripsInPanel; ++n) {
      const int left = context_panel * kPanel + n * Strip::kColumns;
      float bias[8];
      read(bias, plan.at<float>(plan.bias) + left + 8 * quad_lane());
      for_strip([&](int half, int i) { h[n].at(half, i) += bias[i]; });
      if (args.preact) store_strip(Matrix<float>{args.preact, x.rows, s.context}, top, left, h[n]);
      router.add(h[n], plan, left);
    }
  }
  const PerPattern pi = router.route(plan, element(args.tau, 0));
  if (args.routing) store_patterns(plan, args.routing, top, pi);

  // From the right, as the last slab is still staged.
  const Matrix<T> y{static_cast<T*>(args.y), x.rows, x.columns};
  for (int left = round_up(s.channels, Strip::kColumns); (left -= Strip::kColumns) >= 0;) {
    const Strip strip = load_strip(x_from(left), plan.before + warp_row(), 0);
    store_strip(y, top, left, modulate(strip, pi, plan, left));
  }
}

void run_forward(const Forward& call, const Plan& plan, cudaStream_t stream) {
  run_pack(call.params, plan, stream);
  const ForwardArgs args{plan, call.params.tau, call.x.data, call.y, call.routing, call.preact};
  with_element_type(call.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Grid grid{plan.tiles(), kThreads, ForwardTiles<T>::bytes(plan.halo_rows())};
    launch("forward_kernel", forward_kernel<T>, grid, stream, args);
  });
}

}  // namespace dpr::cuda
