// y = x * (1 + gamma * pi @ basis), for x [tokens, d]. Each warp takes 8 strips at a time (see strips.cuh).
//
// A warp stages its own rows of x, which serve both the convolutions and the modulation; z, h, the logits and
// pi stay in registers. So once the weights are in shared memory, the warps never wait for each other, and
// some compute while the others load. Rows wider than a slab come from L2 when they are needed again.
#include "cuda/launch.h"
#include "dpr/cuda/strips.cuh"

namespace dpr::cuda {

struct ForwardArgs {
  Plan plan;
  Array tau;
  const void* x;
  const uint8_t* mask;
  void* y;
  float *routing, *preact;
};

// The whole block fills in the row of zeros, and the weights if they fit. Returns where the weights are.
DPR_DEVICE const uint4* prepare_shared_memory(const Plan& plan) {
  uint4* shared = reinterpret_cast<uint4*>(shared_memory());
  if (int(threadIdx.x) < plan.slab_pitch / 16) shared[threadIdx.x] = {};
  const uint4* weights = plan.at<uint4>(plan.panels);
  if (plan.weights_in_shared) {
    shared += plan.weights_at() / 16;
    DPR_ROLLED
    for (int i = threadIdx.x; i < plan.weight_bytes() / 16; i += kForwardThreads) {
      copy_async(shared + i, weights + i);
    }
    wait_for_copies();
    weights = shared;
  }
  __syncthreads();  // both are whole
  return weights;
}

DPR_DEVICE void add_bias(Preact& h, const float* bias) {
#pragma unroll
  for (int n = 0; n < kSlicesInPanel; ++n) {
    float run[8];
    read(run, bias + n * Slice::kColumns + 8 * quad_lane());
    for (auto& slices : h) for_slice([&](int half, int i) { slices[n].at(half, i) += run[i]; });
  }
}

// Calls body(sum, its place in the workspace) for each of a thread's running sums. They wait there while the
// next panel is projected, as the convolutions need the registers.
template <class Operand, class Body>
DPR_DEVICE void for_carried(Router<Operand> (&routers)[kStripHalves], const Plan& plan, Body body) {
  float* kept = plan.at<float>(plan.carried) + blockIdx.x * kForwardThreads * plan.carried_by_thread();
  auto visit = [&](int row, int i, float& sum) {
    body(sum, kept[(i * kStripTokens + row) * kForwardThreads + threadIdx.x]);
  };
#pragma unroll
  for (int m = 0; m < kStripHalves; ++m) {
    visit(2 * m, 0, routers[m].square[0]), visit(2 * m + 1, 0, routers[m].square[1]);
    for_patterns(plan.pattern_frags, [&](int half, int i) {
      visit(2 * m + half, 1 + i, routers[m].cosine.at(half, i));
    });
  }
}

template <class Operand, class T>
DPR_DEVICE void modulate_slab(const Matrix<T>& y, const Strips<T>& strips,
                              const PerPattern (&pi)[kStripHalves], PatternMatrix basis, const Plan& plan,
                              int left) {
  const RowView<T> views[] = {{y, strips.tokens(0)}, {y, strips.tokens(1)}};
  const T* rows[kStripTokens];
#pragma unroll
  for (int r = 0; r < kStripTokens; ++r) rows[r] = strips.token_at(r, 8 * quad_lane());
  DPR_ROLLED
  for (int column = 0; column < min_of(plan.slab, y.columns - left); column += Slice::kColumns) {
    Slice out[kStripHalves];
#pragma unroll
    for (int m = 0; m < kStripHalves; ++m) {
      const Slice slice = load_slice(rows[2 * m] + column, rows[2 * m + 1] + column);
      const bool real[] = {strips.is_real(2 * m), strips.is_real(2 * m + 1)};
      out[m] = modulate<Operand>(slice, real, pi[m], basis, left + column);
    }
#pragma unroll
    for (int m = 0; m < kStripHalves; ++m) store_slice(views[m], left + column, out[m]);
  }
}

template <class T, class Operand>
__global__ void __launch_bounds__(kForwardThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  const Plan& plan = args.plan;
  const Shape& s = plan.shape;
  const Matrix<const T> x{static_cast<const T*>(args.x), s.sequences * (s.history + s.length), s.channels};
  const Matrix<T> y{static_cast<T*>(args.y), s.tokens(), x.columns};
  const Matrix<float> preact{args.preact, y.rows, s.context};
  const uint4* weights = prepare_shared_memory(plan);
  const float tau = element(args.tau, 0);

  // A small call reaches every SM before any SM gets a second warp.
  auto first_strip = [](int turn) { return (int64_t{turn} * gridDim.x + blockIdx.x) * kStripsInWarp; };
  int turn = uniform_warp();
  if (turn >= plan.forward_warps) return;
  for (; first_strip(turn) < plan.strips; turn += plan.forward_warps) {
    const Strips<T> strips(plan, x, args.mask, first_strip(turn));
    Router<Operand> routers[kStripHalves];
    DPR_ROLLED
    for (int panel = 0;; ++panel) {
      Preact h = {};
      DPR_ROLLED
      for (int left = 0; left < s.channels; left += plan.slab) {
        if (panel == 0 || s.channels > plan.slab) strips.stage(left);
        add_slab<Operand>(h, strips, plan, panel, left, weights);
      }
      add_bias(h, plan.at<float>(plan.bias) + panel * kPanel);
      if (args.preact) {
#pragma unroll
        for (int m = 0; m < kStripHalves; ++m) {
          store_slices(RowView(preact, strips.tokens(m)), panel * kPanel, h[m]);
        }
      }
      for (auto& router : routers) router = {};
      if (panel > 0) for_carried(routers, plan, [](float& sum, float kept) { sum = kept; });
#pragma unroll
      for (int i = 0; i < kStripHalves * kSlicesInPanel; ++i) {
        const int m = i % kStripHalves, n = i / kStripHalves;
        routers[m].add(h[m][n], plan, panel * kPanel + n * Slice::kColumns);
      }
      if (panel == plan.context_panels - 1) break;
      for_carried(routers, plan, [](float sum, float& kept) { kept = sum; });
    }

    PerPattern pi[kStripHalves];
#pragma unroll
    for (int m = 0; m < kStripHalves; ++m) pi[m] = routers[m].route(plan, tau);
    if (args.routing) {
#pragma unroll
      for (int m = 0; m < kStripHalves; ++m) {
        for_patterns(plan.pattern_frags, [&](int half, int i) {
          if (!strips.is_real(2 * m + half)) pi[m].at(half, i) = 0.0f;
        });
        store_patterns(plan, args.routing, strips.tokens(m), pi[m]);
      }
    }

    const PatternMatrix basis(plan, plan.from_basis);
    DPR_ROLLED
    for (int left = (s.channels - 1) & -plan.slab; left >= 0; left -= plan.slab) {
      if (left + plan.slab < s.channels) strips.stage(left);  // the last is still staged
      // Compiled twice, so that the usual call's loop is left with no branches.
      if (basis.frags == 1 && y.in_vectors()) {
        modulate_slab<Operand>(y, strips, pi, basis, plan, left);
      } else {
        modulate_slab<Operand>(y, strips, pi, basis, plan, left);
      }
    }
  }
}

void run_forward(const Forward& call, const Plan& plan, cudaStream_t stream) {
  run_pack(call.params, plan, stream);
  const ForwardArgs args{plan, call.params.tau, call.x.data, call.mask, call.y, call.routing, call.preact};
  const Grid grid{plan.forward_blocks, kForwardThreads, plan.forward_bytes(), plan.gpu.shared_limit};
  with_types<true>(plan, [&](auto zero, auto operand) {
    launch("forward_kernel", forward_kernel<decltype(zero), decltype(operand)>, grid, stream, args);
  });
}

}  // namespace dpr::cuda
