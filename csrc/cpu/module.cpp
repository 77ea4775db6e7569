// dpr_kernels._cpu: picks an instruction set and releases the GIL. Compiled for the baseline.
#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/signature.h"
#include "cpu/features.h"
#include "cpu/kernels.h"
#include "dpr/binding.h"
#include "ridge/binding.h"

#ifndef _OPENMP
#include "cpu/pool.h"
#endif

namespace py = pybind11;
using namespace dpr;

namespace {

using Choices = std::vector<std::pair<std::string, const CpuKernels*>>;

// Best first. The compiler's probe also asks whether the OS saves the wide registers.
Choices runnable() {
  Choices found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such CPU has F16C
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
      found.emplace_back("avx512", &avx512::kernels);
    }
    found.emplace_back("avx2", &avx2::kernels);
  }
#endif
  found.emplace_back("baseline", &baseline::kernels);
  return found;
}

const CpuKernels& kernels(const std::string& instruction_set) {
  static const Choices choices = runnable();
  for (const auto& [name, kernels] : choices) {
    if (name == instruction_set) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set '" + instruction_set + "'");
}

// Binds `name(instruction_set, call, cu_seqlens, bf16_products, threads, workspace)`, where
// workspace(x, floats) returns a tensor of at least that size.
template <class Call>
void bind(py::module_& module, const char* name, Call (*parse)(const py::tuple&),
          void (*CpuKernels::*pass)(const Call&, int, float*)) {
  module.def(name, [=](const std::string& set, const py::tuple& arguments, py::handle cu_seqlens,
                       bool bf16_products, int threads, const py::function& workspace) {
    Call call = parse(arguments);
    const binding::View boundaries = binding::view(cu_seqlens);
    call.cu_seqlens = {boundaries.data(), boundaries.bits == 64};
    call.shape.boundaries = boundaries.axes ? boundaries.shape[0] : 0;
    call.shape.bf16_products = bf16_products;

    const CpuKernels& chosen = kernels(set);
    const int64_t floats = chosen.workspace(call.shape, threads, std::is_same_v<Call, Backward>);
    const py::object scratch = workspace(arguments[0], floats);
    float* memory = binding::view(scratch).data<float>();
    py::gil_scoped_release unlocked;
    (chosen.*pass)(call, threads, memory);
  });
}

bool signal_handler_raised() {
  py::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

// Throws what a signal handler raised while the kernel ran, such as KeyboardInterrupt.
template <class Kernel>
void launch_interruptibly(bool on_main_thread, Kernel kernel) {
  {
    py::gil_scoped_release unlocked;
    kernel(on_main_thread ? signal_handler_raised : nullptr);
  }
  if (PyErr_Occurred()) throw py::error_already_set();
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
  binding::connect_to_torch();
#ifdef _OPENMP
  m.attr("has_openmp") = true;
#else
  m.attr("has_openmp") = false;
#endif
  m.attr("has_bf16") = has_bf16_instructions();
  m.attr("bf16_is_faster") = bf16_is_faster();
  m.def("instruction_sets", [] {
    py::list names;
    for (const auto& choice : runnable()) names.append(choice.first);
    return names;
  });
  m.def("signature", [signer = binding::Signer()](py::handle tensors, bool with_requires_grad) {
    return signer.sign(tensors, with_requires_grad);
  });
  bind(m, "forward", binding::forward, &CpuKernels::forward);
  bind(m, "backward", binding::backward, &CpuKernels::backward);
  m.def("ridge_forward", [](const std::string& set, const py::tuple& arguments, int threads, bool on_main) {
    const ridge::Call call = binding::ridge_call(arguments);
    const auto kernel = kernels(set).ridge_forward;
    int64_t refused = 0;
    launch_interruptibly(on_main, [&](SignalCheck check) { refused = kernel(call, threads, check); });
    return refused < call.problems ? py::object(py::int_(refused)) : py::none();
  });
  m.def("ridge_backward", [](const std::string& set, const py::tuple& arguments, int threads, bool on_main) {
    const ridge::Call call = binding::ridge_call(arguments);
    const auto kernel = kernels(set).ridge_backward;
    launch_interruptibly(on_main, [&](SignalCheck check) { kernel(call, threads, check); });
  });
  m.def("saturate", [](const std::string& set, int64_t rounds, int threads) {
    return kernels(set).saturate(rounds, threads);
  });
}
