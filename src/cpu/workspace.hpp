// What a CPU plan leaves in the workspace, and the scratch that follows it there.
//
// A table's features, in batch after batch, number two things from 0: the table's ids, by their *id
// index*, and its *gradient rows*. There is one of those for each bag, or without pooling each id.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/arena.hpp"
#include "core/host.hpp"
#include "core/summation.hpp"
#include "cpu/vector_kernels.hpp"
#include "rowgrad/detail/backend.hpp"

namespace rowgrad::detail::cpu {

// A lookup is one word, so that the sort moves little:  | row: 33 bits | payload: 31 bits |
// The payload leads to the gradient row. It never falls from one id to the next, so comparing whole
// words gives the order of a stable sort by row.
using Lookup = uint64_t;
inline constexpr int payload_bits = 31;
inline constexpr Lookup payload_mask = (Lookup{1} << payload_bits) - 1;
static_assert(bits_for(limits::rows) + payload_bits <= 64 && limits::ids <= payload_mask);

inline int64_t row_of(Lookup lookup) { return static_cast<int64_t>(lookup >> payload_bits); }
inline int32_t payload_of(Lookup lookup) { return static_cast<int32_t>(lookup & payload_mask); }
inline bool rows_differ(Lookup one, Lookup other) { return (one ^ other) > payload_mask; }

// One feature's ids in one batch.
struct FeatureIds {
  int32_t batch;
  int32_t feature;
  int32_t first_position;  // in the batch
  int32_t first_id;        // as an id index
  int32_t id_count;
  int32_t first_gradient_row;
  int32_t gradient_rows;
};

struct TablePlan {
  Span<FeatureIds> features;  // those that have ids
  int32_t id_count;
  int32_t gradient_rows;
  Lookup* lookups;       // sorted by row
  Lookup* spare;         // the sort's other buffer
  int32_t lookup_count;  // leaves out padding, bad ids and frozen rows
  bool has_mean;
  bool has_max;
  // Usually the payload is the gradient row, which under mean pooling has a scale. With sample
  // weights or max pooling it is the id index, which has a gradient row and a scale of its own.
  bool by_id_index;
  int32_t* id_gradient_rows;
  float* scales;       // by payload
  int32_t chunk_size;  // the lookups in a chunk of the reduction
  int32_t hot_length;  // a row with more lookups is *hot*, and is summed by several workers
  int64_t first_chunk;
};

inline constexpr int32_t min_chunk = 16;
inline constexpr int32_t max_chunk = 2048;

// The plan. Each array is cut from the arena where it is declared, and what is left of the arena
// serves first the sort and then the workers of the reduction.
struct Workspace {
  Workspace(std::byte* base, const Layout& all, const Capacity& capacity)
      : arena(base), layout(all), size(capacity) {}

  Arena arena;
  const Layout& layout;
  const Capacity size;

  uint64_t* serial = arena.take<uint64_t>(1);
  TablePlan* tables = arena.take<TablePlan>(layout.view.table_count + 1);  // the last ends chunks
  FeatureIds* features = arena.take<FeatureIds>(layout.view.feature_count * size.batches);
  Lookup* lookups = arena.take<Lookup>(size.ids);
  Lookup* spare = arena.take<Lookup>(size.ids);  // after the sort, gradient_norm borrows it
  int32_t* id_gradient_rows = arena.take<int32_t>(layout.unpooled ? 0 : size.ids);
  float* id_scales = arena.take<float>(layout.unpooled ? 0 : size.ids);
  float* bag_scales = arena.take<float>(layout.unpooled ? 0 : size.bags);
  // The number of distinct rows before each chunk, for the sinks that need it.
  int32_t* chunk_ranks = arena.take<int32_t>(size.ids / min_chunk + layout.view.table_count + 1);
  KeyedSquare* keyed_squares = arena.take<KeyedSquare>(layout.map_bytes > 0 ? size.ids : 0);

