// The map's three stages, with a launch for each, and the flush of a cache. The stages themselves
// are in core/map_*-inl.h, which the CPU shares, and docs/map.md explains them.
//
//                 wave 0        wave 1        wave 2
//   FindKeys      positions     positions     positions     a lane looks up one key at a time
//   ChooseSlots   block 0 has table 0, block 1 table 1      picks slots for the keys that missed
//   CommitKeys    positions     positions     positions     enters them, and fills their rows
//
// Nothing is final before the last launch, so a call that fails can leave every map as it was.
#include "core/map.hpp"

#include "gpu/backend.hpp"
#include "gpu/faults.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

constexpr int team_size = 512;
ROWGRAD_DEVICE int team_rank() { return thread_index(); }
ROWGRAD_DEVICE void sync_team() { sync_block(); }

// The wave copies `place` to `keep`, and then `fetch` to `place`. Either of those may be null.
template <int Bytes>
ROWGRAD_DEVICE void swap_words(std::byte* place, std::byte* keep, const std::byte* fetch,
                               int64_t bytes) {
  const auto within = [](auto* row, int64_t at) { return row == nullptr ? row : row + at; };
  ROWGRAD_NO_UNROLL
  for (int64_t at = int64_t{lane()} * Bytes; at < bytes; at += int64_t{wave_size()} * Bytes) {
    const gpu::Words<Bytes> fetched = load_if<Bytes>(fetch != nullptr, within(fetch, at));
    const gpu::Words<Bytes> kept = load_if<Bytes>(keep != nullptr, place + at);
    store_if<Bytes>(keep != nullptr, within(keep, at), kept);
    store_if<Bytes>(fetch != nullptr, place + at, fetched);
  }
}

ROWGRAD_DEVICE void swap_in(std::byte* place, std::byte* keep, const std::byte* fetch,
                            int64_t bytes) {
  const uintptr_t low_bits = reinterpret_cast<uintptr_t>(place) |
                             reinterpret_cast<uintptr_t>(keep) |
                             reinterpret_cast<uintptr_t>(fetch) | static_cast<uintptr_t>(bytes);
  if (low_bits % 16 == 0) return swap_words<16>(place, keep, fetch, bytes);
  if (low_bits % 4 == 0) return swap_words<4>(place, keep, fetch, bytes);
  swap_words<2>(place, keep, fetch, bytes);
}

// clang-format off
#include "core/map_index-inl.h"
#include "core/map_victims-inl.h"
#include "core/map_arrivals-inl.h"
#include "core/map_lookups-inl.h"
#include "core/map_rows-inl.h"
// clang-format on

// The batch's positions, cut into a chunk for each wave.
struct PositionChunks {
  static constexpr int threads = gpu::block_threads;

  MapJob job;
  uint32_t chunk_size;

  // Calls visit(feature, begin, end) for each feature that has positions in this wave's chunk.
  template <class Visit>
  ROWGRAD_DEVICE void for_each_feature(const Visit& visit) const {
    const uint64_t first = uint64_t{wave_in_grid(threads)} * chunk_size;
    if (first >= static_cast<uint64_t>(job.batch.id_count)) return;
    const auto begin = static_cast<uint32_t>(first);
    const uint32_t feature =
        search({0, static_cast<uint32_t>(job.layout.feature_count)}, [&](uint32_t index) {
          return job.first_position(static_cast<int32_t>(index) + 1) > begin;
        });
    for_each_feature_in(job, static_cast<int32_t>(feature), begin,
                        lesser<uint32_t>(begin + chunk_size, job.batch.id_count), visit);
  }
};

