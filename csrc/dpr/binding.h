// Reads the tuples that dpr_kernels/dpr/native.py writes. Python has checked that the shapes agree.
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

inline Shape shape(const py::tuple& t) {
  const py::tuple widths = t[5];
  if (widths.size() > kMaxBranches) throw std::invalid_argument("too many convolutions");
  Shape s{};
  s.sequences = integer(t, 0);
  s.length = integer(t, 1);
  s.channels = narrow(integer(t, 2));
  s.context = narrow(integer(t, 3));
  s.patterns = narrow(integer(t, 4));
  s.branches = int(widths.size());
  for (int i = 0; i < s.branches; ++i) s.width[i] = narrow(integer(widths, i));
  s.causal = integer(t, 6);
  s.dtype = DType(integer(t, 7));
  s.top_k = narrow(integer(t, 8));
  s.history = integer(t, 9);
  if (t.size() > 10) s.boundaries = integer(t, 10);
  if (t.size() > 11) s.bf16_products = integer(t, 11);
  return s;
}

inline Strided strided(const py::tuple& t) {
  return {pointer(integer(t, 0)), integer(t, 1), integer(t, 2), integer(t, 3)};
}

inline Offsets offsets(const py::tuple& t) { return {pointer(integer(t, 0)), integer(t, 1) != 0}; }

inline Params params(const py::list& words, int branches) {
  size_t at = 0;
  auto next = [&] {
    at += 2;
    return Array{pointer(integer(words, at - 2)), DType(integer(words, at - 1))};
  };
  const bool has_conv_biases = words.size() == size_t(2 * (2 * branches + 6));
  Params p{};
  for (int i = 0; i < branches; ++i) p.conv_weight[i] = next();
  for (int i = 0; has_conv_biases && i < branches; ++i) p.conv_bias[i] = next();
  for (Array* a : {&p.proj_weight, &p.proj_bias, &p.centroids, &p.basis, &p.tau, &p.gamma}) *a = next();
  return p;
}

// (shape, params, x, mask, y, routing, preact[, cu_seqlens])
inline Forward forward(const py::tuple& t) {
  const Shape s = shape(t[0]);
  return {s,
          params(t[1], s.branches),
          strided(t[2]),
          pointer(integer(t, 4)),
          pointer<float>(integer(t, 5)),
          pointer<float>(integer(t, 6)),
          pointer<uint8_t>(integer(t, 3)),
          s.boundaries ? offsets(t[7]) : Offsets{}};
}

// (shape, params, x, mask, preact, dy, drouting, dx, grads[, cu_seqlens])
inline Backward backward(const py::tuple& t) {
  const Shape s = shape(t[0]);
  return {s,
          params(t[1], s.branches),
          strided(t[2]),
          pointer<float>(integer(t, 4)),
          strided(t[5]),
          pointer<float>(integer(t, 6)),
          pointer(integer(t, 7)),
          params(t[8], s.branches),
          pointer<uint8_t>(integer(t, 3)),
          s.boundaries ? offsets(t[9]) : Offsets{}};
}

}  // namespace dpr::binding
