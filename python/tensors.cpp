#include "tensors.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <numeric>

#include "dlpack.hpp"

namespace rowgrad::python {
namespace {

using detail::require;

constexpr std::array dtype_names{"float32", "float16", "bfloat16", "int32",
                                 "int64",   "uint8",   "bool"};
constexpr std::array<Address, 7> element_bytes{4, 2, 2, 4, 8, 1, 1};

Address bytes_of(Element element) { return element_bytes.at(static_cast<size_t>(element)); }

// What a call asks of torch, looked up once.
struct Torch {
  nb::module_ torch = nb::module_::import_("torch");
  nb::module_ devices = nb::module_::import_("rowgrad._devices");
  nb::object empty = torch.attr("empty");
  nb::object strided = torch.attr("strided");
  nb::object tensor_class = torch.attr("Tensor");
  nb::object parameter_class = torch.attr("nn").attr("Parameter");
  nb::object storage_address =
      nb::module_::import_("rowgrad._torch_private").attr("storage_address");
  Describer describe{tensor_class};
  std::array<nb::object, dtype_names.size()> dtypes;

  nb::handle data_ptr = interned("data_ptr"), device = interned("device"),
             dtype = interned("dtype"), is_contiguous = interned("is_contiguous"),
             is_cpu = interned("is_cpu"), is_neg = interned("is_neg"), layout = interned("layout"),
             new_empty = interned("new_empty"), shape = interned("shape"),
             stride = interned("stride"), storage_offset = interned("storage_offset");
  nb::tuple keywords = nb::make_tuple(dtype, device);

