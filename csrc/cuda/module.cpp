// dpr_kernels._cuda. The caller makes the tensors' device current, and lends a workspace and a stream.
#include <pybind11/pybind11.h>

#include "cuda/launch.h"
#include "dpr/binding.h"
#include "dpr/cuda/plan.h"
#include "ridge/binding.h"
#include "ridge/cuda.h"

namespace dpr::cuda {
namespace {

namespace py = pybind11;

template <class Launches>
void on_device(int device, int64_t stream, Launches launches) {
  py::gil_scoped_release unlocked;
  check(cudaSetDevice(device), "cudaSetDevice");  // a new thread has no context until it asks for one
  launches(reinterpret_cast<cudaStream_t>(stream));
}

int shared_limit(int device) {
  int bytes = 0;
  const cudaDeviceAttr attribute = cudaDevAttrMaxSharedMemoryPerBlockOptin;
  check(cudaDeviceGetAttribute(&bytes, attribute, device), "cudaDeviceGetAttribute");
  return bytes;
}

// Binds `name(call, device, stream, multiprocessors, precision, allocate)`, where allocate(bytes) returns a
// tensor. It is dropped on return, which is safe: torch reuses its memory only for later work on the stream.
template <class Call>
void bind(py::module_& module, const char* name, Call (*parse)(const py::tuple&),
          void (*run)(const Call&, const Plan&, cudaStream_t)) {
  module.def(name, [=](const py::tuple& arguments, int device, int64_t stream, int multiprocessors,
                       int precision, const py::function& allocate) {
    const Call call = parse(arguments);
    Plan plan = make_plan(call, {multiprocessors, shared_limit(device)}, Precision(precision));
    const py::object workspace = allocate(plan.workspace_bytes);
    plan.workspace = binding::view(workspace).data<char>();
    on_device(device, stream, [&](cudaStream_t on) { run(call, plan, on); });
  });
}

// Binds `name(call, device, stream)`.
void bind(py::module_& module, const char* name, void (*run)(const ridge::Call&, cudaStream_t)) {
  module.def(name, [=](const py::tuple& arguments, int device, int64_t stream) {
    const ridge::Call call = binding::ridge_call(arguments);
    on_device(device, stream, [&](cudaStream_t on) { run(call, on); });
  });
}

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "cudaDriverGetVersion");
  return version;
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  binding::connect_to_torch();
  bind(module, "dpr_forward", binding::forward, run_forward);
  bind(module, "dpr_backward", binding::backward, run_backward);
  bind(module, "ridge_forward", ridge::run_forward);
  bind(module, "ridge_backward", ridge::run_backward);
  module.def("driver_version", driver_version, "As 1000 * major + 10 * minor, or 0 with no driver.");
  module.attr("runtime_version") = CUDART_VERSION;
  module.attr("architectures") = DPR_ARCHITECTURES;  // as "75 80", in rising order
  module.attr("max_channels") = kMaxChannels;
  module.attr("max_context") = kMaxContext;
  module.attr("max_patterns") = kMaxPatterns;
  module.attr("max_width") = kMaxWidth;
}

}  // namespace dpr::cuda
