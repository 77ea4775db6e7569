// A tile of tokens. They are numbered across sequences, so short ones waste nothing. For the convolutions
// each has a *slot*, with a gap of empty slots between sequences: no tap needs a mask, and no NaN can cross
// over.
#pragma once

#include "dpr/cpu/plan.h"

namespace dpr::DPR_ISA {

// Consecutive tokens of one sequence.
struct Run {
  Index sequence, position;  // of the first, as x is indexed: packed sequences all lie in its one row
  Index count;
  Index row;   // of the first, among the tokens seen
  Index slot;  // of the first
};

class Tile {
 public:
  Range own;   // the tokens whose outputs this tile writes
  Range seen;  // those and their halo

  // The next tile of `remaining`. It ends with a sequence where it can, and so needs no halo.
  Tile(const Plan& plan, Range remaining)
      : layout_(plan.layout), length_(plan.length), reach_(plan.reach), first_(layout_.of(remaining.begin)) {
    const Index limit = min_of(remaining.end, layout_.start(first_ + plan.tile_sequences()));
    own = {remaining.begin, min_of(limit, remaining.begin + plan.tile_tokens)};
    if (reach_ && own.end < limit) {
      const Index overhang = own.end - layout_.start(layout_.of(own.end));
      if (2 * overhang < own.size()) own.end -= overhang;
    }
    last_ = layout_.of(own.end - 1);
    seen = {max_of(own.begin - reach_, layout_.start(first_)),
            min_of(own.end + reach_, layout_.start(last_ + 1))};
  }

  Index first_own_row() const { return own.begin - seen.begin; }

  Index slots() const { return seen.size() + (last_ - first_ + 2) * reach_; }

  // Over the tokens seen. A gap lies before each run, and after the last.
  template <class Body>
  DPR_INLINE void for_each_run(Body body) const {
    Index token = seen.begin, slot = reach_;
    for (Index s = first_; s <= last_; ++s) {
      const Index count = min_of(seen.end, layout_.start(s + 1)) - token;
      const Index sequence = layout_.are_packed() ? 0 : s;
      body(Run{sequence, token - sequence * length_, count, token - seen.begin, slot});
      token += count;
      slot += count + reach_;
    }
  }

  // Zeroes the gaps in some columns of a buffer of slots.
  void clear_gaps(Panels slots, Index width) const {
    if (reach_ == 0) return;
    auto clear = [&](Index first) {
      for (Index c = 0; c < width; c += kLanes) {
        for (Index r = 0; r < reach_; ++r) store(slots.at(first + r, c), Vec{});
      }
    };
    clear(0);
    for_each_run([&](Run run) { clear(run.slot + run.count); });
  }

  bool has_gaps_of(const Tile& other) const {
    if (layout_.are_packed()) return false;
    return seen.size() == other.seen.size() && (seen.begin - other.seen.begin) % length_ == 0;
  }

 private:
  Sequences layout_;
  Index length_, reach_;
  Index first_, last_;  // the sequences that it touches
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

inline Span preact_span(const Plan& plan, const float* data, Range tokens) {
  const Index bytes = plan.context * Index{sizeof(float)};
  return {uintptr_t(data) + tokens.begin * bytes, data ? tokens.size() * bytes : 0};
}

// About the tokens of the part's next tile.
inline Range tokens_after(const Plan& plan, const Tile& tile, int part) {
  return {tile.own.end, min_of(plan.tokens_of(part).end, tile.own.end + tile.own.size())};
}

// What some tokens will read of an input, where each sequence is one piece of memory.
inline Span input_span(const Plan& plan, const Strided& input, Range tokens) {
  const bool dense = input.sequence == (plan.history + plan.length) * plan.channels;
  auto row = [&](Index token) { return token + token / plan.length * plan.history; };
  return token_span(plan, dense ? input.data : nullptr, {row(tokens.begin), row(tokens.end)});
}

// Where each token that a tile sees lies in a panel of slots, in floats.
class Slots {
 public:
  Slots(const Plan& plan, Arena& arena) : offsets_(arena.take<Index>(plan.max_seen())) {}

  void fill(const Tile& tile) const {
    tile.for_each_run([&](Run run) {
      for (Index i = 0; i < run.count; ++i) offsets_[run.row + i] = (run.slot + i) * kPanel;
    });
  }

  const Index* from(Index row) const { return offsets_ + row; }

 private:
  Index* offsets_;
};

// Room for some channels of `rows` slots or tokens.
inline Panels take_band(Arena& arena, Index rows, Index channels) {
  const Index panel_step = pitch_for(rows * kPanel);
  return {arena.take(ceil_div(channels, kPanel) * panel_step), kPanel, panel_step};
}

}  // namespace dpr::DPR_ISA
