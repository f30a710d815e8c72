// Places the tables' rows in the caller's buffers, and checks that no two tables collide.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "rowgrad/detail/layout.hpp"

namespace rowgrad::detail {

// The weights and the states of one Storage, as tables are placed in them one after another.
class Placer {
 public:
  // `suffix` follows a buffer's name in messages.
  Placer(const Layout& layout, const char* suffix) : layout_(layout), suffix_(suffix) {}

  // Sets where the table's rows lie in each buffer, and fills in what the placements leave unset.
  void place(TableLayout& table, const std::array<Placement*, row_buffers>& placements);
  // Throws if a step could write to what another table owns.
  UsedBytes finish();

 private:
  // One table's part of a buffer, in bytes.
  struct Extent {
    int32_t table;
    int64_t begin;
    int64_t end;
    int64_t row;
    int64_t stride;
    bool is_written;
  };

  std::string name_of(int buffer) const;
  RowLayout place_in(int buffer, const TableLayout& table, int64_t width, Placement& placement);

  const Layout& layout_;
  const char* suffix_;
  std::array<std::vector<Extent>, row_buffers> extents_;
  std::array<int64_t, row_buffers> next_{};  // the byte after the table that was placed last
};

// Lays out the maps of keyed and cached tables, and the homes of the cached ones, once the tables
// and features have been laid out.
void lay_out_mappings(Layout& layout);

}  // namespace rowgrad::detail
