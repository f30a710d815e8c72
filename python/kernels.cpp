#include "kernels.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "core/batch.hpp"
#include "few_lookups.hpp"

namespace rowgrad::python {
namespace {

using detail::require;

// Two of torch's stable C functions.
struct TorchThreads {
  using Body = void (*)(int64_t begin, int64_t end, void* state);

  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Body, void* state) = nullptr;
  int32_t (*get_count)(uint32_t*) = nullptr;

  int count() const {
    uint32_t threads = 1;
    if (get_count != nullptr) get_count(&threads);
    return static_cast<int>(std::clamp<int64_t>(threads, 1, limits::threads));
  }

  void operator()(int workers, Task task) const {
    const Body body = [](int64_t begin, int64_t end, void* state) {
      for (int64_t worker = begin; worker < end; ++worker) {
        (*static_cast<const Task*>(state))(static_cast<int>(worker));
      }
    };
    if (parallel_for(0, workers, 1, body, &task) != 0) {
      throw Error(ErrorKind::unavailable, "torch's thread pool failed");
    }
  }
} torch_threads;

struct BatchFields {
  nb::handle ids = interned("ids"), offsets = interned("offsets"),
             sample_weights = interned("sample_weights"), winners = interned("winners"),
             sizes = interned("sizes"), starts = interned("starts");
};

struct SettingsFields {
  nb::handle kind = interned("kind"), rounding = interned("rounding"), seed = interned("seed"),
             decay = interned("decay"), numbers = interned("numbers");
};

Sizes sizes_of(nb::handle list, const char* what) {
  Sizes sizes;
  if (!list.is_none() && !nb::try_cast(list, sizes)) {
    require(false, what, " are ", text_of(list), ", but must be a list of integers");
  }
  return sizes;
}

Tensor take_indices(const Device& device, nb::handle given, const char* what) {
  Tensor tensor = device.take(given, what);
  if (tensor.element() != Element::int32 && tensor.element() != Element::int64) {
    require(false, what, " is ", text_of(tensor.dtype()), ", but must be int32 or int64");
  }
  if (tensor.dimensions() != 1) {
    require(false, what, " has the shape ", tensor.shape_text(), ", but must be 1-D");
  }
  require(tensor.size() <= limits::ids, what, " has ", tensor.size(), " elements, but may have ",
          limits::ids);
  return tensor;
}

Indices indices_in(const Tensor& tensor) {
  return tensor.element() == Element::int64 ? Indices(tensor.data<int64_t>(), tensor.size())
                                            : Indices(tensor.data<int32_t>(), tensor.size());
}

// Without pooling, `forward` leaves the rows before the first offset and after the last.
void clear_unwritten_rows(const detail::BatchView& batch, const Output& output, int64_t width) {
  const int64_t row_bytes = width * size_of(output.dtype);
  const auto clear = [&](int64_t first, int64_t end) {
    if (first == end) return;
    std::memset(static_cast<char*>(output.data) + first * row_bytes, 0, (end - first) * row_bytes);
  };
  clear(0, detail::offset_at(batch, 0));
  clear(detail::offset_at(batch, batch.bag_count), batch.id_count);
}

}  // namespace

void use_threads(Address parallel_for, Address get_count) {
  torch_threads = {reinterpret_cast<decltype(TorchThreads::parallel_for)>(parallel_for),
                   reinterpret_cast<decltype(TorchThreads::get_count)>(get_count)};
}

Optimizer optimizer_of(nb::handle settings) {
  const SettingsFields& fields = made_once<SettingsFields>();
  const auto text = [&](nb::handle name) { return text_of(nb::getattr(settings, name)); };
  Optimizer result{detail::parse<OptimizerKind>(text(fields.kind), "optimizer")};
  result.rounding = detail::parse<Rounding>(text(fields.rounding), "rounding");
  result.decay = detail::parse<Decay>(text(fields.decay), "decay");
  if (!nb::try_cast(nb::getattr(settings, fields.seed), result.seed)) {
    require(false, "seed is ", text(fields.seed), ", but must be an integer that is not negative");
  }
  for (const auto [key, value] : nb::cast<nb::dict>(nb::getattr(settings, fields.numbers))) {
    const auto name = nb::cast<std::string_view>(key);
    for (const detail::Setting& setting : detail::optimizer_settings) {
      if (name != setting.name) continue;
      if (!nb::try_cast(value, result.*setting.field)) {
        require(false, setting.name, " is ", text_of(value), ", but must be a number");
      }
    }
  }
  detail::validate_settings(result, "the optimizer's ");
  return result;
}

