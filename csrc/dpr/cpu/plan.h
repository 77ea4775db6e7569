// How a call is cut into parts (usually one a thread), tiles of tokens, and blocks and bands of channels.
//
// Usually the projection is packed, and each part takes a range of tokens. With few tokens, packing a large
// projection would cost more than using it. The call is then *sliced*: each part takes all tokens and a range
// of channels, and reads its slice of the projection where it lies.
#pragma once

#include "cpu/bf16_pairs.h"
#include "cpu/parallel.h"
#include "dpr/cpu/sequences.h"

namespace dpr::DPR_ISA {

// Deep enough to pay for a register tile's loads and stores, while a strip of weights stays in L1.
constexpr Index kBlock = kPanel > 16 ? 128 : 256;
constexpr Index kBlockPitch = pitch_for(kBlock);
using BlockRows = RowMajor<std::integral_constant<Index, kBlockPitch>>;
// Enough tokens to pay for streaming the weights, while a tile's buffers stay in L2.
constexpr Index kTileTokens = 96;
// Channels that go from one step of a tile to the next at once, so that they are still in cache.
constexpr Index kForwardBand = 128, kBackwardBand = 2 * kPanel;
// Rows of dW at a time, so that their columns of dh stay in L2.
constexpr Index kGradientRows = 192;
// Below this many multiply-adds a thread, waking it costs more than it saves.
constexpr Index kWorkPerPart = 1 << 17;
// Past this many tokens a part, its fp32 sums would start to lose digits: a thread then takes several parts.
constexpr Index kTokensPerPart = 1 << 16;
// Up to this many projection weights, packing a copy a thread beats fetching one from other cores' caches.
constexpr Index kPrivateWeights = 1 << 16;
// Up to this many tokens, a larger projection is sliced. Packing costs the backward pass more, as it brings
// with it a copy of the gradient for each part.
constexpr Index kSlicedForward = 96, kSlicedBackward = 384;
// A sliced forward pass has no bf16 products, so with those packing pays sooner.
constexpr Index kSlicedForwardOverPairs = 64;
// Channels in its dot products: enough to pay for adding up the lanes, while z stays in L2.
constexpr Index kSliceDepth = 512, kSlicePitch = pitch_for(kSliceDepth);
// Packed sequences may be of any length, so a tile ends early once its gaps take this many slots.
constexpr Index kGapSlots = 2048;
// Under this d_c, the projection is too small a share of the work to be worth rounding its operands.
constexpr Index kPairedContext = 64;

enum class Pass { forward, backward };

// The taps of a convolution that can reach inside a sequence; the others only ever meet padding.
struct Branch {
  Index first_tap, taps;
  Index before;  // how many of them see earlier positions
  DPR_INLINE Index after() const { return taps - 1 - before; }
};

struct Plan : Shape {
  Pass pass;
  Sequences layout;
  Branch branch[kMaxBranches];
  Index reach = 0;  // the furthest that any branch looks, either way
  Index halo;       // the same among a sequence's tokens, without its history
  Index tile_tokens;
  int parts;
  bool sliced;

  Plan(const Shape& shape, Pass which, int threads) : Shape(shape), pass(which), layout(shape) {
    for (int i = 0; i < branches; ++i) {
      const Index before = min_of<Index>(left(i), history + length - 1);
      const Index after = min_of<Index>(width[i] - 1 - left(i), length - 1);
      branch[i] = {left(i) - before, before + 1 + after, before};
      reach = max_of(reach, max_of(before, after));
    }
    halo = min_of(reach, length - 1);
    parts = parts_by_tokens(threads);
    const bool wants_pairs = bf16_products && can_multiply_pairs() && context >= kPairedContext;
    const bool few_tokens = tokens() <= most_sliced(wants_pairs);
    const bool fits_one_tile = few_tokens && min_of(boundaries - 1, tokens()) <= most_packed();
    sliced = shares_weights() && fits_one_tile && blocks() >= parts;  // unless that would idle more threads
    if (sliced) parts = int(min_of<Index>(threads, blocks()));
    // Folding two or more branches saves at least as much as pairs do.
    paired_ = wants_pairs && !(sliced && is_forward()) && !(can_fold() && branches > 1);
    tile_tokens = sliced ? tokens() : even_tile();
  }

