#include "tensors.hpp"

#include <array>

namespace rowgrad::python {
namespace {

using detail::require;

constexpr std::array dtype_names{"float32", "float16", "bfloat16", "int32",
                                 "int64",   "uint8",   "bool"};
constexpr std::array<Address, 7> element_bytes{4, 2, 2, 4, 8, 1, 1};

nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// What a call asks of torch, looked up once. It is never freed.
struct Torch {
  nb::module_ torch = nb::module_::import_("torch");
  nb::module_ devices = nb::module_::import_("rowgrad._devices");
  nb::object empty = torch.attr("empty");
  nb::object strided = torch.attr("strided");
  nb::object tensor_class = torch.attr("Tensor");
  std::array<nb::object, dtype_names.size()> dtypes;

  nb::handle data_ptr = interned("data_ptr"), device = interned("device"),
             dtype = interned("dtype"), is_contiguous = interned("is_contiguous"),
             is_cpu = interned("is_cpu"), is_neg = interned("is_neg"), layout = interned("layout"),
             shape = interned("shape");
  nb::tuple keywords = nb::make_tuple(dtype, device);

  Torch() {
    for (size_t index = 0; index < dtypes.size(); ++index) {
      dtypes[index] = torch.attr(dtype_names[index]);
    }
  }
};

// Not a guarded static: an import may pass the GIL to a thread that then waits for the guard.
const Torch& the_torch() {
  static const Torch* found = nullptr;
  if (found == nullptr) found = new Torch;
  return *found;
}

int64_t product_of(const nb::tuple& shape) {
  int64_t product = 1;
  for (const nb::handle size : shape) product *= nb::cast<int64_t>(size);
  return product;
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
      shape_(nb::borrow<nb::tuple>(nb::getattr(object_, the_torch().shape))),
      element_(element_of(dtype())),
      size_(product_of(shape_)) {}

Tensor::Tensor(nb::object fresh, nb::tuple shape, Element element)
    : object_(std::move(fresh)),
      shape_(std::move(shape)),
      element_(element),
      size_(product_of(shape_)),
      data_(reinterpret_cast<void*>(nb::cast<Address>(object_.attr(the_torch().data_ptr)()))),
      extent_(size_) {}

nb::object Tensor::dtype() const { return nb::getattr(object_, the_torch().dtype); }

Sizes Tensor::shape() const {
  Sizes sizes;
  for (const nb::handle size : shape_) sizes.push_back(nb::cast<int64_t>(size));
  return sizes;
}

bool Tensor::has_shape(const Sizes& wanted) const { return shape() == wanted; }

std::string Tensor::shape_text() const {
  return text_of(nb::steal(PySequence_Tuple(shape_.ptr())));
}

bool Tensor::is_usable(bool may_have_gaps) {
  const Torch& torch = the_torch();
  extent_ = size_;
  if (element_ <= Element::bf16 && is_true(object_.attr(torch.is_neg)())) return false;
  if (!is_true(object_.attr(torch.is_contiguous)())) {
    if (!may_have_gaps || dimensions() != 2) return false;
    const nb::object strides = object_.attr("stride")();
    const Sizes sizes = shape();
    row_stride_ = nb::cast<int64_t>(strides[0]);
    if (nb::cast<int64_t>(strides[1]) != 1 || row_stride_ <= sizes[1]) return false;
    extent_ = (sizes[0] - 1) * row_stride_ + sizes[1];
  }
  const auto address =
      nb::cast<Address>(may_have_gaps ? torch.devices.attr("address_to_read")(object_)
                                      : object_.attr(torch.data_ptr)());
  data_ = reinterpret_cast<void*>(address);
  return address % element_bytes.at(static_cast<size_t>(element_)) == 0;
}

void Tensor::replace_by_copy(nb::handle dtype) {
  *this = Tensor(the_torch().devices.attr("plain_copy")(object_, dtype));
  is_usable(false);
}

Tensor& Tensor::for_reading(bool may_have_gaps) {
  if (!is_usable(may_have_gaps)) replace_by_copy(dtype());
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
  const auto sizes = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(shape.size())));
  if (!sizes.is_valid()) throw nb::python_error();
  for (size_t index = 0; index < shape.size(); ++index) {
    PyTuple_SET_ITEM(sizes.ptr(), index, nb::int_(shape[index]).release().ptr());
  }
  // torch.empty reads a matrix's sizes a microsecond sooner as arguments of their own.
  const bool is_spread = shape.size() == 2 && function.is(torch.empty);
  const std::array arguments{is_spread ? PyTuple_GET_ITEM(sizes.ptr(), 0) : nullptr,
                             is_spread ? PyTuple_GET_ITEM(sizes.ptr(), 1) : sizes.ptr(),
                             torch.dtypes.at(static_cast<size_t>(element)).ptr(), device_.ptr()};
  PyObject* const made = PyObject_Vectorcall(function.ptr(), &arguments[is_spread ? 0 : 1],
                                             is_spread ? 2 : 1, torch.keywords.ptr());
  if (made == nullptr) throw nb::python_error();
  return {nb::steal(made), sizes, element};
}

Tensor Device::empty(const Sizes& shape, Element element) const {
  return made_by(the_torch().empty, shape, element);
}

Tensor Device::zeros(const Sizes& shape, Element element) const {
  return made_by(nb::getattr(the_torch().torch, "zeros"), shape, element);
}

Tensor Device::make(const char* function, const Sizes& shape, Element element) const {
  return made_by(nb::getattr(the_torch().devices, function), shape, element);
}

Tensor Device::upload(const void* host, int64_t bytes) const {
  const nb::bytes data(host, static_cast<size_t>(bytes));
  return Tensor(the_torch().devices.attr("upload")(data, device_)).for_reading();
}

}  // namespace rowgrad::python
