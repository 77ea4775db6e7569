// dpr_kernels._cpu: picks an instruction set and releases the GIL. Compiled for the baseline.
#include <pybind11/pybind11.h>

#include <string>
#include <utility>
#include <vector>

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

template <class Call>
void launch(void (*kernel)(const Call&, int, float*), const Call& call, int threads, int64_t workspace) {
  py::gil_scoped_release unlocked;
  kernel(call, threads, binding::pointer<float>(workspace));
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
#ifdef _OPENMP
  m.attr("has_openmp") = true;
#else
  m.attr("has_openmp") = false;
#endif
  m.attr("bf16_is_faster") = bf16_is_faster();
  m.def("instruction_sets", [] {
    py::list names;
    for (const auto& choice : runnable()) names.append(choice.first);
    return names;
  });
  m.def("workspace", [](const std::string& set, const py::tuple& shape, int threads, bool backward) {
    return kernels(set).workspace(binding::shape(shape), threads, backward);
  });
  m.def("forward", [](const std::string& set, const py::tuple& call, int threads, int64_t workspace) {
    launch(kernels(set).forward, binding::forward(call), threads, workspace);
  });
  m.def("backward", [](const std::string& set, const py::tuple& call, int threads, int64_t workspace) {
    launch(kernels(set).backward, binding::backward(call), threads, workspace);
  });
  m.def("ridge_forward", [](const std::string& set, const py::tuple& words, int threads, bool on_main) {
    const ridge::Call call = binding::ridge_call(words);
    const auto kernel = kernels(set).ridge_forward;
    int64_t refused = 0;
    launch_interruptibly(on_main, [&](SignalCheck check) { refused = kernel(call, threads, check); });
    return refused < call.problems ? py::object(py::int_(refused)) : py::none();
  });
  m.def("ridge_backward", [](const std::string& set, const py::tuple& words, int threads, bool on_main) {
    const ridge::Call call = binding::ridge_call(words);
    const auto kernel = kernels(set).ridge_backward;
    launch_interruptibly(on_main, [&](SignalCheck check) { kernel(call, threads, check); });
  });
  m.def("saturate", [](const std::string& set, int64_t rounds, int threads) {
    return kernels(set).saturate(rounds, threads);
  });
}
