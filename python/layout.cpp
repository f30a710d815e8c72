#include "layout.hpp"

#include <algorithm>
#include <utility>

namespace rowgrad::python {

Layout::Layout(std::vector<Table> tables, std::vector<Feature> features, int64_t alignment,
               bool any_width)
    : alignment_(alignment),
      most_width_(any_width ? int64_t{1} << 30 : limits::width),
      unplaced_(detail::make_tables(Context{"reference"}, std::move(tables), std::move(features),
                                    {}, {most_width_})),
      weights_(pack(StateShape::element, true, false)),
      home_weights_(pack(StateShape::element, true, true)) {
  const std::vector<Table>& all = unplaced_.tables();
  const size_t named = std::min<size_t>(all.size(), 3);
  label_ = named > 1 ? "tables" : "table";
  for (size_t index = 0; index < named; ++index) {
    label_ += detail::join(index > 0 ? ", '" : " '", all[index].name, "'");
  }
  if (all.size() > named) label_ += detail::join(" and ", all.size() - named, " more");
}

Packing Layout::state(OptimizerKind kind, int state_index) const {
  return pack(state_shape(kind, state_index), false, false);
}

Packing Layout::home_state(OptimizerKind kind, int state_index) const {
  return pack(state_shape(kind, state_index), false, true);
}

Packing Layout::pack(StateShape shape, bool has_frozen_tables, bool is_home) const {
  Packing packing;
  int64_t end = 0;
  for (const Table& table : unplaced_.tables()) {
    int64_t rows = table.rows;
    if (is_home && table.mapping) rows = table.mapping->home ? table.mapping->home->rows : 1;
    std::vector<int64_t> sizes{rows, table.width};
    if (shape == StateShape::row) sizes = {rows};
    if (shape == StateShape::none || (table.frozen && !has_frozen_tables)) sizes = {0};
    packing.offsets.push_back((end + alignment_ - 1) / alignment_ * alignment_);
    end = packing.offsets.back() + sizes[0] * (sizes.size() > 1 ? sizes[1] : 1);
    packing.shapes.push_back(std::move(sizes));
  }
  packing.offsets.push_back(end);
  return packing;
}

Tables Layout::tables_for(const Context& context, DType dtype, OptimizerKind kind,
                          uint32_t* alarm) const {
  std::vector<Table> tables = unplaced_.tables();
  for (size_t index = 0; index < tables.size(); ++index) {
    tables[index].dtype = dtype;
    tables[index].weights = {weights_.offsets[index]};
  }
  for (int state_index = 0; state_index < detail::max_states; ++state_index) {
    const Packing packing = state(kind, state_index);
    for (size_t index = 0; index < tables.size(); ++index) {
      detail::state_placement(tables[index], state_index) = {packing.offsets[index]};
    }
  }
  for (int buffer = 0; common().has_cached && buffer <= detail::max_states; ++buffer) {
    const Packing packing = buffer == 0 ? home_weights_ : home_state(kind, buffer - 1);
    for (size_t index = 0; index < tables.size(); ++index) {
      std::optional<Mapping>& mapping = tables[index].mapping;
      if (!mapping || !mapping->home) continue;
      (buffer == 0 ? mapping->home->weights
                   : mapping->home->state[buffer - 1]) = {packing.offsets[index]};
    }
  }
  return detail::make_tables(context, std::move(tables), unplaced_.features(), {kind},
                             {most_width_, alarm});
}

}  // namespace rowgrad::python
