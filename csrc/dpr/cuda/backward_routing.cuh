// Backward from y to the pre-activation h, token by token. With c = normalize(gelu(h)) and u = dy * x:
//
//   q      = u @ basis.T                    dgamma = sum(pi * q)         dbasis = gamma * pi.T @ u
//   dlogit = softmax'(gamma * q + dpi)      dtau   = sum(dlogit * cos)   dunit_centroids = tau * dlogit.T @ c
//   dh     = gelu'(h) * normalize'(tau * dlogit @ unit_centroids)
//
// A block walks its tiles in a fixed order and adds to sums of its own, which backward_finish.cuh adds up.
#pragma once

#include "dpr/cuda/context.cuh"
#include "dpr/cuda/routing.cuh"

namespace dpr::cuda {

// How dh is stored and multiplied; see Plan::operand.
template <class T>
using Gradient = std::conditional_t<std::is_same_v<T, Half>, float, T>;

struct BackwardArgs {
  Plan plan;
  Backward call;
};

// Sums values.T @ weights over a tile's tokens. Those lie across the warps, so both pass through shared
// memory, and each warp then takes 16 columns of the values.
struct TokenSum {
  using Values = Tile<float, kPanel>;
  using Weights = Tile<float, kMaxPatterns>;
  static constexpr int kBytes = Values::bytes(kTileRows) + Weights::bytes(kTileRows);

  Values values{shared_memory()};
  Weights weights{shared_memory() + Values::bytes(kTileRows)};

  DPR_DEVICE void set_weights(PerPattern mine, const Plan& plan) const {
    for_patterns(plan, [&](int half, int i) {
      *weights.at(warp_row() + quad() + 8 * half, PerPattern::pattern(i)) = mine.at(half, i);
    });
  }