nb::object closed_offsets(const Layout& layout, nb::handle given, std::optional<int64_t> end) {
  const Device& host = Device::host();
  Tensor offsets = take_indices(host, given, "offsets");
  const Indices open = indices_in(offsets.for_reading());
  const int64_t first = open.size > 0 ? detail::index_at(open.data, open.is_int64, 0) : 0;
  require(first == 0, layout.label(), ": offsets[0] is ", first, ", but must be 0");
  if (!end) return offsets.object();
  const Tensor closed = host.empty({open.size + 1}, offsets.element());
  const size_t unit = open.is_int64 ? 8 : 4;
  if (open.size > 0) std::memcpy(closed.data<void>(), open.data, open.size * unit);
  if (open.is_int64) {
    closed.data<int64_t>()[open.size] = *end;
  } else {
    closed.data<int32_t>()[open.size] = static_cast<int32_t>(std::min(*end, limits::ids));
  }
  return closed.object();
}

Batch GivenBatch::open() {
  one_bag = {0, ids.size()};
  Batch batch{indices_in(ids.for_reading()),
              offsets.object().is_valid() ? indices_in(offsets.for_reading()) : Indices(one_bag)};
  if (sample_weights) batch.sample_weights = sample_weights->for_reading_as_fp32().span<float>();
  if (winners) batch.winners = winners->for_reading().span<int32_t>();
  if (sizes) batch.sizes = &*sizes;
  return batch;
}

Kernels::Kernels(std::shared_ptr<const Layout> layout, Context context, Device device, DType dtype,
                 OptimizerKind kind, uint32_t* alarm)
    : layout_(std::move(layout)),
      base_(std::move(context)),
      device_(std::move(device)),
      dtype_(dtype),
      tables_(layout_->tables_for(this->context(), dtype, kind, alarm)),
      state_sizes_{layout_->state(kind, 0).size(), layout_->state(kind, 1).size(),
                   layout_->state(kind, 2).size()},
      direct_backend_(dynamic_cast<const detail::DirectBackend*>(&detail::backend_for(base_))) {}

Kernels Kernels::with_settings(const nb::list& settings) const {
  return labelled([&] {
    std::vector<Table> tables = tables_.tables();
    require(settings.size() == tables.size(), "each table needs its settings");
    for (size_t index = 0; index < tables.size(); ++index) {
      tables[index].optimizer = optimizer_of(settings[index]);
    }
    Kernels copy = *this;
    copy.tables_ =
        detail::make_tables(context(), std::move(tables), tables_.features(), tables_.optimizer(),
                            {limits::width, detail::layout_of(tables_).view.alarm});
    return copy;
  });
}

Context Kernels::context() const {
  Context context = base_;
  context.device = device_.index();
  context.stream = device_.current_stream();
  context.threads = torch_threads.count();
  if (context.threads > 1) context.parallel_for = torch_threads;
  return context;
}

