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

#include "cpu/dots.h"
#include "dpr/cpu/folding.h"
#include "dpr/cpu/gradient_sums.h"
#include "dpr/cpu/input.h"
#include "dpr/cpu/routing.h"

namespace dpr::DPR_ISA {

// Rows of dm at a time, so that they stay in L1 for the basis's gradient.
constexpr Index kModulationRows = 24;

// products[t][k] += dm[t] . basis[k] for a group of patterns, out of the `patterns` that remain. The first
// group forms dm = x * dy on the way.
template <bool FormsDm>
[[gnu::noinline]] void dot_patterns(Index tokens, Index width, RowList x, RowList dy, float* dm,
                                    RowMajor<> basis, Index patterns, Panels products) {
  constexpr int kSets = kPatternGroup / kDots;
  const float* rows[kPatternGroup];
  DPR_UNROLL for (Index k = 0; k < kPatternGroup; ++k) rows[k] = basis.row(min_of(k, patterns - 1));
  for (Index t = 0; t < tokens; ++t, dm += kBlockPitch) {
    const float *x_row = x.row(t), *dy_row = dy.row(t);
    Vec sums[kSets][kDots] = {};
    for (Index c = 0; c < width; c += kLanes) {
      const Vec term = FormsDm ? load(x_row + c) * load(dy_row + c) : load(dm + c);
      if (FormsDm) store(dm + c, term);
      DPR_UNROLL for (int k = 0; k < kPatternGroup; ++k) sums[k / kDots][k % kDots] +=
          term * load(rows[k] + c);
    }
    DPR_UNROLL for (int i = 0; i < kSets; ++i) reinterpret_cast<Dots*>(products.at(t, 0))[i] +=
        sum_each(sums[i]);
  }
}

class BackwardWorker {
 public:
  BackwardWorker(const Plan& plan, Arena& arena)
      : plan_(plan),
        x_(plan, arena),
        dy_(plan, arena),
        padding_(plan, arena),
        slots_(plan, arena),
        routing_(plan, arena),
        dh_(arena.take(routing_.context_size(plan))),
        dh_column_pairs_(arena.take(plan.is_paired() ? plan.max_seen() * pair_pitch() : 0)),
        dh_row_pairs_(arena.take(plan.is_paired() ? pairs_in(plan.tile_tokens) * routing_.context_pitch : 0)),
        dpatterns_(arena.take(routing_.pattern_pitch * routing_.token_pitch)),
        drouting_(arena.take(plan.patterns * routing_.token_pitch)),
        radial_(arena.take(routing_.token_pitch)),
        block_(arena.take(plan.max_seen() * kBlockPitch)),
        x_band_(take_band(arena, plan.max_slots(), plan.band_width())),
        z_(take_band(arena, plan.tile_tokens, plan.band_width())),
        dz_(take_band(arena, plan.max_slots(), plan.band_width())),
        dx_(take_band(arena, plan.tile_tokens, plan.band_width())),
        weights_(arena.take(plan.sliced ? plan.context * kBlockPitch : 0)) {}

  void run(const Backward& call, const Weights& w, const Sums& sums, int part) {
    const Params& grads = call.grads;
    bool wants_dh = call.dx || grads.proj_weight.data || grads.proj_bias.data;
    for (int i = 0; i < plan_.branches; ++i) wants_dh |= Sums::wants_convolution(grads, i);
    const Range blocks = plan_.blocks_of(part);
    routing_.clear_context(plan_);
    x_.open(call.x, {call.mask});
    dy_.open(call.dy, {call.mask});

    for_each_tile(plan_, part, [&](const Tile& tile, bool new_gaps) {
      if (new_gaps) {
        tile.clear_gaps(dz_, plan_.band_width());
        slots_.fill(tile);
      }
      x_.list(tile, new_gaps);
      dy_.list(tile, new_gaps);
      padding_.find(tile, {call.mask});
      recompute_routing(tile, w, call.preact);

      through_modulation(tile, blocks, w, sums, call);
      through_softmax(tile, w, sums, call.drouting);
      if (grads.centroids.data) {
        const Index first = tile.first_own_row();
        multiply_add(
            plan_.patterns, plan_.context, tile.own.size(),
            RowMajor<>{dpatterns_ + first, routing_.token_pitch},
            Panels::row_major(routing_.context + first * routing_.context_pitch, routing_.context_pitch),
            Panels::row_major(sums.centroids, routing_.context_pitch));
      }
      if (!wants_dh) return;
      through_activation(tile, w, sums);
      if (plan_.is_paired()) pair_dh(tile, grads);
      Prefetcher ahead = prefetch_next(tile, call, part);
      for (Index b = blocks.begin; b < blocks.end; ++b) {
        const Output dx(plan_, tile, b, call.dx, block_);
        for_each_piece(plan_.block(b), plan_.band(), [&](Range band) {
          through_band(tile, band, w, sums, call, dx.from(band.begin), ahead);
        });
        dx.flush();
        if (call.dx) padding_.pass_through(tile.own, plan_.block(b), call.dy, call.dx);
      }
    });
    if (plan_.folds() && Sums::wants_projection(plan_, grads)) unfold(plan_, w, sums);
  }

