// The gradients of the projection and of every convolution all follow from one correlation,
//
//   G[lag, channel, feature] = sum over tokens of x[token + lag, channel] * dh[token, feature],
//
// and from the plain sum of dh (see backward_finish.cuh). So z is never recomputed, and the tensor cores do
// all the work: a lag is a row offset into the staged tile of x, and a masked token reads a row of zeros.
//
// A block keeps 7 lags x 32 channels x 64 features in registers, over its share of the tiles.
#pragma once

#include "dpr/cuda/context.cuh"

namespace dpr::cuda {

template <class T, class Operand>
struct WeightGradient {
  using Dh = Tile<Stored<Operand>, kPanel>;
  using X = Tile<T, kLagChannels>;
  static constexpr int kXRows = kTileRows + kLagsInBlock - 1;
  static constexpr int kXAt = kMaskBytes + Dh::bytes(kTileRows), kStageBytes = kXAt + X::bytes(kXRows);
  static constexpr int kZerosAt = 2 * kStageBytes;  // one stage loads while the other is multiplied
  static constexpr int kBytes = kZerosAt + 16;
  static constexpr int kFrags = kPanel / 16;
  static_assert(kFrags == kWarps);
  static constexpr int kDepth = 32 / sizeof(Stored<Operand>);  // tokens in one product

  struct Stage {
    uint32_t* masks;
    Dh dh;
    X x;

    DPR_DEVICE explicit Stage(char* memory)
        : masks(reinterpret_cast<uint32_t*>(memory)), dh(memory + kMaskBytes), x(memory + kXAt) {}

    // dh.T, for 16 features and the kDepth tokens from `row`.
    DPR_DEVICE FragA features(int row, int feature) const {
      if constexpr (kDepth == 16) {
        FragA a;
        load_matrices_transposed(a.word, dh.at(row + lane() / 16 * 8 + lane() % 8, feature + (lane() & 8)));
        return a;
      } else {
        const float* p = dh.at(row + 2 * quad_lane(), feature + quad());
        return rounded(Operand{}, float_a(p[0], p[8], p[Dh::kPitch], p[Dh::kPitch + 8]));
      }
    }

    // x for the same tokens, this warp's 8 channels and each lag.
    template <int kLags>
    DPR_DEVICE void lagged(FragB (&b)[kLags], int row, int first_lag) const {
      if constexpr (std::is_same_v<T, Operand>) {
        row += lane() % 16;
        const uint32_t live = masks[row] >> first_lag;
        const T* zeros = reinterpret_cast<const T*>(shared_memory() + kZerosAt);
#pragma unroll
        for (int lag = 0; lag < kLags; ++lag) {
          load_matrices_transposed(b[lag].word, live >> lag & 1 ? x.at(row + lag, 8 * warp()) : zeros);
        }
      } else {
        row += 2 * quad_lane();
#pragma unroll
        for (int part = 0; part < kDepth / 8; ++part, row += 8) {
          const uint32_t even = masks[row] >> first_lag, odd = masks[row + 1] >> first_lag;
          float column[kLags + 1];
#pragma unroll
          for (int r = 0; r <= kLags; ++r) column[r] = float(*x.at(row + r, 8 * warp() + quad()));
#pragma unroll
          for (int lag = 0; lag < kLags; ++lag) {
            const float first = even >> lag & 1 ? column[lag] : 0.0f;
            const auto pair = Pair<Operand>::of(first, odd >> lag & 1 ? column[lag + 1] : 0.0f);
#pragma unroll
            for (int i = 0; i < pair.kWords; ++i) b[lag].word[part + i] = pair.word[i];
          }
        }
      }
    }
  };

  struct Sums {
    FragC lagged[kLagsInBlock][kFrags];
    FragC dh;  // this warp's 16 features, as a product with ones