  // `sums` is [64][padded K]. A thread always gets the same elements of it, so they need no barrier.
  DPR_DEVICE void add_to(float* sums, bool overwrite, const Plan& plan) const {
    const int column = warp_row() + quad();
    for (int k = 0; k < plan.padded_patterns(); k += 8) {
      float2* upper = reinterpret_cast<float2*>(sums + column * plan.padded_patterns() + k) + quad_lane();
      float2* lower = upper + 4 * plan.padded_patterns();
      const float2 old_upper = overwrite ? float2{} : *upper, old_lower = overwrite ? float2{} : *lower;
      FragC c{};
#pragma unroll
      for (int step = 0; step < kTileRows; step += 8) {
        const int row = step + 2 * quad_lane();
        const FragA a = float_a(*values.at(row, column), *values.at(row, column + 8),
                                *values.at(row + 1, column), *values.at(row + 1, column + 8));
        mma(Tf32x3{}, c, a, float_b(*weights.at(row, k + quad()), *weights.at(row + 1, k + quad())));
      }
      *upper = {old_upper.x + c.value[0], old_upper.y + c.value[1]};
      *lower = {old_lower.x + c.value[2], old_lower.y + c.value[3]};
    }
  }
};

template <class T>
constexpr int kRoutingBytes = TokenSum::kBytes + 2 * Tile<T, kPanel>::bytes(kTileRows);

template <class T>
__global__ void __launch_bounds__(kThreads, 3) routing_kernel(const __grid_constant__ BackwardArgs args) {
  const Plan& plan = args.plan;
  const Backward& call = args.call;
  const Shape& s = plan.shape;
  const Matrix<const T> x{static_cast<const T*>(call.x.data), s.tokens(), s.channels};
  const Matrix<const T> dy{static_cast<const T*>(call.dy.data), s.tokens(), s.channels};
  const Matrix<const float> preact{call.preact, s.tokens(), s.context};
  const Matrix<Gradient<T>> dh{plan.at<Gradient<T>>(plan.dh), s.tokens(), plan.padded_context()};
  const float tau = element(call.params.tau, 0), gamma = element(call.params.gamma, 0);
  const bool want_basis = call.grads.basis.data, want_centroids = call.grads.centroids.data;

  const Tile<T, kPanel> x_tile(shared_memory() + TokenSum::kBytes), dy_tile(x_tile.at(kTileRows, 0));
  auto start_loading = [&](int64_t tile, int left) {
    if (tile >= plan.tiles()) return;
    stage<kThreads>(x_tile, x, tile * kTileRows, left, kTileRows);
    stage<kThreads>(dy_tile, dy, tile * kTileRows, left, kTileRows);
  };
  start_loading(blockIdx.x, 0);

  const TokenSum token_sum;
  float* sums = plan.at<float>(plan.routing_sums) + int64_t{blockIdx.x} * plan.routing_sums_size();
  float dtau = 0.0f, dgamma = 0.0f;

  for (int64_t tile = blockIdx.x; tile < plan.tiles(); tile += gridDim.x) {
    const int64_t top = tile * kTileRows + warp_row();
    const bool overwrite = tile == blockIdx.x;

    Router router;
    for (int left = 0; left < s.context; left += Strip::kColumns) {
      router.add(load_strip(preact, top, left), plan, left);
    }
    PerPattern pi = router.route(plan, tau);
    if (plan.routing) store_patterns(plan, plan.at<float>(plan.routing), top, pi);

    PerPattern q{};
    for (int panel = 0; panel < s.channels; panel += kPanel) {
      wait_for_copies();
      __syncthreads();  // x and dy are whole, and the last sum is done with its tiles
      if (want_basis && panel == 0) token_sum.set_weights(pi, plan);
      Strip u[kStripsInPanel];
#pragma unroll
      for (int n = 0; n < kStripsInPanel; ++n) {
        Strip factor = load_strip(x_tile, warp_row(), n * Strip::kColumns);
        u[n] = load_strip(dy_tile, warp_row(), n * Strip::kColumns);
        for_strip([&](int half, int i) { u[n].at(half, i) *= factor.at(half, i); });
        if (want_basis) store_strip(token_sum.values, warp_row(), n * Strip::kColumns, u[n]);
      }
      __syncthreads();  // the sum's tiles are whole, and the next x and dy can load behind the products
      const bool last = panel + kPanel >= s.channels;
      start_loading(last ? tile + gridDim.x : tile, last ? 0 : panel + kPanel);
#pragma unroll
      for (int n = 0; n < kStripsInPanel; ++n) {
        onto_patterns(q, u[n], plan, plan.onto_basis, panel + n * Strip::kColumns);
      }
      if (want_basis) token_sum.add_to(sums + panel * plan.padded_patterns(), overwrite, plan);
    }

    PerPattern dcos{};  // holds dpi at first
    if (call.drouting) dcos = load_patterns(plan, call.drouting, top);
    float mean[2] = {}, mean_cosine[2] = {}, radial[2] = {};
    for_patterns(plan, [&](int half, int i) {
      dgamma += pi.at(half, i) * q.at(half, i);
      dcos.at(half, i) += gamma * q.at(half, i);
      mean[half] += pi.at(half, i) * dcos.at(half, i);
      mean_cosine[half] += pi.at(half, i) * router.cosine.at(half, i);
    });
    for (float& m : mean) m = quad_sum(m);
    for (float& m : mean_cosine) m = quad_sum(m);
    for_patterns(plan, [&](int half, int i) {
      const float dlogit = pi.at(half, i) * (dcos.at(half, i) - mean[half]);
      // A token's dlogits sum to zero, so centring changes nothing but their rounding errors' weight.
      dtau += dlogit * (router.cosine.at(half, i) - mean_cosine[half]);
      dcos.at(half, i) = tau * dlogit;
      radial[half] += dcos.at(half, i) * router.cosine.at(half, i);
    });
    if (!plan.dh && !want_centroids) continue;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      radial[half] = quad_sum(radial[half]);
      if (router.norm[half] < kNormEps) radial[half] = 0.0f;  // there, normalize divides by a constant
    }

    for (int panel = 0; panel < s.context; panel += kPanel) {
      if (want_centroids) __syncthreads();  // the last sum is done with its tiles
      if (want_centroids && panel == 0) token_sum.set_weights(dcos, plan);
#pragma unroll 1
      for (int left = 0; left < kPanel; left += Strip::kColumns) {
        Strip c = load_strip(preact, top, panel + left);
        Strip gradient = from_patterns(0.0f, dcos, plan, plan.from_centroids, panel + left);
        for_strip([&](int half, int i) {
          const auto [value, slope] = gelu<FastMath>(c.at(half, i));
          const float scale = router.inverse_norm(half), unit = c.at(half, i) = value * scale;
          gradient.at(half, i) = (gradient.at(half, i) - unit * radial[half]) * (scale * slope);
        });
        if (plan.dh) store_strip(dh, top, panel + left, gradient);
        if (want_centroids) store_strip(token_sum.values, warp_row(), left, c);
      }
      if (!want_centroids) continue;
      __syncthreads();  // the sum's tiles are whole
      token_sum.add_to(sums + (plan.padded_channels() + panel) * plan.padded_patterns(), overwrite, plan);
    }
  }

  const float2 scalars{sum_across<32>(dtau), sum_across<32>(dgamma)};
  if (lane() == 0) reinterpret_cast<float2*>(sums + plan.routing_scalars_at())[warp()] = scalars;
}

}  // namespace dpr::cuda
