// The bytes that a call uses in each of the caller's buffers, to tell whether two of them overlap.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "rowgrad/detail/layout.hpp"
#include "rowgrad/step.hpp"
#include "rowgrad/types.hpp"

namespace rowgrad::detail {

struct Extent {
  const char* name;
  intptr_t begin;
  intptr_t end;

  Extent(const char* what, const void* base, int64_t first, int64_t last)
      : name(what),
        begin(reinterpret_cast<intptr_t>(base) + first),
        end(reinterpret_cast<intptr_t>(base) + last) {}

  Extent(const char* what, const Indices& values)
      : Extent(what, values.data, 0, values.size * (values.is_int64 ? 8 : 4)) {}

  bool overlaps(const Extent& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  // Whether it covers a byte of any of these rows, as it need not if it lies between two of them.
  // `at` and `width` count elements of `unit` bytes.
  bool touches_rows(const void* base, RowLayout at, int64_t rows, int64_t width,
                    int64_t unit) const {
    const Extent all(name, base, at.offset * unit,
                     (at.offset + (rows - 1) * at.stride + width) * unit);
    if (rows == 0 || width == 0 || !overlaps(all)) return false;
    const int64_t column = std::max<int64_t>(begin - all.begin, 0) % (at.stride * unit);
    return column < width * unit || column + (end - begin) > at.stride * unit;
  }
};

using Extents = std::array<Extent, row_buffers + 1>;  // of a Storage; the last is the map
using BufferNames = std::array<const char*, row_buffers>;

inline constexpr BufferNames storage_names{"weights", "state1", "state2", "state3"};
inline constexpr BufferNames home_names{"the home's weights", "the home's state1",
                                        "the home's state2", "the home's state3"};

inline Extents extents_of(const Storage& given, const UsedBytes& used, const BufferNames& names,
                          int64_t map_bytes) {
  const auto rows = [&](size_t buffer) {
    return Extent(names[buffer], buffer_in(given, static_cast<int>(buffer)), used.begin[buffer],
                  used.end[buffer]);
  };
  return {rows(0), rows(1), rows(2), rows(3), Extent("map", given.map.data, 0, map_bytes)};
}

inline Extents extents_of(const Storage& given, const Layout& layout) {
  return extents_of(given, layout.used, storage_names, layout.map_bytes);
}

// Whether an extent covers a byte of any table's rows in one of a Storage's row buffers.
inline bool touches_tables(const Extent& extent, const Layout& layout, const void* base,
                           size_t buffer) {
  if (!extent.overlaps({"", base, layout.used.begin[buffer], layout.used.end[buffer]}))
    return false;
  return std::any_of(layout.tables.begin(), layout.tables.end(), [&](const TableLayout& table) {
    return buffer == 0
               ? extent.touches_rows(base, table.weights, table.rows, table.width,
                                     size_of(table.dtype))
               : extent.touches_rows(base, table.state[buffer - 1], table.rows,
                                     state_width(layout, table, static_cast<int>(buffer) - 1), 4);
  });
}

}  // namespace rowgrad::detail
