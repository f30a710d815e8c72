// The map on the host, where a team is one thread, and the stages that the host's back ends share.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/map.hpp"
#include "core/scalar_lanes.hpp"

namespace rowgrad::detail::host {

// What the map_*-inl.h files need, for a team of one. Its atomics need not be atomic.
inline constexpr int team_size = 1;
inline int team_rank() { return 0; }
inline void sync_team() {}
inline int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }

template <class T>
T read(const T* place) {
  return *place;
}

template <class T>
void write(T* place, const T& value) {
  *place = value;
}

// Stamps and flags are the only words that two threads may touch at once.
inline uint64_t read(const uint64_t* place) { return __atomic_load_n(place, __ATOMIC_RELAXED); }
inline void write(uint64_t* place, uint64_t value) {
  __atomic_store_n(place, value, __ATOMIC_RELAXED);
}

inline uint32_t atomic_add(uint32_t* sum, uint32_t value) {
  return std::exchange(*sum, *sum + value);
}
inline void atomic_exchange(uint32_t* place, uint32_t value) { *place = value; }
inline void atomic_max(uint64_t* place, uint64_t value) { *place = std::max(*place, value); }
inline uint32_t atomic_fill(uint32_t* place, uint32_t value) {
  return std::exchange(*place, *place == 0 ? value : *place);
}

inline void swap_in(std::byte* place, std::byte* keep, const std::byte* fetch, int64_t bytes) {
  if (keep != nullptr) std::memcpy(keep, place, bytes);
  if (fetch != nullptr) std::memcpy(place, fetch, bytes);
}

using scalar::noise;
using scalar::round_nearest;

#define ROWGRAD_DEVICE inline
// clang-format off
#include "core/map_index-inl.h"
#include "core/map_victims-inl.h"
#include "core/map_arrivals-inl.h"
#include "core/map_lookups-inl.h"
#include "core/map_rows-inl.h"
// clang-format on
#undef ROWGRAD_DEVICE

// One call of map_keys, after its offsets have passed. A back end runs the stages in this order.
// Within a stage, calls for different positions, tables or chunks may run at once.
class MapStages {
 public:
  MapStages(const Call& call, const MapRequest& request);

  const MapJob job;

  // Finds the keys at some positions of one feature, and returns how many it missed.
  using Finder = uint32_t (*)(const MapJob&, const TableLookups&, uint32_t begin, uint32_t end);
  static uint32_t find_each(const MapJob&, const TableLookups&, uint32_t begin, uint32_t end);

  // Gives one arrival its row.
  using Filler = void (*)(const SlotRows&, const Arrival&, int64_t key);
  static void fill(const SlotRows& rows, const Arrival& arrival, int64_t key) {
    rows.fill(arrival.slot, key, arrival.earlier, 0, 1);
  }

  void find(uint32_t begin, uint32_t end, Finder finder = find_each) const;
  // Throws if an id was bad. Returns the lookups that missed.
  int64_t end_finding() const;
  void choose(int32_t table) const;
  // Throws if a map is too small.
  void end_choosing() const;
  // These two make one stage.
  void commit(int32_t table) const;
  void fill_rows(int64_t chunk, int64_t chunks, Filler filler = fill) const;
  void end() const;

 private:
  TableLookups lookups_of(int32_t table) const { return {job, table, job.workspace.header->clock}; }
  void undo(bool is_full) const;

  const Call& call_;
};

// Sends home the changed rows in one of `chunks` equal parts of each cache.
void flush_chunk(const MappedTables& tables, int64_t chunk, int64_t chunks);

}  // namespace rowgrad::detail::host
