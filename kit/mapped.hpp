// A Problem with keyed or cached tables, loaded into a back end's memory and read back by key.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kit/compare.hpp"
#include "kit/instance.hpp"

namespace rowgrad::kit {

// The weights are part 0, and the states follow.
inline constexpr int row_parts = 1 + detail::max_states;

// The problem's values are the whole of a cached table. Of a keyed one they are its first rows, or
// with none row 0 is zeros. All other slots start as poison. The tables may also all be plain.
class MappedInstance {
 public:
  MappedInstance(const Context& context, const Problem& problem);

  Instance in;   // its rows are the slots
  Storage home;  // the whole of each cached table

  void load_batches(std::vector<HostBatch> batches);
  // Calls map_keys and then `check`. The batch in `in` has slots for its ids from then on.
  void map(size_t batch, bool trains = true, int64_t held = 0);
  // Does the same without `check`, so that a graph can capture it. It sets `options.home`.
  void start_mapping(const Context& context, size_t batch, MapOptions options = {});
  Integers slots(size_t batch) const;
  // Takes one step over batches that have been mapped, with the gradient clipped by its norm.
  // Returns what each call gave.
  Records train(size_t first, size_t count = 1);

  MapContents contents(int64_t table) const;
  // Gives each table's newest rows in the order of their keys. It needs no flush.
  TableValues rows(int part) const;
  TableValues rows_at_home(int part) const { return home_.at(part).read(); }
  // Flushes, and then gives what `snapshot` does, with the rows in the order of their keys.
  Records values();
  // All that the maps hold, in the order of the keys.
  Records maps() const;

 private:
  void keep_keys();
  TableValues rows(int part, bool is_flushed) const;

  Problem problem_;  // without values
  std::array<Arrays, row_parts> home_;
  std::vector<Batch> keys_;
  std::vector<Guarded> slots_;
};

// Lists a map's contents in the order of the keys, which is the same on every back end.
Records records_of(int64_t table, const MapContents& contents);

bool is_cached(const Table& table);
bool is_keyed(const Table& table);

// Gives the table of each position in the ids, or -1 for one outside the offsets. Gives nothing if
// the offsets are bad.
std::optional<Integers> tables_by_position(const Problem& problem, const HostBatch& batch);

// Takes a step for each batch, while the next has been mapped already. Returns each step's results,
// and then the values and the maps.
Records run_prefetching(const Context& context, const Problem& problem);

// A keyed LRU table, a keyed LFU one that admits late, a cache and a plain table. The first three
// evict in most of the steps.
Problem evicting_problem(int64_t samples, int64_t steps);

}  // namespace rowgrad::kit
