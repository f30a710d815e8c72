#include "runtime/placement.hpp"

#include <algorithm>

#include "core/scalar.hpp"
#include "rowgrad/limits.hpp"

namespace rowgrad::detail {

RowLayout BufferMap::place(const Rows& rows, Placement& placement) {
  const int64_t offset = placement.offset.value_or(divide_up(next_, rows.element_bytes));
  const int64_t stride = placement.row_stride.value_or(rows.width);
  require_range(offset, 0, limits::elements, "Tables: ", rows.owner, ": the offset of its ", name_);
  require_range(stride, rows.width, limits::row_stride, "Tables: ", rows.owner,
                ": the row stride of its ", name_);
  require(rows.count <= (limits::elements - offset) / stride, "Tables: ", rows.owner, ": ",
          rows.count, " rows of ", stride, " from ", offset, " take its ", name_,
          " past the limit of ", limits::elements, " elements");
  placement = {offset, stride};

  const int64_t unit = rows.element_bytes;
  next_ = (offset + rows.count * stride) * unit;
  if (rows.count > 0) {
    extents_.push_back({rows.owner, offset * unit, next_ - (stride - rows.width) * unit,
                        rows.width * unit, stride * unit, rows.written});
  }
  return {offset, stride};
}

void BufferMap::require_disjoint() {
  std::stable_sort(extents_.begin(), extents_.end(),
                   [](const Extent& a, const Extent& b) { return a.begin < b.begin; });
  for (auto a = extents_.begin(); a != extents_.end(); ++a) {
    for (auto b = a + 1; b != extents_.end() && b->begin < a->end; ++b) {
      // Column shards of one matrix interleave without touching.
      const int64_t column = (b->begin - a->begin) % a->stride;
      const bool interleaved =
          a->stride == b->stride && column >= a->row && column + b->row <= a->stride;
      require(interleaved || !(a->written || b->written), "Tables: ", a->owner, " and ", b->owner,
              " overlap in the ", name_, ", from byte ", b->begin,
              "; to share rows, point two features at one table");
    }
  }
}

int64_t BufferMap::begin_bytes() const {
  int64_t begin = end_bytes();
  for (const Extent& extent : extents_) begin = std::min(begin, extent.begin);
  return begin;
}

int64_t BufferMap::end_bytes() const {
  int64_t end = 0;
  for (const Extent& extent : extents_) end = std::max(end, extent.end);
  return end;
}

}  // namespace rowgrad::detail
