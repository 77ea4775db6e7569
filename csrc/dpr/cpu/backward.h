// The backward pass, in one sweep over x and dy. From the saved pre-activation h, a tile recomputes its
// routing and z, and then:
//
//   dm = dy * x          dpi = gamma * dm @ basis.T + drouting      dbasis = gamma * pi.T @ dm
//   dh = dpi through the softmax, the cosine and the GELU
//   dz = dh @ W          dW = dh.T @ z
//   dx = dy * (1 + gamma * pi @ basis) + the reversed convolutions of dz
//
// dx needs its neighbours' dz, so a tile that splits a sequence also works through its halo, but adds only
// its own tokens to the parameter gradients. No tile waits for another.
#pragma once

#include "dpr/cpu/folding.h"
#include "dpr/cpu/routing.h"
#include "dpr/cpu/sums.h"

namespace dpr::DPR_ISA {

// Rows of dW at a time, so that their columns of dh stay in L2.
constexpr Index kGradientRows = 192;

class BackwardWorker {
 public:
  BackwardWorker(const Plan& plan, Arena& arena)
      : plan_(plan),
        x_(plan, arena),
        dy_(plan, arena),
        slots_(plan, arena),
        routing_(plan, arena),
        dh_(arena.take(routing_.context_size(plan))),
        dpatterns_(arena.take(routing_.pattern_pitch * routing_.token_pitch)),
        drouting_(arena.take(plan.patterns * routing_.token_pitch)),
        radial_(arena.take(routing_.token_pitch)),
        block_(arena.take((plan.max_seen() + 1) * kBlockPitch)),
        dz_(arena.take(plan.max_slots() * kBlockPitch)),
        dx_(arena.take(plan.tile_tokens * kBlockPitch)),
        weights_(arena.take(plan.sliced ? plan.context * kBlockPitch : 0)) {}

  void run(const Backward& call, const Weights& w, const Sums& sums, int part) const {
    const Params& grads = call.grads;
    bool wants_dh = call.dx || grads.proj_weight.data || grads.proj_bias.data;
    for (int i = 0; i < plan_.branches; ++i) wants_dh |= Sums::wants_convolution(grads, i);
    const Range blocks = plan_.blocks_of(part);
    routing_.clear_context(plan_);

    for_each_tile(plan_, part, [&](const Tile& tile, bool new_gaps) {
      if (new_gaps) {
        x_.clear_gaps(tile);
        tile.clear_gaps(dz_);
        slots_.fill(tile);
      }
      const Index seen = tile.seen.size(), context = plan_.context;
      read({floats(call.preact), tile.seen.begin * context, seen, context, context}, routing_.context,
           routing_.context_pitch);
      routing_.route<Pass::backward>(plan_, w, seen, dh_);

      through_modulation(tile, blocks, w, sums, call);
      through_softmax(tile, w, sums, call.drouting);
      if (grads.centroids.data) {
        const Index first = tile.first_own_row();
        multiply_add(
            plan_.patterns, context, tile.own.size(), {dpatterns_ + first, routing_.token_pitch, 1},
            Panels::row_major(routing_.context + first * routing_.context_pitch, routing_.context_pitch),
            Panels::row_major(sums.centroids, routing_.context_pitch));
      }
      if (!wants_dh) return;
      through_activation(tile, w, sums);
      map_pages(own_rows(tile, call.dx));
      for (Index b = blocks.begin; b < blocks.end; ++b) through_block(tile, b, w, sums, call);
    });
    if (plan_.folds() && Sums::wants_projection(plan_, grads)) unfold(plan_, w, sums);
  }

 private:
  // Nothing in a sliced call, whose parts share each row.
  Span own_rows(const Tile& tile, void* dx) const {
    return token_span(plan_, plan_.sliced ? nullptr : dx, tile.own);
  }

  // Stages x and dy, and leaves dm @ basis.T in dpatterns_. The part's own blocks go last, and so stay
  // staged.
  void through_modulation(const Tile& tile, Range own, const Weights& w, const Sums& sums,
                          const Backward& call) const {
    const Index seen = tile.seen.size(), first = tile.first_own_row();
    const Index* offsets = slots_.from(0);
    const Panels products = routing_.clear_by_token(seen);
    float* dm = block_;
    for (Index n = 0; n < plan_.blocks(); ++n) {
      const Index b = (own.end + n) % plan_.blocks(), width = plan_.block_width(b);
      x_.fill(plan_, tile, call.x, {b, b + 1});
      dy_.fill(plan_, tile, call.dy, {b, b + 1});
      const float *x_block = x_.block(b), *dy_block = dy_.block(b);
      for (Index t = 0; t < seen; ++t) {
        const float *x = x_block + offsets[t], *dy = dy_block + offsets[t];
        for (Index c = 0; c < width; c += kLanes) store(dm + t * kBlockPitch + c, load(x + c) * load(dy + c));
      }
      multiply_add(seen, plan_.patterns, width, {dm, kBlockPitch, 1}, w.basis_transposed.from(b * kBlock, 0),
                   products);
      if (call.grads.basis.data && own.holds(b)) {
        multiply_add(
            plan_.patterns, width, tile.own.size(), {routing_.weights + first, routing_.token_pitch, 1},
            Panels::row_major(dm + first * kBlockPitch, kBlockPitch), sums.basis.from(0, b * kBlock));
      }
    }
    routing_.transpose_by_token(seen, dpatterns_);
  }

