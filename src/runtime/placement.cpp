#include "runtime/placement.hpp"

#include <algorithm>

#include "core/messages.hpp"
#include "core/scalar.hpp"
#include "rowgrad/limits.hpp"

namespace rowgrad::detail {

std::string Placer::name_of(int buffer) const {
  return join(buffer == 0 ? "weights" : state_names[buffer - 1], suffix_);
}

void Placer::place(TableLayout& table, const std::array<Placement*, row_buffers>& placements) {
  table.weights = place_in(0, table, table.width, *placements[0]);
  for (int index = 0; index < max_states; ++index) {
    const int64_t width = state_width(layout_, table, index);
    if (width > 0) table.state[index] = place_in(index + 1, table, width, *placements[index + 1]);
  }
}

RowLayout Placer::place_in(int buffer, const TableLayout& table, int64_t width,
                           Placement& placement) {
  const std::string owner = "Tables: " + table_label(layout_, table.index), name = name_of(buffer);
  const int64_t unit = size_of(buffer == 0 ? table.dtype : DType::fp32);
  const int64_t offset = placement.offset.value_or(divide_up(next_[buffer], unit));
  const int64_t stride = placement.row_stride.value_or(width);
  require_range(offset, 0, limits::elements, owner, ": the offset of its ", name);
  require_range(stride, width, limits::row_stride, owner, ": the row stride of its ", name);
  require(table.rows <= (limits::elements - offset) / stride, owner, ": ", table.rows, " rows of ",
          stride, " from ", offset, " take its ", name, " past the limit of ", limits::elements,
          " elements");
  placement = {offset, stride};

  next_[buffer] = (offset + table.rows * stride) * unit;
  if (table.rows > 0) {
    extents_[buffer].push_back({table.index, offset * unit, next_[buffer] - (stride - width) * unit,
                                width * unit, stride * unit, !table.frozen});
  }
  return {offset, stride};
}

UsedBytes Placer::finish() {
  UsedBytes used;
  for (int buffer = 0; buffer < row_buffers; ++buffer) {
    std::vector<Extent>& extents = extents_[buffer];
    std::stable_sort(extents.begin(), extents.end(),
                     [](const Extent& a, const Extent& b) { return a.begin < b.begin; });
    if (!extents.empty()) used.begin[buffer] = extents.front().begin;
    for (auto a = extents.begin(); a != extents.end(); ++a) {
      used.end[buffer] = std::max(used.end[buffer], a->end);
      for (auto b = a + 1; b != extents.end() && b->begin < a->end; ++b) {
        // Column shards of one matrix interleave without touching.
        const int64_t column = (b->begin - a->begin) % a->stride;
        const bool interleaved =
            a->stride == b->stride && column >= a->row && column + b->row <= a->stride;
        if (interleaved || !(a->is_written || b->is_written)) continue;
        require(false, "Tables: ", table_label(layout_, a->table), " and ",
                table_label(layout_, b->table), " overlap in the ", name_of(buffer), ", from byte ",
                b->begin, "; to share rows, point two features at one table");
      }
    }
  }
  return used;
}

}  // namespace rowgrad::detail
