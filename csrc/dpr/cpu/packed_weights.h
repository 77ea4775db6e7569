// The parameters, laid out for the products. Packed on every call, so never stale. All are in fp32, except
// that a paired call holds the projection as bf16 pairs.
#pragma once

#include "cpu/convert.h"
#include "dpr/cpu/conv.h"

namespace dpr::DPR_ISA {

inline Panels take_panels(Arena& arena, Index rows, Index columns) {
  return Panels::packed(arena.take(Panels::packed_size(rows, columns)), rows, columns);
}

// Calls body(the strip's part of `view`, the strip) for each strip of `panels` in a part's share.
template <class Body>
DPR_INLINE void for_each_panel(const View& view, Panels panels, int part, int parts, Body body) {
  const Range mine = share(ceil_div(view.columns, kPanel), part, parts);
  for (Index column = mine.begin * kPanel; column < mine.end * kPanel; column += kPanel) {
    body(view.some_columns(column, min_of(kPanel, view.columns - column)), panels.at(0, column));
  }
}

inline void pack(const View& from, Panels to, int part = 0, int parts = 1) {
  for_each_panel(from, to, part, parts,
                 [&](const View& view, float* strip) { read(view, strip, to.row_step); });
}

// As `pack`, with neighbouring rows as bf16 pairs. A few rows at a time pass through L1 in fp32.
inline void pack_pairs(const View& from, Panels to, int part, int parts) {
  constexpr Index kRows = 32;
  alignas(64) float unpaired[kRows * kPanel];
  for_each_panel(from, to, part, parts, [&](const View& view, float* strip) {
    for_each_piece({0, view.rows}, kRows, [&](Range rows) {
      read(view.some_rows(rows.begin, rows.size()), unpaired, kPanel);
      pair_rows(rows.size(), view.columns, Panels::row_major(unpaired, kPanel),
                Panels::row_major(strip, to.row_step).from(rows.begin / 2, 0));
    });
  });
}

DPR_INLINE View transposed(const View& v) {
  return {v.array, v.offset, v.columns, v.rows, v.column_step, v.row_step};
}

DPR_INLINE View matrix(Array array, Index rows, Index columns) { return {array, 0, rows, columns, columns}; }

// One branch's [d_c, d] slice of the projection, or of its gradient.
DPR_INLINE View projection_view(const Plan& plan, Array array, int branch) {
  return {array, Index{branch} * plan.channels, plan.context, plan.channels,
          Index{plan.branches} * plan.channels};
}

// One block of channels of that.
DPR_INLINE View projection_view(const Plan& plan, Array array, int branch, Index block) {
  return projection_view(plan, array, branch).some_columns(block * kBlock, plan.block_width(block));
}

// Some of one branch's taps, or of their gradient, as [taps, d].
DPR_INLINE View taps_view(const Plan& plan, Array array, int branch, Index first, Index count) {
  return {array, first, count, plan.channels, 1, plan.width[branch]};
}

DPR_INLINE float dot(const float* a, const float* b, Index count) {
  Vec sum{};
  for (Index i = 0; i < count; i += kLanes) sum += load(a + i) * load(b + i);
  return sum_lanes(sum);
}

DPR_INLINE void scale(float* values, Index count, float factor) {
  for (Index i = 0; i < count; i += kLanes) store(values + i, load(values + i) * factor);
}

// F.normalize's factor for a vector with this norm.
DPR_INLINE float inverse_norm(float norm) { return 1.0f / max_of(norm, kNormEps); }

struct Weights {
  Index channel_pitch, context_pitch;
  float* taps[kMaxBranches];          // [taps][channel_pitch]
  float* conv_bias[kMaxBranches];     // [d]
  Panels projection[kMaxBranches]{};  // forward [d, d_c], backward [d_c, d]; not in a sliced call
  Panels folded{};                    // likewise, in a call that folds
  float* proj_bias;                   // [d_c]
  float* centroid_norms;              // [K]
  float* centroids;                   // [K][context_pitch], normalised
  Panels centroids_transposed;        // [d_c, K], normalised
  Panels scaled_basis;                // [K, d], times gamma
  float* basis;                       // [K][channel_pitch], backward only
  float* scalars;                     // tau, gamma

