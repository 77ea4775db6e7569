// From a tile's pre-activation h to its routing weights, and on to the modulation. Both passes run this.
//
//   c = gelu(h),  cosine = c @ normalize(centroids).T / max(|c|, eps),  pi = softmax(tau * cosine)
//
// K is too small to fill vectors, so everything indexed by pattern is kept as [K][token]: the softmax then
// runs on whole vectors of tokens, with no reduction across lanes.
#pragma once

#include "common/gelu.h"
#include "cpu/math.h"
#include "dpr/cpu/packed_weights.h"

namespace dpr::DPR_ISA {

constexpr Index kPatternGroup = 8;  // dot products in flight, enough to hide the FMA's latency
// Cosines are formed this many tokens at a time. A compiler may round a lone row otherwise, and both passes
// must rank a token's patterns alike.
constexpr Index kFewestRows = 4;

struct Routing {
  Index context_pitch, pattern_pitch, token_pitch;
  float* context;   // [token][context_pitch]: h on entry, then c
  float* by_token;  // [token][pattern_pitch]: products with the patterns, before they are transposed
  float* norms;     // [token]: |c|
  float* scales;    // [token]: 1 / max(|c|, eps)
  float* cosines;   // [pattern_pitch][token_pitch]
  float* weights;   // [K][token_pitch]: pi
  float* largest;   // [top_k][kLanes]: a vector of tokens' logits, in falling order

  Routing(const Plan& plan, Arena& arena)
      : context_pitch(plan.context_pitch()),
        pattern_pitch(round_up<Index>(plan.patterns, max_of(kLanes, kPatternGroup))),
        token_pitch(pitch_for(round_up(plan.max_seen(), kBundleFloats))),
        context(arena.take(context_size(plan))),
        by_token(arena.take(token_pitch * pattern_pitch)),
        norms(arena.take(token_pitch)),
        scales(arena.take(token_pitch)),
        cosines(arena.take(pattern_pitch * token_pitch)),
        weights(arena.take(plan.patterns * token_pitch)),
        largest(arena.take(plan.top_k * kLanes)) {}

  Index context_size(const Plan& plan) const {
    return round_up(plan.max_seen(), kFewestRows) * context_pitch + kBundleFloats;
  }

  // Padding past a row's last vector is never written, but `activate` and `measure` run over it.
  void clear_context(const Plan& plan) const {
    if (context_pitch > whole_vectors(plan.context)) zero(context, context_size(plan));
  }

  Panels clear_by_token(Index tokens) const {
    zero(by_token, whole_vectors(tokens) * pattern_pitch);
    return Panels::row_major(by_token, pattern_pitch);
  }

  void transpose_by_token(Index tokens, float* to) const {
    read({floats(by_token), 0, pattern_pitch, whole_vectors(tokens), 1, pattern_pitch}, to, token_pitch);
  }

  // Backward also wants GELU's slopes, laid out as `context` is. Under top_k so does forward, only to run the
  // very same instructions: a different rounding could choose a different pattern.
  void route(const Plan& plan, const Weights& w, Index tokens, float* slopes) const {
    slopes ? activate<true>(tokens, slopes) : activate<false>(tokens, slopes);
    measure(tokens);
    multiply_add(round_up(tokens, kFewestRows), plan.patterns, plan.context,
                 RowMajor<>{context, context_pitch}, w.centroids_transposed, clear_by_token(tokens));
    transpose_by_token(tokens, cosines);
    softmax(plan, w.tau(), tokens);
  }

  // Fills a register tile with in * (1 + pi @ basis).
  template <class Registers>
  static DPR_INLINE void modulate_tile(Registers& tile, Index patterns, ColumnMajor pi, Panels basis,
                                       RowList in) {
    // For the next strip: rows this far apart are no stream that the hardware would see.
    DPR_UNROLL for (int r = 0; r < Registers::kRows; ++r)
        __builtin_prefetch(in.row(tile.row + r) + tile.column + kPanel);
    tile.add_product(patterns, pi, basis, NoPrefetch{});
    tile.visit([in](Index r, Index c) DPR_LAMBDA {
      return [from = in.row(r) + c](Index j, Vec& m) DPR_LAMBDA { m = load(from + j) * (1.0f + m); };
    });
  }

  // in * (1 + gamma * pi @ basis) goes to `sink`, for some channels of some tokens. Its rows count from the
  // first.
  template <class Sink>
  [[gnu::noinline]] void modulate(const Plan& plan, const Weights& w, Range tokens, Range channels,
                                  RowList in, Sink sink) const {
    const Index patterns = plan.patterns;
    const ColumnMajor pi{weights + tokens.begin, token_pitch};
    const Panels basis = w.scaled_basis.from(0, channels.begin);
    for_each_register_tile(tokens.size(), channels.size(), [&](auto& tile) DPR_LAMBDA {
      modulate_tile(tile, patterns, pi, basis, in.from(tokens.begin));
      tile.visit(sink);
    });
  }

