#include "maps.hpp"

#include <algorithm>

#include "workspaces.hpp"

namespace rowgrad::python {
namespace {

using detail::require;

struct PlacesFields {
  nb::handle map = interned("map"), weight = interned("weight"), states = interned("states"),
             home_weight = interned("home_weight"), home_states = interned("home_states");
};

constexpr int64_t MapCounts::*count_fields[] = {
    &MapCounts::clock,       &MapCounts::size,       &MapCounts::hits,
    &MapCounts::misses,      &MapCounts::insertions, &MapCounts::evictions,
    &MapCounts::write_backs, &MapCounts::candidates, &MapCounts::forgotten};
constexpr std::vector<int64_t> MapEntries::*entry_fields[] = {
    &MapEntries::keys, &MapEntries::last_used, &MapEntries::lookups};

Sizes listed(const MapCounts& counts) {
  Sizes list;
  for (const auto field : count_fields) list.push_back(counts.*field);
  return list;
}

nb::object matrix_of(const MapEntries& entries) {
  const Tensor matrix = Device::host().empty({3, detail::count_of(entries.keys)}, Element::int64);
  auto* next = matrix.data<int64_t>();
  for (const auto field : entry_fields) {
    next = std::copy((entries.*field).begin(), (entries.*field).end(), next);
  }
  return matrix.object();
}

MapEntries entries_in(nb::handle given) {
  Tensor matrix = Device::host().take(given, "a map's entries");
  require(matrix.element() == Element::int64 && matrix.dimensions() == 2 && matrix.shape()[0] == 3,
          "a map's entries are ", text_of(matrix.dtype()), " of shape ", matrix.shape_text(),
          ", but must be 3 rows of int64");
  const int64_t count = matrix.shape()[1];
  const auto* next = matrix.for_reading().data<const int64_t>();
  MapEntries entries;
  for (const auto field : entry_fields) {
    (entries.*field).assign(next, next + count);
    next += count;
  }
  return entries;
}

// Takes a tensor that the kernels write, and which therefore cannot be copied. The caller's Python
// object keeps it alive.
Tensor in_place(const Device& device, nb::handle given, const char* what, Element element,
                int64_t size) {
  Tensor tensor = device.take(given, what);
  require(tensor.element() == element, what, " has the wrong dtype, ", text_of(tensor.dtype()));
  require(tensor.size() == size, what, " has ", tensor.size(), " elements, but needs ", size);
  require(tensor.for_writing(), what, " must be contiguous and aligned");
  return tensor;
}

}  // namespace

Span<std::byte> Kernels::take_map(nb::handle map) const {
  if (tables_.map_bytes() == 0) return {};
  return in_place(device_, map, "the map", Element::byte, tables_.map_bytes()).span<std::byte>();
}

Maps::Opened Maps::open(nb::handle places) const {
  const PlacesFields& fields = made_once<PlacesFields>();
  const Layout& layout = *kernels_.layout_;
  const auto storage_in = [&](const Device& device, nb::handle weight, nb::handle states,
                              int64_t size, const auto& state_size) {
    Storage storage{in_place(device, places.attr(weight), "the weight",
                             static_cast<Element>(kernels_.dtype_), size)
                        .weights()};
    int state_index = 0;
    for (const nb::handle state : places.attr(states)) {
      require(state_index < detail::max_states, "there are too many states");
      detail::state_in(storage, state_index) =
          in_place(device, state, "the optimizer's state", Element::fp32, state_size(state_index))
              .template span<float>();
      ++state_index;
    }
    return storage;
  };
  Opened opened{storage_in(kernels_.device_, fields.weight, fields.states, layout.weights().size(),
                           [&](int state_index) { return kernels_.state_sizes_.at(state_index); }),
                {}};
  opened.storage.map = kernels_.take_map(places.attr(fields.map));
  if (layout.common().has_cached) {
    const OptimizerKind kind = kernels_.tables_.optimizer().kind;
    opened.home = storage_in(
        Device::host(), fields.home_weight, fields.home_states, layout.home_weights().size(),
        [&](int state_index) { return layout.home_state(kind, state_index).size(); });
  }
  return opened;
}

nb::object Maps::map_keys(nb::handle given, nb::handle places, bool trains, int64_t held,
                          bool renews) const {
  return kernels_.labelled([&] {
    const Context context = kernels_.context();
    const Device& device = kernels_.device_;
    const Opened opened = open(places);
    GivenBatch taken = kernels_.take_batch(context, given);
    taken.sample_weights.reset();
    const Batch batch = taken.open();
    const Tensor slots = device.empty({batch.ids.size}, Element::int64);
    Tensor workspace = take_workspace(
        device, detail::map_workspace_size(detail::layout_of(kernels_.tables_), batch.ids.size));
    {
      const nb::gil_scoped_release unlocked;
      rowgrad::map_keys(context, kernels_.tables_, opened.storage, batch, slots.span<int64_t>(),
                        workspace.span<std::byte>(), {trains, held, opened.home, renews});
    }
    if (device.is_cpu()) give_back(std::move(workspace));
    return slots.object();
  });
}

void Maps::flush(nb::handle places) const {
  kernels_.labelled([&] {
    const Context context = kernels_.context();
    const Opened opened = open(places);
    const nb::gil_scoped_release unlocked;
    rowgrad::flush(context, kernels_.tables_, opened.storage, opened.home);
  });
}

Sizes Maps::counts(nb::handle map, int64_t table) const {
  return listed(map_counts(kernels_.context(), kernels_.tables_, kernels_.take_map(map), table));
}

std::tuple<nb::object, nb::object, Sizes> Maps::read(nb::handle map, int64_t table) const {
  const MapContents contents =
      read_map(kernels_.context(), kernels_.tables_, kernels_.take_map(map), table);
  return {matrix_of(contents.rows), matrix_of(contents.candidates), listed(contents.counts)};
}

void Maps::write(nb::handle map, int64_t table, nb::handle rows, nb::handle candidates,
                 const Sizes& counts) const {
  kernels_.labelled([&] {
    require(counts.size() == std::size(count_fields), "there are ", counts.size(),
            " counts of a map, not ", std::size(count_fields));
    MapContents contents{entries_in(rows), entries_in(candidates)};
    for (size_t index = 0; index < counts.size(); ++index) {
      contents.counts.*count_fields[index] = counts[index];
    }
    write_map(kernels_.context(), kernels_.tables_, kernels_.take_map(map), table, contents);
  });
}

}  // namespace rowgrad::python
