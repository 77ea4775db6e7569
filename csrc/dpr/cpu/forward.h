// The forward pass. A tile of tokens goes through convolutions, projection, routing and modulation while
// it is in cache, so x is read from memory once and z never exists beyond one band of channels.
#pragma once

#include "cpu/dots.h"
#include "dpr/cpu/folding.h"
#include "dpr/cpu/input.h"
#include "dpr/cpu/routing.h"

namespace dpr::DPR_ISA {

// One thread's buffers, and the steps of a tile.
class ForwardWorker {
 public:
  ForwardWorker(const Plan& plan, Arena& arena)
      : plan_(plan),
        x_(plan, arena),
        padding_(plan, arena),
        slots_(plan, arena),
        routing_(plan, arena),
        x_band_(take_band(arena, plan.folds() ? 0 : plan.max_slots(), plan.band_width())),
        block_(arena.take(plan.tile_tokens * kBlockPitch)),
        slopes_(plan.top_k ? arena.take(routing_.context_size(plan)) : nullptr),
        slice_z_(arena.take(plan.sliced ? plan.tokens() * kSlicePitch : 0)),
        partial_h_(arena.take(plan.sliced ? plan.tokens() * plan.context_pitch() : 0)) {}

  void run(const Forward& call, const Weights& w, int part) {
    x_.open(call.x, {call.mask});
    for_each_tile(plan_, part, [&](const Tile& tile, bool new_gaps) {
      stage(tile, new_gaps, part);
      const Span y = token_span(plan_, call.y, tile.own), preact = preact_span(plan_, call.preact, tile.own);
      map_pages(y);
      map_pages(preact);
      const Index steps =
          prefetch_steps(tile.own.size(), plan_.context, plan_.products() * plan_.depth(plan_.channels));
      project(tile, w, {{y, preact, input_span(plan_, call.x, tokens_after(plan_, tile, part))}, steps});
      finish(call, tile, w, part);
    });
  }

  void project_slice(const Forward& call, const Weights& w, int part) {
    const Tile tile(plan_, plan_.tokens_of(part));
    x_.open(call.x, {call.mask});
    stage(tile, true, part);
    zero(partial_h_, plan_.tokens() * routing_.context_pitch);
    for (int i = 0; i < plan_.branches; ++i) {
      const View projection = projection_view(plan_, call.params.proj_weight, i);
      for_each_piece(plan_.channels_of(part), kSliceDepth, [&](Range channels) {
        for_each_piece(channels, kBlock, [&](Range block) {
          gather(tile, block);
          form_z(tile, w, i, block,
                 Panels::row_major(slice_z_ + (block.begin - channels.begin), kSlicePitch));
        });
        add_dots(plan_.tokens(), slice_z_, kSlicePitch,
                 projection.some_columns(channels.begin, channels.size()), partial_h_,
                 routing_.context_pitch);
      });
    }
  }

  // Every part adds up h and routes it, which is quicker than another wait.
  void finish_slice(const Forward& call, const Weights& w, const PerPart<ForwardWorker>& all, int part) {
    x_.open(call.x, {call.mask});
    start_from_bias(plan_.tokens(), w);
    for (int other = 0; other < plan_.parts; ++other) {
      add(routing_.context, all[other].partial_h_, plan_.tokens() * routing_.context_pitch);
    }
    finish(call, Tile(plan_, plan_.tokens_of(part)), w, part);
  }

 private:
  void stage(const Tile& tile, bool new_gaps, int part) const {
    if (new_gaps) slots_.fill(tile);
    x_.list(tile, new_gaps);
    const Range blocks = plan_.blocks_of(part);
    for (Index b = blocks.begin; b < blocks.end; ++b) x_.copy(tile, b);
  }

  void start_from_bias(Index tokens, const Weights& w) const {
    const Index pitch = routing_.context_pitch;
    for (Index j = 0; j < plan_.context; j += kLanes) {
      const Vec bias = load(w.proj_bias + j);
      float* column = routing_.context + j;
      for (Index t = 0; t < tokens; ++t) store(column + t * pitch, bias);
    }
  }

  // Copies already suit the convolutions.
  void gather(const Tile& tile, Range band) const {
    if (x_.is_in_place()) x_.gather(tile.slots(), band, x_band_);
  }

  void form_z(const Tile& tile, const Weights& w, int i, Range band, Panels z) const {
    const Targets targets{slots_.from(tile.first_own_row()), tile.own.size(), band.size()};
    const Filter filter = w.filter(plan_, i, band.begin);
    const Panels bias = w.bias(i, band.begin);
    if (x_.is_in_place()) {
      convolve(targets, filter, x_band_, bias, z);
    } else {
      convolve<kBlockPitch>(targets, filter, x_.copies(band.begin), bias, z);
    }
  }

