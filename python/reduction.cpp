// The calls that take a plan.
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "kernels.hpp"
#include "workspaces.hpp"

namespace rowgrad::python {
namespace {

using detail::require;

struct Names {
  nb::handle resize = interned("resize_"), data_ptr = interned("data_ptr");
  // The fields of a _kernels.Step.
  nb::handle settings = interned("settings"), weight = interned("weight"),
             states = interned("states"), steps_taken = interned("steps_taken"),
             rate = interned("rate"), clamp = interned("clamp"), factor = interned("factor"),
             skip = interned("skip"), table_rates = interned("table_rates"), map = interned("map");
};

// Gives the step these settings, unless Kernels::with_settings has given each table its own.
Step with_settings(Step step, const Optimizer& settings, const Tables& tables) {
  if (!tables.tables().front().optimizer) step.optimizer = &settings;
  return step;
}

}  // namespace

Reduction::Reduction(const Kernels& kernels, const nb::list& batches, const nb::list& gradients,
                     nb::handle fork)
    : kernels_(kernels) {
  kernels.labelled([&] {
    Context context = kernels.context();
    Capacity size{0, 0, static_cast<int64_t>(batches.size())};
    for (const nb::handle given : batches) {
      const GivenBatch& batch = batches_.emplace_back(kernels.take_batch(context, given));
      size.ids += batch.ids.size();
      size.bags += batch.bags();
    }
    const int64_t bytes = workspace_size(context, kernels.tables_, size);

    take_gradients(gradients);
    make_plan(context, bytes, fork);
  });
}

Reduction::Reduction(const Kernels& kernels, GivenBatch given, Tensor gradient)
    : kernels_(kernels) {
  kernels.labelled([&] {
    Context context = kernels.context();
    const GivenBatch& batch = batches_.emplace_back(std::move(given));
    const Capacity size{batch.ids.size(), batch.bags()};
    gradients_.emplace_back(
        gradient_tensors_.emplace_back(std::move(gradient)).for_reading(true).values());
    make_plan(context, workspace_size(context, kernels.tables_, size), nb::none());
  });
}

void Reduction::make_plan(Context& context, int64_t bytes, nb::handle fork) {
  std::vector<Batch> opened;
  opened.reserve(batches_.size());
  for (GivenBatch& batch : batches_) opened.push_back(batch.open());
  workspace_ = take_workspace(kernels_.device_, bytes);
  if (!fork.is_none()) {
    context.stream = reinterpret_cast<void*>(nb::cast<Address>(fork(planned_tensors())));
  }
  const nb::gil_scoped_release unlocked;
  plan_ = plan(context, kernels_.tables_, opened, workspace_.span<std::byte>());
}

void Reduction::complete(const Kernels& kernels, const nb::list& gradients) {
  kernels.labelled([&] {
    require(gradient_tensors_.empty(), "the plan has its gradients already");
    require(kernels.device_ == kernels_.device_, "the gradient is on another device than the plan");
    kernels_ = kernels;
    take_gradients(gradients);
  });
}

void Reduction::take_gradients(const nb::list& gradients) {
  bool has_one_dtype = true;
  for (size_t index = 0; index < gradients.size(); ++index) {
    gradient_tensors_.push_back(kernels_.take_gradient(gradients[index], batches_.at(index)));
    has_one_dtype &= gradient_tensors_.back().element() == gradient_tensors_.front().element();
  }
  for (Tensor& gradient : gradient_tensors_) {
    gradients_.emplace_back(
        (has_one_dtype ? gradient.for_reading(true) : gradient.for_reading_as_fp32()).values());
  }
}

nb::list Reduction::planned_tensors() const {
  nb::list tensors;
  tensors.append(workspace_.object());
  for (const GivenBatch& batch : batches_) {
    tensors.append(batch.ids.object());
    tensors.append(batch.offsets.object());
    if (batch.sample_weights) tensors.append(batch.sample_weights->object());
    if (batch.winners) tensors.append(batch.winners->object());
    if (batch.uploaded_sizes.object().is_valid()) tensors.append(batch.uploaded_sizes.object());
  }
  return tensors;
}

Reduction::~Reduction() {
  if (kernels_.device_.is_cpu()) give_back(std::move(workspace_));
}

Scaling Reduction::scaling(nb::handle factor) const {
  if (factor.is_none()) return {};
  Tensor number = kernels_.device_.take(factor, "the gradient's factor");
  require(number.element() == Element::fp32 && number.size() == 1 && number.for_writing(),
          "the gradient's factor must be one float32");
  return {number.data<const float>()};
}

// The library takes the root, because torch's is not correctly rounded on the CPU.
nb::object Reduction::norm(nb::handle map) const {
  const Span<std::byte> map_bytes = kernels_.take_map(map);
  const Context context = kernels_.context();
  const Tensor squared = kernels_.device_.empty({1}, Element::fp32);
  const Tensor root = kernels_.device_.empty({1}, Element::fp32);
  {
    const nb::gil_scoped_release unlocked;
    gradient_norm(context, kernels_.tables_, plan_, gradients_,
                  {squared.data<float>(), nullptr, root.data<float>(), map_bytes});
  }
  return root.object();
}

nb::object Reduction::dense_gradient(const Sizes& shape, nb::handle factor) const {
  return kernels_.labelled([&] {
    const Context context = kernels_.context();
    const Scaling scale = scaling(factor);
    const Tensor dense =
        kernels_.device_.table_of_zeros(shape, static_cast<Element>(kernels_.dtype_));
    {
      const nb::gil_scoped_release unlocked;
      rowgrad::dense_gradient(context, kernels_.tables_, plan_, gradients_, dense.weights(), scale);
    }
    return dense.object();
  });
}

// Returns where each table's rows start.
Sizes Reduction::write_rows(const Tensor& ids, Output values, const int64_t* value_starts,
                            nb::handle factor) const {
  const Context context = kernels_.context();
  const Device& device = kernels_.device_;
  const detail::Dispatch dispatch("sparse_gradient", context, kernels_.tables_);
  const detail::Layout& layout = dispatch.layout();
  const detail::Reduction reduction =
      dispatch.reduction(detail::data_of(plan_), gradients_, scaling(factor));
  Sizes starts(layout.tables.size() + 1);
  const Tensor on_gpu =
      device.is_cpu() ? Tensor() : device.empty({detail::count_of(starts)}, Element::int64);
  const Span<int64_t> written = device.is_cpu() ? Span<int64_t>(starts) : on_gpu.span<int64_t>();
  values.row_stride = layout.max_width;
  {
    const nb::gil_scoped_release unlocked;
    dispatch.backend().sparse_gradient({context, layout, nullptr, value_starts}, reduction,
                                       {ids.span<int64_t>(), values, written});
  }
  return device.is_cpu() ? starts : nb::cast<Sizes>(on_gpu.object().attr("tolist")());
}

// The tensors are resized rather than narrowed, since autograd would copy a view before storing it.
nb::tuple Reduction::sparse_parts(DType dtype) const {
  const detail::Layout& layout = detail::layout_of(kernels_.tables_);
  require(layout.tables.size() == 1, "a sparse tensor holds the gradient of only one table");
  const Tensor ids = kernels_.device_.empty({1, plan_.max_rows()}, Element::int64);
  const Tensor values =
      kernels_.device_.empty({plan_.max_rows(), layout.max_width}, static_cast<Element>(dtype));
  if (const int64_t rows = write_rows(ids, values.values(), nullptr, nb::none()).back();
      rows < plan_.max_rows()) {
    const nb::handle resize = made_once<Names>().resize;
    ids.object().attr(resize)(1, rows);
    values.object().attr(resize)(rows, layout.max_width);
  }
  return nb::make_tuple(ids.object(), values.object());
}

std::tuple<nb::object, nb::object, Sizes> Reduction::sparse_gradient(nb::handle dtype,
                                                                     nb::handle factor) const {
  const Device& device = kernels_.device_;
  const detail::Layout& layout = detail::layout_of(kernels_.tables_);
  const auto element = static_cast<Element>(dtype_of(dtype, "the gradient"));
  const Tensor ids = device.empty({plan_.max_rows()}, Element::int64);

  const auto run = [&](const Output& values, const int64_t* value_starts) {
    return write_rows(ids, values, value_starts, factor);
  };
  const auto result = [&](const Tensor& values, int64_t size, const Sizes& first_rows) {
    return std::tuple(ids.object().attr("narrow")(0, 0, first_rows.back()),
                      values.object().attr("narrow")(0, 0, size), first_rows);
  };

  if (layout.tables.size() == 1) {
    const Tensor values = device.empty({plan_.max_rows() * layout.max_width}, element);
    const Sizes first_rows = run(values.values(), nullptr);
    return result(values, first_rows.back() * layout.max_width, first_rows);
  }
  // A first pass counts each table's rows, so that the sums take only the room that they fill.
  const Sizes first_rows = run({}, nullptr);
  Sizes value_starts;
  int64_t size = 0;
  for (const detail::TableLayout& table : layout.tables) {
    value_starts.push_back(size - first_rows[table.index] * table.width);
    size += (first_rows[table.index + 1] - first_rows[table.index]) * table.width;
  }
  const Tensor uploaded = device.upload(value_starts.data(), 8 * detail::count_of(value_starts));
  const Tensor values = device.empty({size}, element);
  return result(values, size, run(values.values(), uploaded.data<int64_t>()));
}

Update::Update(const Kernels& kernels, const Reduction& reduction, nb::handle step)
    : kernels_(kernels), reduction_(reduction) {
  kernels.labelled([&] {
    require(reduction.kernels_.device_ == kernels.device_,
            "the gradient is on another device than the weight");
    const Names& names = made_once<Names>();
    optimizer_ = optimizer_of(step.attr(names.settings));
    storage_.weights =
        take_written(step.attr(names.weight), "the weight", static_cast<Element>(kernels.dtype_),
                     kernels.layout_->weights().size())
            .weights();
    int state_index = 0;
    for (const nb::handle state : step.attr(names.states)) {
      detail::state_in(storage_, state_index) =
          take_written(state, "the optimizer's state", Element::fp32,
                       kernels.state_sizes_.at(state_index))
              .span<float>();
      ++state_index;
    }
    if (kernels.tables_.map_bytes() > 0) {
      storage_.map = kernels.take_map(kept_.emplace_back(step.attr(names.map)).object());
    }
    step_.count =
        take_written(step.attr(names.steps_taken), "the optimizer's step", Element::int64, 1)
            .data<int64_t>();
    if (const nb::object given = step.attr(names.table_rates); given.is_none()) {
      step_.learning_rate = take_number(step.attr(names.rate), "lr");
    } else {
      Tensor rates = kernels_.device_.take(given, "the tables' rates");
      step_.table_rates = kept_.emplace_back(rates.for_reading_as_fp32()).span<const float>();
    }
    step_.scaling.factor = take_number(step.attr(names.factor), "the gradient's factor");
    step_.scaling.clamp = take_number(step.attr(names.clamp), "max_gradient").value;
    step_.skip = take_number(step.attr(names.skip), "the skip flag");

    const Context context = kernels.context();
    const detail::Dispatch dispatch("the step", context, kernels.tables_);
    dispatch.step(storage_, with_settings(step_, optimizer_, kernels.tables_));
    dispatch.reduction(detail::data_of(reduction.plan_), reduction.gradients_, step_.scaling);
  });
}

Tensor Update::take_written(nb::handle given, const char* what, Element element, int64_t size) {
  Tensor tensor = kernels_.device_.take(given, what);
  if (tensor.element() != element) {
    require(false, what, " has the wrong dtype, ", text_of(tensor.dtype()));
  }
  require(tensor.size() == size, what, " has ", tensor.size(), " elements, but needs ", size);
  if (!tensor.for_writing()) copies_.emplace_back(nb::borrow(given), tensor.for_reading().object());
  return kept_.emplace_back(tensor);
}

Scalar<const float> Update::take_number(nb::handle number, const char* what) {
  if (nb::hasattr(number, made_once<Names>().data_ptr)) {
    Tensor tensor = kernels_.device_.take(number, what);
    require(tensor.size() == 1, what, " has ", tensor.size(), " elements, but must have one");
    return kept_.emplace_back(tensor.for_reading_as_fp32()).data<const float>();
  }
  float value = 0;
  if (!nb::try_cast(number, value)) {
    require(false, what, " is ", text_of(number), ", but must be a number");
  }
  return value;
}

void Update::run() const {
  const Context context = kernels_.context();
  const Step step = with_settings(step_, optimizer_, kernels_.tables_);
  {
    const nb::gil_scoped_release unlocked;
    update(context, kernels_.tables_, storage_, reduction_.plan_, reduction_.gradients_, step);
  }
  for (const auto& [tensor, copy] : copies_) tensor.attr("detach")().attr("copy_")(copy);
}

}  // namespace rowgrad::python
