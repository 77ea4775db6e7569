// Reads the arguments of a solver back end (dpr_kernels/ridge/operands.py). Python has checked that they
// agree.
#pragma once

#include <stdexcept>

#include "common/binding.h"
#include "ridge/problem.h"

namespace dpr::binding {

inline ridge::Operand operand(py::handle tensor) {
  const View v = view(tensor);
  ridge::Operand operand{v.data(), v.bits == 64, {}};
  for (int axis = 0; axis < min_of(v.axes, 3); ++axis) operand.stride[axis] = v.strides[axis];
  return operand;
}

// (gram, rhs, ridge, shift, k, w), and for the backward pass (dw, dgram, drhs, dridge)
inline ridge::Call ridge_call(const py::tuple& tuple) {
  const Items arguments(tuple);
  const View rhs = view(arguments[1]);
  if (rhs.axes != 2) throw std::invalid_argument("rhs must have two axes");
  ridge::Call c{};
  c.problems = rhs.shape[0], c.experts = int(rhs.shape[1]);
  c.shift = arguments[3].cast<double>(), c.k = arguments[4].cast<int>();
  if (c.experts > ridge::kMaxExperts || (c.is_dense() && c.k != c.experts)) {
    throw std::invalid_argument("E or k is past what the solver was built for");
  }
  c.gram = operand(arguments[0]), c.rhs = operand(arguments[1]), c.ridge = operand(arguments[2]);
  int at = 5;
  for (ridge::Operand* o : {&c.w, &c.dw, &c.dgram, &c.drhs, &c.dridge}) {
    if (at < arguments.size()) *o = operand(arguments[at++]);
  }
  return c;
}

}  // namespace dpr::binding
