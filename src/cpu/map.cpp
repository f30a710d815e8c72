// Runs the stages of map_keys (core/host_map.hpp) on several workers, with a quicker search.
//
//   find     | 4,096 ids | 4,096 ids | 4,096 ids |     a chunk is a range of the batch's keys
//   choose   |  table 0  |  table 1  |                 a chunk is one table's evictions
//   commit   |  table 0  |  table 1  | rows | rows |   or its index, or some of the new rows
//
// Searching changes no index, so any worker may search any table. An index is changed by only one
// worker, which therefore needs no locks.
#include <cstring>

#include "core/host_map.hpp"
#include "cpu/cpu.hpp"
#include "cpu/screen.hpp"
#include "cpu/threads.hpp"

namespace rowgrad::detail::cpu {
namespace {

using host::MapStages;
using host::TableLookups;

constexpr int chunk_bits = 12;
constexpr int64_t chunk_size = 1 << chunk_bits;
using Place = uint16_t;     // of a lookup in its chunk
constexpr int level_2 = 2;  // the cache that a prefetch fills

// Compares all of a bucket's tags at once, and returns the slot that goes with `tag`. The result is
// 0 if there is none, and meaningless if there are several.
uint32_t guess_slot(const Bucket& bucket, uint32_t tag, uint32_t slot_mask) {
  using Words = uint32_t __attribute__((vector_size(16)));
  const auto matches = [&](size_t half) {
    Words words;
    std::memcpy(&words, reinterpret_cast<const char*>(&bucket) + half * sizeof words, sizeof words);
    words ^= tag;
    return words & reinterpret_cast<Words>((words & ~slot_mask) == 0);
  };
  struct Halves {
    uint64_t low, high;
  };
  const auto halves = bit_cast<Halves>(matches(0) | matches(1));
  const uint64_t both = halves.low | halves.high;
  return static_cast<uint32_t>(both | both >> 32);
}

// A search reads a bucket and then a slot, and both usually miss the cache. To overlap the misses,
// a turn prefetches the buckets of many keys, then guesses their slots and prefetches those, and
// only then checks the guesses. The hints that they are usually right save 5% of the instructions.
template <class Id>
void find_prefetched(const TableLookups& lookups, const Id* ids, uint32_t begin,
                     Span<const Place> places) {
  constexpr int64_t in_flight = 128;
  const host::Map map = lookups.map;  // a copy, which need not be read again after each store
  const MapLayout& layout = map.layout;
  const uint32_t size = map.state()->size;
  Bucket* buckets[in_flight];
  uint32_t words[in_flight];  // a key's tag, and then its slot
  for (const Place* first = places.begin(); first != places.end();) {
    const int64_t count = lesser<int64_t>(in_flight, places.end() - first);
    for (int64_t index = 0; index < count; ++index) {
      const uint64_t hash = host::hash_of(ids[first[index]]);
      __builtin_prefetch(buckets[index] = map.first_bucket(hash), 0, level_2);
      words[index] = map.tag_of(hash);
    }
    for (int64_t index = 0; index < count; ++index) {
      Bucket* const bucket = buckets[index];
      uint32_t slot = guess_slot(*bucket, words[index], layout.slot_mask);
      if (__builtin_expect(slot == 0, 0) && bucket->passed != 0) {
        slot = guess_slot(*map.after(bucket), words[index], layout.slot_mask);
      }
      words[index] = lesser(slot, size);
      __builtin_prefetch(map.slot(words[index]), 0, level_2);
    }
    for (int64_t index = 0; index < count; ++index, ++first) {
      const int64_t key = ids[*first];
      uint32_t slot = words[index];
      const bool is_sure = slot != 0 ? map.slot(slot)->key == key : buckets[index]->passed == 0;
      if (__builtin_expect(!is_sure, 0)) slot = lookups.map.find(key);
      lookups.note(begin + *first, slot);
    }
  }
}

// Most lookups of a skewed batch repeat a key, and it costs less to see that than to search. So a
// small table names one lookup of a key as its representative, and the rest copy what that finds. A
// key that loses its place in the table to another is merely searched each time.
// Unrolling the three loops saves 5% of the instructions on `zipf`.
template <class Id>
uint32_t find_distinct(const MapJob& job, const TableLookups& lookups, const Id* all_ids,
                       uint32_t begin, uint32_t end) {
  const Id* const ids = all_ids + begin;
  const size_t count = end - begin;
  int64_t* const slots = job.mapped_ids + begin;
  uint64_t* const notes = job.workspace.notes + begin;
  Place table[chunk_size], representatives[chunk_size], searched[chunk_size];
  const auto holder = [&](size_t place) -> Place& {
    return table[static_cast<uint64_t>(ids[place]) * 0x9e3779b97f4a7c15 >> (64 - chunk_bits)];
  };

#pragma GCC unroll 4
  for (size_t place = 0; place < count; ++place) holder(place) = static_cast<Place>(place);

  int64_t searches = 0;
  const auto follow = [&](size_t place) {
    const size_t named = holder(place);
    size_t representative = ids[named] == ids[place] ? named : place;
    // This keeps GCC from joining the two comparisons in one branch, which would add half to the
    // mispredictions that callgrind simulates on `zipf`.
    asm("" : "+r"(representative));
    representatives[place] = static_cast<Place>(representative);
    searched[searches] = static_cast<Place>(place);
    searches += representative == place ? 1 : 0;
  };
  // This loop waits for no memory, so each turn prefetches a line of the arrays that come next.
  constexpr size_t in_line = 8;
  const Id* const next_ids =
      end + count <= static_cast<size_t>(job.batch.id_count) ? ids + count : ids;
  for (size_t first = 0; first + in_line <= count; first += in_line) {
    __builtin_prefetch(slots + first, 1);
    __builtin_prefetch(notes + first, 1);
    __builtin_prefetch(next_ids + first, 0, level_2);
#pragma GCC unroll 8
    for (size_t place = 0; place < in_line; ++place) follow(first + place);
  }
  for (size_t place = count - count % in_line; place < count; ++place) follow(place);
  find_prefetched(lookups, ids, begin, {searched, searches});

  if (!lookups.is_stamped) {
    for (size_t place = 0; place < count; ++place) slots[place] = slots[representatives[place]];
    return 0;
  }
  uint32_t misses = 0;
#pragma GCC unroll 4
  for (size_t place = 0; place < count; ++place) {
    const int64_t slot = slots[representatives[place]];
    notes[place] = notes[representatives[place]];
    slots[place] = slot;
    misses += slot == 0 ? 1 : 0;
  }
  return lookups.takes_misses ? misses : 0;
}

// Takes one feature's part of a chunk. Plain tables' ids only need checking and copying.
uint32_t find_quickly(const MapJob& job, const TableLookups& lookups, uint32_t begin,
                      uint32_t end) {
  return with_indices(job.batch.ids, job.batch.ids_are_int64, [&](const auto* ids) {
    const MappingLayout& mapping = lookups.mapping;
    if (mapping.is_mapped && !mapping.is_cached)
      return find_distinct(job, lookups, ids, begin, end);
    const TableLayout& whole = mapping.is_cached ? mapping.home : lookups.table;
    if (!screen_ids(Span(ids + begin, end - begin), whole.rows,
                    mapping.is_cached ? whole.padding_id : -1)) {
      return MapStages::find_each(job, lookups, begin, end);
    }
    if (mapping.is_cached) return find_distinct(job, lookups, ids, begin, end);
    std::copy(ids + begin, ids + end, job.mapped_ids + begin);
    return 0u;
  });
}

// Drawing a new row's random values is mostly 32-bit multiplications, which the vectors of plain
// x86-64 lack. With AVX2, a batch of new keys takes a fifth to a quarter fewer instructions.
#ifdef __x86_64__
__attribute__((target("avx2"), flatten)) void fill_with_avx2(const host::SlotRows& rows,
                                                             const Arrival& arrival, int64_t key) {
  MapStages::fill(rows, arrival, key);
}
#endif

MapStages::Filler quickest_filler() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return fill_with_avx2;
#endif
  return MapStages::fill;
}

}  // namespace