// A wave owns a chunk of positions, so neighbouring lanes read neighbouring ids:
//
//             lane 0        lane 1        ...
//   turn 0    position 0    position 1          each finds its key's slot, or lists it as missed
//   turn 1    position 32   position 33
//
// The threads also validate the offsets. Bad data is only noted here, since `forward` and `plan`
// meet it again and report it.
struct FindKeys {
  static constexpr const char* name = "find_keys";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  PositionChunks chunks;
  bool has_sequences;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const MapJob& job = chunks.job;
    const uint64_t clock = read(job.clock()) + 1;
    const int64_t thread = int64_t{block_index()} * threads + thread_index();
    if (thread == 0) write(&job.workspace.header->clock, clock);
    bool is_bad = false;
    chunks.for_each_feature([&](int32_t feature, uint32_t begin, uint32_t end) {
      is_bad |= find(feature, clock, begin, end);
    });
    for (int64_t index = thread; job.changes_map && index <= job.batch.bag_count;
         index += int64_t{block_count()} * threads) {
      is_bad |= has_sequences ? is_offset_fault(job.layout, job.batch, static_cast<int32_t>(index))
                              : is_bad_offset(job.batch, index);
    }
    if (is_bad) write(&job.workspace.header->has_bad_data, uint64_t{1});
  }

  // Returns whether this lane met an id that fails the call.
  ROWGRAD_DEVICE bool find(int32_t feature, uint64_t clock, uint32_t begin, uint32_t end) const {
    const MapJob& job = chunks.job;
    if (feature < 0) {
      for (uint32_t position = begin + lane(); position < end; position += wave_size()) {
        write(job.mapped_ids + position, int64_t{0});
      }
      return false;
    }
    const TableLookups lookups(job, job.layout.features[feature].table, clock);
    bool is_bad = false;
    ROWGRAD_NO_UNROLL
    for (uint32_t position = begin + lane(); position < end; position += wave_size()) {
      const int64_t id = id_at(job.batch, position);
      if (!lookups.is_key(id)) {
        lookups.pass_over(position, id);
        is_bad |= job.fails_on_bad_ids && lookups.is_bad(id);
      } else if (lookups.note(position, lookups.map.find(id))) {
        const uint32_t earlier = atomic_add(job.workspace.misses + feature, 1u);
        write(job.workspace.missed_positions + job.first_position(feature) + earlier, position);
      }
    }
    return is_bad;
  }
};

// A block owns a table, since its threads must agree on which keys are new and which slots to
// evict. They do that through shared memory and barriers, which no larger unit has:
//
//            block 0    block 1    ...
//   owns     table 0    table 1          and ends at once if none of the table's keys missed
struct ChooseSlots {
  static constexpr const char* name = "choose_slots";
  static constexpr int threads = team_size;
  struct Shared {
    Tally tally;
    uint32_t first;
  };

  MapJob job;

  ROWGRAD_DEVICE void operator()(Shared& shared) const {
    const uint32_t misses = TableLookups(job, block_index(), 0).count_misses();
    if (misses == 0 || read(&job.workspace.header->has_bad_data) != 0) return;
    if (team_rank() == 0) write(&shared.first, atomic_add(&job.workspace.header->misses, misses));
    sync_team();
    Arrivals(job, block_index(), shared.tally).choose(read(&shared.first), misses);
  }
};

// A wave owns the same chunk of positions as in FindKeys. Entering a key is one lane's job, but
// filling a row is quicker for a whole wave:
//
//             lane 0     lane 1     lane 2     lane 3
//   commit    (a hit)    new key    (a hit)    new key
//   fill      all lanes fill the row of lane 1's key, and then that of lane 3's
//
// The last waves of the grid also finish one table each.
struct CommitKeys {
  static constexpr const char* name = "commit_keys";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  PositionChunks chunks;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const MapJob& job = chunks.job;
    const MapHeader* const header = job.workspace.header;
    const uint64_t clock = read(&header->clock);
    const bool is_full = read(&header->is_full) != 0;
    const bool has_failed = is_full || read(&header->has_bad_data) != 0;
    chunks.for_each_feature([&](int32_t feature, uint32_t begin, uint32_t end) {
      if (feature < 0) return;
      const TableLookups lookups(job, job.layout.features[feature].table, clock);
      if (has_failed) {
        for (uint32_t position = begin + lane(); position < end; position += wave_size()) {
          lookups.undo(position, is_full);
        }
      } else if (lookups.is_stamped) {
        if (lookups.counts_hits()) count_hits(lookups, begin, end);
        if (read(job.workspace.misses + feature) > 0) commit(lookups, begin, end);
      }
    });

