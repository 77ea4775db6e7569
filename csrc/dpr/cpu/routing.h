// From a tile's pre-activation h to its routing weights, and on to the modulation. Both passes run this.
//
//   c = gelu(h),  cosine = c @ normalize(centroids).T / max(|c|, eps),  pi = softmax(tau * cosine)
//
// K is too small to fill vectors, so everything indexed by pattern is kept as [K][token]: the softmax then
// runs on whole vectors of tokens, with no reduction across lanes.
#pragma once

#include "common/gelu.h"
#include "cpu/math.h"
#include "dpr/cpu/weights.h"

namespace dpr::DPR_ISA {

struct Routing {
  Index context_pitch, pattern_pitch, token_pitch;
  float* context;   // [token][context_pitch]: h on entry, then c
  float* by_token;  // [token][pattern_pitch]: products with the patterns, before they are transposed
  float* norms;     // [token]: |c|
  float* scales;    // [token]: 1 / max(|c|, eps)
  float* cosines;   // [pattern_pitch][token_pitch]
  float* weights;   // [K][token_pitch]: pi

  Routing(const Plan& plan, Arena& arena)
      : context_pitch(plan.context_pitch()),
        pattern_pitch(whole_vectors(plan.patterns)),
        token_pitch(pitch_for(round_up(plan.max_seen(), kBundleFloats))),
        context(arena.take(context_size(plan))),
        by_token(arena.take(token_pitch * pattern_pitch)),
        norms(arena.take(token_pitch)),
        scales(arena.take(token_pitch)),
        cosines(arena.take(pattern_pitch * token_pitch)),
        weights(arena.take(plan.patterns * token_pitch)) {}

  Index context_size(const Plan& plan) const { return plan.max_seen() * context_pitch + kBundleFloats; }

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

  // Backward also wants GELU's slopes, laid out as `context` is.
  template <Pass pass>
  void route(const Plan& plan, const Weights& w, Index tokens, float* slopes = nullptr) const {
    activate<pass>(tokens, slopes);
    measure(tokens);
    multiply_add(tokens, plan.patterns, plan.context, {context, context_pitch, 1}, w.centroids_transposed,
                 clear_by_token(tokens));
    transpose_by_token(tokens, cosines);
    softmax(plan.patterns, w.tau(), tokens);
  }

  // out[row] = in[row] * (1 + gamma * pi @ basis), for one block of channels and `rows` tokens from `first`.
  // Row i of `in` starts at offsets[i].
  [[gnu::noinline]] void modulate(const Plan& plan, const Weights& w, Index block, Index first, Index rows,
                                  const float* in, const Index* offsets, float* out, Index pitch) const {
    // A few rows at a time, so that `out` is written in order.
    for (Index top = 0; top < rows; top += kTileRows, offsets += kTileRows, out += kTileRows * pitch) {
      gemm(min_of(kTileRows, rows - top), plan.block_width(block), plan.patterns,
           {weights + first + top, 1, token_pitch}, w.scaled_basis.from(0, block * kBlock),
           [=](Index r, Index c, Vec m)
               DPR_LAMBDA { store(out + r * pitch + c, load(in + offsets[r] + c) * (1.0f + m)); });
    }
  }

 private:
  // Runs over rows and their padding as one array, which holds zeros wherever it holds no h.
  template <Pass pass>
  [[gnu::noinline]] void activate(Index tokens, float* slopes) const {
    float* const values = context;
    const Index size = tokens * context_pitch, padded = round_up(size, kBundleFloats);
    zero(values + size, padded - size);
    for (Index at = 0; at < padded; at += kBundleFloats) {
      const Gelu<Bundle> g = gelu<Math>(load_bundle(values + at));
      store(values + at, g.value);
      if constexpr (pass == Pass::backward) store(slopes + at, g.slope);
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

  // Leaves each logit's distance below the token's largest in `weights`, in powers of two.
  DPR_INLINE void score(Index patterns, float tau, Index t) const {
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
    for (Index at = t; at < end; at += token_pitch) store(weights + at, (load(weights + at) - top) * kLog2e);
  }

  [[gnu::noinline]] void softmax(Index patterns, float tau, Index tokens) const {
    const Index padded = round_up(tokens, kBundleFloats);
    for (Index t = 0; t < tokens; t += kLanes) score(patterns, tau, t);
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