 private:
  // A padded token gets no routing, and so no gradient passes through it.
  void recompute_routing(const Tile& tile, const Weights& w, const float* preact) const {
    const Index seen = tile.seen.size(), context = plan_.context;
    read({floats(preact), tile.seen.begin * context, seen, context, context}, routing_.context,
         routing_.context_pitch);
    padding_.clear(tile.seen, routing_.context, routing_.context_pitch, context, 1);
    routing_.route(plan_, w, seen, dh_);
    padding_.clear(tile.seen, routing_.weights, 1, plan_.patterns, routing_.token_pitch);
  }

  Prefetcher prefetch_next(const Tile& tile, const Backward& call, int part) const {
    const Range next = tokens_after(plan_, tile, part);
    const Span dx = token_span(plan_, call.dx, next);
    map_pages(dx);
    const Index products = plan_.products() * (1 + Sums::wants_projection(plan_, call.grads));
    return {{dx, preact_span(plan_, call.preact, next), input_span(plan_, call.x, next),
             input_span(plan_, call.dy, next)},
            products * prefetch_steps(tile.own.size(), plan_.channels, plan_.depth(plan_.context))};
  }

  // Leaves dm @ basis.T in dpatterns_. The part's own blocks go last, and so stay copied.
  void through_modulation(const Tile& tile, Range own, const Weights& w, const Sums& sums,
                          const Backward& call) const {
    const Index seen = tile.seen.size(), first = tile.first_own_row();
    const Panels products = routing_.clear_by_token(seen);
    for (Index n = 0; n < plan_.blocks(); ++n) {
      const Index b = (own.end + n) % plan_.blocks();
      x_.copy(tile, b);
      dy_.copy(tile, b);
      const Range block = plan_.block(b);
      for_each_piece({0, seen}, kModulationRows, [&](Range rows) {
        const RowList x = x_.tokens(block.begin).from(rows.begin),
                      dy = dy_.tokens(block.begin).from(rows.begin);
        for (Index k = 0; k < plan_.patterns; k += kPatternGroup) {
          const RowMajor<> basis{w.basis + k * w.channel_pitch + block.begin, w.channel_pitch};
          const Panels to = Panels::row_major(products.at(rows.begin, k), products.row_step);
          const auto dot = k ? dot_patterns<false> : dot_patterns<true>;
          dot(rows.size(), block.size(), x, dy, block_, basis, plan_.patterns - k, to);
        }
        const Range mine{max_of(rows.begin, first), min_of(rows.end, first + tile.own.size())};
        if (!call.grads.basis.data || !own.holds(b) || mine.size() < 1) return;
        multiply_add(plan_.patterns, block.size(), mine.size(),
                     RowMajor<>{routing_.weights + mine.begin, routing_.token_pitch},
                     Panels::row_major(block_ + (mine.begin - rows.begin) * kBlockPitch, kBlockPitch),
                     sums.basis.from(0, block.begin));
      });
    }
    routing_.transpose_by_token(seen, dpatterns_);
  }

