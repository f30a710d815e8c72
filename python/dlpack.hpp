// DLPack's table of C functions, by which torch describes a tensor in one call. Each of its Python
// attributes costs about as much as that.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

namespace rowgrad::python {

class Describer {
 public:
  explicit Describer(nanobind::handle tensor_class) {
    const nanobind::object capsule =
        nanobind::getattr(tensor_class, "__dlpack_c_exchange_api__", nanobind::none());
    const auto* table =
        static_cast<const Table*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (table == nullptr) PyErr_Clear();
    while (table != nullptr && table->major != 1) table = table->earlier;
    if (table != nullptr) describe_ = table->describe;
  }

  // Returns false for a tensor without strided memory, and for every tensor if this torch has no
  // such table. The description holds until the tensor changes. Torch takes the call for a write,
  // so a copy-on-write tensor gets its own memory. The description does not show `Tensor.is_neg`.
  bool operator()(nanobind::handle tensor, nanobind::dlpack::dltensor& description) const {
    if (describe_ == nullptr) return false;
    if (describe_(tensor.ptr(), &description) == 0) return true;
    PyErr_Clear();
    return false;
  }

 private:
  using Describe = int (*)(void* tensor, nanobind::dlpack::dltensor* description);

  // How version 1 of DLPackExchangeAPI begins.
  struct Table {
    uint32_t major;
    uint32_t minor;
    const Table* earlier;
    void (*unused[3])();
    Describe describe;
  };

  Describe describe_ = nullptr;
};

}  // namespace rowgrad::python
