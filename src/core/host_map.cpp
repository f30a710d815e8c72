#include "core/host_map.hpp"

#include "core/host.hpp"
#include "core/messages.hpp"

namespace rowgrad::detail::host {
namespace {

// Calls visit(feature, begin, end) for each of a table's features.
template <class Visit>
void for_each_feature_of(const MapJob& job, const MappingLayout& mapping, const Visit& visit) {
  for (int32_t index = mapping.first_feature; index < mapping.end_feature; ++index) {
    const int32_t feature = job.features_by_table[index];
    visit(feature, job.first_position(feature), job.first_position(feature + 1));
  }
}

// Adds a feature's lookups to the counts of LFU. It runs after the commits, when every key has its
// slot, so it can count all lookups alike. The arrivals' counts include this batch already, so the
// misses are taken off first.
void count_hits(const MapJob& job, const TableLookups& lookups, int32_t feature) {
  constexpr ptrdiff_t lead = 128;
  uint32_t* const counts = lookups.map.lookups(0);
  const int64_t* const slots = job.mapped_ids;
  const uint64_t capacity = lookups.map.layout.capacity;
  const auto is_slot = [=](int64_t id) { return static_cast<uint64_t>(id) - 1 < capacity; };
  const ptrdiff_t begin = job.first_position(feature), end = job.first_position(feature + 1);
  for (uint32_t miss = 0; miss < job.workspace.misses[feature]; ++miss) {
    const int64_t slot = slots[job.workspace.missed_positions[begin + miss]];
    if (slot != 0) --counts[slot];
  }
  const auto ask = [&](ptrdiff_t position) __attribute__((always_inline)) {
    __builtin_prefetch(counts + static_cast<uint32_t>(slots[position]), 0, 2);
  };
  const auto count = [&](ptrdiff_t position) {
    const int64_t slot = slots[position];
    if (__builtin_expect(is_slot(slot) && counts[slot] < most_lookups, 1)) ++counts[slot];
  };
  const ptrdiff_t last_asking = greater(begin, end - lead);
  for (ptrdiff_t position = begin; position < lesser(begin + lead, end); ++position) ask(position);
#pragma GCC unroll 4
  for (ptrdiff_t position = begin; position < last_asking; ++position) {
    ask(position + lead);
    count(position);
  }
  for (ptrdiff_t position = last_asking; position < end; ++position) count(position);
}

// A commit writes a slot, the new key's bucket and the old key's. Only the slot names the old key,
// so the prefetches come in two stages.
void commit_misses(const MapJob& job, const TableLookups& lookups, int32_t feature) {
  constexpr uint32_t lead = 8;
  const Map& map = lookups.map;
  const uint32_t* const missed = job.workspace.missed_positions + job.first_position(feature);
  const uint32_t misses = job.workspace.misses[feature];
  const auto slot_of = [&](uint32_t index) {
    return job.workspace.arrivals[job.mapped_ids[missed[index]]].slot;
  };
  for (uint32_t index = 0; index < misses; ++index) {
    if (const uint32_t far = index + 2 * lead; far < misses) {
      __builtin_prefetch(map.first_bucket(hash_of(id_at(job.batch, missed[far]))), 1);
      __builtin_prefetch(map.slot(slot_of(far)), 1);
      if (map.counts()) __builtin_prefetch(map.lookups(slot_of(far)), 1);
    }
    if (index + lead < misses) {
      __builtin_prefetch(map.first_bucket(hash_of(map.slot(slot_of(index + lead))->key)), 1);
    }
    lookups.commit(missed[index]);
  }
}

}  // namespace

MapStages::MapStages(const Call& call, const MapRequest& request)
    : job(call, request), call_(call) {
  std::memset(static_cast<void*>(job.workspace.header), 0, job.workspace.zeroed_bytes);
  job.workspace.header->clock = *job.clock() + 1;
}

uint32_t MapStages::find_each(const MapJob& job, const TableLookups& lookups, uint32_t begin,
                              uint32_t end) {
  uint32_t misses = 0;
  for (uint32_t position = begin; position < end; ++position) {
    const int64_t id = id_at(job.batch, position);
    if (lookups.is_key(id)) {
      misses += lookups.note(position, lookups.map.find(id)) ? 1 : 0;
      continue;
    }
    lookups.pass_over(position, id);
    if (job.fails_on_bad_ids && lookups.is_bad(id)) write(&job.workspace.header->has_bad_data, 1);
  }
  return misses;
}

void MapStages::find(uint32_t begin, uint32_t end, Finder finder) const {
  const int32_t first = first_where(0, job.layout.feature_count, [&](int32_t feature) {
    return job.first_position(feature + 1) > begin;
  });
  for_each_feature_in(job, first, begin, end, [&](int32_t feature, uint32_t from, uint32_t to) {
    if (feature < 0) return std::fill(job.mapped_ids + from, job.mapped_ids + to, 0);
    const uint32_t misses = finder(job, lookups_of(job.layout.features[feature].table), from, to);
    if (misses > 0) __atomic_fetch_add(job.workspace.misses + feature, misses, __ATOMIC_RELAXED);
  });
}

int64_t MapStages::end_finding() const {
  if (job.workspace.header->has_bad_data != 0) {
    undo(false);
    BatchView mapped = job.batch;
    mapped.ids = job.mapped_ids;
    mapped.ids_are_int64 = true;
    validate_data(call_, {&mapped, 1});
  }
  uint32_t misses = 0;
  for (int32_t table = 0; table < job.layout.table_count; ++table) {
    job.workspace.changes[table].first_arrival = misses;
    misses += lookups_of(table).count_misses();
  }
  return misses;
}

void MapStages::choose(int32_t table) const {
  const TableLookups lookups = lookups_of(table);
  const uint32_t misses = lookups.count_misses();
  if (misses == 0) return;
  // The misses are listed only now, so that which slot a key gets does not depend on the threads.
  for_each_feature_of(job, lookups.mapping, [&](int32_t feature, uint32_t begin, uint32_t) {
    uint32_t* next = job.workspace.missed_positions + begin;
    const uint32_t* const end = next + job.workspace.misses[feature];
    for (uint32_t position = begin; next != end; ++position) {
      *next = position;
      next += lookups.has_missed(position) ? 1 : 0;
    }
  });
  Tally tally;
  Arrivals(job, table, tally).choose(job.workspace.changes[table].first_arrival, misses);
}

void MapStages::end_choosing() const {
  if (job.workspace.header->is_full == 0) return;
  undo(true);
  report_overflow(
      job, [&](ErrorKind kind, const Fault& fault) { throw_fault(call_.layout, kind, fault); });
}

void MapStages::undo(bool is_full) const {
  for (int32_t table = 0; table < job.layout.table_count; ++table) {
    const TableLookups lookups = lookups_of(table);
    for_each_feature_of(job, lookups.mapping, [&](int32_t, uint32_t begin, uint32_t end) {
      for (uint32_t position = begin; position < end; ++position) lookups.undo(position, is_full);
    });
    lookups.close(true);
  }
}

void MapStages::commit(int32_t table) const {
  const TableLookups lookups = lookups_of(table);
  if (!lookups.is_stamped) return;
  for_each_feature_of(job, lookups.mapping, [&](int32_t feature, uint32_t, uint32_t) {
    commit_misses(job, lookups, feature);
  });
  for_each_feature_of(job, lookups.mapping, [&](int32_t feature, uint32_t, uint32_t) {
    if (lookups.counts_hits()) count_hits(job, lookups, feature);
  });
  lookups.close(false);
  SlotRows(job, table).fetch_padding();
}

void MapStages::fill_rows(int64_t chunk, int64_t chunks, Filler filler) const {
  for (int32_t table = 0; table < job.layout.table_count; ++table) {
    const TableChange& change = job.workspace.changes[table];
    const SlotRows rows(job, table);
    const int64_t end = change.arrivals * (chunk + 1) / chunks;
    for (int64_t index = change.arrivals * chunk / chunks; index < end; ++index) {
      const Arrival& arrival = job.workspace.arrivals[change.first_arrival + index];
      if (arrival.slot != 0) filler(rows, arrival, id_at(job.batch, arrival.position));
    }
  }
}

void MapStages::end() const { *job.clock() = job.workspace.header->clock; }

void flush_chunk(const MappedTables& tables, int64_t chunk, int64_t chunks) {
  for (int32_t table = 0; table < tables.layout.table_count; ++table) {
    if (!tables.mappings[table].is_cached) continue;
    const Map map(tables.buffers.map, tables.mappings[table].maps[0]);
    const SlotRows rows(tables, table);
    const int64_t size = map.state()->size;
    for (int64_t index = size * chunk / chunks; index < size * (chunk + 1) / chunks; ++index) {
      const auto slot = static_cast<uint32_t>(index + 1);
      if (is_dirty(map.slot(slot)->stamp)) rows.exchange(slot, map.slot(slot)->key, -1);
    }
  }
}

}  // namespace rowgrad::detail::host
