// The map from keys to slots: what it keeps in the caller's buffer, and what a call on it keeps in
// the workspace. docs/map.md follows a small batch through it.
//
//   Storage::map   | clock | table 0's map | table 0's candidates | table 1's map | ...
//   one map        | MapState | Slot for each row | Buckets | counts of lookups | shortlists |
//
// A table that admits keys late has a second map, without rows, which counts its candidates. Where
// code serves both, `which` is 0 for the map of the rows and 1 for that of the candidates.
//
// map_keys has three stages, and every worker finishes one before any starts the next:
//
//   stage    a worker owns              it writes                          see
//   find     a chunk of the lookups     their slots, and new stamps        map_lookups-inl.h
//   choose   a table, as one team       its Arrivals, in the workspace     map_arrivals-inl.h
//   commit   some of the arrivals       their slots, buckets and rows      map_lookups-inl.h
//
// Until the commit only stamps have changed, and the old ones are noted. So a call that meets bad
// data or a full table can put everything back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/addresser.hpp"
#include "core/arena.hpp"
#include "core/batch.hpp"
#include "core/rule.hpp"

namespace rowgrad::detail {

// A slot's stamp holds the clock of the last call that used it, and a bit that says whether its row
// may differ from its home's. The clock starts at 1, so no stamp is less than 4, or equal to a
// Note.
ROWGRAD_INLINE uint64_t stamp_of(uint64_t clock, bool is_dirty) { return clock << 2 | is_dirty; }
ROWGRAD_INLINE uint64_t clock_of(uint64_t stamp) { return stamp >> 2; }
ROWGRAD_INLINE bool is_dirty(uint64_t stamp) { return (stamp & 1) != 0; }

// An id outside a cached table is passed on unchanged, so that `forward` and `plan` report it. But
// a cache as large as its table has one row more than the table, so there the first such id would
// pass for a slot. It is passed on as this number instead, which throw_fault translates back.
inline constexpr int64_t first_id_outside = INT64_MIN + 0x5107;

// A key's count of lookups stops here. Lanes that race may add up to a batch more, which still
// fits.
inline constexpr uint32_t most_lookups = 1u << 31;

// The index from keys to slots is a hash table of these. An entry holds a slot in its low bits and
// a tag from the key's hash in the others, or is 0 if it is empty. A key that finds its bucket full
// goes on to the next. `passed` counts those keys, so a search knows when to stop, and erasing
// leaves no tombstone.
struct alignas(16) Bucket {
  static constexpr int size = 7;
  static constexpr int mean_load = 4;

  uint32_t entries[size];
  uint32_t passed;
};

// Slots are evicted in this order.
struct Order {
  uint64_t score;  // the clock of its last use, or its lookups
  uint64_t key;    // see unsigned_key

  ROWGRAD_INLINE bool operator<=(const Order& other) const {
    return score != other.score ? score < other.score : key <= other.key;
  }
};

// Flipping the sign bit keeps the order of the keys.
ROWGRAD_INLINE uint64_t unsigned_key(int64_t key) {
  return static_cast<uint64_t>(key) ^ uint64_t { 1 } << 63;
}

// A list of the slots that are next to be evicted: see map_victims-inl.h. It has every slot whose
// order is at most the bound, and some whose order has risen since it was drawn.
struct Shortlist {
  static constexpr int most_levels = 12;
  static constexpr uint32_t least_room = 64;

  Order bound;
  uint32_t size;

  // Level 0 stands for all the slots, and each level has a quarter of the room of the one before.
  static ROWGRAD_INLINE uint32_t room(uint32_t capacity, int level) {
    const uint32_t quarter = capacity >> 2 * level;
    return level <= most_levels && quarter >= least_room ? quarter : 0;
  }