    template <int kLags>
    DPR_DEVICE void add(const Stage& stage, int first_lag) {
      const uint32_t one = Pair<Operand>::as_given(1.0f, 1.0f).word[0];
#pragma unroll 1
      for (int row = 0; row < kTileRows; row += kDepth) {
        FragB b[kLags];
        stage.lagged(b, row, first_lag);
        mma(Operand{}, dh, stage.features(row, 16 * warp()), {{one, one}});
#pragma unroll
        for (int f = 0; f < kFrags; ++f) {
          const FragA a = stage.features(row, 16 * f);
#pragma unroll
          for (int lag = 0; lag < kLags; ++lag) mma(Operand{}, lagged[lag][f], a, b[lag]);
        }
      }
    }
  };

  static DPR_INLINE int blocks(const Plan& plan) { return plan.lag_ranges * plan.lag_blocks_in_range(); }

  static DPR_DEVICE void run(const Plan& plan, const Backward& call, int block) {
    const Shape& s = plan.shape;
    const int range = block / plan.lag_blocks_in_range(), part = block % plan.lag_blocks_in_range();
    const int first_lag = part % plan.lag_groups() * kLagsInBlock;
    const int first_feature = part / plan.lag_groups() % plan.context_panels * kPanel;
    const int first_channel = part / plan.lag_groups() / plan.context_panels * kLagChannels;
    const int lags = min_of(plan.lags - first_lag, int{kLagsInBlock});
    const int before = plan.span - 1 - plan.before;  // lags count as the forward pass's taps do

    auto stage_of = [](int parity) { return Stage(shared_memory() + parity * kStageBytes); };
    auto start_loading = [&](const Stage& to, int64_t tile) {
      const auto dh = dh_matrix<const Stored<Operand>>(plan);
      const Matrix<const T> x{static_cast<const T*>(call.x.data), s.tokens(), s.channels};
      const int64_t first = tile * kTileRows;
      stage<kThreads>(to.dh, dh, first, first_feature, kTileRows);
      if (lags > 0) stage<kThreads>(to.x, x, first - before + first_lag, first_channel, kXRows);
      write_masks(to.masks, plan, call.mask, first, before);
    };
    if (threadIdx.x == 0) *reinterpret_cast<uint4*>(shared_memory() + kZerosAt) = {};
    start_loading(stage_of(0), range);

    Sums sums{};
    int parity = 0;
    for (int64_t tile = range; tile < plan.tiles(); tile += plan.lag_ranges, parity ^= 1) {
      wait_for_copies();
      __syncthreads();  // this stage is whole, and every warp is done with the other
      if (tile + plan.lag_ranges < plan.tiles()) start_loading(stage_of(parity ^ 1), tile + plan.lag_ranges);
      // A branch around each lag would keep the products from overlapping. Spare ones are never stored.
      if (lags > 3) {
        sums.template add<kLagsInBlock>(stage_of(parity), first_lag);
      } else {
        sums.template add<3>(stage_of(parity), first_lag);
      }
    }

    float* out = plan.at<float>(plan.lag_sums) + int64_t{range} * plan.lag_sums_size();
    out += first_feature + quad();
    if (first_lag == 0 && first_channel == 0 && quad_lane() == 0) {
      float* to = out + plan.dh_sum_at() + 16 * warp();
      to[0] = sums.dh.value[0], to[8] = sums.dh.value[2];
    }
#pragma unroll
    for (int n = 0; n < 2 * kLagsInBlock; ++n) {
      const int lag = n / 2, channel = first_channel + 8 * warp() + 2 * quad_lane() + n % 2;
      if (lag >= lags || channel >= s.channels) continue;
      float* to = out + (channel * plan.lags + first_lag + lag) * plan.padded_context();
#pragma unroll
      for (int i = 0; i < 2 * kFrags; ++i) to[8 * i] = sums.lagged[lag][i / 2].value[i % 2 * 2 + n % 2];
    }
  }
};

}  // namespace dpr::cuda