void Cpu::map_keys(const Call& call, const MapRequest& request) const {
  constexpr int64_t misses_for_a_worker = 256;

  screen_offsets(call, {&request.batch, 1});
  const MapStages stages(call, request);
  const Context& context = call.context;
  const int64_t ids = request.batch.id_count;
  const int32_t tables = call.layout.view.table_count;
  const auto find = [&](int64_t begin, int64_t end) {
    stages.find(static_cast<uint32_t>(begin), static_cast<uint32_t>(end), find_quickly);
  };
  for_each_range(context, workers_for(context, ids, chunk_size), ids, chunk_size, find);
  const int64_t misses = stages.end_finding();
  if (!stages.job.changes_map) return;

  for_each_chunk(context, workers_for(context, misses, misses_for_a_worker),
                 misses > 0 ? tables : 0,
                 [&](int64_t table) { stages.choose(static_cast<int32_t>(table)); });
  stages.end_choosing();

  // This is one parallel region, so a failing parallel-for cannot leave a key without its row.
  const int64_t counted = call.layout.counts_lookups ? ids / 16 : 0;
  const int workers = workers_for(context, misses + counted, misses_for_a_worker);
  const int64_t fill_chunks = misses == 0 ? 0 : int64_t{4} * workers;
  for_each_chunk(context, workers, tables + fill_chunks, [&](int64_t chunk) {
    if (chunk == 0) stages.end();
    chunk < tables ? stages.commit(static_cast<int32_t>(chunk))
                   : stages.fill_rows(chunk - tables, fill_chunks, quickest_filler());
  });
}

void Cpu::flush(const Call& call, const Storage& storage, const Storage& home) const {
  const MappedTables tables(call.layout, storage, home);
  const int workers = workers_for(call.context, call.layout.trained_rows, 4096);
  for_each_chunk(call.context, workers, workers,
                 [&](int64_t chunk) { host::flush_chunk(tables, chunk, workers); });
}

}  // namespace rowgrad::detail::cpu
