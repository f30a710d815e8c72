// The names of rowgrad._core, which _core.pyi describes. Start with kernels.hpp, whose classes make
// the library's calls on tensors.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>

#include "direct_step.hpp"
#include "files.hpp"
#include "kernels.hpp"
#include "maps.hpp"
#include "workspaces.hpp"

namespace rowgrad::python {
namespace {

using namespace nb::literals;

template <class T>
T field(nb::handle record, const char* name) {
  T value{};
  if (nb::try_cast(record.attr(name), value)) return value;
  throw Error(ErrorKind::argument,
              detail::join(name, " is out of range in ", text_of(nb::repr(record))));
}

// From a _layout.MappingSpec.
Mapping mapping_of(nb::handle spec) {
  Mapping mapping{detail::parse<Eviction>(field<std::string>(spec, "eviction"), "eviction"),
                  field<int64_t>(spec, "admit_after"), field<int64_t>(spec, "candidates"),
                  field<uint64_t>(spec, "seed"), field<float>(spec, "initial_bound")};
  if (const auto rows = field<std::optional<int64_t>>(spec, "home_rows")) {
    mapping.home = Home{*rows, field<std::optional<int64_t>>(spec, "home_padding_id")};
  }
  return mapping;
}

// From a _layout.TableSpec.
Table table_of(nb::handle spec) {
  Table table{field<int64_t>(spec, "rows"), field<int64_t>(spec, "width")};
  table.name = field<std::string>(spec, "name");
  table.padding_id = field<std::optional<int64_t>>(spec, "padding_id");
  table.frozen = field<bool>(spec, "frozen");
  table.frozen_rows = field<int64_t>(spec, "frozen_rows");
  table.origin = {field<std::optional<uint32_t>>(spec, "table_id"),
                  field<int64_t>(spec, "first_row"), field<int64_t>(spec, "first_column")};
  if (const nb::object given = spec.attr("mapping"); !given.is_none()) {
    table.mapping = mapping_of(given);
  }
  return table;
}

// From a _layout.FeatureSpec.
Feature feature_of(nb::handle spec) {
  return {field<int64_t>(spec, "table"),
          detail::parse<Pooling>(field<std::string>(spec, "pooling"), "pooling")};
}

template <class T>
std::vector<T> each(nb::handle list, T (*convert)(nb::handle)) {
  std::vector<T> result;
  for (const nb::handle spec : list) result.push_back(convert(spec));
  return result;
}

OptimizerKind kind_of(const std::string& name) {
  return detail::parse<OptimizerKind>(name, "optimizer");
}

void bind_layout(nb::module_& module) {
  nb::class_<Packing>(module, "Packing")
      .def_ro("offsets", &Packing::offsets)
      .def_ro("shapes", &Packing::shapes);
  nb::class_<Layout>(module, "Layout")
      .def(
          "__init__",
          [](Layout* self, nb::handle tables, nb::handle features, int64_t alignment,
             bool any_width) {
            new (self)
                Layout(each(tables, table_of), each(features, feature_of), alignment, any_width);
          },
          "tables"_a, "features"_a, "alignment"_a, "any_width"_a)
      .def_prop_ro("label", &Layout::label)
      .def_prop_ro("weights", &Layout::weights)
      .def_prop_ro("home_weights", &Layout::home_weights)
      .def_prop_ro("map_bytes", [](const Layout& self) { return self.common().map_bytes; })
      .def_prop_ro("output_width", [](const Layout& self) { return self.common().output_width; })
      .def_prop_ro("unpooled", [](const Layout& self) { return self.common().unpooled; })
      .def_prop_ro("has_max", [](const Layout& self) { return self.common().has_max; })
      .def("closed_offsets", closed_offsets, "offsets"_a, "end"_a.none())
      .def("home_state",
           [](const Layout& self, const std::string& kind, int state_index) {
             return self.home_state(kind_of(kind), state_index);
           })
      .def("state", [](const Layout& self, const std::string& kind, int state_index) {
        return self.state(kind_of(kind), state_index);
      });
}

void construct(Kernels* self, std::shared_ptr<const Layout> layout, const std::string& backend,
               nb::object device, nb::handle dtype, const std::string& kind, bool skips_bad_ids,
               std::optional<bool> hip_backward, Address alarm) {
  Context context{backend};
  context.bad_ids = skips_bad_ids ? BadIds::skip : BadIds::fail;
  context.hip_backward = hip_backward;
  const DType type = dtype_of(dtype, (layout->label() + ": the dtype").c_str());
  new (self) Kernels(std::move(layout), context, Device(std::move(device)), type, kind_of(kind),
                     reinterpret_cast<uint32_t*>(alarm));
}

void bind_kernels(nb::module_& module) {
  nb::class_<Kernels>(module, "Kernels")
      .def("__init__", construct, "layout"_a, "backend"_a, "device"_a, "dtype"_a, "kind"_a,
           "skips_bad_ids"_a, "hip_backward"_a.none(), "alarm"_a)
      .def("forward", &Kernels::forward)
      .def("sample_weight_gradient", &Kernels::sample_weight_gradient)
      .def("look_up_rows", &Kernels::look_up_rows, "weight"_a.none(), "ids"_a.none())
      .def("gradient_of_rows", &Kernels::gradient_of_rows)
      .def("with_settings", &Kernels::with_settings)
      .def("check", &Kernels::check);
  nb::class_<Reduction>(module, "Reduction")
      .def(nb::init<const Kernels&, const nb::list&, const nb::list&, nb::handle>(), "kernels"_a,
           "batches"_a, "gradients"_a, "fork"_a = nb::none())
      .def("complete", &Reduction::complete)
      .def("norm", &Reduction::norm, "map"_a = nb::none())
      .def("dense_gradient", &Reduction::dense_gradient, "shape"_a, "factor"_a = nb::none())
      .def("sparse_gradient", &Reduction::sparse_gradient, "dtype"_a, "factor"_a = nb::none())
      .def("sparse_parts", [](const Reduction& self, nb::handle dtype) {
        return self.sparse_parts(dtype_of(dtype, "the gradient"));
      });
  nb::class_<Update>(module, "Update")
      .def(nb::init<const Kernels&, const Reduction&, nb::handle>(), nb::keep_alive<1, 3>())
      .def("run", &Update::run);
  nb::class_<Maps>(module, "Maps")
      .def(nb::init<Kernels>())
      .def("map_keys", &Maps::map_keys)
      .def("flush", &Maps::flush)
      .def("counts", &Maps::counts)
      .def("read", &Maps::read)
      .def("write", &Maps::write);
  nb::class_<DirectStep>(module, "DirectStep")
      .def(nb::init<const nb::tuple&>())
      .def("take", &DirectStep::take)
      .def("run", &DirectStep::run);
}

// Raises an Error as the matching class of rowgrad._errors.
void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::module_ errors = nb::module_::import_("rowgrad._errors");
    if (error.kind() == ErrorKind::table_full || error.kind() == ErrorKind::candidates_full) {
      const nb::object full = errors.attr("CapacityError")(error.what());
      full.attr("_shortage") = nb::make_tuple(error.fault().feature, error.fault().position,
                                              error.kind() == ErrorKind::candidates_full);
      return PyErr_SetObject(full.type().ptr(), full.ptr());
    }
    const bool is_argument =
        error.kind() == ErrorKind::argument || error.kind() == ErrorKind::bad_offsets;
    const char* const name =
        error.kind() == ErrorKind::bad_id ? "IdError" : (is_argument ? "ArgumentError" : "Error");
    PyErr_SetString(errors.attr(name).ptr(), error.what());
  }
}

