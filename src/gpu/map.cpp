// The map's three stages, a launch for each, and the flush of a cache.
#include "core/map.hpp"

#include "gpu/backend.hpp"
#include "gpu/faults.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

constexpr int team_size = 512;
ROWGRAD_DEVICE int team_rank() { return thread_index(); }
ROWGRAD_DEVICE void sync_team() { sync_block(); }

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

// The batch's positions, cut into a chunk_size for each wave.
struct PositionChunks {
  static constexpr int threads = 128;

  MapJob job;
  uint32_t chunk_size;

  // Calls visit(feature, begin, end) as for_each_feature_in does, for this wave's chunk_size.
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

// A wave owns a chunk_size of positions, a lane one at a time, and validates an equal part of the
// offsets. Bad data is only noted: `forward` and `plan` meet it again, and report it.
struct FindKeys {
  static constexpr const char* name = "find_keys";
  static constexpr int threads = PositionChunks::threads;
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

// A block owns a table.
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

// A wave owns a chunk_size of positions again. A lane commits the arrival that its position leads,
// and the whole wave then fills each of their rows in turn. The last waves also close the tables.
struct CommitKeys {
  static constexpr const char* name = "commit_keys";
  static constexpr int threads = PositionChunks::threads;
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

// A wave owns a slot of one table at a time.
struct FlushRows {
  static constexpr const char* name = "flush_rows";
  static constexpr int threads = 128;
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

int64_t busy_waves(const gpu::Device& device) {
  return int64_t{device.processors} * device.tuning.busy_waves;
}

}  // namespace

void GpuBackend::map_keys(const Call& call, const MapRequest& request) const {
  Stream stream = open(call);
  const gpu::Device& device = stream.device();
  const MapJob job(call, request);
  const int64_t ids = request.batch.id_count;
  // Short chunks spread a small batch over the device, and long ones share the cost of starting.
  const int64_t turns = lesser<int64_t>(ids / (busy_waves(device) * device.wave_size) + 1, 16);
  const PositionChunks chunks{job, static_cast<uint32_t>(turns * device.wave_size)};
  const int64_t waves = divide_up<int64_t>(ids, chunks.chunk_size);
  const int64_t in_block = PositionChunks::threads / device.wave_size;

  stream.mark_unwritten({request.workspace, job.workspace.bytes});
  stream.zero(job.workspace.header, job.workspace.zeroed_bytes);
  stream.launch(grid_for(waves, in_block), FindKeys{chunks, call.layout.has_sequences});
  if (!job.changes_map) return;
  stream.launch(job.layout.table_count, ChooseSlots{job});
  stream.launch(grid_for(waves + job.layout.table_count, in_block), CommitKeys{chunks});
}

void GpuBackend::flush(const Call& call, const Storage& storage, const Storage& home) const {
  Stream stream = open(call);
  for (int32_t table = 0; table < call.layout.view.table_count; ++table) {
    const MappingLayout& mapping = call.layout.mappings[table];
    if (!mapping.is_cached) continue;
    const int64_t waves = lesser<int64_t>(mapping.maps[0].capacity, busy_waves(stream.device()));
    stream.launch(grid_for(waves, FlushRows::threads / stream.device().wave_size),
                  FlushRows{{call.layout, storage, home}, table});
  }
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
