// The forward pass. A tile of tokens goes through convolutions, projection, routing and modulation while
// it is in cache, so x is read from memory once and z never exists beyond one block of channels.
#pragma once

#include "cpu/dots.h"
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
        block_(arena.take(plan.tile_tokens * kBlockPitch)),
        partial_h_(arena.take(plan.sliced ? plan.tokens() * plan.context_pitch() : 0)) {}

  void run(const Forward& call, const Weights& w, int part) const {
    for_each_tile(plan_, part, [&](const Tile& tile, bool new_gaps) {
      stage(call, tile, new_gaps, part);
      const Span y = token_span(plan_, call.y, tile.own);
      map_pages(y);
      project(tile, w, y, next_span(plan_, tile, call.x));
      finish(call, tile, w, part);
    });
  }

  void project_slice(const Forward& call, const Weights& w, int part) const {
    const Tile tile(plan_, plan_.tokens_of(part));
    stage(call, tile, true, part);
    zero(partial_h_, plan_.tokens() * routing_.context_pitch);
    const Range blocks = plan_.blocks_of(part);
    for (int i = 0; i < plan_.branches; ++i) {
      for (Index b = blocks.begin; b < blocks.end; ++b) {
        add_dots(plan_.tokens(), convolved(tile, w, i, b), kBlockPitch,
                 projection_view(plan_, call.params.proj_weight, i, b), partial_h_, routing_.context_pitch);
      }
    }
  }

  // Every part adds up h and routes it, which is quicker than another wait.
  void finish_slice(const Forward& call, const Weights& w, const PerPart<ForwardWorker>& all,
                    int part) const {
    start_from_bias(plan_.tokens(), w);
    for (int other = 0; other < plan_.parts; ++other) {
      add(routing_.context, all[other].partial_h_, plan_.tokens() * routing_.context_pitch);
    }
    finish(call, Tile(plan_, plan_.tokens_of(part)), w, part);
  }

 private:
  void stage(const Forward& call, const Tile& tile, bool new_gaps, int part) const {
    if (new_gaps) {
      x_.clear_gaps(tile);
      slots_.fill(tile);
    }
    x_.fill(plan_, tile, call.x, plan_.blocks_of(part));
  }

  void start_from_bias(Index tokens, const Weights& w) const {
    read({floats(w.proj_bias), 0, tokens, whole_vectors(plan_.context), 0}, routing_.context,
         routing_.context_pitch);
  }

  const float* convolved(const Tile& tile, const Weights& w, int i, Index b) const {
    convolve<0>(tile, plan_.block_width(b), w.filter(plan_, i, b), x_.block(b), w.conv_bias[i] + b * kBlock,
                block_);
    return block_;
  }

  void project(const Tile& tile, const Weights& w, Span y, Span next_x) const {
    const Index tokens = tile.own.size(), products = plan_.blocks() * plan_.products();
    const Panels h = Panels::row_major(routing_.context, routing_.context_pitch);
    start_from_bias(tokens, w);
    for (Index n = 0; n < products; ++n) {
      const Index b = n / plan_.products(), i = n % plan_.products(), width = plan_.block_width(b);
      const float* z = plan_.folds() ? x_.block(b) : convolved(tile, w, i, b);
      const Prefetcher ahead =
          prefetch_during(tokens, plan_.context, width, y.piece(n, products), next_x.piece(n, products));
      multiply_add(tokens, plan_.context, width, {z, kBlockPitch, 1}, w.projection[i].from(b * kBlock, 0), h,
                   ahead);
    }
  }

  // From h to the outputs.
  void finish(const Forward& call, const Tile& tile, const Weights& w, int part) const {
    const Index tokens = tile.own.size(), context = plan_.context, patterns = plan_.patterns;
    const Range blocks = plan_.blocks_of(part);
    if (blocks.holds(0)) {
      write(routing_.context, routing_.context_pitch,
            {floats(call.preact), tile.own.begin * context, tokens, context, context});
    }
    routing_.route<Pass::forward>(plan_, w, tokens);
    if (blocks.holds(0)) {
      write(routing_.weights, routing_.token_pitch,
            {floats(call.routing), tile.own.begin * patterns, patterns, tokens, 1, patterns});
    }
    modulate(tile, blocks, w, call.y);
  }

  void modulate(const Tile& tile, Range blocks, const Weights& w, void* y) const {
    const Index tokens = tile.own.size(), channels = plan_.channels;
    const Index* offsets = slots_.from(tile.first_own_row());
    for (Index b = blocks.begin; b < blocks.end; ++b) {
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
  float* block_;      // [token][kBlockPitch]: one branch's z, later y on its way to another dtype
  float* partial_h_;  // [token][context_pitch]: what this part's channels add to h
};

struct ForwardSpace {
  PerPart<Weights> weights;
  PerPart<ForwardWorker> workers;

  ForwardSpace(const Plan& plan, Arena& arena)
      : weights(plan, arena, plan.shares_weights()), workers(plan, arena) {}
};

inline void forward(const Forward& call, int threads, float* workspace) {
  const Plan plan(call.shape, Pass::forward, threads);
  Arena arena(workspace);
  const ForwardSpace space(plan, arena);
  advise_huge_pages(token_span(plan, call.y, {0, plan.tokens()}));
  if (call.preact) advise_huge_pages({uintptr_t(call.preact), plan.tokens() * plan.context * 4});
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
