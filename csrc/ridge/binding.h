// Reads the tuple that dpr_kernels/ridge/native.py writes. Python has checked that the shapes agree.
#pragma once

#include <stdexcept>

#include "common/binding.h"
#include "ridge/problem.h"

namespace dpr::binding {

// None, or (address, element size, strides...)
inline ridge::Operand operand(py::handle words) {
  ridge::Operand operand{};
  if (words.is_none()) return operand;
  operand.data = pointer(integer(words, 0));
  operand.is_double = integer(words, 1) == sizeof(double);
  for (size_t i = 2; i < py::len(words); ++i) operand.stride[i - 2] = integer(words, i);
  return operand;
}

// (N, E, k, shift, gram, rhs, ridge, w), and for the backward pass (dw, dgram, drhs, dridge)
inline ridge::Call ridge_call(const py::tuple& t) {
  ridge::Call c{};
  c.problems = integer(t, 0), c.experts = int(integer(t, 1)), c.k = int(integer(t, 2));
  if (c.experts > ridge::kMaxExperts || (c.is_dense() && c.k != c.experts)) {
    throw std::invalid_argument("E or k is past what the solver was built for");
  }
  c.shift = t[3].cast<double>();
  ridge::Operand* operands[] = {&c.gram, &c.rhs, &c.ridge, &c.w, &c.dw, &c.dgram, &c.drhs, &c.dridge};
  for (size_t i = 4; i < t.size(); ++i) *operands[i - 4] = operand(t[i]);
  return c;
}

}  // namespace dpr::binding
