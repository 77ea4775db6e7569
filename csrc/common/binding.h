// Reads torch's tensors without linking torch, through the C exchange API of DLPack 1.x.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>

namespace dpr::binding {

namespace py = pybind11;

// Laid out as DLPack's DLTensor. It borrows the tensor's sizes, so read it before the GIL is released.
struct View {
  char* memory;
  int32_t device_type, device_index;
  int32_t axes;
  uint8_t kind, bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;  // in elements
  uint64_t byte_offset;

  template <class T = void>
  T* data() const {
    return reinterpret_cast<T*>(memory + byte_offset);
  }
};

constexpr int kBfloatKind = 4;  // DLPack's code

// Laid out as the start of DLPackExchangeAPI.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void* unused[3];
  int (*view)(void* tensor, View* out);  // sets a Python error unless it returns 0
};

inline const ExchangeApi* exchange_api;
inline PyTypeObject* tensor_type;

// A module calls this as it loads.
inline void connect_to_torch() {
  py::object type = py::module_::import("torch").attr("Tensor");
  exchange_api = py::capsule(type.attr("__dlpack_c_exchange_api__")).get_pointer<ExchangeApi>();
  while (exchange_api && exchange_api->major != 1) exchange_api = exchange_api->older;
  if (!exchange_api || !exchange_api->view) throw std::runtime_error("this torch lacks DLPack 1.x's C API");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

// None gives a null address and no axes.
inline View view(py::handle tensor) {
  View found{};
  if (tensor.is_none()) return found;
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) throw py::type_error("expected a tensor or None");
  if (exchange_api->view(tensor.ptr(), &found) != 0) throw py::error_already_set();
  return found;
}

// A tuple or a list, read through the C API: pybind11's accessors would cost a small call microseconds.
class Items {
 public:
  Items(py::handle sequence) : sequence_(sequence.ptr()) {
    if (!PyTuple_Check(sequence_) && !PyList_Check(sequence_))
      throw py::type_error("expected a tuple or list");
  }
  int size() const { return int(PySequence_Fast_GET_SIZE(sequence_)); }
  py::handle operator[](int i) const {
    if (i >= size()) throw py::index_error("too few arguments");
    return PySequence_Fast_GET_ITEM(sequence_, i);
  }

 private:
  PyObject* sequence_;
};

}  // namespace dpr::binding
