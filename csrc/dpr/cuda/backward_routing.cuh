// Backward from y to the pre-activation h, token by token. With c = normalize(gelu(h)) and u = dy * x:
//
//   q      = u @ basis.T                    dgamma = sum(pi * q)         dbasis = gamma * pi.T @ u
//   dlogit = softmax'(gamma * q + dpi)      dtau   = sum(dlogit * cos)   dunit_centroids = tau * dlogit.T @ c
//   dh     = gelu'(h) * normalize'(tau * dlogit @ unit_centroids)
//
// A warp takes 16 tokens at a time, straight from global memory into fragments: the order of a product's
// depth is free, so 16-byte loads serve as they are. It adds to sums of its own, and so waits for no other
// warp until the block adds theirs up at the end. backward_finish.cuh adds up the blocks'.
#pragma once

#include "dpr/cuda/routing.cuh"

namespace dpr::cuda {

struct BackwardArgs {
  Plan plan;
  Backward call;
};

DPR_DEVICE int warp_row() { return warp() * kWarpRows; }

template <class T>
DPR_DEVICE Matrix<T> dh_matrix(const Plan& plan) {
  return {plan.at<T>(plan.dh), plan.shape.tokens(), plan.padded_context()};
}

// Each warp's sum of values.T @ weights over its tokens, for the channels and then the context features.
// It is [warp][slice][fragment of patterns][half of the slice][lane], so no two threads add to one element.
template <class Operand>
struct TokenSums {
  struct alignas(16) Element : FragC {};
  struct Weights {
    Pair<Operand> transposed[PerPattern::kFrags][2];
  };

  const Plan& plan;
  Element* elements;

  DPR_DEVICE explicit TokenSums(const Plan& plan) : plan(plan) {
    char* spilled = plan.at<char>(plan.warp_sums) + int64_t{blockIdx.x} * plan.warp_sums_bytes();
    elements = reinterpret_cast<Element*>(plan.warp_sums ? spilled : shared_memory());
    DPR_ROLLED
    for (int i = lane(); i < in_warp(); i += 32) elements[warp() * in_warp() + i] = {};
  }

  DPR_DEVICE int in_warp() const { return plan.routing_scalars_at() / 4; }

  DPR_DEVICE Weights weights(const PerPattern& values) const {
    Weights out{};
    for_pattern_frags(plan.pattern_frags, [&](int f) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        out.transposed[f][half] = Pair<Operand>::of(values.frag[f], half).transposed();
      }
    });
    return out;
  }

  DPR_DEVICE void add(const SliceOperand<Operand>& values, const Weights& weights, unsigned left) const {
    Pair<Operand> columns[4][2];
#pragma unroll
    for (int n = 0; n < 8; ++n) columns[n / 2][n % 2] = values.pair[n % 2][n / 2].transposed();
    const unsigned first = left / Slice::kColumns * plan.pattern_frags * 64;
    Element* sums = elements + (warp() * in_warp() + first + lane());
    for_pattern_frags(plan.pattern_frags, [&](int f) {
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        Element sum = sums[(2 * f + j / 2) * 32];
        FragC step{};  // added on the CUDA cores, which do not truncate
        mma(step, columns[j], columns[j + 1], weights.transposed[f]);
        sum += step;
        sums[(2 * f + j / 2) * 32] = sum;
      }
    });
  }

  // The whole block writes its total, as [column][pattern].
  DPR_DEVICE void write_total(float* out) const {
    __syncthreads();  // every warp's sums are whole
    DPR_ROLLED
    for (int at = threadIdx.x; at < in_warp(); at += kThreads) {
      const int block = at / 64, frag = block / plan.pattern_frags * 4 + at / 32 % 2 * 2;
      float* to = out + PerPattern::pattern(block % plan.pattern_frags * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float total = 0.0f;
#pragma unroll
        for (int w = 0; w < kWarps; ++w) total += elements[w * in_warp() + at].value[i];
        to[Slice::column_of(frag + i / 2, quad()) * plan.padded_patterns() + i % 2] = total;
      }
    }
  }
};