  void project(const Tile& tile, const Weights& w, Prefetcher ahead) const {
    const Index tokens = tile.own.size(), context = plan_.context;
    const Panels h = Panels::row_major(routing_.context, routing_.context_pitch);
    start_from_bias(tokens, w);
    for_each_piece({0, plan_.channels}, plan_.band(), [&](Range band) {
      if (plan_.folds()) {
        return multiply_add(tokens, context, band.size(), x_.tokens(band.begin), w.folded.from(band.begin, 0),
                            h, ahead);
      }
      gather(tile, band);
      for (int i = 0; i < plan_.branches; ++i) {
        form_z(tile, w, i, band, Panels::row_major(block_, kBlockPitch));
        const BlockRows z{block_};
        const Panels projection = w.projection[i].from(plan_.depth(band.begin), 0);
        if (plan_.is_paired()) {
          pair_columns(tokens, band.size(), block_, kBlockPitch, block_, kBlockPitch);
          gemm_of_pairs(tokens, context, band.size(), z, projection, adding_to(h), ahead);
        } else {
          multiply_add(tokens, context, band.size(), z, projection, h, ahead);
        }
      }
    });
  }

  // From h to the outputs.
  void finish(const Forward& call, const Tile& tile, const Weights& w, int part) {
    const Index tokens = tile.own.size(), context = plan_.context, patterns = plan_.patterns;
    const Range blocks = plan_.blocks_of(part);
    padding_.find(tile, {call.mask});
    if (blocks.holds(0) && call.preact) {
      padding_.clear(tile.own, routing_.context, routing_.context_pitch, context, 1);
      write(routing_.context, routing_.context_pitch,
            {floats(call.preact), tile.own.begin * context, tokens, context, context});
    }
    routing_.route(plan_, w, tokens, slopes_);
    padding_.clear(tile.own, routing_.weights, 1, patterns, routing_.token_pitch);
    if (blocks.holds(0)) {
      write(routing_.weights, routing_.token_pitch,
            {floats(call.routing), tile.own.begin * patterns, patterns, tokens, 1, patterns});
    }
    for (Index b = blocks.begin; b < blocks.end; ++b) {
      const Range block = plan_.block(b);
      const Output y(plan_, tile, b, call.y, block_);
      // A few rows at a time, so that y is written in order.
      for_each_piece({0, tokens}, kTileRows, [&](Range rows) {
        routing_.modulate(plan_, w, rows, block, x_.tokens(block.begin).from(tile.first_own_row()),
                          storing_to(y.from(block.begin).from(rows.begin, 0)));
      });
      y.flush();
      padding_.pass_through(tile.own, block, call.x, call.y);
    }
  }

  const Plan& plan_;
  Input x_;
  Padding padding_;
  Slots slots_;
  Routing routing_;
  Panels x_band_;     // [slot][band]
  float* block_;      // [token][kBlockPitch]: one branch's z, later y on its way to another dtype
  float* slopes_;     // only under top_k: see Routing::route
  float* slice_z_;    // [token][kSlicePitch]: one branch's z in a sliced call
  float* partial_h_;  // [token][context_pitch]: what this part's channels add to h
};

struct ForwardSpace {
  PerPart<Weights> weights;
  PerPart<ForwardWorker> workers;
  Index* starts;  // of packed sequences

  ForwardSpace(const Plan& plan, Arena& arena)
      : weights(plan, arena, plan.shares_weights()),
        workers(plan, arena),
        starts(arena.take<Index>(plan.boundaries)) {}
};

inline void forward(const Forward& call, int threads, float* workspace) {
  Plan plan(call.shape, Pass::forward, threads);
  Arena arena(workspace);
  const ForwardSpace space(plan, arena);
  if (plan.boundaries) plan.layout.unpack(plan, call.cu_seqlens, space.starts);
  advise_huge_pages(token_span(plan, call.y, {0, plan.tokens()}));
  advise_huge_pages(preact_span(plan, call.preact, {0, plan.tokens()}));
  auto pack = [&](int part) { space.weights[part].fill(plan, call.params, part); };
  auto run = [&](int part) { space.workers[part].run(call, space.weights[part], part); };
  if (plan.sliced) {
    run_phases(
        threads, plan.parts, pack,
        [&](int part) { space.workers[part].project_slice(call, space.weights[part], part); },
        [&](int part) { space.workers[part].finish_slice(call, space.weights[part], space.workers, part); });
  } else if (plan.folds()) {
    run_phases(
        threads, plan.parts, pack, [&](int part) { fold<Pass::forward>(plan, space.weights[part], part); },
        run);
  } else {
    run_phases(threads, plan.parts, pack, run);
  }
}

}  // namespace dpr::DPR_ISA
