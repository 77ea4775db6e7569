// h = concat_i dwconv_i(x) @ proj_weight.T, for one warp's strips.
//
// A strip is 4 consecutive tokens of one sequence. Each quad has one, so a thread holds a few channels of its
// strip at every position. A tap is then another register, and the convolutions' results are already the
// projection's left operand. A mask belongs to an input row, not to a tap: a padded row, or one outside the
// sequence, is read from a row of zeros. Rows of history are in no strip, and only the windows reach them.
#pragma once

#include "dpr/cuda/routing.cuh"

namespace dpr::cuda {

constexpr int kStripHalves = kStripTokens / 2;  // the m-th product has positions 2m and 2m + 1 of each strip

using Preact = Slice[kStripHalves][kSlicesInPanel];  // a panel of h

// The size of a branch's weights for a group of channels and a panel, in 16 bytes.
template <class Operand>
constexpr int kGroupVectors = kGroup * kPanel / kInVector<Stored<Operand>>;

// A warp's 8 strips, and the rows of x that their convolutions see, staged a slab of channels at a time.
// A strip's window is those rows: it opens plan.before rows ahead of the strip's first token.
template <class T>
class Strips {
 public:
  DPR_DEVICE Strips(const Plan& plan, const Matrix<const T>& x, const uint8_t* mask, int64_t first)
      : plan_(plan), x_(x) {
    const uint64_t strip = min_of(first + quad(), plan.strips - 1), each = plan.strips_in_sequence;
    const int64_t sequence = strip / each, position = (strip - sequence * each) * kStripTokens;
    token_ = sequence * plan.strip_length + position;
    const int64_t row = token_ + (sequence + 1) * plan.shape.history;  // of x
    const int window = kStripTokens + plan.span - 1;
    const int earlier = int(min_of<int64_t>(plan.shape.history + position, plan.before));
    const int onward = int(min_of<int64_t>(plan.strip_length - position, window - plan.before));
    tokens_ = first + quad() < plan.strips ? onward : 0;
    inside_ = (1u << (plan.before + onward)) - (1u << (plan.before - earlier));
    if (mask) inside_ = without_padding(inside_, mask, row - plan.before, window);

    // The strips follow each other in memory, so the low words of the rows' numbers tell them apart.
    const uint32_t low = uint32_t(row), top = from_lane(low - earlier, 0);
    const int above = low - top;
    top_ = row - above;
    rows_ = from_lane(low + onward, 31) - top;
    window_at_ = plan.slab_at(warp()) + (above - plan.before) * plan.slab_pitch;
  }

  DPR_DEVICE Rows tokens(int m) const {
    const int64_t upper = pinned(token_) + 2 * m;
    return {{upper, upper + 1}, {2 * m < tokens_, 2 * m + 1 < tokens_}};
  }

  // Whether the strip's token at this position is there, and is not padding.
  DPR_DEVICE bool is_real(int position) const { return inside_ >> plan_.before >> position & 1; }

  // A column of the staged slab, in the window's row `r`, as the convolutions see it.
  DPR_DEVICE const T* at(int r, int column) const { return staged(inside_ >> r & 1, r, column); }

  // The same for one of the strip's own tokens, even if it is padding.
  DPR_DEVICE const T* token_at(int position, int column) const {
    return staged(position < tokens_, plan_.before + position, column);
  }

  DPR_DEVICE void stage(int left) const {
    // A row takes up to 32 lanes. Channels past the last are zeros.
    const int lanes = plan_.slab / kInVector<T>, shift = __popc(lanes - 1);
    const int step = 32 >> shift, first = lane() >> shift;
    const int column = (lane() & (lanes - 1)) * kInVector<T>, present = x_.columns - (left + column);
    char* to = shared_memory() + plan_.slab_at(warp()) + first * plan_.slab_pitch + column * sizeof(T);
    const T* from = x_.at(pinned(top_) + first, left + column);
    auto for_rows = [&](int at_once, auto copy) {
      const int to_step = step * plan_.slab_pitch, from_step = step * x_.columns;
      DPR_ROLLED
      for (int rest = rows_ - first; rest > 0; rest -= at_once * step) {
#pragma unroll
        for (int i = 0; i < at_once; ++i, to += to_step, from += from_step) {
          if (i * step < rest) copy(reinterpret_cast<T*>(to));
        }
      }
    };
    __syncwarp();  // every lane is done with the last slab
    if (x_.in_vectors() && present > 0) {
      for_rows(8, [&](T* to) { copy_async(to, from); });
    } else {
      for_rows(1, [&](T* to) { copy_elements(to, from, present); });
    }
    wait_for_copies();
    __syncwarp();  // this one is whole
  }

 private:
  DPR_DEVICE const T* staged(bool wanted, int r, int column) const {
    const int row = wanted ? window_at_ + r * plan_.slab_pitch : 0;
    return reinterpret_cast<T*>(shared_memory() + row) + column;
  }

