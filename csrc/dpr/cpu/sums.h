// The parameter gradients. Each part sums its own tokens; the parts are then added in a fixed order, so
// repeated runs are bitwise equal.
#pragma once

#include "dpr/cpu/weights.h"

namespace dpr::DPR_ISA {

// One part's sums, laid out as the backward pass's Weights are.
struct Sums {
  Panels projection[kMaxBranches];  // [d_c, d]; the rest follow one another from `small` on
  float* small;
  float* taps[kMaxBranches];
  float* conv_bias[kMaxBranches];
  float* proj_bias;
  float* centroids;  // with respect to the normalised centroids
  Panels basis;      // before the factor gamma
  float* tau;        // a vector of partial sums
  float* gamma;      // likewise
  float* end;

  Sums(const Plan& plan, Arena& arena) {
    arena.leave_no_gaps();
    for (int i = 0; i < plan.branches; ++i) projection[i] = take_panels(arena, plan.context, plan.channels);
    small = arena.take(0);
    for (int i = 0; i < plan.branches; ++i) {
      taps[i] = arena.take(plan.branch[i].taps * pitch_for(plan.channels));
      conv_bias[i] = arena.take(plan.channels);
    }
    proj_bias = arena.take(plan.context);
    centroids = arena.take(plan.patterns * whole_vectors(plan.context));
    basis = take_panels(arena, plan.patterns, plan.channels);
    tau = arena.take(kLanes);
    gamma = arena.take(kLanes);
    end = arena.take(0);
  }

  static bool needs_projection(const Plan& plan, const Params& grads) {
    return grads.proj_weight.data || (plan.folds() && grads.conv_weight[0].data);
  }

  void clear(const Plan& plan, const Params& grads) const {
    float* start = needs_projection(plan, grads) ? projection[0].data : small;
    zero(start, end - start);
  }
};

// Adds the other parts' sums to the first's, and writes them out in each parameter's own layout and dtype.
class Reduction {
 public:
  Reduction(const Plan& plan, const PerPart<Sums>& parts, const Weights& weights, const Params& grads)
      : plan_(plan), sums_(parts[0]), part_step_(parts.step()), w_(weights), grads_(grads) {}

  void run(int part) const {
    for (int i = 0; grads_.proj_weight.data && i < plan_.branches; ++i) {
      const Panels panels = sums_.projection[i];
      for_each_panel(projection_view(plan_, grads_.proj_weight, i), panels, (part + i) % plan_.parts,
                     plan_.parts, [&](const View& view, float* strip) {
                       add_parts(strip, view.rows * panels.row_step);
                       write(strip, panels.row_step, view);
                     });
    }
    if (part != 0) return;
    add_parts(sums_.small, sums_.end - sums_.small);
    for (int i = 0; i < plan_.branches; ++i) write_convolution(i);
    write(sums_.proj_bias, 0, matrix(grads_.proj_bias, 1, plan_.context));
    if (grads_.centroids.data) write_centroids();
    if (grads_.basis.data) write_basis();
    write_scalar(sum_lanes(load(sums_.tau)), grads_.tau);
    write_scalar(sum_lanes(load(sums_.gamma)), grads_.gamma);
  }

 private:
  void add_parts(float* first, Index count) const {
    for (int part = 1; part < plan_.parts; ++part) {
      const float* other = first + part * part_step_;
      for (Index i = 0; i < count; i += kLanes) add_to(first + i, load(other + i));
    }
  }

  void write_convolution(int i) const {
    const Branch branch = plan_.branch[i];
    const Array weight = grads_.conv_weight[i];
    float* bias = sums_.conv_bias[i];  // all zeros so far
    if (branch.taps < plan_.width[i]) write(bias, 0, taps_view(plan_, weight, i, 0, plan_.width[i]));
    write(sums_.taps[i], w_.channel_pitch, taps_view(plan_, weight, i, branch.first_tap, branch.taps));
    if (!grads_.conv_bias[i].data) return;
    // The sum of dz over tokens is the sum of dh, projected back.
    multiply_add(1, plan_.channels, plan_.context, {sums_.proj_bias, 0, 1}, w_.projection[i],
                 Panels::row_major(bias, 0));
    write(bias, 0, matrix(grads_.conv_bias[i], 1, plan_.channels));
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
