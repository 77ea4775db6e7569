// The two halves of dx = sum_i mirrored_dwconv_i(dh @ proj_weight_i), one tile and one panel at a time.
// Tiles run over the flattened token axis, and masks keep sequences apart and padding out.
#pragma once

#include "dpr/cuda/backward_routing.cuh"

namespace dpr::cuda {

constexpr int kMaskBytes = kTileRows * sizeof(uint32_t);

// Bit j of masks[r] says that token (first + r) - before + j is in the same sequence as token first + r,
// and that neither is padding.
DPR_DEVICE void write_masks(uint32_t* masks, const Plan& plan, const uint8_t* mask, int64_t first,
                            int before) {
  if (threadIdx.x >= kTileRows) return;
  const int64_t token = first + threadIdx.x, position = token % plan.shape.length;
  const int low = int(max_of<int64_t>(before - position, 0));
  const int high = int(min_of<int64_t>(before + plan.shape.length - position, plan.span));
  uint32_t live = (1u << high) - (1u << low);
  if (mask) {
    const bool real = token < plan.shape.tokens() && mask[token];
    live = without_padding(real ? live : 0, mask, token - before, plan.span);
  }
  masks[threadIdx.x] = live;
}

// One thread's share of a tile x panel. Each warp's patches cover its own 16 rows. 8 rows reuse each input
// for up to 7 taps, and 4 channels share each test of a mask.
struct Patch {
  static constexpr int kRows = 8, kColumns = 4;
  static DPR_DEVICE int top() { return threadIdx.x / (kPanel / kColumns) * kRows; }
  static DPR_DEVICE int left() { return threadIdx.x % (kPanel / kColumns) * kColumns; }

  float value[kRows][kColumns];

  template <class T>
  DPR_DEVICE void store(Tile<T, kPanel> tile) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) write(tile.at(top() + r, left()), value[r]);
  }
};

// Adds kTaps taps, of which only `count` exist. The first reads the row `offset` below its output's.
template <int kTaps, class T, int kWidth>
DPR_DEVICE void slide(Patch& out, Tile<T, kWidth> in, const uint32_t* masks, const float* taps, int offset,
                      int count) {
  float weight[kTaps][Patch::kColumns], window[Patch::kRows + kTaps - 1][Patch::kColumns];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) read(weight[tap], taps + tap * kGroup);
#pragma unroll
  for (int r = 0; r < kTaps - 1; ++r) read(window[r], in.at(Patch::top() + offset + r, Patch::left()));
  const auto row_masks = Run<uint32_t, Patch::kRows>::at(masks + Patch::top());
#pragma unroll
  for (int r = 0; r < Patch::kRows; ++r) {
    read(window[r + kTaps - 1], in.at(Patch::top() + offset + r + kTaps - 1, Patch::left()));
    // From bit 1, as the compiler turns bits 1 to 7 into predicates with one instruction.
    const uint32_t live = row_masks.word[r] * 2 >> offset & ((2u << count) - 1);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      // Skipped, not multiplied by zero: the next sequence may hold NaN.
      multiply_add_if(live & 2u << tap, out.value[r], weight[tap], window[r + tap]);
    }
  }
}

// Adds one branch's convolution of the first 64 columns of `in`, which has kTileRows + kTapRows rows.
template <class T, int kWidth>
DPR_DEVICE void convolve(Patch& out, Tile<T, kWidth> in, const uint32_t* masks, const Plan& plan,
                         int channel_panel, int branch) {
  const int width = plan.shape.width[branch], channel = channel_panel * kPanel + Patch::left();
  const float* taps = plan.at<float>(plan.taps) + plan.tap_index(branch, channel);
  // Two unrolled lengths serve every width, and waste nothing on the usual 3 and 7.
  int tap = 0;
#pragma unroll 1
  for (; width - tap > 3; tap += 7) {
    slide<7>(out, in, masks, taps + tap * kGroup, plan.start[branch] + tap, width - tap);
  }
  if (tap < width) slide<3>(out, in, masks, taps + tap * kGroup, plan.start[branch] + tap, width - tap);
}

// out += this warp's rows of `in` @ one panel of the projection.
template <class Operand, class T>
DPR_DEVICE void project(Slice (&out)[kSlicesInPanel], Tile<T, kPanel> in, const Plan& plan, int context_panel,
                        int channel_panel, int branch) {
  constexpr int kDepth = 32 / sizeof(T), kSteps = kPanel / kDepth, kPairs = kPanel / 16;
  const int index = (context_panel * plan.channel_panels + channel_panel) * plan.shape.branches + branch;
  const uint4* panel = plan.at<uint4>(plan.panels) + index * kSteps * kPairs * 32 + lane();
  // A float step is long enough to hide the next one's loads.
#pragma unroll(sizeof(T) == 2 ? kSteps : 2)
  for (int step = 0; step < kSteps; ++step) {
    FragA a;
    load_matrices(a.word, in.at(warp_row() + lane() % 16, step * kDepth + lane() / 16 * (kDepth / 2)));
    a = rounded(Operand{}, a);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const uint4 b = __ldg(panel + (step * kPairs + pair) * 32);
      mma(Operand{}, out[pair / 2].frag[pair % 2 * 2], a, {{b.x, b.y}});
      mma(Operand{}, out[pair / 2].frag[pair % 2 * 2 + 1], a, {{b.z, b.w}});
    }
  }
}

}  // namespace dpr::cuda
