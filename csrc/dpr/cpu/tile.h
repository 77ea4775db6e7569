// A tile of tokens, and its x staged in fp32 with rows of zeros between sequences: convolutions then need no
// masks, and a NaN cannot cross over. Tokens are numbered across sequences, so short ones waste nothing.
#pragma once

#include "cpu/convert.h"
#include "dpr/cpu/plan.h"

namespace dpr::DPR_ISA {

// Only as far as `width`, which in a narrow call is a small part of a block's row.
DPR_INLINE void zero_rows(float* block, Index rows, Index width) {
  for (Index c = 0; c < width; c += kLanes) {
    for (Index r = 0; r < rows; ++r) store(block + r * kBlockPitch + c, Vec{});
  }
}

// Consecutive tokens of one sequence.
struct Run {
  Index sequence, position, count;
  Index row;   // of the first, among the tokens walked
  Index slot;  // of the first, in a staged buffer
};

class Tile {
 public:
  Range own;   // the tokens whose outputs this tile writes
  Range seen;  // those and their halo

  // The next tile of `remaining`. It ends with a sequence where it can, and so needs no halo.
  Tile(const Plan& plan, Range remaining)
      : length_(plan.length), reach_(plan.reach), width_(plan.block_width(0)) {
    own = {remaining.begin, min_of(remaining.end, remaining.begin + plan.tile_tokens)};
    const Index overhang = own.end % length_;
    if (reach_ && own.end < remaining.end && 2 * overhang < own.size()) own.end -= overhang;
    seen = {own.begin - min_of(reach_, own.begin % length_),
            own.end + min_of(reach_, length_ - 1 - (own.end - 1) % length_)};
    first_sequence_ = own.begin / length_;
  }

  Index first_own_row() const { return own.begin - seen.begin; }

  // `tokens` is `own` or `seen`.
  template <class Body>
  DPR_INLINE void for_each_run(Range tokens, Body body) const {
    Run run{first_sequence_, tokens.begin - first_sequence_ * length_, 0, 0,
            reach_ + tokens.begin - seen.begin};
    while (run.row < tokens.size()) {
      run.count = min_of(length_ - run.position, tokens.size() - run.row);
      body(run);
      run = {run.sequence + 1, 0, 0, run.row + run.count, run.slot + run.count + reach_};
    }
  }

  // As for_each_run, for bodies that care about slots and not sequences: with no gaps there is one run.
  template <class Body>
  DPR_INLINE void for_each_span(Range tokens, Body body) const {
    if (reach_ == 0) return body(Run{0, 0, tokens.size(), 0, 0});
    for_each_run(tokens, body);
  }

  // Zeroes the rows around each sequence in a staged block.
  void clear_gaps(float* block) const {
    if (reach_ == 0) return;
    zero_rows(block, reach_, width_);
    for_each_run(seen,
                 [&](Run run) { zero_rows(block + (run.slot + run.count) * kBlockPitch, reach_, width_); });
  }

  bool has_gaps_of(const Tile& other) const {
    return seen.size() == other.seen.size() && (seen.begin - other.seen.begin) % length_ == 0;
  }

 private:
  Index length_, reach_, width_, first_sequence_;
};

// Calls body(tile, whether its gaps lie elsewhere than the last tile's) for each tile of a part.
template <class Body>
DPR_INLINE void for_each_tile(const Plan& plan, int part, Body body) {
  Range remaining = plan.tokens_of(part);
  Tile tile(plan, remaining);
  for (bool new_gaps = true;;) {
    body(tile, new_gaps);
    remaining.begin = tile.own.end;
    if (remaining.size() == 0) return;
    const Tile next(plan, remaining);
    new_gaps = !next.has_gaps_of(tile);
    tile = next;
  }
}

// The memory that holds some tokens of a contiguous [N, L, d] tensor.
inline Span token_span(const Plan& plan, const void* data, Range tokens) {
  const Index bytes = plan.channels * (plan.dtype == DType::f32 ? 4 : 2);
  return {uintptr_t(data) + tokens.begin * bytes, data ? tokens.size() * bytes : 0};
}

// What the tile after `tile` will read of an input, where each sequence is one piece of memory.
inline Span next_span(const Plan& plan, const Tile& tile, const Strided& input) {
  const bool dense = input.sequence == plan.length * plan.channels;
  const Range next{tile.own.end, min_of(plan.tokens(), tile.own.end + tile.own.size())};
  return token_span(plan, dense ? input.data : nullptr, next);
}

// The tokens that a tile sees of an [N, L, d] input, as [channel block][slot][kBlockPitch].
// It has room for one part's blocks; in a sliced call the others pass through the same room.
class Staged {
 public:
  Staged(const Plan& plan, Arena& arena)
      : held_(plan.sliced ? ceil_div<Index>(plan.blocks(), plan.parts) : plan.blocks()),
        block_size_(plan.max_slots() * kBlockPitch),
        data_(arena.take(held_ * block_size_)) {}

  float* block(Index block) const { return data_ + (block < held_ ? block : block % held_) * block_size_; }

  void fill(const Plan& plan, const Tile& tile, const Strided& from, Range blocks) const {
    const Array array{const_cast<void*>(from.data), plan.dtype};
    tile.for_each_run(tile.seen, [&](Run run) {
      const Index start = run.sequence * from.sequence + run.position * from.position;
      for (Index b = blocks.begin; b < blocks.end; ++b) {
        const Index offset = start + b * kBlock * from.channel;
        read({array, offset, run.count, plan.block_width(b), from.position, from.channel},
             block(b) + run.slot * kBlockPitch, kBlockPitch);
      }
    });
  }

  void clear_gaps(const Tile& tile) const {
    for (Index b = 0; b < held_; ++b) tile.clear_gaps(block(b));
  }

 private:
  Index held_, block_size_;
  float* data_;
};

// Where each token that a tile sees lies in a staged block, in floats.
class Slots {
 public:
  Slots(const Plan& plan, Arena& arena)
      : offsets_(reinterpret_cast<Index*>(arena.take(2 * plan.max_seen()))) {}

  void fill(const Tile& tile) const {
    tile.for_each_span(tile.seen, [&](Run run) {
      for (Index i = 0; i < run.count; ++i) offsets_[run.row + i] = (run.slot + i) * kBlockPitch;
    });
  }

  const Index* from(Index row) const { return offsets_ + row; }

 private:
  Index* offsets_;
};

}  // namespace dpr::DPR_ISA
