// Keyed and cached tables: the map from keys to the slots that hold their rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "rowgrad/batch.hpp"
#include "rowgrad/context.hpp"
#include "rowgrad/detail/validate.hpp"
#include "rowgrad/step.hpp"
#include "rowgrad/tables.hpp"

namespace rowgrad {

/// Describes a table that holds rows for up to `capacity` keys, which may be any int64. It has
/// `capacity + 1` rows, since row 0 stands for keys that are left out. Mapping explains the
/// options.
inline Table keyed_table(int64_t capacity, int64_t width, Eviction eviction = Eviction::none,
                         int64_t admit_after = 1) {
  detail::require_range(capacity, 1, limits::slots, "keyed_table: the capacity");
  Table table{capacity + 1, width};
  table.mapping = Mapping{eviction, admit_after};
  return table;
}

/// Describes a cache of `capacity` rows for the table `whole`, whose rows, padding id and
/// placements then describe its Home.
inline Table cached_table(Table whole, int64_t capacity, Eviction eviction = Eviction::lru) {
  detail::require_range(capacity, 1, limits::slots, "cached_table: the capacity");
  detail::require(!whole.mapping, "cached_table: the table is keyed or cached already");
  whole.mapping = Mapping{eviction};
  whole.mapping->home = Home{std::exchange(whole.rows, capacity + 1),
                             std::exchange(whole.padding_id, {}),
                             std::exchange(whole.weights, {}),
                             {std::exchange(whole.state[0], {}), std::exchange(whole.state[1], {}),
                              std::exchange(whole.state3, {})}};
  return whole;
}

/// How one call of map_keys() treats its batch.
struct MapOptions {
  /// Whether a step will follow. If not, a keyed table neither inserts nor counts.
  bool trains = true;
  /// How many of the latest calls have rows that are still in use, and must not be evicted: those
  /// of batches that are being accumulated, or of the one that trains while this one is prefetched.
  /// Calls that do not train count only if some table is cached.
  int64_t held = 0;
  /// The whole of the cached tables, in host memory that the device can reach: see PinnedArray. Its
  /// buffers must not overlap each other, nor any other buffer of the call.
  Storage home{};
  /// With `trains`, says that the batch has been mapped before and is still in use. Its keys that
  /// have rows now belong to this call, so `held` need not reach back any further. A keyed table
  /// neither inserts nor counts.
  bool renews = false;
};

/// Gives each of the batch's keys a row, and returns the batch with those rows' numbers for its
/// ids. Pass that batch to all the other calls.
///
/// The numbers are written to `slots`, which needs one element for each id. Ids of plain tables are
/// copied. `workspace` needs workspace_size() bytes, and any plan in it is lost. Neither may
/// overlap another argument. If the rows in use would pass a table's capacity, nothing changes, and
/// the error is ErrorKind::table_full or ErrorKind::candidates_full. A GPU reports it from check().
inline Batch map_keys(const Context& context, const Tables& tables, const Storage& storage,
                      const Batch& batch, Span<int64_t> slots, Span<std::byte> workspace,
                      const MapOptions& options = {}) {
  const detail::Dispatch dispatch("map_keys", context, tables);
  const detail::Layout& layout = dispatch.layout();
  dispatch.require(layout.map_bytes > 0, "no table is keyed or cached");
  const detail::BatchView view = dispatch.keys(batch);
  dispatch.array(slots, batch.ids.size, "slots");
  const int64_t workspace_bytes = detail::map_workspace_size(layout, batch.ids.size);
  dispatch.array(workspace.data, workspace.size, workspace_bytes, 1, "the workspace", " bytes");
  dispatch.in_range(options.held, 0, limits::elements, "MapOptions::held");
  dispatch.map(storage.map);
  const bool touches_rows = options.trains || layout.has_cached;
  if (touches_rows) dispatch.storage(storage);
  dispatch.home(options.home);
  dispatch.apart_for_map(batch, slots.data, {workspace.data, workspace_bytes}, storage,
                         options.home, touches_rows);
  dispatch.backend().map_keys(
      dispatch.call, {view, slots.data, workspace.data, storage, options.home, options.trains,
                      options.held, options.renews});
  Batch mapped = batch;
  mapped.ids = {slots.data, batch.ids.size};
  return mapped;
}

/// Copies the cached rows that may have changed, with their state, to their home. They stay cached.
/// On a GPU, wait for the stream before reading the home.
inline void flush(const Context& context, const Tables& tables, const Storage& storage,
                  const Storage& home) {
  const detail::Dispatch dispatch("flush", context, tables);
  if (!dispatch.layout().has_cached) return;
  dispatch.storage(storage);
  dispatch.home(home);
  dispatch.apart_from_home(storage, home);
  dispatch.backend().flush(dispatch.call, storage, home);
}

/// What has happened to one keyed or cached table.
struct MapCounts {
  int64_t clock = 0;        ///< The calls of map_keys() so far that could change a map.
  int64_t size = 0;         ///< The keys that have a row.
  int64_t hits = 0;         ///< The lookups that were not misses.
  int64_t misses = 0;       ///< The lookups whose key had no row.
  int64_t insertions = 0;   ///< The times that a key got a row.
  int64_t evictions = 0;    ///< The times that a key lost its row.
  int64_t write_backs = 0;  ///< The evicted rows that went home.
  int64_t candidates = 0;   ///< The keys that are being counted for admission.
  int64_t forgotten = 0;    ///< The candidates that were evicted.
};

/// The keys of a map, as three lists of one length.
struct MapEntries {
  std::vector<int64_t> keys{};       ///< The keys, in the order of their slots.
  std::vector<int64_t> last_used{};  ///< MapCounts::clock after the last call that had each key.
  std::vector<int64_t> lookups{};    ///< Each key's count under LFU and for candidates, or else 0.
};

/// One table's map in host memory. With the table's rows and state, it is all that a checkpoint
/// needs.
struct MapContents {
  MapEntries rows{};        ///< The keys that have a row. Key k of the list has row k + 1.
  MapEntries candidates{};  ///< The keys that are being counted for admission.
  MapCounts counts{};       ///< What has happened so far.
};

/// Returns the counts of the table with this index. `map` is Storage::map. It is for use between
/// steps, since it allocates and waits for the stream.
MapCounts map_counts(const Context& context, const Tables& tables, Span<const std::byte> map,
                     int64_t table);

/// Copies one table's part of Storage::map to the host. It allocates and waits for the stream.
MapContents read_map(const Context& context, const Tables& tables, Span<const std::byte> map,
                     int64_t table);

/// Replaces one table's part of Storage::map, at any capacity that holds the contents.
///
/// With no contents it empties a cache, as is needed after its home has been written. Bad contents
/// throw, and change nothing. It allocates and waits for the stream.
void write_map(const Context& context, const Tables& tables, Span<std::byte> map, int64_t table,
               const MapContents& contents = {});

/// Copies rows, state and maps to tables that have at least as many rows, and are otherwise alike.
///
/// Every key keeps its slot. The two Storages must not overlap, and the source is only read, so a
/// failure loses nothing. It allocates and waits for the stream.
void grow(const Context& context, const Tables& tables, const Storage& storage,
          const Tables& larger_tables, const Storage& larger_storage);

}  // namespace rowgrad