GivenBatch Kernels::take_batch(const Context& context, nb::handle given) const {
  const BatchFields& fields = made_once<BatchFields>();
  const auto field = [&](nb::handle name) { return nb::getattr(given, name); };
  GivenBatch batch;
  batch.ids = take_indices(device_, field(fields.ids), "ids");
  batch.offsets = take_indices(device_, field(fields.offsets), "offsets");
  if (const nb::object weights = field(fields.sample_weights); !weights.is_none()) {
    const Tensor& taken = batch.sample_weights.emplace(device_.take(weights, "per_sample_weights"));
    const bool is_real =
        taken.element() <= Element::bf16 || nb::cast<bool>(weights.attr("is_floating_point")());
    if (!is_real || taken.shape() != Sizes{batch.ids.size()}) {
      require(false, "per_sample_weights is ", text_of(taken.dtype()), " of shape ",
              taken.shape_text(), ", but must be floating point of shape ", batch.ids.shape_text(),
              ", like the ids");
    }
  }
  if (const nb::object winners = field(fields.winners); !winners.is_none()) {
    require(batch.winners.emplace(device_.take(winners, "winners")).element() == Element::int32,
            "winners must be int32");
  }
  if (const nb::object list = field(fields.sizes); !list.is_none()) {
    const Sizes sizes = sizes_of(list, "the batch sizes");
    require(sizes.size() == tables_.features().size(), "there are ", sizes.size(),
            " batch sizes for ", tables_.features().size(), " features");
    const auto upload = [&](const void* host, int64_t bytes) {
      batch.uploaded_sizes = device_.upload(host, bytes);
      return batch.uploaded_sizes.data<void>();
    };
    batch.sizes = detail::make_batch_sizes(context, tables_, sizes,
                                           sizes_of(field(fields.starts), "the output starts"),
                                           device_.is_cpu() ? detail::Upload() : upload);
  }

  Batch counts{Indices(batch.ids.data<int64_t>(), batch.ids.size()),
               Indices(batch.offsets.data<int64_t>(), batch.offsets.size())};
  counts.sizes = batch.sizes ? &*batch.sizes : nullptr;
  const detail::Dispatch dispatch("the batch", context, tables_);
  dispatch.bags(counts.sizes, dispatch.capacity(counts).bags);
  const detail::Shape shape = dispatch.shape(counts);
  batch.output_shape = shape.flat ? Sizes{shape.width} : Sizes{shape.rows, shape.width};
  return batch;
}

std::optional<GivenBatch> Kernels::take_plain_ids(nb::handle given) const {
  const detail::Layout& layout = detail::layout_of(tables_);
  require(device_.is_cpu() && layout.unpooled && layout.features.size() == 1 &&
              layout.tables.size() == 1,
          "these kernels are not for one table's rows on the CPU");
  std::optional<Tensor> ids = Tensor::if_plain(given);
  if (!ids || ids->size() > limits::ids ||
      (ids->element() != Element::int64 && ids->element() != Element::int32)) {
    return std::nullopt;
  }
  std::optional<GivenBatch> batch(std::in_place);
  batch->output_shape.reserve(ids->shape().size() + 1);
  batch->output_shape = ids->shape();
  batch->output_shape.push_back(layout.output_width);
  batch->ids = std::move(*ids);
  return batch;
}

const Sizes& Kernels::table_shape() const { return layout_->weights().shapes[0]; }

Tensor Kernels::take_weight(nb::handle given) const {
  Tensor weight = device_.take(given, "the weight");
  require(weight.element() == static_cast<Element>(dtype_), "the weight must be ",
          detail::name_of(dtype_));
  require(weight.size() == layout_->weights().size(), "the weight has ", weight.size(),
          " elements, but needs ", layout_->weights().size());
  return weight;
}

Tensor Kernels::take_gradient(nb::handle given, const GivenBatch& batch) const {
  Tensor gradient = device_.take_shared(given, "the gradient");
  dtype_of(gradient.dtype(), "the gradient");
  if (gradient.shape() != batch.output_shape) {
    require(false, "the gradient has the shape ", gradient.shape_text(), ", not ",
            text_of(nb::tuple(nb::cast(batch.output_shape))));
  }
  return gradient;
}

nb::tuple Kernels::forward(nb::handle weight, nb::handle given, nb::handle dtype,
                           bool marks_fault) const {
  return labelled([&] {
    const Context context = this->context();
    const detail::Layout& layout = detail::layout_of(tables_);
    const auto element = static_cast<Element>(dtype_of(dtype, "the output"));
    Tensor rows = take_weight(weight);
    GivenBatch taken = take_batch(context, given);

    const detail::Dispatch dispatch("forward", context, tables_);
    // A GPU's kernel clears the rows that no bag has, but `checked` would take that for a mismatch.
    const bool needs_zeros = layout.unpooled && !device_.is_cpu() && dispatch.choice.checked;
    const Tensor output = needs_zeros ? device_.zeros(taken.output_shape, element)
                                      : device_.empty(taken.output_shape, element);
    nb::object winners = nb::none(), faulted = nb::none();
    if (layout.has_max) {
      winners = taken.winners.emplace(device_.zeros(taken.output_shape, Element::int32)).object();
    }
    detail::Call call{context, layout};
    call.clears_unused_rows = true;
    if (marks_fault && !device_.is_cpu()) {
      const Tensor flag = device_.zeros({}, Element::flag);
      call.faulted = flag.data<bool>();
      faulted = flag.object();
    }

    fill(dispatch, call, rows.for_reading(), taken, output);
    return nb::make_tuple(output.object(), winners, faulted);
  });
}