  Weights(const Plan& plan, Arena& arena)
      : channel_pitch(pitch_for(plan.channels)), context_pitch(plan.context_pitch()) {
    auto take_projection = [&] {
      return plan.is_forward() ? take_panels(arena, plan.depth(plan.channels), plan.context)
                               : take_panels(arena, plan.depth(plan.context), plan.channels);
    };
    for (int i = 0; i < plan.branches; ++i) {
      taps[i] = arena.take(plan.branch[i].taps * channel_pitch);
      conv_bias[i] = arena.take(plan.channels);
      if (!plan.sliced) projection[i] = take_projection();
    }
    if (plan.folds()) folded = plan.is_forward() ? projection[0] : take_projection();
    proj_bias = arena.take(plan.context);
    centroid_norms = arena.take(plan.patterns);
    centroids = arena.take(plan.patterns * context_pitch);
    centroids_transposed = take_panels(arena, plan.context, plan.patterns);
    scaled_basis = take_panels(arena, plan.patterns, plan.channels);
    basis = arena.take(plan.is_forward() ? 0 : plan.patterns * channel_pitch);
    scalars = arena.take(2);
  }

  float tau() const { return scalars[0]; }
  float gamma() const { return scalars[1]; }

  Filter filter(const Plan& plan, int i, Index channel) const {
    return {taps[i] + channel, channel_pitch, plan.branch[i].taps, plan.branch[i].before};
  }

  Panels bias(int i, Index channel) const { return Panels::row_major(conv_bias[i] + channel, 0); }

  // Parts that share a copy each pack some of the projection; the first and the last pack the rest.
  void fill(const Plan& plan, const Params& params, int part) const {
    const int parts = plan.sharers();
    part %= parts;
    for (int i = 0; !plan.sliced && i < plan.branches; ++i) {
      const View view = projection_view(plan, params.proj_weight, i);
      const auto pack_operands = plan.is_paired() ? pack_pairs : pack;
      pack_operands(plan.is_forward() ? transposed(view) : view, projection[i], (part + i) % parts, parts);
    }
    if (part == 0) fill_convolutions(plan, params);
    if (part == parts - 1) fill_routing(plan, params);
  }

 private:
  void fill_convolutions(const Plan& plan, const Params& params) const {
    for (int i = 0; i < plan.branches; ++i) {
      const Branch branch = plan.branch[i];
      read(taps_view(plan, params.conv_weight[i], i, branch.first_tap, branch.taps), taps[i], channel_pitch);
      read(matrix(params.conv_bias[i], 1, plan.channels), conv_bias[i], 0);
    }
    read(matrix(params.proj_bias, 1, plan.context), proj_bias, 0);
  }

  void fill_routing(const Plan& plan, const Params& params) const {
    scalars[0] = read_scalar(params.tau);
    scalars[1] = read_scalar(params.gamma);
    read(matrix(params.centroids, plan.patterns, plan.context), centroids, context_pitch);
    for (Index k = 0; k < plan.patterns; ++k) {
      float* row = centroids + k * context_pitch;
      centroid_norms[k] = __builtin_sqrtf(dot(row, row, plan.context));
      scale(row, plan.context, inverse_norm(centroid_norms[k]));
    }
    pack({floats(centroids), 0, plan.context, plan.patterns, 1, context_pitch}, centroids_transposed);

    const View patterns = matrix(params.basis, plan.patterns, plan.channels);
    if (!plan.is_forward()) read(patterns, basis, channel_pitch);
    pack(patterns, scaled_basis);
    for (Index c = 0; c < plan.channels; c += kLanes) {
      for (Index k = 0; k < plan.patterns; ++k)
        store(scaled_basis.at(k, c), load(scaled_basis.at(k, c)) * gamma());
    }
  }
};

}  // namespace dpr::DPR_ISA