  // Hot rows need room for partial sums, which their workers must find without agreeing on a list.
  // So `lookups` is divided into equal intervals, each with two partial sums and a counter. A hot
  // row is longer than an interval. There is an interval for each run of runs, and more, so that
  // shorter rows can be hot, as long as their partial sums fit in a megabyte.
  static constexpr int64_t min_interval = 128;
  int64_t partial_pitch = round_up<int64_t>(greater<int64_t>(layout.max_width, 1), max_lanes);
  int64_t intervals = size.ids <= min_interval
                          ? 0
                          : std::clamp((int64_t{1} << 17) / partial_pitch,
                                       divide_up<int64_t>(size.ids, run_of_runs_length),
                                       divide_up(size.ids, min_interval));
  int64_t interval_length =
      greater(min_interval, divide_up(size.ids, greater<int64_t>(intervals, 1)));
  std::atomic<int32_t>* tiles_done = arena.take<std::atomic<int32_t>>(intervals);
  float* partial_sums = arena.take<float>(2 * intervals * partial_pitch);
};

// One worker's arrays in the reduction.
struct WorkerScratch {
  static constexpr int32_t sum_floats = 4096;  // of the sums that a sink gets at once, to fit in L1
  static constexpr int64_t min_reuse = 3;      // the lookups that a packed gradient row must serve

  WorkerScratch(const Arena& rest, const Workspace& planned, int worker_count)
      : arena(rest), layout(planned.layout), size(planned.size), workers(worker_count) {}

  // What each of `workers` takes.
  static int64_t bytes(const Workspace& planned, int workers) {
    return WorkerScratch(Arena(), planned, workers).arena.bytes() - Arena().bytes();
  }

  Arena arena;
  const Layout& layout;
  const Capacity size;
  const int workers;

  // These have a value for each distinct row of a chunk.
  int64_t max_rows = lesser<int64_t>(size.ids, max_chunk);
  int32_t* starts = arena.take<int32_t>(max_rows + 2);
  int32_t* summed_rows = arena.take<int32_t>(max_rows + 1);
  float* squares = arena.take<float>(max_rows);
  int64_t* ids = arena.take<int64_t>(max_rows + max_rows_ahead);
  const float** gradients = arena.take<const float*>(max_rows);

  // These make a RowList. A chunk's last row may reach a run of runs beyond its end.
  int64_t max_lookups = lesser<int64_t>(size.ids, max_chunk + run_of_runs_length);
  uint64_t* numbers = arena.take<uint64_t>(max_lookups);
  float* scales = arena.take<float>(max_lookups);
  const int32_t** winners = arena.take<const int32_t*>(layout.has_max ? max_lookups : 0);
  int32_t* positions = arena.take<int32_t>(layout.has_max ? max_lookups : 0);

  float* sums = arena.take<float>(greater<int64_t>(sum_floats, layout.max_width));
  float* phase = arena.take<float>(phase_scratch_floats(layout.max_width));
  int64_t packed_floats = room_to_pack();
  float* packed = arena.take<float>(packed_floats);
  int64_t max_known_squares = layout.unpooled ? 0 : lesser<int64_t>(size.bags, int64_t{1} << 16);
  float* known_squares = arena.take<float>(max_known_squares + 1);

  // The floats for a copy of one table's gradient rows. Tables may differ in their bags, so a small
  // batch gets more than the average. A copy that is larger than an L3 cache would gain little.
  int64_t room_to_pack() const {
    constexpr int64_t least = int64_t{1} << 19, most = int64_t{1} << 22;
    const int64_t all = layout.unpooled ? 0 : lesser(size.bags, size.ids) * layout.max_width;
    const int64_t one = std::clamp(divide_up<int64_t>(all, layout.view.table_count), least, most);
    // More workers have fewer lookups each, so their total does not grow.
    return std::min({all, one, divide_up(size.ids, min_reuse * workers) * layout.max_width});
  }
};

}  // namespace rowgrad::detail::cpu