  Torch() {
    for (size_t index = 0; index < dtypes.size(); ++index) {
      dtypes[index] = torch.attr(dtype_names[index]);
    }
  }
};

const Torch& the_torch() { return made_once<Torch>(); }

int64_t product_of(const Sizes& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Sizes sizes_in(const nb::tuple& tuple) {
  Sizes sizes;
  sizes.reserve(tuple.size());
  for (const nb::handle size : tuple) sizes.push_back(nb::cast<int64_t>(size));
  return sizes;
}

Element element_in(const nb::dlpack::dtype& type) {
  using Code = nb::dlpack::dtype_code;
  constexpr std::array codes{Code::Float, Code::Float, Code::Bfloat, Code::Int,
                             Code::Int,   Code::UInt,  Code::Bool};
  size_t index = 0;
  while (index < codes.size() && (type.code != static_cast<uint8_t>(codes[index]) ||
                                  type.bits != 8 * element_bytes[index] || type.lanes != 1)) {
    ++index;
  }
  return static_cast<Element>(index);
}

bool lies_in_order(const nb::dlpack::dltensor& tensor) {
  bool is_in_order = true;
  int64_t stride = 1;
  for (int32_t index = tensor.ndim - 1; index >= 0; stride *= tensor.shape[index--]) {
    is_in_order &= tensor.shape[index] == 1 || tensor.strides[index] == stride;
  }
  return is_in_order || stride == 0;
}

// Python's stable ABI, for which the wheel is built, has these calls only from 3.12 on. There
// nanobind's backend passes them on.
#ifdef Py_LIMITED_API
using nb::detail::vectorcall;
using nb::detail::vectorcall_method;
#else
constexpr auto& vectorcall = PyObject_Vectorcall;
constexpr auto& vectorcall_method = PyObject_VectorcallMethod;
#endif

// A shape among a call's arguments. Torch reads a few sizes a microsecond sooner as arguments of
// their own than as a tuple.
class ShapeArguments {
 public:
  ShapeArguments(const Sizes& shape, bool may_spread) {
    if (may_spread && !shape.empty() && shape.size() <= sizes_.size()) {
      for (const int64_t size : shape) sizes_[count_++] = nb::int_(size);
      return;
    }
    nb::list sizes;
    for (const int64_t size : shape) sizes.append(size);
    sizes_[count_++] = nb::tuple(sizes);
  }

  // With the dtype and the device as keywords.
  nb::object call(nb::handle function, nb::handle dtype, nb::handle device) const {
    auto arguments = after(nullptr);
    arguments[count_ + 1] = dtype.ptr();
    arguments[count_ + 2] = device.ptr();
    return checked(vectorcall(function.ptr(), &arguments[1], count_, the_torch().keywords.ptr()));
  }

  nb::object call_method(nb::handle object, nb::handle name) const {
    return checked(vectorcall_method(name.ptr(), after(object.ptr()).data(), count_ + 1, nullptr));
  }

 private:
  static constexpr size_t most = 4;

  std::array<PyObject*, most + 3> after(PyObject* first) const {
    std::array<PyObject*, most + 3> arguments{first};
    for (size_t index = 0; index < count_; ++index) arguments[index + 1] = sizes_[index].ptr();
    return arguments;
  }

  static nb::object checked(PyObject* result) {
    if (result == nullptr) throw nb::python_error();
    return nb::steal(result);
  }

  std::array<nb::object, most> sizes_;
  size_t count_ = 0;
};

Address address_in(const nb::dlpack::dltensor& tensor) {
  return reinterpret_cast<Address>(tensor.data) + tensor.byte_offset;
}

Address address_of(nb::handle tensor) {
  const Torch& torch = the_torch();
  nb::dlpack::dltensor described;
  if (Tensor::has_plain_type(tensor) && torch.describe(tensor, described)) {
    return address_in(described);
  }
  return nb::cast<Address>(tensor.attr(torch.data_ptr)());
}

bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

}  // namespace

Element element_of(nb::handle dtype) {
  const auto& known = the_torch().dtypes;
  size_t index = 0;
  while (index < known.size() && !known[index].is(dtype)) ++index;
  return static_cast<Element>(index);
}

DType dtype_of(nb::handle dtype, const char* what) {
  const Element element = element_of(dtype);
  if (element <= Element::bf16) return static_cast<DType>(element);
  throw Error(ErrorKind::argument, detail::join(what, " is ", text_of(dtype),
                                                ", but must be float32, float16 or bfloat16"));
}

std::string text_of(nb::handle value) { return nb::str(value).c_str(); }

Tensor::Tensor(nb::object object)
    : object_(std::move(object)),
      shape_(sizes_in(nb::borrow<nb::tuple>(nb::getattr(object_, the_torch().shape)))),
      element_(element_of(dtype())),
      size_(product_of(shape_)) {}

Tensor::Tensor(nb::object fresh, Sizes shape, Element element)
    : object_(std::move(fresh)),
      shape_(std::move(shape)),
      element_(element),
      size_(product_of(shape_)),
      data_(reinterpret_cast<void*>(address_of(object_))),
      extent_(size_) {}

bool Tensor::has_plain_type(nb::handle object) {
  const Torch& torch = the_torch();
  return object.type().is(torch.tensor_class) || object.type().is(torch.parameter_class);
}

std::optional<Tensor> Tensor::if_plain(nb::handle object) {
  std::optional<Tensor> found;
  nb::dlpack::dltensor described;
  if (!has_plain_type(object) || !the_torch().describe(object, described) ||
      described.device.device_type != nb::device::cpu::value) {
    return found;
  }
  Tensor& tensor = found.emplace();
  tensor.object_ = nb::borrow(object);
  tensor.shape_.assign(described.shape, described.shape + described.ndim);
  tensor.element_ = element_in(described.dtype);
  tensor.size_ = product_of(tensor.shape_);
  Place& place = tensor.place_.emplace(Place{address_in(described), lies_in_order(described), {}});
  std::copy_n(described.strides, std::min(described.ndim, 2), place.strides.begin());
  if (described.data == nullptr && tensor.size_ > 0) found.reset();  // one of autograd's zeros
  return found;
}

nb::object Tensor::dtype() const { return nb::getattr(object_, the_torch().dtype); }

std::string Tensor::shape_text() const {
  return text_of(nb::steal(PySequence_Tuple(nb::getattr(object_, the_torch().shape).ptr())));
}

Tensor Tensor::new_empty(const Sizes& shape) const {
  return {ShapeArguments(shape, true).call_method(object_, the_torch().new_empty), shape, element_};
}

Tensor::Place Tensor::find_place(bool stays_shared) const {
  const Torch& torch = the_torch();
  Place place{0, is_true(object_.attr(torch.is_contiguous)()), {}};
  if (!place.is_contiguous) {
    const Sizes strides = sizes_in(nb::borrow<nb::tuple>(object_.attr(torch.stride)()));
    std::copy_n(strides.begin(), std::min<size_t>(strides.size(), 2), place.strides.begin());
  }
  place.first = stays_shared ? nb::cast<Address>(torch.storage_address(object_)) +
                                   nb::cast<Address>(object_.attr(torch.storage_offset)()) *
                                       bytes_of(element_)
                             : address_of(object_);
  return place;
}

bool Tensor::is_usable(bool may_have_gaps) {
  extent_ = size_;
  if (element_ <= Element::bf16 && is_true(object_.attr(the_torch().is_neg)())) return false;
  const Place place = place_ ? *place_ : find_place(may_have_gaps);
  if (!place.is_contiguous) {
    if (!may_have_gaps || dimensions() != 2) return false;
    row_stride_ = place.strides[0];
    if (place.strides[1] != 1 || row_stride_ <= shape_[1]) return false;
    extent_ = (shape_[0] - 1) * row_stride_ + shape_[1];
  }
  data_ = reinterpret_cast<void*>(place.first);
  return place.first % bytes_of(element_) == 0;
}

// Copies strided ids. They are often a column of a matrix, and a copy by torch would cost more than
// a small forward pass.
void Tensor::gather(const Place& place) {
  const auto* const first = reinterpret_cast<const std::byte*>(place.first);
  gathered_ = std::make_shared<Sizes>(size_);
  data_ = gathered_->data();
  const auto copy = [&](auto* to) {
    for (int64_t at = 0; at < size_; ++at) {
      std::memcpy(to + at, first + at * place.strides[0] * sizeof *to, sizeof *to);
    }
  };
  element_ == Element::int64 ? copy(data<int64_t>()) : copy(data<int32_t>());
}

void Tensor::replace_by_copy(nb::handle dtype) {
  *this = Tensor(the_torch().devices.attr("plain_copy")(object_, dtype));
  is_usable(false);
}

Tensor& Tensor::for_reading(bool may_have_gaps) {
  if (is_usable(may_have_gaps)) return *this;
  const bool is_integer = element_ == Element::int32 || element_ == Element::int64;
  if (is_integer && dimensions() == 1 && place_ && !place_->is_contiguous) {
    gather(*place_);
  } else {
    replace_by_copy(dtype());
  }
  return *this;
}

Tensor& Tensor::for_reading_as_fp32() {
  if (element_ != Element::fp32) replace_by_copy(the_torch().dtypes[0]);
  return for_reading();
}

bool Tensor::for_writing() { return is_usable(false); }

Weights Tensor::weights() const {
  return {data<std::byte>(), size_ * size_of(static_cast<DType>(element_))};
}

Device::Device(nb::object device)
    : device_(std::move(device)),
      index_(text_of(device_.attr("type")) == "cpu" ? -1 : nb::cast<int>(device_.attr("index"))) {}

const Device& Device::host() {
  static const Device* found = nullptr;
  if (found == nullptr) found = new Device(the_torch().torch.attr("device")("cpu"));
  return *found;
}

void* Device::current_stream() const {
  if (is_cpu()) return nullptr;
  return reinterpret_cast<void*>(nb::cast<Address>(the_torch().devices.attr("stream_of")(device_)));
}

Tensor Device::take(nb::handle tensor, const char* what) const {
  std::optional<Tensor> plain = is_cpu() ? Tensor::if_plain(tensor) : std::nullopt;
  return plain ? std::move(*plain) : take_shared(tensor, what);
}

Tensor Device::take_shared(nb::handle tensor, const char* what) const {
  const Torch& torch = the_torch();
  if (!PyObject_TypeCheck(tensor.ptr(),
                          reinterpret_cast<PyTypeObject*>(torch.tensor_class.ptr()))) {
    require(false, what, " is a ", nb::inst_name(tensor).c_str(), ", but must be a tensor");
  }
  if (!(is_cpu() ? is_true(nb::getattr(tensor, torch.is_cpu))
                 : nb::getattr(tensor, torch.device).equal(device_))) {
    require(false, what, " is on ", text_of(tensor.attr(torch.device)), ", but the table is on ",
            text_of(device_));
  }
  if (const nb::object layout = nb::getattr(tensor, torch.layout); !layout.is(torch.strided)) {
    require(false, what, " has the layout ", text_of(layout), ", but must be strided");
  }
  return Tensor(nb::borrow(tensor));
}

Tensor Device::made_by(nb::handle function, const Sizes& shape, Element element) const {
  const Torch& torch = the_torch();
  const nb::handle dtype = torch.dtypes.at(static_cast<size_t>(element));
  return {ShapeArguments(shape, function.is(torch.empty)).call(function, dtype, device_), shape,
          element};
}

Tensor Device::empty(const Sizes& shape, Element element) const {
  return made_by(the_torch().empty, shape, element);
}

Tensor Device::zeros(const Sizes& shape, Element element) const {
  return made_by(nb::getattr(the_torch().torch, "zeros"), shape, element);
}

Tensor Device::table_of_zeros(const Sizes& shape, Element element) const {
  constexpr int64_t worth_threads = 32768;  // elements, by torch's own rule
  const int64_t size = product_of(shape);
  if (!is_cpu() || size == 0 || size > worth_threads) return make("allocate_zeros", shape, element);
  Tensor table = empty(shape, element);
  std::memset(table.data<void>(), 0, size * bytes_of(element));
  return table;
}

Tensor Device::make(const char* function, const Sizes& shape, Element element) const {
  return made_by(nb::getattr(the_torch().devices, function), shape, element);
}

Tensor Device::upload(const void* host, int64_t bytes) const {
  const nb::bytes data(host, static_cast<size_t>(bytes));
  return Tensor(the_torch().devices.attr("upload")(data, device_)).for_reading();
}

}  // namespace rowgrad::python
