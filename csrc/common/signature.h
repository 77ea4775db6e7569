// Sums up a call's tensors in one string, by which dpr_kernels/dispatch/fast_path.py finds its plan.
#pragma once

#include <string>

#include "common/binding.h"

namespace dpr::binding {

class Signer {
 public:
  // Returns all that a plan can depend on, or None unless each tensor is None or plain: dense, of torch's
  // own type, not a lazy view, and within its storage. Offsets are left out, or a sliding window would be
  // new each time.
  py::object sign(Items tensors, bool with_requires_grad) const {
    std::string signature;
    signature.reserve(64 * tensors.size());
    for (int i = 0; i < tensors.size(); ++i) {
      if (tensors[i].is_none()) {
        signature += 'N';
      } else if (!append(tensors[i], with_requires_grad, signature)) {
        return py::none();
      }
    }
    return py::bytes(signature);
  }

 private:
  bool append(py::handle tensor, bool with_requires_grad, std::string& signature) const {
    const py::handle type = py::type::handle_of(tensor);
    if (type.ptr() != reinterpret_cast<PyObject*>(tensor_type) && !type.is(parameter_type_)) return false;
    View v{};
    if (exchange_api->view(tensor.ptr(), &v) != 0) {  // sparse, nested, meta, or a transform's wrapper
      PyErr_Clear();
      return false;
    }
    if (!v.data() || ask(tensor, is_neg_).ptr() == Py_True || overruns_storage(tensor, v)) return false;

    // Alignment chooses among GPU kernels, each of which has its own self-check.
    const bool unaligned = reinterpret_cast<uintptr_t>(v.data()) % 16;
    const bool trains = with_requires_grad && read(tensor, requires_grad_).ptr() == Py_True;
    const int32_t facts[] = {v.device_type, v.device_index, v.kind, v.bits, unaligned, trains, v.axes};
    signature += 'T';
    signature.append(reinterpret_cast<const char*>(facts), sizeof facts);
    signature.append(reinterpret_cast<const char*>(v.shape), v.axes * sizeof(int64_t));
    signature.append(reinterpret_cast<const char*>(v.strides), v.axes * sizeof(int64_t));
    return true;
  }

  // A tensor keeps its shape when its storage is freed or shrunk, as FSDP does between uses.
  bool overruns_storage(py::handle tensor, const View& v) const {
    int64_t last = ask(tensor, storage_offset_).cast<int64_t>();
    for (int axis = 0; axis < v.axes; ++axis) last += (v.shape[axis] - 1) * v.strides[axis];
    return (last + 1) * (v.bits / 8) > ask(ask(tensor, untyped_storage_), nbytes_).cast<int64_t>();
  }

  static py::object ask(py::handle object, py::handle method) {
    return owned(PyObject_CallOneArg(method.ptr(), object.ptr()));
  }
  static py::object read(py::handle object, py::handle property) {
    return owned(Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), object.ptr(), nullptr));
  }
  static py::object owned(PyObject* answer) {
    if (!answer) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(answer);
  }

  // Looked up once, and never released, as the module is never unloaded.
  static py::handle find(const char* name) {
    return py::module_::import("operator").attr("attrgetter")(name)(py::module_::import("torch")).release();
  }
  py::handle parameter_type_ = find("nn.Parameter");
  py::handle is_neg_ = find("Tensor.is_neg");
  py::handle requires_grad_ = find("Tensor.requires_grad");
  py::handle storage_offset_ = find("Tensor.storage_offset");
  py::handle untyped_storage_ = find("Tensor.untyped_storage");
  py::handle nbytes_ = find("UntypedStorage.nbytes");
};

}  // namespace dpr::binding