 private:
  // Runs over rows and their padding as one array, which holds zeros wherever it holds no h.
  template <bool WithSlopes>
  [[gnu::noinline]] void activate(Index tokens, float* slopes) const {
    float* const values = context;
    const Index size = tokens * context_pitch, padded = round_up(size, kBundleFloats);
    zero(values + size, max_of(padded, round_up(tokens, kFewestRows) * context_pitch) - size);
    for (Index at = 0; at < padded; at += kBundleFloats) {
      const Gelu<Bundle> g = gelu<Math>(load_bundle(values + at));
      store(values + at, g.value);
      if constexpr (WithSlopes) store(slopes + at, g.slope);
    }
  }

  [[gnu::noinline]] void measure(Index tokens) const {
    for (Index t = 0; t < tokens; t += kLanes) {
      Vec squares[kLanes] = {};
      for (Index j = 0; j < context_pitch; j += kLanes) {
        DPR_UNROLL for (int i = 0; i < kLanes; ++i) {
          const Vec c = load(context + min_of(t + i, tokens - 1) * context_pitch + j);
          squares[i] += c * c;
        }
      }
      transpose(squares);
      DPR_UNROLL for (int i = 1; i < kLanes; ++i) squares[0] += squares[i];
      for (int i = 0; i < kLanes; ++i) norms[t + i] = __builtin_sqrtf(squares[0][i]);
    }
  }

  // Sets all but the k largest logits to -inf. Ties go to the first, and a NaN is always kept.
  DPR_INLINE void keep_largest(Index k, Index t, Index end) const {
    const Vec lowest = splat(-__builtin_inff());
    float *const first = largest, *const last = first + (k - 1) * kLanes, *const logits = weights;
    const Index pitch = token_pitch;
    for (float* place = first; place <= last; place += kLanes) store(place, lowest);
    for (Index at = t; at < end; at += pitch) {
      Vec sinking = load(logits + at);
      for (float* place = first; place <= last; place += kLanes) {
        const Vec held = load(place);
        store(place, sinking > held ? sinking : held);
        sinking = held < sinking ? held : sinking;
      }
    }
    const Vec bar = load(last);
    IntVec ties_kept{};  // a true comparison is -1
    for (float* place = first; place <= last; place += kLanes) ties_kept -= load(place) == bar;
    for (Index at = t; at < end; at += pitch) {
      const Vec logit = load(logits + at);
      const IntVec tied = logit == bar;
      ties_kept += tied;
      store(logits + at, (logit < bar) | (tied & (ties_kept < 0)) ? lowest : logit);
    }
  }

  // Leaves each logit's distance below the token's largest in `weights`, in powers of two.
  DPR_INLINE void score(Index patterns, Index top_k, float tau, Index t) const {
    const Index end = t + patterns * token_pitch;
    const Vec norm = load(norms + t);
    const Vec scale = 1.0f / (norm < kNormEps ? splat(kNormEps) : norm);
    store(scales + t, scale);
    Vec top = splat(-__builtin_inff());
    for (Index at = t; at < end; at += token_pitch) {
      const Vec cosine = load(cosines + at) * scale, logit = tau * cosine;
      store(cosines + at, cosine);
      store(weights + at, logit);
      top = logit > top ? logit : top;
    }
    if (top_k) keep_largest(top_k, t, end);
    for (Index at = t; at < end; at += token_pitch) store(weights + at, (load(weights + at) - top) * kLog2e);
  }

  [[gnu::noinline]] void softmax(const Plan& plan, float tau, Index tokens) const {
    const Index patterns = plan.patterns, padded = round_up(tokens, kBundleFloats);
    for (Index t = 0; t < tokens; t += kLanes) score(patterns, plan.top_k, tau, t);
    for (Index k = 0; k < patterns; ++k) zero(weights + k * token_pitch + tokens, padded - tokens);
    for (Index t = 0; t < tokens; t += kBundleFloats) {
      const Index end = t + patterns * token_pitch;
      Bundle total{};
      for (Index at = t; at < end; at += token_pitch) {
        const Bundle power = Math::exp2(load_bundle(weights + at));
        store(weights + at, power);
        total = total + power;
      }
      const Bundle share = Math::reciprocal(total);
      for (Index at = t; at < end; at += token_pitch) store(weights + at, load_bundle(weights + at) * share);
    }
  }
};

}  // namespace dpr::DPR_ISA