  // Turns dpatterns_ into the gradient of c @ normalize(centroids).T, and fills radial_.
  void through_softmax(const Tile& tile, const Weights& w, const Sums& sums, const float* drouting) const {
    const Index seen = tile.seen.size(), patterns = plan_.patterns, pitch = routing_.token_pitch;
    const int first = int(tile.first_own_row()), last = first + int(tile.own.size()) - 1;
    read({floats(drouting), tile.seen.begin * patterns, patterns, seen, 1, patterns}, drouting_, pitch);
    padding_.clear(tile.seen, drouting_, 1, patterns, pitch);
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
    auto sink = [=](Index t, Index column) DPR_LAMBDA {
      return [c = context + t * pitch + column, to = dh + t * pitch + column, scale = scales[t],
              along = radial[t]](Index j, Vec toward_centroids) DPR_LAMBDA {
        store(to + j, (toward_centroids - load(c + j) * scale * along) * load(to + j));
      };
    };
    gemm(tile.seen.size(), plan_.context, plan_.patterns, ColumnMajor{dpatterns_, routing_.token_pitch},
         Panels::row_major(w.centroids, pitch), sink);
    const float one = 1.0f;
    multiply_add(1, plan_.context, tile.own.size(), ColumnMajor{&one, 0},
                 Panels::row_major(dh + tile.first_own_row() * pitch, pitch),
                 Panels::row_major(sums.proj_bias, 0));
  }

  Index pair_pitch() const { return pitch_for(pairs_in(plan_.context)); }

  // dz sums over dh's columns, and dW over its rows.
  void pair_dh(const Tile& tile, const Params& grads) const {
    const Index pitch = routing_.context_pitch;
    pair_columns(tile.seen.size(), plan_.context, dh_, pitch, dh_column_pairs_, pair_pitch());
    if (!grads.proj_weight.data) return;
    pair_rows(tile.own.size(), plan_.context, Panels::row_major(dh_ + tile.first_own_row() * pitch, pitch),
              Panels::row_major(dh_row_pairs_, pitch));
  }

  // From dh to everything that belongs to some channels.
  void through_band(const Tile& tile, Range band, const Weights& w, const Sums& sums, const Backward& call,
                    Panels dx, Prefetcher& ahead) const {
    const Index own = tile.own.size(), first = tile.first_own_row();
    const Targets targets{slots_.from(first), own, band.size()};
    bool wants_x = call.grads.proj_weight.data;
    for (int i = 0; i < plan_.branches; ++i) wants_x |= Sums::wants_convolution(call.grads, i);
    if (wants_x) x_.gather(tile.slots(), band, x_band_);
    if (plan_.folds()) {
      if (wants_x) to_projection(tile, 0, band, x_band_, sums, call, ahead);
      if (call.dx) folded_dx(own, band, w, dx, ahead);
      return;
    }
    for (int i = 0; i < plan_.branches; ++i) {
      const Filter filter = w.filter(plan_, i, band.begin);
      if (call.grads.proj_weight.data) {
        convolve(targets, filter, x_band_, w.bias(i, band.begin), z_);
        to_projection(tile, i, band, z_, sums, call, ahead);
      }
      const bool wants_taps = Sums::wants_convolution(call.grads, i);
      if (!call.dx && !wants_taps) continue;
      const Panels projection =
          plan_.sliced ? read_slice(call.params, i, band) : w.projection[i].from(0, band.begin);
      form_dz(tile.seen.size(), band.size(), projection, ahead);
      if (wants_taps) correlate(targets, filter, x_band_, dz_, sums.convolution[i] + band.begin);
      if (call.dx) convolve(targets, filter.reversed(), dz_, i ? dx_ : x_.zeros(), dx_);
    }
    if (!call.dx) return;
    auto sink = [sum = dx_, dx](Index t, Index c) DPR_LAMBDA {
      return [from = sum.at(t, c), to = dx.at(t, c)](Index j, Vec v)
                 DPR_LAMBDA { store(to + j, v + load(from + j)); };
    };
    routing_.modulate(plan_, w, {first, first + own}, band, dy_.tokens(band.begin), sink);
  }

  // One branch's weights for a band, which in a sliced call is a whole block.
  Panels read_slice(const Params& params, int i, Range band) const {
    const Panels slice = Panels::row_major(weights_, kBlockPitch);
    read(projection_view(plan_, params.proj_weight, i, band.begin / kBlock), weights_, kBlockPitch);
    if (plan_.is_paired()) pair_rows(plan_.context, band.size(), slice, slice);
    return slice;
  }

  // dW += dh.T @ z. It may overwrite z.
  void to_projection(const Tile& tile, int i, Range band, Panels z, const Sums& sums, const Backward& call,
                     Prefetcher& ahead) const {
    if (plan_.is_paired()) pair_rows(tile.own.size(), band.size(), z, z);
    for_each_piece({0, plan_.context}, kGradientRows, [&](Range rows) {
      if (!plan_.sliced) {
        return form_dw(tile, rows, band.size(), z, adding_to(sums.projection[i].from(rows.begin, band.begin)),
                       ahead);
      }
      const View block = projection_view(plan_, call.grads.proj_weight, i, band.begin / kBlock);
      const Output dw(block.some_rows(rows.begin, rows.size()), weights_);
      form_dw(tile, rows, band.size(), z, storing_to(dw.from(0)), ahead);
      dw.flush();
    });
  }