  static ROWGRAD_INLINE uint32_t start(uint32_t capacity, int level) {
    uint32_t sum = 0;
    for (int earlier = 1; earlier < level; ++earlier) sum += room(capacity, earlier);
    return sum;
  }
};

struct MapTotals {
  uint64_t hits;
  uint64_t misses;
  uint64_t insertions;
  uint64_t evictions;
  uint64_t write_backs;
};

struct MapState {
  uint32_t size;   // slots 1 to size are taken
  int32_t levels;  // how many of the shortlists are valid
  MapTotals totals;
  Shortlist shortlists[Shortlist::most_levels];
};

// A distinct key of the batch that has no row.
struct Arrival {
  // In a cached table, the key whose row must go home first, or -1. In a keyed one, its stamp among
  // the candidates before this call, or 0 if it is new there.
  int64_t earlier;
  uint32_t position;  // of one of its lookups
  uint32_t lookups;
  uint32_t slot;       // 0 if it is not admitted
  uint32_t candidate;  // its slot among the candidates, or 0
};

// What a call will do to one map.
struct MapChange {
  uint32_t size_before;
  uint32_t added;
  uint64_t needed;  // slots, if the map has too few; else 0
};

struct TableChange {
  uint32_t first_arrival;
  uint32_t arrivals;
  uint32_t write_backs;
  MapChange maps[2];  // as in MappingLayout
};

// What `find` notes for each lookup of a keyed or cached table: one of these, or else the stamp
// that it has replaced.
enum Note : uint64_t { hit, missed, passed_over, least_stamp };

struct MapHeader {
  uint64_t plan_serial;  // zeroed, since a plan that lay here is gone
  uint64_t clock;        // of this call
  uint64_t has_bad_data;
  uint64_t is_full;
  uint32_t misses;  // on a GPU, how much of `arrivals` the tables have claimed
};

struct MapWorkspace {
  // These three start as zeros.
  MapHeader* header;
  TableChange* changes;
  uint32_t* misses;  // of each feature
  int64_t zeroed_bytes;

  uint64_t* notes;
  uint32_t* missed_positions;  // a feature's are listed from its own first position on
  uint32_t* spare;             // two for each miss: a set of the distinct keys, then the victims
  Arrival* arrivals;
  int64_t bytes;

  MapWorkspace(std::byte* base, const LayoutView& layout, int64_t ids) {
    Arena arena(base);
    header = arena.take<MapHeader>(1);
    changes = arena.take<TableChange>(layout.table_count);
    misses = arena.take<uint32_t>(layout.feature_count);
    zeroed_bytes = arena.bytes() - Arena().bytes();
    notes = arena.take<uint64_t>(ids);
    missed_positions = arena.take<uint32_t>(ids);
    spare = arena.take<uint32_t>(2 * ids);
    arrivals = arena.take<Arrival>(ids);
    bytes = arena.bytes();
  }
};

// The tables with their maps, their rows and their homes, as a kernel takes them.
struct MappedTables {
  LayoutView layout;
  const MappingLayout* mappings;
  Buffers buffers;
  Buffers home;

  MappedTables(const Layout& laid, const Storage& storage, const Storage& at_home)
      : layout(laid.view),
        mappings(laid.mapping_view),
        buffers(Buffers::of(storage)),
        home(Buffers::of(at_home)) {}

  // The number of calls so far, which is the first word of the map's buffer.
  ROWGRAD_INLINE uint64_t* clock() const { return reinterpret_cast<uint64_t*>(buffers.map); }
};

// One call of map_keys.
struct MapJob : MappedTables {
  const int32_t* features_by_table;
  BatchView batch;
  int64_t* mapped_ids;  // the result. Until the commit, a miss has the number of its Arrival here
  MapWorkspace workspace;
  uint64_t held;
  bool trains;
  bool renews;
  bool changes_map;
  bool fails_on_bad_ids;

  MapJob(const Call& call, const MapRequest& request)
      : MappedTables(call.layout, request.storage, request.home),
        features_by_table(call.layout.features_by_table_view),
        batch(request.batch),
        mapped_ids(request.slots),
        workspace(request.workspace, call.layout.view, request.batch.id_count),
        held(static_cast<uint64_t>(request.held)),
        trains(request.trains),
        renews(request.renews),
        changes_map(request.trains || call.layout.has_cached),
        fails_on_bad_ids(call.context.bad_ids == BadIds::fail) {}

  // Where a feature's ids start, or for the number of features where all end. It lies within the
  // ids even if the offsets are bad.
  ROWGRAD_INLINE uint32_t first_position(int32_t feature) const {
    const int64_t offset = offset_at(batch, first_bag(batch, feature));
    return static_cast<uint32_t>(greater<int64_t>(0, lesser<int64_t>(offset, batch.id_count)));
  }
};

}  // namespace rowgrad::detail