template <class T, class Operand>
__global__ void __launch_bounds__(kThreads, blocks_in_sm(sizeof(Stored<Operand>)))
    routing_kernel(const __grid_constant__ BackwardArgs args) {
  const Plan& plan = args.plan;
  const Backward& call = args.call;
  const Shape& s = plan.shape;
  const Matrix<const T> x{static_cast<const T*>(call.x.data), s.tokens(), s.channels};
  const Matrix<const T> dy{static_cast<const T*>(call.dy.data), s.tokens(), s.channels};
  const Matrix<const float> preact{call.preact, s.tokens(), s.context};
  const auto dh = dh_matrix<Stored<Operand>>(plan);
  const float tau = element(call.params.tau, 0), gamma = element(call.params.gamma, 0);
  const bool want_basis = call.grads.basis.data, want_centroids = call.grads.centroids.data;

  const TokenSums<Operand> sums(plan);
  float dtau = 0.0f, dgamma = 0.0f;

  const int64_t stride = int64_t{gridDim.x} * kTileRows;
  for (int64_t top = blockIdx.x * kTileRows + uniform_warp() * kWarpRows; top < s.tokens(); top += stride) {
    const Rows rows = Rows::consecutive(top, s.tokens());
    // A padded token's inputs are read as zeros, so it adds to no sum, and its dh is zero.
    const Rows real = without_padding(rows, call.mask);

    Router<Operand> router;
    const RowView h(preact, real);
    DPR_ROLLED
    for (int left = 0; left < s.context; left += Slice::kColumns) router.add(load_slice(h, left), plan, left);
    PerPattern pi = router.route(plan, tau);
    if (plan.routing) store_patterns(plan, plan.at<float>(plan.routing), rows, pi);

    PerPattern q{};
    const auto pi_weights = sums.weights(pi);
    const RowView x_rows(x, real), dy_rows(dy, real);
    constexpr int kAtOnce = 4 / sizeof(T);  // whole cache lines, and 4 KB a warp under way
    DPR_ROLLED
    for (int first = 0; first < s.channels; first += kAtOnce * Slice::kColumns) {
      PackedSlice<T> xs[kAtOnce], dys[kAtOnce];
      load_slices(xs, x_rows, first);
      load_slices(dys, dy_rows, first);
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        Slice product;
        for_slice([&](int half, int i) { product.at(half, i) = xs[n].row[half][i] * dys[n].row[half][i]; });
        const SliceOperand<Operand> u(product);
        onto_patterns(q, u, {plan, plan.onto_basis}, first + n * Slice::kColumns);
        if (want_basis) sums.add(u, pi_weights, first + n * Slice::kColumns);
      }
    }

    PerPattern dcos{};  // holds dpi at first
    if (call.drouting) dcos = load_patterns(plan, call.drouting, real);
    float mean[2] = {}, mean_cosine[2] = {}, radial[2] = {};
    for_patterns(plan.pattern_frags, [&](int half, int i) {
      dgamma += pi.at(half, i) * q.at(half, i);
      dcos.at(half, i) += gamma * q.at(half, i);
      mean[half] += pi.at(half, i) * dcos.at(half, i);
      mean_cosine[half] += pi.at(half, i) * router.cosine.at(half, i);
    });
    for (float& m : mean) m = quad_sum(m);
    for (float& m : mean_cosine) m = quad_sum(m);
    for_patterns(plan.pattern_frags, [&](int half, int i) {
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
      if (router.square[half] < router.kLeastSquare) radial[half] = 0.0f;  // normalize divides by a constant
    }

    const auto dcos_weights = sums.weights(dcos);
    DPR_ROLLED
    for (int left = 0; left < plan.padded_context(); left += Slice::kColumns) {
      Slice c = load_slice(h, left);
      Slice gradient = from_patterns<Operand>(dcos, {plan, plan.from_centroids}, left);
      for_slice([&](int half, int i) {
        const auto [value, slope] = gelu<FastMath>(c.at(half, i));
        const float scale = router.inverse_norm(half), unit = c.at(half, i) = value * scale;
        gradient.at(half, i) = (gradient.at(half, i) - unit * radial[half]) * (scale * slope);
      });
      if (plan.dh) store_slice(RowView(dh, rows), left, gradient);
      if (want_centroids) sums.add(SliceOperand<Operand>(c), dcos_weights, plan.padded_channels() + left);
    }
  }

  float* out = plan.at<float>(plan.routing_sums) + int64_t{blockIdx.x} * plan.routing_sums_size();
  const float2 scalars{sum_across<32>(dtau), sum_across<32>(dgamma)};
  if (lane() == 0) reinterpret_cast<float2*>(out + plan.routing_scalars_at())[warp()] = scalars;
  sums.write_total(out);
}

}  // namespace dpr::cuda
