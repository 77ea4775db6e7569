// What a tile reads of x or dy, and writes of y or dx. This is all that knows of dtypes, strides, padding and
// history. Rows of fp32 are used where they lie; any others are copied.
#pragma once

#include "cpu/convert.h"
#include "dpr/cpu/tile.h"

namespace dpr::DPR_ISA {

// Whether whole vectors of fp32 can be loaded from, or stored to, rows whose channels are contiguous.
DPR_INLINE bool has_plain_rows(const Plan& plan) {
  return plan.dtype == DType::f32 && plan.channels % kLanes == 0;
}

// Some rows of one sequence of an input. Positions in the history are negative.
DPR_INLINE View input_view(const Plan& plan, const Strided& input, Index sequence, Range positions,
                           Range channels) {
  const Index offset = sequence * input.sequence + (plan.history + positions.begin) * input.position +
                       channels.begin * input.channel;
  const Array array{const_cast<void*>(input.data), plan.dtype};
  return {array, offset, positions.size(), channels.size(), input.position, input.channel};
}

struct Mask {
  const uint8_t* real;  // or null

  DPR_INLINE const uint8_t* from(const Plan& plan, Index sequence, Index position) const {
    return real ? real + sequence * (plan.history + plan.length) + plan.history + position : nullptr;
  }
};

// The rows of an input that a tile sees, by slot and by token. Gaps and padded tokens read as zeros.
class Input {
 public:
  // Copies have room for one part's blocks; in a sliced call the others pass through the same room.
  Input(const Plan& plan, Arena& arena)
      : plan_(plan),
        held_(plan.sliced ? ceil_div<Index>(plan.blocks(), plan.parts) : plan.blocks()),
        block_size_(plan.max_slots() * kBlockPitch),
        by_slot_(arena.take<const float*>(plan.max_slots())),
        by_token_(arena.take<const float*>(plan.max_seen())),
        zeros_(arena.take(plan.channels)),
        copies_(arena.take(held_ * block_size_)) {}

  void open(const Strided& source, Mask mask) {
    source_ = source;
    mask_ = mask;
    in_place_ = has_plain_rows(plan_) && source.channel == 1;
    zero(zeros_, whole_vectors(plan_.channels));
  }

  void list(const Tile& tile, bool new_gaps) const {
    if (!in_place_ && !new_gaps) return;
    if (new_gaps) lay_out(tile);
    for_each_run(tile, {0, plan_.channels}, [&](Run run, Index slot, const View& view, const uint8_t* real) {
      const float* row =
          in_place_ ? static_cast<const float*>(source_.data) + view.offset : copies_ + slot * kBlockPitch;
      const Index step = in_place_ ? view.row_step : kBlockPitch, rows = view.rows;
      const float **slots = by_slot_ + slot, **tokens = by_token_ + run.row, *zeros = zeros_;
      const Index history = run.slot - slot;
      if (!in_place_) real = nullptr;
      for (Index i = 0; i < rows; ++i) {
        slots[i] = real && !real[i] ? zeros : row + i * step;
        if (i >= history) tokens[i - history] = slots[i];
      }
    });
  }

  // Makes a block of the listed rows readable.
  void copy(const Tile& tile, Index b) const {
    if (in_place_) return;
    for_each_run(tile, plan_.block(b), [&](Run, Index slot, const View& view, const uint8_t* real) {
      float* to = copies(b * kBlock).at(slot, 0);
      read(view, to, kBlockPitch);
      for (Index i = 0; real && i < view.rows; ++i) {
        if (!real[i]) zero(to + i * kBlockPitch, whole_vectors(view.columns));
      }
    });
  }

  bool is_in_place() const { return in_place_; }

  // These three run from a channel to the end of its block.
  RowList tokens(Index channel) const { return {by_token_, column(channel)}; }
  Panels copies(Index channel) const { return Panels::row_major(copies_ + column(channel), kBlockPitch); }
  Panels zeros() const { return Panels::row_major(zeros_, 0); }

  // Packs some channels of every slot.
  [[gnu::noinline]] void gather(Index slots, Range channels, Panels to) const {
    const RowList from{by_slot_, column(channels.begin)};
    Index c = 0;
    auto take = [&](auto count) DPR_LAMBDA {
      constexpr int kVectors = decltype(count)::value;
      for (; c + kVectors * kLanes <= whole_vectors(channels.size()); c += kVectors * kLanes) {
        const Panels out{to.at(0, c), kPanel, to.panel_step};
        for (Index s = 0; s < slots; ++s) {
          const float* in = from.row(s) + c;
          DPR_UNROLL for (int i = 0; i < kVectors * kLanes; i += kLineFloats) {
            __builtin_prefetch(in + kVectors * kLanes + i, 0, 2);  // the next columns
          }
          DPR_UNROLL for (int v = 0; v < kVectors; ++v) store(out.at(s, v * kLanes), load(in + v * kLanes));
        }
      }
    };
    take(std::integral_constant<int, 2 * kPanelVectors>{});
    take(std::integral_constant<int, kPanelVectors>{});
    take(std::integral_constant<int, 1>{});
  }

