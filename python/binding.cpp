// rowgrad._core: the library's calls, with tensors as addresses and sizes, so that it needs no
// torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rowgrad/rowgrad.hpp>

namespace rowgrad::python {
namespace {

namespace nb = nanobind;
using Address = uintptr_t;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// Two of torch's stable C functions. With its threads there is no second pool to fight them.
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

// The fields of these are named in _core.pyi.
using Bytes = std::pair<Address, int64_t>;
using Rows = std::tuple<Address, int64_t, int, int64_t>;
using IndexArray = std::tuple<Address, int64_t, bool>;
using BatchFields = std::tuple<IndexArray, IndexArray, Bytes, Bytes, std::optional<BatchSizes*>>;
using Number = std::pair<float, Address>;
using ScalingFields = std::pair<Number, float>;
using TableFields = std::tuple<std::string, int64_t, int64_t, std::optional<int64_t>, bool,
                               std::pair<int64_t, int64_t>, std::pair<int64_t, int64_t>,
                               std::tuple<uint32_t, int64_t, int64_t>>;
using SettingsFields = std::tuple<std::string, std::string, uint64_t, std::string,
                                  std::vector<std::pair<std::string, float>>>;

template <class T>
Span<T> span(const Bytes& bytes) {
  return {at<T>(bytes.first), bytes.second / int64_t{sizeof(T)}};
}

Weights weights(const Bytes& bytes) { return {at<std::byte>(bytes.first), bytes.second}; }

Output rows(const Rows& fields) {
  const auto& [address, size, dtype, stride] = fields;
  return {at<void>(address), size, static_cast<DType>(dtype), stride};
}

Indices indices(const IndexArray& fields) {
  const auto& [address, size, is_int64] = fields;
  return is_int64 ? Indices(at<const int64_t>(address), size)
                  : Indices(at<const int32_t>(address), size);
}

Batch batch(const BatchFields& fields) {
  const auto& [ids, offsets, sample_weights, winners, sizes] = fields;
  return {indices(ids), indices(offsets), span<const float>(sample_weights), span<int32_t>(winners),
          sizes.value_or(nullptr)};
}

Scalar<const float> scalar(const Number& number) {
  if (number.second != 0) return at<const float>(number.second);
  return number.first;
}

Scaling scaling(const ScalingFields& fields) { return {scalar(fields.first), fields.second}; }

template <class From, class Convert>
auto each(const std::vector<From>& list, const Convert& convert) {
  std::vector<decltype(convert(list[0]))> result;
  result.reserve(list.size());
  for (const From& item : list) result.push_back(convert(item));
  return result;
}

std::vector<Input> gradients(const std::vector<Rows>& list) {
  return each(list, [](const Rows& fields) { return Input(rows(fields)); });
}

Table table(const TableFields& fields, DType dtype) {
  const auto& [name, count, width, padding_id, frozen, place, state_offsets, origin] = fields;
  Table result{count, width, dtype, padding_id, frozen, {}, name, {place.first, place.second}};
  result.state = {Placement{state_offsets.first}, Placement{state_offsets.second}};
  result.origin = {std::get<0>(origin), std::get<1>(origin), std::get<2>(origin)};
  return result;
}

Optimizer optimizer(const SettingsFields& fields) {
  const auto& [kind, rounding, seed, decay, numbers] = fields;
  Optimizer result{detail::parse<OptimizerKind>(kind, "optimizer")};
  result.rounding = detail::parse<Rounding>(rounding, "rounding");
  result.seed = seed;
  result.decay = detail::parse<Decay>(decay, "decay");
  for (const auto& [name, value] : numbers) {
    for (const detail::Setting& setting : detail::optimizer_settings) {
      if (name == setting.name) result.*setting.field = value;
    }
  }
  return result;
}

// Tables with the Context that they were built for. Each call names its stream.
struct BoundTables {
  Context base;
  Tables tables;

