// The parameter gradients. Each part sums its own tokens; the parts are then added in a fixed order, so
// repeated runs are bitwise equal.
#pragma once

#include "dpr/cpu/packed_weights.h"

namespace dpr::DPR_ISA {

// One part's sums, laid out as the backward pass's Weights are.
struct Sums {
  Panels projection[kMaxBranches]{};  // [d_c, d]; not in a sliced call
  float* small;                       // the rest follow one another from here on
  float* convolution[kMaxBranches];   // [taps + 1][channel_pitch]; the last row is the bias's
  Panels basis;                       // before the factor gamma
  float* proj_bias;                   // from here on, the parts of a sliced call all hold the same
  float* centroids;                   // with respect to the normalised centroids
  float* tau;                         // a vector of partial sums
  float* gamma;                       // likewise
  float* end;

  Sums(const Plan& plan, Arena& arena) {
    for (int i = 0; !plan.sliced && i < plan.branches; ++i) {
      projection[i] = take_panels(arena, plan.context, plan.channels);
    }
    arena.leave_no_gaps();
    small = arena.take(0);
    for (int i = 0; i < plan.branches; ++i) {
      convolution[i] = arena.take((plan.branch[i].taps + 1) * pitch_for(plan.channels));
    }
    basis = take_panels(arena, plan.patterns, plan.channels);
    proj_bias = arena.take(plan.context);
    centroids = arena.take(plan.patterns * plan.context_pitch());
    tau = arena.take(kLanes);
    gamma = arena.take(kLanes);
    end = arena.take(0);
  }

  static bool wants_convolution(const Params& grads, int i) {
    return grads.conv_weight[i].data || grads.conv_bias[i].data;
  }

  // Whether any gradient comes from dh.T @ z.
  static bool wants_projection(const Plan& plan, const Params& grads) {
    bool wanted = grads.proj_weight.data;
    for (int i = 0; plan.folds() && i < plan.branches; ++i) wanted |= wants_convolution(grads, i);
    return wanted;
  }

  void clear(const Plan& plan, const Params& grads) const {
    zero(small, end - small);
    for (int i = 0; !plan.sliced && wants_projection(plan, grads) && i < plan.products(); ++i) {
      zero(projection[i].data, Panels::packed_size(plan.context, plan.channels));
    }
  }
};

// Adds the other parts' sums to the first's, and writes them out in each parameter's own layout and dtype.
class Reduction {
 public:
  Reduction(const Plan& plan, const PerPart<Sums>& parts, const Weights& weights, const Params& grads)
      : plan_(plan), sums_(parts[0]), part_step_(parts.step()), w_(weights), grads_(grads) {}

  void run(int part) const {
    for (int i = 0; !plan_.sliced && grads_.proj_weight.data && i < plan_.branches; ++i) {
      const Panels panels = sums_.projection[i];
      for_each_panel(projection_view(plan_, grads_.proj_weight, i), panels, (part + i) % plan_.parts,
                     plan_.parts, [&](const View& view, float* strip) {
                       add_parts(strip, view.rows * panels.row_step);
                       write(strip, panels.row_step, view);
                     });
    }
    if (part != 0) return;
    add_parts(sums_.small, (plan_.sliced ? sums_.proj_bias : sums_.end) - sums_.small);
    for (int i = 0; i < plan_.branches; ++i) write_convolution(i);
    write(sums_.proj_bias, 0, matrix(grads_.proj_bias, 1, plan_.context));
    if (grads_.centroids.data) write_centroids();
    if (grads_.basis.data) write_basis();
    write_scalar(sum_lanes(load(sums_.tau)), grads_.tau);
    write_scalar(sum_lanes(load(sums_.gamma)), grads_.gamma);
  }

 private:
  void add_parts(float* first, Index count) const {
    for (int part = 1; part < plan_.parts; ++part) add(first, first + part * part_step_, count);
  }

  void write_convolution(int i) const {
    const Branch branch = plan_.branch[i];
    const Array weight = grads_.conv_weight[i];
    const float* taps = sums_.convolution[i];
    if (branch.taps < plan_.width[i]) clear(weight, Index{plan_.channels} * plan_.width[i]);
    write(taps, w_.channel_pitch, taps_view(plan_, weight, i, branch.first_tap, branch.taps));
    write(taps + branch.taps * w_.channel_pitch, 0, matrix(grads_.conv_bias[i], 1, plan_.channels));
  }

  void write_centroids() const {
    for (Index k = 0; k < plan_.patterns; ++k) {
      float* row = sums_.centroids + k * w_.context_pitch;
      const float* unit = w_.centroids + k * w_.context_pitch;
      const float norm = w_.centroid_norms[k], scale = inverse_norm(norm);
      const float along = norm < kNormEps ? 0.0f : dot(row, unit, plan_.context);
      for (Index j = 0; j < plan_.context; j += kLanes) {
        store(row + j, (load(row + j) - along * load(unit + j)) * scale);
      }
    }
    write(sums_.centroids, w_.context_pitch, matrix(grads_.centroids, plan_.patterns, plan_.context));
  }

  void write_basis() const {
    const Panels panels = sums_.basis;
    for_each_panel(matrix(grads_.basis, plan_.patterns, plan_.channels), panels, 0, 1,
                   [&](const View& view, float* strip) {
                     scale(strip, view.rows * panels.row_step, w_.gamma());
                     write(strip, panels.row_step, view);
                   });
  }

  const Plan& plan_;
  Sums sums_;
  Index part_step_;
  const Weights& w_;
  const Params& grads_;
};

}  // namespace dpr::DPR_ISA