 private:
  Index column(Index channel) const {
    const Index b = channel / kBlock;
    return in_place_ ? channel : (b < held_ ? b : b % held_) * block_size_ + channel % kBlock;
  }

  void lay_out(const Tile& tile) const {
    for (Index s = 0, slots = tile.slots(); s < slots; ++s)
      by_slot_[s] = in_place_ ? zeros_ : copies_ + s * kBlockPitch;
    for (Index b = 0; !in_place_ && b < held_; ++b) tile.clear_gaps(copies(b * kBlock), plan_.block_width(0));
  }

  // Calls body(run, first slot, rows, their mask or null). A run that starts its sequence brings the history,
  // which goes in the gap before it.
  template <class Body>
  DPR_INLINE void for_each_run(const Tile& tile, Range channels, Body body) const {
    tile.for_each_run([&](Run run) DPR_LAMBDA {
      const Index history = run.position ? 0 : min_of(plan_.history, plan_.reach);
      const Range positions{run.position - history, run.position + run.count};
      body(run, run.slot - history, input_view(plan_, source_, run.sequence, positions, channels),
           mask_.from(plan_, run.sequence, positions.begin));
    });
  }

  const Plan& plan_;
  Index held_, block_size_;
  const float **by_slot_, **by_token_;
  float* zeros_;
  float* copies_;  // [block][slot][kBlockPitch]
  Strided source_{};
  Mask mask_{};
  bool in_place_ = false;
};

// The padded tokens that a tile sees.
class Padding {
 public:
  Padding(const Plan& plan, Arena& arena) : plan_(plan), tokens_(arena.take<Token>(plan.max_seen())) {}

  void find(const Tile& tile, Mask mask) {
    count_ = 0;
    if (!mask.real) return;
    tile.for_each_run([&](Run run) {
      const uint8_t* real = mask.from(plan_, run.sequence, run.position);
      for (Index i = 0; i < run.count; ++i) {
        tokens_[count_] = {tile.seen.begin + run.row + i, run.sequence, run.position + i};
        count_ += !real[i];
      }
    });
  }

  // Zeroes their `count` values each in a buffer that holds `tokens`.
  void clear(Range tokens, float* values, Index token_step, Index count, Index step) const {
    for_each(tokens, [&](Token token) {
      float* first = values + (token.number - tokens.begin) * token_step;
      for (Index i = 0; i < count; ++i) first[i * step] = 0;
    });
  }

  // Copies some channels of those among `tokens` from an input to a contiguous output.
  void pass_through(Range tokens, Range channels, const Strided& from, void* to) const {
    with_type(to, plan_.dtype, [&](auto* out) {
      for_each(tokens, [&](Token token) {
        const View view =
            input_view(plan_, from, token.sequence, {token.position, token.position + 1}, channels);
        const auto* in = static_cast<decltype(out)>(view.array.data) + view.offset;
        auto* row = out + token.number * plan_.channels + channels.begin;
        if (view.column_step == 1) return void(std::memcpy(row, in, view.columns * sizeof *row));
        for (Index c = 0; c < view.columns; ++c) row[c] = in[c * view.column_step];
      });
    });
  }

 private:
  struct Token {
    Index number, sequence, position;
  };

  template <class Body>
  DPR_INLINE void for_each(Range tokens, Body body) const {
    for (Index i = 0; i < count_; ++i) {
      if (tokens.holds(tokens_[i].number)) body(tokens_[i]);
    }
  }

  const Plan& plan_;
  Token* tokens_;
  Index count_ = 0;
};

// Where a block of y, dx or dW is stored: in the tensor if its rows are whole vectors of fp32, else in a
// buffer until `flush`.
class Output {
 public:
  Output(const View& view, float* buffer) : view_(view), buffer_(buffer) {
    if (view.array.data && view.array.dtype == DType::f32 && view.columns % kLanes == 0) buffer_ = nullptr;
  }

  // A tile's part of y or dx.
  Output(const Plan& plan, const Tile& tile, Index b, void* tensor, float* buffer)
      : Output({{tensor, plan.dtype},
                tile.own.begin * plan.channels + b * kBlock,
                tile.own.size(),
                plan.block_width(b),
                plan.channels},
               buffer) {}

  // From a channel of the block on.
  Panels from(Index channel) const {
    float* first = buffer_ ? buffer_ : static_cast<float*>(view_.array.data) + view_.offset;
    return Panels::row_major(first + channel % kBlock, buffer_ ? kBlockPitch : view_.row_step);
  }

  void flush() const {
    if (buffer_) write(buffer_, kBlockPitch, view_);
  }

 private:
  View view_;
  float* buffer_;
};

}  // namespace dpr::DPR_ISA
