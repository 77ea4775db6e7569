// Reads the arguments of a DPR back end (dpr_kernels/dpr/operands.py). Python has checked that they agree.
#pragma once

#include <climits>
#include <stdexcept>

#include "common/binding.h"
#include "dpr/problem.h"

namespace dpr::binding {

inline int narrow(int64_t size) {
  if (size > INT_MAX) throw std::invalid_argument("d, d_c, K and each kernel width must be under 2^31");
  return int(size);
}

inline DType dtype(const View& v) {
  if (v.kind == kBfloatKind) return DType::bf16;
  return v.bits == 16 ? DType::f16 : DType::f32;
}

inline Array array(py::handle tensor) {
  const View v = view(tensor);
  return {v.data(), dtype(v)};
}

inline Strided strided(const View& v) {
  if (v.axes != 3) throw std::invalid_argument("x and dy must have three axes");
  return {v.data(), v.strides[0], v.strides[1], v.strides[2]};
}

// In the order of `Params.flat`, where the convolutions' biases may be left out.
inline Params params(Items flat, int branches) {
  const bool has_conv_biases = flat.size() == 2 * branches + 6;
  Params p{};
  int at = 0;
  for (int i = 0; i < branches; ++i) p.conv_weight[i] = array(flat[at++]);
  for (int i = 0; has_conv_biases && i < branches; ++i) p.conv_bias[i] = array(flat[at++]);
  for (Array* a : {&p.proj_weight, &p.proj_bias, &p.centroids, &p.basis, &p.tau, &p.gamma}) {
    *a = array(flat[at++]);
  }
  return p;
}

// `sizes` is (L, d, d_c, K, widths), and `options` is (n, causal, top_k, return_routing, history, ...).
inline Shape shape(const View& x, Items sizes, Items options) {
  const Items widths = sizes[4];
  if (widths.size() > kMaxBranches) throw std::invalid_argument("too many branches");
  Shape s{};
  s.sequences = x.shape[0];
  s.length = sizes[0].cast<int64_t>();
  s.channels = narrow(sizes[1].cast<int64_t>());
  s.context = narrow(sizes[2].cast<int64_t>());
  s.patterns = narrow(sizes[3].cast<int64_t>());
  s.branches = widths.size();
  for (int i = 0; i < s.branches; ++i) s.width[i] = narrow(widths[i].cast<int64_t>());
  s.causal = options[1].cast<bool>();
  s.dtype = dtype(x);
  s.top_k = options[2].is_none() ? 0 : options[2].cast<int>();
  s.history = options[4].cast<int64_t>();
  return s;
}

// Either pass's arguments start with (x, mask, params, sizes, options).
template <class Call>
Call inputs(Items arguments) {
  const View x = view(arguments[0]);
  Call call{};
  call.x = strided(x);
  call.mask = view(arguments[1]).data<uint8_t>();
  call.shape = shape(x, arguments[3], arguments[4]);
  call.params = params(arguments[2], call.shape.branches);
  return call;
}

// Then come (y, routing, preact).
inline Forward forward(const py::tuple& tuple) {
  const Items arguments(tuple);
  auto call = inputs<Forward>(arguments);
  call.y = view(arguments[5]).data();
  call.routing = view(arguments[6]).data<float>();
  call.preact = view(arguments[7]).data<float>();
  return call;
}

// Then come (preact, dy, drouting, dx, grads).
inline Backward backward(const py::tuple& tuple) {
  const Items arguments(tuple);
  auto call = inputs<Backward>(arguments);
  call.preact = view(arguments[5]).data<float>();
  call.dy = strided(view(arguments[6]));
  call.drouting = view(arguments[7]).data<float>();
  call.dx = view(arguments[8]).data();
  call.grads = params(arguments[9], call.shape.branches);
  return call;
}

}  // namespace dpr::binding
