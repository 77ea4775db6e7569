// Gradients through the optimality conditions on the solution's support, for host and device.
//
// There, G w - b is constant. So with v the minimiser of v'Gv - 2 dw'v over sum(v) = 0 on the support,
//   db = v,   dG = -(v w' + w v') / 2,   dridge = -v'w.
#pragma once

#include "ridge/search.h"

namespace dpr::ridge {

template <int kExperts, int kMost, class SupportFactor = Factor<double, kMost>>
struct Adjoint {
  static constexpr bool kTakesDense = kMost > kMaxSupport;

  double w[kExperts], v[kExperts];  // in the caller's order; v arrives as dw
  // One thread's scratch. On a GPU's stack it would be set aside for every thread that the card can hold.
  SupportFactor factor;
  double x[kMost];
};

// `w` may be anything that a caller of torch.ops sends, so it is not trusted to have 1 to k positive entries.
template <class Order, class Scratch>
DPR_INLINE void solve_adjoint(const Call& call, Staged<double> p, const Order& order, double scale,
                              Scratch& adjoint) {
  auto& f = adjoint.factor;
  double* x = adjoint.x;
  int size = 0;
  DPR_ROLLED for (int place = 0; place < call.experts; ++place) {
    const int e = order.expert[place];
    if (adjoint.w[e] > 0 && size < call.k) f.place[size] = place, x[size++] = adjoint.v[e];
    adjoint.v[e] = scale ? 0 : kNaN;
  }
  if (!scale || !size) return;
  if (Scratch::kTakesDense && call.is_dense()) add_dense_ridge(p, call.experts);
  DPR_ROLLED for (int i = 0; i < size; ++i) f.extend(p, i, -1);  // the forward pass has judged these pivots
  f.substitute_forward(size, x);
  DPR_ROLLED for (int i = 1; i < size; ++i) x[i] *= f.inverse[i];
  f.substitute_back(size, x, 0, x);
  DPR_ROLLED for (int i = 0; i < size; ++i) adjoint.v[order.expert[f.place[i]]] = scale * x[i];
}

template <class Team, class Order, class Scratch>
DPR_INLINE void differentiate(const Call& call, int64_t n, Team team, Order& order, Staged<double> p,
                              Scratch& adjoint) {
  const int experts = call.experts;
  const double *w = adjoint.w, *v = adjoint.v;
  DPR_ROLLED for (int i = team.rank(); i < experts; i += team.size()) {
    adjoint.w[i] = call.w(n, i), adjoint.v[i] = call.dw(n, i);
  }
  const double scale = stage(call, n, team, order, p);
  if (team.rank() == 0) solve_adjoint(call, p, order, scale, adjoint);
  team.sync();
  DPR_ROLLED for (int i = 0; call.dgram.data && i < experts; ++i) {
    DPR_ROLLED for (int j = team.rank(); j < experts; j += team.size()) {
      call.dgram.set(-0.5 * (v[i] * w[j] + w[i] * v[j]), n, i, j);
    }
  }
  DPR_ROLLED for (int i = team.rank(); call.drhs.data && i < experts; i += team.size())
      call.drhs.set(v[i], n, i);
  if (call.dridge.data && team.rank() == 0) {
    double sum = 0;
    DPR_ROLLED for (int i = 0; i < experts; ++i) sum -= v[i] * w[i];
    call.dridge.set(sum, n);
  }
}

}  // namespace dpr::ridge