  // Turns dpatterns_ into the gradient of c @ normalize(centroids).T, and fills radial_.
  void through_softmax(const Tile& tile, const Weights& w, const Sums& sums, const float* drouting) const {
    const Index seen = tile.seen.size(), patterns = plan_.patterns, pitch = routing_.token_pitch;
    const int first = int(tile.first_own_row()), last = first + int(tile.own.size()) - 1;
    read({floats(drouting), tile.seen.begin * patterns, patterns, seen, 1, patterns}, drouting_, pitch);
    Vec dtau{}, dgamma{};
    for (Index t = 0; t < seen; t += kLanes) {
      const Index end = t + patterns * pitch;
      Vec mean_product{}, mean_dpi{}, along_cosine{};
      for (Index at = t; at < end; at += pitch) {
        const Vec pi = load(routing_.weights + at), product = load(dpatterns_ + at);
        const Vec dpi = w.gamma() * product + load(drouting_ + at);
        store(dpatterns_ + at, dpi);
        mean_product += pi * product;
        mean_dpi += pi * dpi;
      }
      const Vec scale = load(routing_.scales + t);
      for (Index at = t; at < end; at += pitch) {
        const Vec dlogit = load(routing_.weights + at) * (load(dpatterns_ + at) - mean_dpi);
        along_cosine += dlogit * load(routing_.cosines + at);
        store(dpatterns_ + at, dlogit * w.tau() * scale);
      }
      // Under eps the norm is a constant, and passes no gradient.
      store(radial_ + t, load(routing_.norms + t) < kNormEps ? Vec{} : along_cosine * w.tau() * scale);
      const IntVec row = lane_numbers() + int(t), own = (row >= first) & (row <= last);
      dtau += own ? along_cosine : Vec{};
      dgamma += own ? mean_product : Vec{};
    }
    add_to(sums.tau, dtau);
    add_to(sums.gamma, dgamma);
  }

  // Turns dh_ from GELU's slopes into dh.
  void through_activation(const Tile& tile, const Weights& w, const Sums& sums) const {
    const Index pitch = routing_.context_pitch;
    const float *context = routing_.context, *scales = routing_.scales, *radial = radial_;
    float* dh = dh_;
    gemm(tile.seen.size(), plan_.context, plan_.patterns, {dpatterns_, 1, routing_.token_pitch},
         Panels::row_major(w.centroids, pitch), [=](Index t, Index j, Vec toward_centroids) DPR_LAMBDA {
           const Vec unit = load(context + t * pitch + j) * scales[t];
           store(dh + t * pitch + j, (toward_centroids - unit * radial[t]) * load(dh + t * pitch + j));
         });
    const float one = 1.0f;
    multiply_add(1, plan_.context, tile.own.size(), {&one, 0, 0},
                 Panels::row_major(dh + tile.first_own_row() * pitch, pitch),
                 Panels::row_major(sums.proj_bias, 0));
  }

  void through_block(const Tile& tile, Index b, const Weights& w, const Sums& sums,
                     const Backward& call) const {
    const Index own = tile.own.size(), first = tile.first_own_row();
    const Span next_x = next_span(plan_, tile, call.x), next_dy = next_span(plan_, tile, call.dy);
    const Span dx = own_rows(tile, call.dx);
    if (call.dx)
      routing_.modulate(plan_, w, b, first, own, dy_.block(b), slots_.from(first), dx_, kBlockPitch);
    for (int i = 0; i < plan_.products(); ++i) {
      const Index n = b * plan_.products() + i, products = plan_.blocks() * plan_.products();
      if (Sums::wants_projection(plan_, call.grads)) {
        to_projection(tile, i, b, w, sums, call, next_x.piece(n, products), next_dy.piece(n, products));
      }
      through_convolution(tile, i, b, w, sums, call, dx.piece(n, products));
    }
    const Index start = tile.own.begin * plan_.channels + b * kBlock;
    write(dx_, kBlockPitch, {{call.dx, plan_.dtype}, start, own, plan_.block_width(b), plan_.channels});
  }

