// Torch's tensors, read through DLPack and their Python attributes, so that the build needs no
// torch. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <memory>
#include <optional>
#include <rowgrad/rowgrad.hpp>
#include <string>
#include <vector>

namespace rowgrad::python {

namespace nb = nanobind;
using Address = uintptr_t;
using Sizes = std::vector<int64_t>;

// The first three are DType's.
enum class Element : uint8_t { fp32, fp16, bf16, int32, int64, byte, flag, other };

Element element_of(nb::handle dtype);
// Throws unless it is one of DType's.
DType dtype_of(nb::handle dtype, const char* what);
std::string text_of(nb::handle value);
// A name to keep, since looking one up by its letters costs more than the attribute.
inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// Returns a T that is made on first use and never freed. A static with an initializer could
// deadlock: an import may pass the GIL to a thread that then waits for that static's guard.
template <class T>
const T& made_once() {
  static const T* found = nullptr;
  if (found == nullptr) found = new T;
  return *found;
}

// A strided tensor, which it keeps alive.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(nb::object object);
  // One that torch has just made, which is ready for writing.
  Tensor(nb::object fresh, Sizes shape, Element element);
  // Whether its class is Tensor or Parameter, and no subclass.
  static bool has_plain_type(nb::handle object);
  // One of a plain type that is strided and on the CPU. A copy-on-write tensor gets its own memory.
  static std::optional<Tensor> if_plain(nb::handle object);

  const nb::object& object() const { return object_; }
  nb::object dtype() const;
  Element element() const { return element_; }
  int64_t dimensions() const { return detail::count_of(shape_); }
  int64_t size() const { return size_; }
  const Sizes& shape() const { return shape_; }
  std::string shape_text() const;
  // Makes one of the same dtype and device, which is a little faster than naming them. It is ready
  // for writing.
  Tensor new_empty(const Sizes& shape) const;

  // Call one of the next three before asking for the data.

  // Copies it unless its values lie in order and aligned. With `may_have_gaps`, they may be rows
  // with room between them, and a copy-on-write tensor stays shared.
  Tensor& for_reading(bool may_have_gaps = false);
  Tensor& for_reading_as_fp32();
  // Returns false if a kernel cannot write it where it lies.
  bool for_writing();

  template <class T>
  T* data() const {
    return static_cast<T*>(data_);
  }
  template <class T>
  Span<T> span() const {
    return {data<T>(), size_};
  }
  Output values() const { return {data_, extent_, static_cast<DType>(element_), row_stride_}; }
  Weights weights() const;

 private:
  struct Place {
    Address first;
    bool is_contiguous;
    std::array<int64_t, 2> strides;  // of the first two dimensions, unless it is contiguous
  };

  Place find_place(bool stays_shared) const;
  bool is_usable(bool may_have_gaps);
  void gather(const Place& place);
  void replace_by_copy(nb::handle dtype);

  nb::object object_;
  Sizes shape_;
  std::optional<Place> place_;       // if DLPack has described it
  std::shared_ptr<Sizes> gathered_;  // the copy that `gather` makes
  Element element_ = Element::other;
  int64_t size_ = 0;
  void* data_ = nullptr;
  int64_t extent_ = 0;  // in elements, gaps included
  int64_t row_stride_ = 0;
};

// A torch.device.
class Device {
 public:
  explicit Device(nb::object device);
  static const Device& host();

  bool operator==(const Device& other) const { return index_ == other.index_; }
  bool is_cpu() const { return index_ < 0; }
  int index() const { return is_cpu() ? 0 : index_; }
  void* current_stream() const;

  // Throws unless it is a strided tensor on this device.
  Tensor take(nb::handle tensor, const char* what) const;
  // The same, but a copy-on-write tensor stays shared.
  Tensor take_shared(nb::handle tensor, const char* what) const;
  // These are ready for writing.
  Tensor empty(const Sizes& shape, Element element) const;
  Tensor zeros(const Sizes& shape, Element element) const;
  Tensor table_of_zeros(const Sizes& shape, Element element) const;  // with huge pages
  Tensor upload(const void* host, int64_t bytes) const;              // without waiting
  // Calls a function of rowgrad._devices that makes a tensor here.
  Tensor make(const char* function, const Sizes& shape, Element element) const;

 private:
  Tensor made_by(nb::handle function, const Sizes& shape, Element element) const;

  nb::object device_;
  int index_;
};

}  // namespace rowgrad::python
