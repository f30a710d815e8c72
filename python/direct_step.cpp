#include "direct_step.hpp"

#include <algorithm>
#include <functional>

namespace rowgrad::python {
namespace {

constexpr size_t usual_parameters = 256;  // room for so many is reserved at once

struct Names {
  nb::handle grad = interned("grad"), is_sparse = interned("is_sparse"), step = interned("step");
  nb::object owner = nb::module_::import_("rowgrad._parameters").attr("OWNER");
  nb::object sparse_parts = nb::module_::import_("rowgrad._torch_private").attr("sparse_parts");
  nb::object increment_version =
      nb::module_::import_("rowgrad._torch_private").attr("increment_versions");
};

// Returns null if the key is missing, without making a defaultdict add it.
nb::object entry_of(nb::handle dict, nb::handle key) {
  PyObject* const found =
      PyDict_Check(dict.ptr()) ? PyDict_GetItemWithError(dict.ptr(), key.ptr()) : nullptr;
  if (found == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::borrow(found);
}

// Returns the tensor only if a kernel can use it where it lies.
std::optional<Tensor> in_place(nb::handle given) {
  std::optional<Tensor> tensor = given.is_valid() ? Tensor::if_plain(given) : std::nullopt;
  if (tensor && (tensor->element() == Element::other || !tensor->for_writing())) tensor.reset();
  return tensor;
}

bool ascend(const int64_t* ids, int64_t count) {
  return std::adjacent_find(ids, ids + count, std::greater_equal<>()) == ids + count;
}

}  // namespace

size_t DirectStep::take(size_t first) {
  const nb::object& parameters = group_.parameters;
  size_t position = first;
  while (position < nb::len(parameters) && take_parameter(parameters[position], position)) {
    ++position;
  }
  return position;
}

bool DirectStep::take_parameter(nb::handle parameter, size_t position) {
  const Names& names = made_once<Names>();
  if (!Tensor::has_plain_type(parameter) || nb::hasattr(parameter, names.owner)) return false;
  const nb::object gradient = nb::getattr(parameter, names.grad);
  if (gradient.is_none()) return true;
  const std::optional<Tensor> found = in_place(parameter);
  if (!found || found->element() > Element::bf16 || found->size() == 0) return false;
  const Tensor& weight = *found;

  std::optional<Tensor> values, ids;
  if (Tensor::has_plain_type(gradient) && nb::getattr(gradient, names.is_sparse).is(Py_True)) {
    const nb::object parts = names.sparse_parts(gradient);
    if (!(ids = in_place(parts[0]))) return false;
    values = in_place(parts[1]);
  } else {
    values = in_place(gradient);
  }
  if (!values || values->element() > Element::bf16) return false;

  const auto [kernels, state] = kernels_and_state(weight, position);
  if (kernels->direct_backend_ == nullptr) return false;
  detail::DirectUpdate update{};
  update.layout = &detail::layout_of(kernels->tables_);
  update.storage.weights = weight.weights();
  if (!take_rows(weight, *values, ids, update) || !take_storage(*kernels, state, update)) {
    return false;
  }
  kernels->labelled([&, &own = *kernels] { validate(own, update); });
  if (updates_.empty()) {
    updates_.reserve(std::min(nb::len(group_.parameters) - position, usual_parameters));
    kept_.reserve(5 * updates_.capacity());  // the kernels, the gradient, the step and two states
  }
  updates_.push_back(update);
  parameters_.append(parameter);
  return true;
}

std::pair<const Kernels*, nb::object> DirectStep::kernels_and_state(const Tensor& weight,
                                                                    size_t position) {
  const nb::int_ index(nb::cast<size_t>(group_.first_index) + position);
  // `group_.kernels` keeps each parameter's kernels, with the shape that they were made for.
  const auto fits = [&](const nb::tuple& known) {
    const auto shape = nb::borrow<nb::tuple>(known[1]);
    return static_cast<Element>(nb::cast<const Kernels&>(known[0]).dtype_) == weight.element() &&
           shape.size() == weight.shape().size() &&
           std::equal(
               weight.shape().begin(), weight.shape().end(), shape.begin(),
               [](int64_t size, nb::handle kept) { return size == nb::cast<int64_t>(kept); });
  };
  nb::object known = entry_of(group_.kernels, index), state = state_of(weight.object());
  if (!known.is_valid() || !fits(nb::borrow<nb::tuple>(known)) || !state.is_valid() ||
      nb::len(state) == 0) {
    const nb::object made = group_.kernels_and_state(weight.object(), index);
    group_.kernels[index] = known = nb::make_tuple(made[0], weight.object().attr("shape"));
    state = made[1];
  }
  return {&nb::cast<const Kernels&>(kept_.emplace_back(nb::borrow<nb::tuple>(known)[0])), state};
}

// Hashing a tensor calls into Python, which is slow. The states are mostly in the parameters'
// order, so this tries the dict's next entry first.
nb::object DirectStep::state_of(nb::handle parameter) {
  PyObject *key = nullptr, *state = nullptr;
  if (Py_ssize_t next = next_state_;
      PyDict_Next(group_.states.ptr(), &next, &key, &state) != 0 && key == parameter.ptr()) {
    next_state_ = next;
    return nb::borrow(state);
  }
  return entry_of(group_.states, parameter);
}

bool DirectStep::take_rows(const Tensor& weight, const Tensor& values,
                           const std::optional<Tensor>& indices, detail::DirectUpdate& update) {
  const detail::TableLayout& table = update.layout->tables[0];
  update.rows = indices ? indices->size() : table.rows;
  if (values.size() != update.rows * table.width) return false;
  if (indices) {
    const bool names_rows = indices->element() == Element::int64 &&
                            indices->shape() == Sizes{1, update.rows} && weight.dimensions() > 0 &&
                            weight.shape()[0] == table.rows;
    if (!names_rows || update.rows == 0) return false;
    const Span<int64_t> given = indices->span<int64_t>();
    const Sizes& ids = ids_.emplace_back(given.begin(), given.end());
    if (ids.front() < 0 || ids.back() >= table.rows || !ascend(ids.data(), update.rows)) {
      return false;
    }
    update.ids = ids.data();
  }
  update.gradient = values.values();
  kept_.push_back(values.object());
  return true;
}

bool DirectStep::take_storage(const Kernels& kernels, nb::handle state,
                              detail::DirectUpdate& update) {
  const auto take = [&](nb::handle name, Element element, int64_t size) -> void* {
    const std::optional<Tensor> found = in_place(entry_of(state, name));
    if (!found || found->element() != element || found->size() != size) return nullptr;
    kept_.push_back(found->object());
    return found->data<void>();
  };
  int state_index = 0;
  for (const nb::handle name : nb::borrow<nb::tuple>(group_.state_names)) {
    const int64_t size = kernels.state_sizes_.at(state_index);
    auto* const data = static_cast<float*>(take(name, Element::fp32, size));
    if (data == nullptr) return false;
    detail::state_in(update.storage, state_index++) = {data, size};
  }
  update.step.count = static_cast<int64_t*>(take(made_once<Names>().step, Element::int64, 1));
  return update.step.count.given;
}

void DirectStep::validate(const Kernels& kernels, detail::DirectUpdate& update) {
  const bool is_first = updates_.empty();
  if (is_first) {
    backend_ = kernels.direct_backend_;
    context_ = kernels.context();
    optimizer_ = optimizer_of(group_.settings);
    step_.optimizer = &optimizer_;
    step_.learning_rate = nb::cast<float>(group_.rate);
    step_.scaling.clamp = nb::cast<float>(group_.clamp);
    detail::validate_numbers("the step", step_.scaling);
  }
  step_.count = update.step.count;
  update.step = step_;
  // All parameters share the step's numbers, so a later one needs this check only if it has state,
  // which could overlap something.
  if (is_first || update.storage.state1.size > 0) {
    detail::Dispatch("the step", context_, kernels.tables_).step(update.storage, update.step);
  }
}

void DirectStep::run() const {
  if (updates_.empty()) return;
  {
    const nb::gil_scoped_release unlocked;
    backend_->update_directly(context_, updates_);
  }
  made_once<Names>().increment_version(parameters_);
}

bool has_ascending_rows(nb::handle indices) {
  Tensor ids = Device::host().take(indices, "the indices");
  detail::require(ids.element() == Element::int64 && ids.dimensions() == 2,
                  "the indices must be a matrix of int64");
  return ids.size() == 0 || ascend(ids.for_reading().data<int64_t>(), ids.shape()[1]);
}

}  // namespace rowgrad::python