  // dW += dh.T @ z, fetching the two spans meanwhile.
  void to_projection(const Tile& tile, int i, Index b, const Weights& w, const Sums& sums,
                     const Backward& call, Span next_x, Span next_dy) const {
    const Index own = tile.own.size(), pitch = routing_.context_pitch, width = plan_.block_width(b);
    float* z = plan_.folds() ? x_.block(b) : block_;
    if (!plan_.folds())
      convolve<0>(tile, width, w.filter(plan_, i, b), x_.block(b), w.conv_bias[i] + b * kBlock, z);
    const Index strips = ceil_div<Index>(plan_.context, kGradientRows);
    for (Index n = 0; n < strips; ++n) {
      const Index top = n * kGradientRows, rows = min_of(kGradientRows, plan_.context - top);
      auto add_product_to = [&](Panels dw) {
        multiply_add(rows, width, own, {dh_ + tile.first_own_row() * pitch + top, 1, pitch},
                     Panels::row_major(z, kBlockPitch), dw,
                     prefetch_during(rows, width, own, next_x.piece(n, strips), next_dy.piece(n, strips)));
      };
      if (plan_.sliced) {
        zero(weights_, rows * kBlockPitch);
        add_product_to(Panels::row_major(weights_, kBlockPitch));
        write(weights_, kBlockPitch,
              projection_view(plan_, call.grads.proj_weight, i, b).some_rows(top, rows));
      } else {
        add_product_to(sums.projection[i].from(top, b * kBlock));
      }
    }
  }

  // dz = dh @ W, and from it the convolution's gradients and its share of dx.
  void through_convolution(const Tile& tile, int i, Index b, const Weights& w, const Sums& sums,
                           const Backward& call, Span dx) const {
    const Index seen = tile.seen.size(), width = plan_.block_width(b), channel = b * kBlock;
    const Scalars dh{dh_, routing_.context_pitch, 1};
    const Prefetcher ahead = prefetch_during(seen, width, plan_.context, dx);
    if (plan_.folds()) {
      if (!call.dx) return;
      return multiply_add(seen, width, plan_.context, dh, w.folded.from(0, channel),
                          Panels::row_major(dx_, kBlockPitch), ahead);
    }
    const bool wants_taps = Sums::wants_convolution(call.grads, i);
    if (!call.dx && !wants_taps) return;
    if (plan_.sliced) read(projection_view(plan_, call.params.proj_weight, i, b), weights_, kBlockPitch);
    const Panels projection =
        plan_.sliced ? Panels::row_major(weights_, kBlockPitch) : w.projection[i].from(0, channel);
    form_dz(seen, width, dh, projection, ahead);
    if (wants_taps) {
      correlate(tile, width, plan_.branch[i], x_.block(b), dz_, block_, sums.convolution[i] + channel,
                w.channel_pitch);
    }
    if (call.dx) convolve<kBlockPitch>(tile, width, w.filter(plan_, i, b).reversed(), dz_, dx_, dx_);
  }

  [[gnu::noinline]] void form_dz(Index seen, Index width, Scalars dh, Panels projection,
                                 Prefetcher ahead) const {
    gemm(
        seen, width, plan_.context, dh, projection,
        [to = dz_, offsets = slots_.from(0)](Index t, Index c, Vec dz)
            DPR_LAMBDA { store(to + offsets[t] + c, dz); },
        ahead);
  }

  const Plan& plan_;
  Staged x_, dy_;
  Slots slots_;
  Routing routing_;
  float* dh_;         // [token][context_pitch]
  float* dpatterns_;  // [pattern_pitch][token_pitch]
  float* drouting_;   // [K][token_pitch]
  float* radial_;     // [token]: the part of dc along c, which the normalisation takes out
  float* block_;      // [token][kBlockPitch]: dm, later one branch's z, then its taps' gradient
  float* dz_;         // [slot][kBlockPitch]
  float* dx_;         // [own token][kBlockPitch]
  float* weights_;    // [d_c][kBlockPitch]: in a sliced call, a block of W or of its gradient
};

struct BackwardSpace {
  PerPart<Weights> weights;
  PerPart<BackwardWorker> workers;
  PerPart<Sums> sums;

  BackwardSpace(const Plan& plan, Arena& arena)
      : weights(plan, arena, plan.shares_weights()), workers(plan, arena), sums(plan, arena) {}
};

inline void backward(const Backward& call, int threads, float* workspace) {
  const Plan plan(call.shape, Pass::backward, threads);
  Arena arena(workspace);
  const BackwardSpace space(plan, arena);
  advise_huge_pages(token_span(plan, call.dx, {0, plan.tokens()}));
  auto pack = [&](int part) {
    space.weights[part].fill(plan, call.params, part);
    space.sums[part].clear(plan, call.grads);
  };
  auto run = [&](int part) { space.workers[part].run(call, space.weights[part], space.sums[part], part); };
  auto reduce = [&](int part) { Reduction(plan, space.sums, space.weights[part], call.grads).run(part); };
  if (plan.folds() && call.dx) {
    run_phases(
        threads, plan.parts, pack, [&](int part) { fold<Pass::backward>(plan, space.weights[part], part); },
        run, reduce);
  } else {
    run_phases(threads, plan.parts, pack, run, reduce);
  }
}

}  // namespace dpr::DPR_ISA