  const Plan& plan_;
  const Matrix<const T>& x_;
  int64_t token_;    // the strip's first
  int tokens_;       // that exist from there on; past 4 it does not matter
  uint32_t inside_;  // bit r says that the window's row r is in the sequence, and is not padding
  int window_at_;    // in shared memory, in bytes
  int rows_;         // that the warp stages
  int64_t top_;      // the first of them
};

// h += z @ 16 rows of the projection. z is [position][channel]; pack.cu has the weights' order.
template <class Operand>
DPR_DEVICE void project(Preact& h, const float (&z)[kStripTokens][4], const uint4* weights) {
  using P = Pair<Operand>;
  P a[kStripTokens][2];
#pragma unroll
  for (int r = 0; r < kStripTokens; ++r) a[r][0] = P::of(z[r][0], z[r][1]), a[r][1] = P::of(z[r][2], z[r][3]);
#pragma unroll
  for (int n = 0; n < kPanel / 8; ++n) {
    if (std::is_same_v<Operand, Tf32x3> && n % 2 == 0) hold_back_loads();  // or registers would spill
    uint32_t words[2 * P::kWords];
#pragma unroll
    for (int step = 0; step < P::kWords; ++step) {
      const uint4 four = weights[(4 * step + n / 2) * 32];
      words[2 * step] = n % 2 ? four.z : four.x, words[2 * step + 1] = n % 2 ? four.w : four.y;
    }
    P b[2];
#pragma unroll
    for (int i = 0; i < 2 * P::kWords; ++i) b[i / P::kWords].word[i % P::kWords] = words[i];
#pragma unroll
    for (int m = 0; m < kStripHalves; ++m) mma(h[m][n / 4].frag[n % 4], a[2 * m], a[2 * m + 1], b);
  }
}

// A thread's place in the packed parameters.
struct Weights {
  const float* taps;
  const uint4* projection;
};

// kTaps taps of one branch. The first reads the kFirstRow-th of the rows that are loaded, and the branch is
// the kBranch-th from where the Weights point.
template <int kTaps, int kFirstRow = 0, int kBranch = 0>
struct Piece {
  static constexpr int kWidth = kTaps;

  // Adds the projection of a thread's channels `first` to `first` + 3 of those rows.
  template <class Operand, class Row, int kRows>
  static DPR_DEVICE void add_to(Preact& h, const Row (&rows)[kRows], int first, Weights weights) {
    float z[kStripTokens][4];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      float weight[4];
      read(weight, weights.taps + (kBranch * kTapRows + tap) * kGroup + first);
#pragma unroll
      for (int n = 0; n < 4 * kStripTokens; ++n) {
        float& sum = z[n / 4][n % 4];
        const float value = rows[kFirstRow + n / 4 + tap][first + n % 4];
        sum = tap ? sum + weight[n % 4] * value : weight[n % 4] * value;
      }
    }
    project<Operand>(h, z, weights.projection + kBranch * kGroupVectors<Operand>);
  }
};

// Adds pieces that share the window's rows from `first_row` on, over the staged slab's first `channels`.
template <class Operand, int kWidest, class... Pieces, class T>
DPR_DEVICE void add_pieces(Preact& h, const Strips<T>& strips, int first_row, int channels, int branches,
                           Weights weights) {
  constexpr int kRun = kInVector<T>, kRows = kStripTokens + kWidest - 1;
  const T* from[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) from[r] = strips.at(first_row + r, kRun * quad_lane());
  DPR_ROLLED
  for (int left = 0; left < channels; left += 4 * kRun, weights.taps += 4 * kRun * kTapRows * branches) {
    Run<T, kRun> rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = Run<T, kRun>::at(from[r] + left);
#pragma unroll
    for (int first = 0; first < kRun; first += 4, weights.projection += kGroupVectors<Operand> * branches) {
      if (first > 0) hold_back_loads();  // or registers would spill
      (Pieces::template add_to<Operand>(h, rows, first, weights), ...);
    }
  }
}

// Adds the staged slab, which starts at channel `left`, to a panel of h.
template <class Operand, class T>
DPR_DEVICE void add_slab(Preact& h, const Strips<T>& strips, const Plan& plan, int panel, int left,
                         const uint4* projection) {
  const Shape& s = plan.shape;
  const int channels = min_of(plan.slab, s.channels - left);
  auto weights = [&](int branch, int tap) -> Weights {
    const unsigned group = unsigned(panel * plan.padded_channels() + left) / kGroup;
    const unsigned first_tap = plan.tap_index(branch, left + kInVector<T> * quad_lane()) + tap * kGroup;
    return {plan.at<float>(plan.taps) + first_tap,
            projection + ((group * s.branches + branch) * kGroupVectors<Operand> + lane())};
  };
  // Unpacking half types is a fifth of the work, so the default kernels do it once for both.
  if constexpr (sizeof(T) == 2) {
    if (s.branches == 2 && s.width[0] == 3 && s.width[1] == 7) {
      auto add = [&](auto narrow) {
        add_pieces<Operand, 7, decltype(narrow), Piece<7, 0, 1>>(h, strips, 0, channels, 2, weights(0, 0));
      };
      return s.causal ? add(Piece<3, 4>{}) : add(Piece<3, 2>{});
    }
  }
  // The projection is linear, so any width goes through it in pieces of the three usual ones. Padding with
  // zero taps would be quicker, but would spread a NaN further than the convolution does.
  DPR_ROLLED
  for (int branch = 0, tap = 0; branch < s.branches;) {
    auto add = [&](auto piece) {
      const int first_row = plan.start[branch] + tap;
      using P = decltype(piece);
      add_pieces<Operand, P::kWidth, P>(h, strips, first_row, channels, s.branches, weights(branch, tap));
      tap += P::kWidth;
    };
    const int rest = s.width[branch] - tap;
    rest >= 7 ? add(Piece<7>{}) : rest >= 3 ? add(Piece<3>{}) : add(Piece<1>{});
    if (tap == s.width[branch]) ++branch, tap = 0;
  }
}

}  // namespace dpr::cuda
