// Lays out the maps of keyed and cached tables, and the homes of the cached ones.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/map.hpp"
#include "core/messages.hpp"
#include "rowgrad/detail/names.hpp"
#include "runtime/placement.hpp"

namespace rowgrad::detail {
namespace {

void validate(const Table& table, const Mapping& mapping, const std::string& owner) {
  const std::string its = "Tables: " + owner + ": its ";
  require_range(table.rows - 1, 1, limits::slots, its, "capacity, which is its rows less one,");
  require(table.padding_id.value_or(0) == 0, its, "padding id is ", table.padding_id.value_or(0),
          ", but in a keyed or cached table row 0 is the padding");
  require(table.frozen_rows == 0, its, "first ", table.frozen_rows,
          " rows are frozen, but a keyed or cached table can only be frozen whole");
  require_named(mapping.eviction, its, "eviction");
  require_range(mapping.admit_after, 1, limits::slots, its, "admit_after");
  require_range(mapping.candidates, 0, limits::slots, its, "number of candidates");
  require(std::isfinite(mapping.initial_bound) && mapping.initial_bound >= 0, its,
          "initial_bound is ", mapping.initial_bound, ", but must be finite and not negative");
  require(table.dtype != DType::fp16 || mapping.initial_bound <= 65504, its, "initial_bound is ",
          mapping.initial_bound, ", but fp16 holds at most 65504");
  if (!mapping.home) return;
  const Home& home = *mapping.home;
  require_range(home.rows, 0, limits::rows, its, "number of rows at home");
  require(table.rows - 1 <= home.rows, its, "cache has ", table.rows - 1,
          " rows, but must have no more than the table's ", home.rows);
  if (home.padding_id) require_range(*home.padding_id, 0, home.rows - 1, its, "padding id");
  require(mapping.eviction != Eviction::none, its, "eviction is 'none', but a cache must evict");
  require(mapping.admit_after == 1, its, "admit_after is ", mapping.admit_after,
          ", but a cache must admit every row");
}

// Places one map's arrays from byte `end` on, each on a new cache line, and advances `end`.
MapLayout lay_out_map(int64_t capacity, Eviction eviction, bool counts, int64_t& end) {
  const auto take = [&end](int64_t count, size_t unit) {
    return std::exchange(end, end + round_up<int64_t>(count * static_cast<int64_t>(unit), 64));
  };
  MapLayout map{};
  map.capacity = static_cast<uint32_t>(capacity);
  map.buckets = static_cast<uint32_t>(divide_up<int64_t>(capacity, Bucket::mean_load));
  map.slot_mask = (1u << bits_for(capacity + 1)) - 1;
  map.eviction = eviction;
  map.state_at = take(1, sizeof(MapState));
  map.slots_at = take(capacity + 1, sizeof(Slot));
  map.buckets_at = take(map.buckets, sizeof(Bucket));
  map.lookups_at = counts ? take(capacity + 1, sizeof(uint32_t)) : 0;
  const uint32_t listed = Shortlist::start(map.capacity, Shortlist::most_levels + 1);
  map.shortlists_at = take(eviction != Eviction::none ? listed : 0, sizeof(uint32_t));
  map.end = end;
  return map;
}

}  // namespace

void lay_out_mappings(Layout& layout) {
  const auto is_mapped = [](const Table& table) { return table.mapping.has_value(); };
  if (std::none_of(layout.given_tables.begin(), layout.given_tables.end(), is_mapped)) return;
  Placer homes(layout, " at home");
  layout.map_bytes = 64;  // the clock's cache line
  for (TableLayout& table : layout.tables) {
    MappingLayout& laid = layout.mappings.emplace_back();
    laid.first_feature = layout.first_feature[table.index];
    laid.end_feature = layout.first_feature[table.index + 1];
    laid.admit_after = 1;
    for (int index = 0; index < max_states; ++index) {
      laid.state_widths[index] = state_width(layout, table, index);
    }
    Table& given = layout.given_tables[table.index];
    if (!given.mapping) continue;

    Mapping& mapping = *given.mapping;
    validate(given, mapping, table_label(layout, table.index));
    laid.is_mapped = true;
    laid.admit_after = static_cast<uint32_t>(mapping.admit_after);
    laid.initial_bound = mapping.initial_bound;
    laid.seed = mapping.seed;
    const bool counts = mapping.eviction == Eviction::lfu;
    laid.maps[0] = lay_out_map(table.rows - 1, mapping.eviction, counts, layout.map_bytes);
    if (mapping.admit_after > 1) {
      const int64_t candidates = mapping.candidates > 0 ? mapping.candidates : table.rows - 1;
      const Eviction eviction = mapping.eviction == Eviction::none ? Eviction::none : Eviction::lru;
      laid.maps[1] = lay_out_map(candidates, eviction, true, layout.map_bytes);
    }
    if (mapping.home) {
      laid.is_cached = layout.has_cached = true;
      laid.home = table;
      Home& home = *mapping.home;
      laid.home.rows = home.rows;
      laid.home.padding_id = home.padding_id.value_or(-1);
      homes.place(laid.home, {&home.weights, &home.state[0], &home.state[1], &home.state[2]});
    }
    table.padding_id = 0;
    table.slots_at = laid.maps[0].slots_at;
    layout.counts_lookups |= counts;
  }
  layout.used_at_home = homes.finish();
}

int64_t map_workspace_size(const Layout& layout, int64_t ids) {
  return layout.map_bytes > 0 ? MapWorkspace(nullptr, layout.view, ids).bytes : 0;
}

}  // namespace rowgrad::detail