// The advice helps only pages that nothing has touched yet.
void ask_for_huge_pages([[maybe_unused]] Address first, [[maybe_unused]] Address size) {
#ifdef MADV_HUGEPAGE
  const Address lead = -first % static_cast<Address>(sysconf(_SC_PAGESIZE));
  if (size > lead) madvise(reinterpret_cast<void*>(first + lead), size - lead, MADV_HUGEPAGE);
#endif
}

// Returns why a back end cannot run, or nothing if it can.
std::string why_not(const std::string& backend, std::optional<bool> hip_backward) {
  Context context{backend};
  context.hip_backward = hip_backward;
  try {
    detail::resolve(context);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

void bind(nb::module_& module) {
  nb::register_exception_translator(translate);
  // Cached layouts outlive the interpreter on purpose.
  nb::set_leak_warnings(false);
  module.attr("version") = version();
  const bool has_cpu = detail::find_kernel("cpu", detail::catalog())->plain != nullptr;
  module.attr("host_backend") = has_cpu ? "cpu" : "reference";
  module.attr("max_batches") = limits::batches;
  module.attr("max_bags") = limits::bags;
  module.attr("max_width") = limits::width;
  nb::list setting_names;
  for (const detail::Setting& setting : detail::optimizer_settings) {
    setting_names.append(setting.name);
  }
  module.attr("setting_names") = setting_names;
  module.def("use_threads", use_threads);
  module.def("why_not", why_not, "backend"_a, "hip_backward"_a = nb::none());
  module.def("validate", [](nb::handle settings) { optimizer_of(settings); });
  module.def("ask_for_huge_pages", ask_for_huge_pages);
  module.def("has_ascending_rows", has_ascending_rows);
  module.def("drop_spare_workspaces", drop_spare_workspaces);
  bind_layout(module);
  bind_kernels(module);
  bind_files(module);
}

}  // namespace
}  // namespace rowgrad::python

NB_MODULE(_core, module) {
  rowgrad::python::bind(module);
}  // NOLINT(performance-unnecessary-value-param)