  bool is_forward() const { return pass == Pass::forward; }
  bool shares_weights() const { return Index{branches} * channels * context > kPrivateWeights; }
  int sharers() const { return shares_weights() ? parts : 1; }  // of one copy of the weights
  bool folds() const { return can_fold() && !is_paired(); }     // see folding.h
  // Whether the products that give h, dz and dW take bf16 operands: see bf16_pairs.h.
  bool is_paired() const { return kHasPairs && paired_; }
  Index depth(Index terms) const { return is_paired() ? pairs_in(terms) : terms; }  // of such a product
  Range tokens_of(int part) const { return sliced ? Range{0, tokens()} : share(tokens(), part, parts); }
  Range blocks_of(int part) const { return sliced ? share(blocks(), part, parts) : Range{0, blocks()}; }
  // Backward reads dh by columns, and rows a multiple of 1 KB apart would share a few cache sets.
  Index context_pitch() const {
    return is_forward() || context % 256 ? whole_vectors(context) : pitch_for(context);
  }
  Index products() const { return folds() ? 1 : branches; }  // with the projection, for each block
  Index blocks() const { return ceil_div<Index>(channels, kBlock); }
  Index block_width(Index block) const { return min_of(kBlock, channels - block * kBlock); }
  Range block(Index b) const { return {b * kBlock, b * kBlock + block_width(b)}; }
  Range channels_of(int part) const {
    const Range mine = blocks_of(part);
    return {mine.begin * kBlock, block(mine.end - 1).end};
  }
  Index band() const {
    if (is_forward()) return shares_weights() || folds() ? kBlock : kForwardBand;
    if (sliced || context > kGradientRows) return kBlock;
    return folds() ? min_of(2 * kBackwardBand, kBlock)
                   : kBackwardBand;  // with no z or dz, there is more room
  }
  Index band_width() const { return min_of<Index>(band(), channels); }
  Index max_seen() const { return tile_tokens + 2 * halo; }
  // How many sequences a tile may touch: the whole ones, and a piece at either end.
  Index tile_sequences() const {
    if (!boundaries) return max_seen() / length + 2;
    return min_of(boundaries - 1, min_of(tile_tokens, most_packed()));
  }
  // A gap before the first sequence, and one after each.
  Index max_slots() const { return max_seen() + (tile_sequences() + 1) * reach; }

 private:
  bool paired_;

  bool can_fold() const { return reach == 0 && !sliced; }

  Index most_sliced(bool wants_pairs) const {
    if (!is_forward()) return kSlicedBackward;
    return wants_pairs ? kSlicedForwardOverPairs : kSlicedForward;
  }

  Index most_packed() const { return ceil_div(kGapSlots, max_of<Index>(reach, 1)); }

  int parts_by_tokens(int threads) const {
    const Index work = tokens() * channels * (Index{branches} * context + patterns);
    // Backward, each part has its own copy of the projection's gradient, which its tokens must pay for.
    const Index fewest = shares_weights() && !is_forward() ? kTileTokens : kTileRows;
    const Index busy =
        max_of<Index>(1, min_of<Index>(threads, min_of(work / kWorkPerPart, tokens() / fewest)));
    return int(busy * ceil_div(tokens(), busy * kTokensPerPart));
  }

  Index even_tile() const {
    // Long tiles where the weights outgrow L2, and for wide convolutions, to keep the halo a small share.
    // Short ones where a forward band's z and x, history included, would otherwise leave L1 too soon.
    const bool has_wide_band = is_forward() && !folds() && channels > kForwardBand;
    const Index rows = has_wide_band ? kTileTokens / 2 : kTileTokens;
    const Index usual =
        shares_weights() ? kTileTokens * 3 / 2 : max_of(kTileRows, rows * length / (history + length));
    const Index wanted = max_of(usual, 8 * halo);
    // All alike, as a short last tile would stream all the weights for little work.
    const Index each = ceil_div<Index>(tokens(), parts);
    return min_of(each, round_up(ceil_div(each, ceil_div(each, wanted)), kTileRows));
  }
};

// Room for one T a part, or for one that all share. T(plan, arena) lays out its buffers.
template <class T>
class PerPart {
 public:
  PerPart(const Plan& plan, Arena& arena, bool shared = false) : plan_(plan) {
    Arena counter(nullptr);
    T(plan, counter);
    step_ = shared ? 0 : counter.used();
    data_ = arena.take(counter.used() + (plan.parts - 1) * step_);
  }

  T operator[](int part) const {
    Arena arena(data_ + part * step_);
    return T(plan_, arena);
  }

  Index step() const { return step_; }

 private:
  const Plan& plan_;
  Index step_;
  float* data_;
};

}  // namespace dpr::DPR_ISA