  Context on(Address stream) const {
    Context context = base;
    context.stream = at<void>(stream);
    context.threads = torch_threads.count();
    if (context.threads > 1) context.parallel_for = torch_threads;
    return context;
  }
};

void construct(BoundTables* self, const std::string& backend, int device, Address stream,
               bool skip_bad_ids, std::optional<bool> hip_backward, int dtype,
               const std::vector<TableFields>& tables,
               const std::vector<std::pair<int64_t, std::string>>& features,
               const SettingsFields& settings) {
  Context context{backend, device, at<void>(stream)};
  context.bad_ids = skip_bad_ids ? BadIds::skip : BadIds::fail;
  context.hip_backward = hip_backward;
  const auto to_table = [&](const TableFields& fields) {
    return table(fields, static_cast<DType>(dtype));
  };
  const auto to_feature = [](const std::pair<int64_t, std::string>& fields) {
    return Feature{fields.first, detail::parse<Pooling>(fields.second, "pooling")};
  };
  new (self) BoundTables{context, Tables(context, each(tables, to_table),
                                         each(features, to_feature), optimizer(settings))};
}

void bind_tables(nb::module_& module) {
  using Self = const BoundTables&;
  using Gradients = const std::vector<Rows>&;
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<BoundTables>(module, "Tables")
      .def("__init__", construct)
      .def_prop_ro(
          "claimed_address",
          [](Self self) {
            return reinterpret_cast<Address>(&detail::layout_of(self.tables).view.status->claimed);
          })
      .def("batch_sizes",
           [](Self self, Address stream, const std::vector<int64_t>& sizes,
              const std::vector<int64_t>& starts) {
             return BatchSizes(self.on(stream), self.tables, sizes, starts);
           })
      .def(
          "check",
          [](Self self, Address stream) { return check(self.on(stream), self.tables).by_forward; },
          unlocked)
      .def(
          "forward",
          [](Self self, Address stream, Bytes stored, const BatchFields& fields, Rows output) {
            forward(self.on(stream), self.tables, weights(stored), batch(fields), rows(output));
          },
          unlocked)
      .def(
          "sample_weight_gradient",
          [](Self self, Address stream, Bytes stored, const BatchFields& fields, Rows gradient,
             Bytes result) {
            sample_weight_gradient(self.on(stream), self.tables, weights(stored), batch(fields),
                                   rows(gradient), span<float>(result));
          },
          unlocked)
      .def("workspace_size",
           [](Self self, int64_t ids, int64_t bags, int64_t batches) {
             return workspace_size(self.on(0), self.tables, Capacity{ids, bags, batches});
           })
      .def(
          "plan",
          [](Self self, Address stream, const std::vector<BatchFields>& list, Bytes workspace) {
            return plan(self.on(stream), self.tables, each(list, batch),
                        span<std::byte>(workspace));
          },
          unlocked)
      .def(
          "update",
          [](Self self, Address stream, const Plan& ready, Gradients list, ScalingFields scale,
             Bytes stored, Bytes state1, Bytes state2, Address count, Number rate, Number skip) {
            update(self.on(stream), self.tables,
                   {weights(stored), span<float>(state1), span<float>(state2)}, ready,
                   gradients(list),
                   {at<int64_t>(count), scalar(rate), {}, scaling(scale), scalar(skip)});
          },
          unlocked)
      .def(
          "dense_gradient",
          [](Self self, Address stream, const Plan& ready, Gradients list, Bytes dense) {
            dense_gradient(self.on(stream), self.tables, ready, gradients(list), weights(dense));
          },
          unlocked)
      .def(
          "sparse_gradient",
          [](Self self, Address stream, const Plan& ready, Gradients list, ScalingFields scale,
             Bytes ids, Rows values, Bytes table_starts) {
            sparse_gradient(self.on(stream), self.tables, ready, gradients(list),
                            {span<int64_t>(ids), rows(values), span<int64_t>(table_starts)},
                            scaling(scale));
          },
          unlocked)
      .def(
          "gradient_norm",
          [](Self self, Address stream, const Plan& ready, Gradients list, Address pair) {
            gradient_norm(self.on(stream), self.tables, ready, gradients(list),
                          {at<float>(pair), nullptr, at<float>(pair) + 1});
          },
          unlocked);
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const bool is_argument =
        error.kind() == ErrorKind::argument || error.kind() == ErrorKind::bad_offsets;
    const char* const name =
        error.kind() == ErrorKind::bad_id ? "IdError" : (is_argument ? "ArgumentError" : "Error");
    PyErr_SetString(nb::module_::import_("rowgrad._errors").attr(name).ptr(), error.what());
  }
}

// It works only on pages that nothing has touched yet.
void ask_for_huge_pages([[maybe_unused]] Bytes bytes) {
#ifdef MADV_HUGEPAGE
  const Address lead = -bytes.first % static_cast<Address>(sysconf(_SC_PAGESIZE));
  const auto size = static_cast<Address>(bytes.second);
  if (size > lead) madvise(at<void>(bytes.first + lead), size - lead, MADV_HUGEPAGE);
#endif
}

void bind(nb::module_& module) {
  nb::register_exception_translator(translate);
  // Cached layouts outlive the interpreter on purpose.
  nb::set_leak_warnings(false);
  module.attr("version") = version();
  const bool has_cpu = detail::find_kernel("cpu", detail::catalog())->plain != nullptr;
  module.attr("host_backend") = has_cpu ? "cpu" : "reference";
  module.attr("max_batches") = limits::batches;
  module.attr("max_ids") = limits::ids;
  module.attr("max_width") = limits::width;
  nb::list setting_names;
  for (const detail::Setting& setting : detail::optimizer_settings)
    setting_names.append(setting.name);
  module.attr("setting_names") = setting_names;
  module.def("use_threads", [](Address parallel_for, Address get_count) {
    torch_threads = {reinterpret_cast<decltype(TorchThreads::parallel_for)>(parallel_for),
                     reinterpret_cast<decltype(TorchThreads::get_count)>(get_count)};
  });
  module.def("validate", [](const SettingsFields& settings) {
    const Tables tables(Context{"reference"}, {{1, 1}}, {}, optimizer(settings));
  });
  module.def("ask_for_huge_pages", ask_for_huge_pages);
  module.def("state_shape", [](const std::string& kind, int slot) {
    const char* const names[] = {"none", "row", "element"};
    return names[static_cast<int>(
        state_shape(detail::parse<OptimizerKind>(kind, "optimizer"), slot))];
  });
  const nb::class_<BatchSizes> batch_sizes(module, "BatchSizes");
  nb::class_<Plan>(module, "Plan").def_prop_ro("max_rows", &Plan::max_rows);
  bind_tables(module);
}

}  // namespace
}  // namespace rowgrad::python

NB_MODULE(_core, module) {
  rowgrad::python::bind(module);
}  // NOLINT(performance-unnecessary-value-param)