  // Some rows of dh.T @ z go to `sink`.
  template <class Sink>
  [[gnu::noinline]] void form_dw(const Tile& tile, Range rows, Index width, Panels z, Sink sink,
                                 Prefetcher& ahead) const {
    const Index pitch = routing_.context_pitch, tokens = tile.own.size();
    if (plan_.is_paired()) {
      const ColumnMajor dh{dh_row_pairs_ + rows.begin, pitch};
      gemm_of_pairs(rows.size(), width, tokens, dh, z, sink, ahead);
    } else {
      const ColumnMajor dh{dh_ + tile.first_own_row() * pitch + rows.begin, pitch};
      gemm(rows.size(), width, tokens, dh, z, sink, ahead);
    }
  }

  // dz = dh @ W
  [[gnu::noinline]] void form_dz(Index seen, Index width, Panels projection, Prefetcher& ahead) const {
    auto sink = [dz = dz_, offsets = slots_.from(0)](Index t, Index c) DPR_LAMBDA {
      return [to = dz.at(0, c) + offsets[t]](Index j, Vec v) DPR_LAMBDA { store(to + j, v); };
    };
    if (plan_.is_paired()) {
      const RowMajor<> dh{dh_column_pairs_, pair_pitch()};
      gemm_of_pairs(seen, width, plan_.context, dh, projection, sink, ahead);
    } else {
      gemm(seen, width, plan_.context, RowMajor<>{dh_, routing_.context_pitch}, projection, sink, ahead);
    }
  }

  // dx = the modulation of dy + dh @ F
  [[gnu::noinline]] void folded_dx(Index tokens, Range band, const Weights& w, Panels dx,
                                   Prefetcher& ahead) const {
    const Index patterns = plan_.patterns, depth = plan_.context;
    const ColumnMajor pi{routing_.weights, routing_.token_pitch};
    const RowMajor<> dh{dh_, routing_.context_pitch};
    const Panels basis = w.scaled_basis.from(0, band.begin), folded = w.folded.from(0, band.begin);
    const RowList dy = dy_.tokens(band.begin);
    for_each_register_tile(tokens, band.size(), [&](auto& tile) DPR_LAMBDA {
      Routing::modulate_tile(tile, patterns, pi, basis, dy);
      fetch_next_strip(tile, tokens, depth, folded);
      tile.add_product(depth, dh, folded, ahead.take(depth));
      tile.visit(storing_to(dx));
    });
  }

  const Plan& plan_;
  Input x_, dy_;
  Padding padding_;
  Slots slots_;
  Routing routing_;
  float* dh_;               // [token][context_pitch]
  float* dh_column_pairs_;  // [token][pair_pitch]
  float* dh_row_pairs_;     // [pair of own tokens][context_pitch]
  float* dpatterns_;        // [pattern_pitch][token_pitch]
  float* drouting_;         // [K][token_pitch]
  float* radial_;           // [token]: the part of dc along c, which the normalisation takes out
  float* block_;            // [token][kBlockPitch]: dm, later dx on its way to another dtype
  Panels x_band_;           // [slot][band]
  Panels z_;                // [own token][band]
  Panels dz_;               // [slot][band]
  Panels dx_;               // [own token][band]: what the convolutions add to dx
  float* weights_;          // [d_c][kBlockPitch]: in a sliced call, a block of W or of its gradient
};

struct BackwardSpace {
  PerPart<Weights> weights;
  PerPart<BackwardWorker> workers;
  PerPart<Sums> sums;
  Index* starts;  // of packed sequences

  BackwardSpace(const Plan& plan, Arena& arena)
      : weights(plan, arena, plan.shares_weights()),
        workers(plan, arena),
        sums(plan, arena),
        starts(arena.take<Index>(plan.boundaries)) {}
};

inline void backward(const Backward& call, int threads, float* workspace) {
  Plan plan(call.shape, Pass::backward, threads);
  Arena arena(workspace);
  const BackwardSpace space(plan, arena);
  if (plan.boundaries) plan.layout.unpack(plan, call.cu_seqlens, space.starts);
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
