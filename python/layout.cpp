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

Packing Layout::state(OptimizerKind kind, int slot) const {
  return pack(state_shape(kind, slot), false, false);
}

Packing Layout::home_state(OptimizerKind kind, int slot) const {
  return pack(state_shape(kind, slot), false, true);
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
  for (int slot = 0; slot < detail::max_states; ++slot) {
    const Packing packing = state(kind, slot);
    for (size_t index = 0; index < tables.size(); ++index) {
      detail::state_placement(tables[index], slot) = {packing.offsets[index]};
    }
  }
  for (int part = 0; common().has_cached && part <= detail::max_states; ++part) {
    const Packing packing = part == 0 ? home_weights_ : home_state(kind, part - 1);
    for (size_t index = 0; index < tables.size(); ++index) {
      std::optional<Mapping>& mapping = tables[index].mapping;
      if (!mapping || !mapping->home) continue;
      (part == 0 ? mapping->home->weights
                 : mapping->home->state[part - 1]) = {packing.offsets[index]};
    }
  }
  return detail::make_tables(context, std::move(tables), unplaced_.features(), {kind},
                             {most_width_, alarm});
}

}  // namespace rowgrad::python
