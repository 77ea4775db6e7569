// The forward pass. A tile of tokens goes through convolutions, projection, routing and modulation while
// it is in cache, so x is read from memory once and z never exists beyond one block of channels.
#pragma once

#include "dpr/cpu/folding.h"
#include "dpr/cpu/routing.h"

namespace dpr::DPR_ISA {

// One thread's buffers, and the steps of a tile.
class ForwardWorker {
 public:
  ForwardWorker(const Plan& plan, Arena& arena)
      : plan_(plan),
        x_(plan, arena),
        slots_(plan, arena),
        routing_(plan, arena),
        block_(arena.take(plan.tile_tokens * kBlockPitch)) {}

  void run(const Forward& call, const Weights& w, int part) const {
    for_each_tile(plan_, part, [&](const Tile& tile, bool new_gaps) {
      if (new_gaps) {
        x_.clear_gaps(plan_, tile);
        slots_.fill(tile);
      }
      const Index tokens = tile.own.size(), context = plan_.context, patterns = plan_.patterns;
      x_.fill(plan_, tile, call.x);
      project(tile, w, token_span(plan_, call.y, tile.own), next_span(plan_, tile, call.x));
      write(routing_.context, routing_.context_pitch,
            {floats(call.preact), tile.own.begin * context, tokens, context, context});
      routing_.route<Pass::forward>(plan_, w, tokens);
      write(routing_.weights, routing_.token_pitch,
            {floats(call.routing), tile.own.begin * patterns, patterns, tokens, 1, patterns});
      modulate(tile, w, call.y);
    });
  }

 private:
  void project(const Tile& tile, const Weights& w, Span y, Span next_x) const {
    const Index tokens = tile.own.size(), products = plan_.blocks() * plan_.branches;
    const Panels h = Panels::row_major(routing_.context, routing_.context_pitch);
    read({floats(w.proj_bias), 0, tokens, whole_vectors(plan_.context), 0}, h.data, h.row_step);
    for (Index b = 0; b < plan_.blocks(); ++b) {
      const Index width = plan_.block_width(b);
      for (int i = 0; i < plan_.branches; ++i) {
        const float* z = plan_.folds() ? x_.block(b) : block_;
        if (!plan_.folds()) {
          convolve<0>(tile, width, w.filter(plan_, i, b), x_.block(b), w.conv_bias[i] + b * kBlock, block_);
        }
        const Index n = b * plan_.branches + i;
        const Prefetcher ahead =
            prefetch_during(tokens, plan_.context, width, y.slice(n, products), next_x.slice(n, products));
        multiply_add(tokens, plan_.context, width, {z, kBlockPitch, 1}, w.projection[i].from(b * kBlock, 0),
                     h, ahead);
      }
    }
  }

  void modulate(const Tile& tile, const Weights& w, void* y) const {
    const Index tokens = tile.own.size(), channels = plan_.channels;
    const Index* offsets = slots_.from(tile.first_own_row());
    for (Index b = 0; b < plan_.blocks(); ++b) {
      const Index width = plan_.block_width(b), start = tile.own.begin * channels + b * kBlock;
      if (plan_.dtype == DType::f32 && width % kLanes == 0) {
        routing_.modulate(plan_, w, b, 0, tokens, x_.block(b), offsets, static_cast<float*>(y) + start,
                          channels);
      } else {
        routing_.modulate(plan_, w, b, 0, tokens, x_.block(b), offsets, block_, kBlockPitch);
        write(block_, kBlockPitch, {{y, plan_.dtype}, start, tokens, width, channels});
      }
    }
  }

  const Plan& plan_;
  Staged x_;
  Slots slots_;
  Routing routing_;
  float* block_;  // [token][kBlockPitch]: one branch's z, later y on its way to another dtype
};

struct ForwardSpace {
  PerPart<WeightsFor<Pass::forward>> weights;
  PerPart<ForwardWorker> workers;

  ForwardSpace(const Plan& plan, Arena& arena)
      : weights(plan, arena, plan.shares_weights()), workers(plan, arena) {}
};

inline void forward(const Forward& call, int threads, float* workspace) {
  const Plan plan(call.shape, threads);
  Arena arena(workspace);
  const ForwardSpace space(plan, arena);
  advise_huge_pages(token_span(plan, call.y, {0, plan.tokens()}));
  run_phases(
      threads, plan.parts,
      [&](int part) {
        space.weights[part].fill(plan, call.params, Pass::forward, part);
        if (plan.folds()) fold(plan, space.weights[part]);
      },
      [&](int part) { space.workers[part].run(call, space.weights[part], part); });
}

}  // namespace dpr::DPR_ISA