    const uint32_t table = waves_in_grid(threads) - 1 - wave_in_grid(threads);
    if (table >= static_cast<uint32_t>(job.layout.table_count)) return;
    if (!has_failed) SlotRows(job, static_cast<int32_t>(table)).fetch_padding();
    if (lane() != 0) return;
    TableLookups(job, static_cast<int32_t>(table), clock).close(has_failed);
    if (table == 0 && !has_failed) write(job.clock(), clock);
    if (table == 0 && is_full) report();
  }

  // A lane takes several positions together, so that their loads overlap.
  ROWGRAD_DEVICE void count_hits(const TableLookups& lookups, uint32_t begin, uint32_t end) const {
    constexpr int together = 4;
    const MapJob& job = chunks.job;
    ROWGRAD_NO_UNROLL
    for (uint32_t first = begin + lane(); first < end; first += together * wave_size()) {
      uint32_t slots[together], counts[together];
      ROWGRAD_UNROLL
      for (int own = 0; own < together; ++own) {
        const uint32_t position = first + own * wave_size();
        const uint32_t place = position < end ? position : first;
        const uint64_t noted = read(job.workspace.notes + place);
        const auto slot = static_cast<uint32_t>(read(job.mapped_ids + place));
        const bool is_hit = noted != Note::missed && noted != Note::passed_over;
        slots[own] = position < end && is_hit ? slot : 0;
      }
      ROWGRAD_UNROLL
      for (int own = 0; own < together; ++own) counts[own] = read(lookups.map.lookups(slots[own]));
      ROWGRAD_UNROLL
      for (int own = 0; own < together; ++own) {
        if (slots[own] != 0 && counts[own] < most_lookups) {
          atomic_add(lookups.map.lookups(slots[own]), 1u);
        }
      }
    }
  }

  ROWGRAD_DEVICE void commit(const TableLookups& lookups, uint32_t begin, uint32_t end) const {
    const MapJob& job = chunks.job;
    ROWGRAD_NO_UNROLL
    for (uint32_t first = begin; first < end; first += wave_size()) {
      const uint32_t position = first + lane();
      Arrival own{};
      if (position < end && lookups.has_missed(position)) own = lookups.commit(position);
      LaneMask leaders = ballot(own.slot != 0 && own.position == position);
      for (; leaders != 0; leaders &= leaders - 1) {
        const int leader = lowest_bit(leaders);
        const uint32_t slot = shuffle(own.slot, leader);
        const int64_t earlier = from_lane(own.earlier, leader);
        SlotRows(job, lookups.table.index)
            .fill(slot, id_at(job.batch, first + leader), earlier, lane(), wave_size());
      }
    }
  }

  ROWGRAD_DEVICE void report() const {
    const LayoutView& layout = chunks.job.layout;
    if (layout.alarm != nullptr) *layout.alarm = 1;
    if (!claim(layout.status)) return;
    report_overflow(chunks.job, [&](ErrorKind kind, const Fault& fault) {
      layout.status->fault = fault;
      layout.status->kind = kind;
    });
  }
};

// Writes a cache's changed rows back to their home. A wave owns one slot at a time, and its lanes
// copy the row side by side:
//
//   slot   1   2   3   4   5   6
//   wave   0   1   2   0   1   2     with three waves in the grid
struct FlushRows {
  static constexpr const char* name = "flush_rows";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  MappedTables tables;
  int32_t table;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const Map map(tables.buffers.map, tables.mappings[table].maps[0]);
    const uint32_t size = read(&map.state()->size);
    for (uint32_t number = wave_in_grid(threads) + 1; number <= size;
         number += waves_in_grid(threads)) {
      const Slot slot = read(map.slot(number));
      if (is_dirty(slot.stamp)) SlotRows(tables, table).exchange(number, slot.key, -1);
    }
  }
};

}  // namespace

void GpuBackend::map_keys(const Call& call, const MapRequest& request) const {
  Stream stream = open(call);
  const gpu::Device& device = stream.device();
  const MapJob job(call, request);
  const int64_t ids = request.batch.id_count;
  // Small chunks spread a small batch over the device, and large ones share the cost of starting.
  const int64_t turns = lesser<int64_t>(ids / (device.busy_waves() * device.wave_size) + 1, 16);
  const PositionChunks chunks{job, static_cast<uint32_t>(turns * device.wave_size)};
  const int64_t waves = divide_up<int64_t>(ids, chunks.chunk_size);

  stream.mark_unwritten({request.workspace, job.workspace.bytes});
  stream.zero(job.workspace.header, job.workspace.zeroed_bytes);
  stream.launch(grid_of_waves(device, waves), FindKeys{chunks, call.layout.has_sequences});
  if (!job.changes_map) return;
  stream.launch(job.layout.table_count, ChooseSlots{job});
  stream.launch(grid_of_waves(device, waves + job.layout.table_count), CommitKeys{chunks});
}

void GpuBackend::flush(const Call& call, const Storage& storage, const Storage& home) const {
  Stream stream = open(call);
  for (int32_t table = 0; table < call.layout.view.table_count; ++table) {
    const MappingLayout& mapping = call.layout.mappings[table];
    if (!mapping.is_cached) continue;
    const int64_t waves = lesser<int64_t>(mapping.maps[0].capacity, stream.device().busy_waves());
    stream.launch(grid_of_waves(stream.device(), waves),
                  FlushRows{{call.layout, storage, home}, table});
  }
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
