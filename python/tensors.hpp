// Torch's tensors, read through their Python attributes, so that the build needs no torch. All of
// it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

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

// A strided tensor, which it keeps alive.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(nb::object object);
  // One that torch has just made, which is ready for writing.
  Tensor(nb::object fresh, nb::tuple shape, Element element);

  const nb::object& object() const { return object_; }
  nb::object dtype() const;
  Element element() const { return element_; }
  int64_t dimensions() const { return nb::len(shape_); }
  int64_t size() const { return size_; }
  bool has_shape(const Sizes& shape) const;
  Sizes shape() const;
  std::string shape_text() const;

  // The rest needs one of the next three first.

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
  bool is_usable(bool may_have_gaps);
  void replace_by_copy(nb::handle dtype);

  nb::object object_;
  nb::tuple shape_ = nb::steal<nb::tuple>(nb::handle());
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
  // These are ready for writing.
  Tensor empty(const Sizes& shape, Element element) const;
  Tensor zeros(const Sizes& shape, Element element) const;
  Tensor upload(const void* host, int64_t bytes) const;  // without waiting
  // Calls a function of rowgrad._devices that makes a tensor here.
  Tensor make(const char* function, const Sizes& shape, Element element) const;

 private:
  Tensor made_by(nb::handle function, const Sizes& shape, Element element) const;

  nb::object device_;
  int index_;
};

}  // namespace rowgrad::python