void Kernels::fill(const detail::Dispatch& dispatch, const detail::Call& call, const Tensor& weight,
                   GivenBatch& taken, const Tensor& output) const {
  const Batch batch = taken.open();
  const Weights weights = weight.weights();
  dispatch.weights(weights, "the weight");
  const detail::BatchView view = dispatch.batch(batch);
  const Output values = dispatch.rows(output.values(), dispatch.shape(batch), "the output");
  const nb::gil_scoped_release unlocked;
  dispatch.backend().forward(call, weights.data, view, values);
  if (call.layout.unpooled && device_.is_cpu()) {
    clear_unwritten_rows(view, values, call.layout.max_width);
  }
}

nb::object Kernels::look_up_rows(nb::handle given, nb::handle ids) const {
  return labelled([&]() -> nb::object {
    std::optional<GivenBatch> batch = take_plain_ids(ids);
    std::optional<Tensor> weight = batch ? Tensor::if_plain(given) : std::nullopt;
    const auto element = static_cast<Element>(dtype_);
    if (!batch || !weight || weight->element() != element || weight->shape() != table_shape() ||
        !weight->for_writing()) {
      return nb::none();
    }
    if (direct_backend_ != nullptr) {
      if (const FewLookups few(detail::layout_of(tables_).tables[0], batch->ids); few) {
        return few.rows(*weight, batch->output_shape);
      }
    }
    const Context context = this->context();
    const detail::Dispatch dispatch("forward", context, tables_);
    const Tensor output = weight->new_empty(batch->output_shape);
    fill(dispatch, dispatch.call, *weight, *batch, output);
    return output.object();
  });
}

nb::object Kernels::gradient_of_rows(nb::handle ids, nb::handle given, bool is_sparse) const {
  std::optional<GivenBatch> batch = take_plain_ids(ids);
  std::optional<Tensor> gradient = Tensor::if_plain(given);
  if (!batch || !gradient || gradient->element() > Element::bf16 ||
      gradient->shape() != batch->output_shape) {
    return nb::none();
  }
  if (direct_backend_ != nullptr && gradient->element() == Element::fp32) {
    if (const FewLookups few(detail::layout_of(tables_).tables[0], batch->ids); few) {
      gradient->for_reading(true);
      return is_sparse ? few.sparse_parts(*gradient) : few.dense_gradient(*gradient);
    }
  }
  const Reduction reduction(*this, std::move(*batch), std::move(*gradient));
  if (is_sparse) return reduction.sparse_parts(dtype_);
  return reduction.dense_gradient(table_shape(), nb::none());
}

nb::object Kernels::sample_weight_gradient(nb::handle weight, nb::handle given,
                                           nb::handle gradient) const {
  return labelled([&] {
    const Context context = this->context();
    Tensor rows = take_weight(weight);
    GivenBatch taken = take_batch(context, given);
    Tensor output_gradient = take_gradient(gradient, taken);
    const Tensor result = device_.empty({taken.ids.size()}, Element::fp32);
    const Batch batch = taken.open();
    rows.for_reading();
    output_gradient.for_reading(true);
    {
      const nb::gil_scoped_release unlocked;
      rowgrad::sample_weight_gradient(context, tables_, rows.weights(), batch,
                                      output_gradient.values(), result.span<float>());
    }
    return result.object();
  });
}

int64_t Kernels::check() const {
  const Context context = this->context();
  const nb::gil_scoped_release unlocked;
  return rowgrad::check(context, tables_).by_forward;
}

}  // namespace rowgrad::python
