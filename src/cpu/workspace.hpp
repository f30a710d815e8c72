// What a CPU plan leaves in the workspace, and the scratch that goes with it.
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

// A lookup: its row above a payload. One word, so that the sort moves little.
using Lookup = uint64_t;
inline constexpr int payload_bits = 31;
inline constexpr Lookup payload_mask = (Lookup{1} << payload_bits) - 1;
static_assert(bits_for(limits::rows) + payload_bits <= 64 && limits::ids <= payload_mask);

inline int64_t row_of(Lookup lookup) { return static_cast<int64_t>(lookup >> payload_bits); }

// One feature's ids in one batch. A table's features, in order, number two things:
// its ids (one for each id) and its gradient_rows (one for each gradient row).
struct FeatureIds {
  int32_t batch;
  int32_t feature;
  int32_t first_position;
  int32_t first_id;
  int32_t first_gradient_row;
};

struct TablePlan {
  const FeatureIds* features;
  int32_t feature_count;
  int32_t first_id;   // of all tables' ids, where this table's arrays begin
  int32_t first_bag;  // likewise
  int32_t ids;
  int32_t gradient_rows;
  int32_t lookups;  // the ids that take part
  // With sample weights or max pooling the payload is a id_index, which has a source and a scale.
  // Otherwise it is the source itself, which has a scale only under mean pooling.
  bool by_id_index;
  bool has_mean;
  bool has_max;
  int32_t chunk_size;  // lookups in a chunk of the reduction
  int32_t hot_length;  // a row with more lookups is shared by the chunks that it crosses
  int64_t first_chunk;
};

inline constexpr int32_t min_chunk = 16;
inline constexpr int32_t max_chunk = 2048;

// One worker's arrays in the reduction.
struct WorkerScratch {
  static constexpr int64_t max_lookups = max_chunk + run_of_runs_length;

  // The sums that a sink gets at once. They should stay in L1.
  static constexpr int32_t sum_floats = 4096;

  int32_t* starts;
  int32_t* summed_rows;
  int32_t* cache_indices;
  float* squares;
  int64_t* ids;
  const float** gradients;
  uint64_t* numbers;
  float* scales;
  const int32_t** winners;
  int32_t* positions;
  float* sums;
  float* fold;
  int64_t packed_floats;
  float* packed;
  int64_t max_known_squares;
  float* known_squares;

  WorkerScratch(Arena& arena, const Layout& layout, const Capacity& size, int workers)
      : starts(arena.take<int32_t>(lesser<int64_t>(size.ids, max_chunk) + 2)),
        summed_rows(arena.take<int32_t>(lesser<int64_t>(size.ids, max_chunk) + 1)),
        cache_indices(arena.take<int32_t>(lesser<int64_t>(size.ids, max_chunk))),
        squares(arena.take<float>(lesser<int64_t>(size.ids, max_chunk))),
        ids(arena.take<int64_t>(lesser<int64_t>(size.ids, max_chunk) + max_rows_ahead)),
        gradients(arena.take<const float*>(lesser<int64_t>(size.ids, max_chunk))),
        numbers(arena.take<uint64_t>(lesser(size.ids, max_lookups))),
        scales(arena.take<float>(lesser(size.ids, max_lookups))),
        winners(arena.take<const int32_t*>(layout.has_max ? lesser(size.ids, max_lookups) : 0)),
        positions(arena.take<int32_t>(layout.has_max ? lesser(size.ids, max_lookups) : 0)),
        sums(arena.take<float>(greater<int64_t>(sum_floats, phase_capacity(layout.max_width)))),
        fold(arena.take<float>(2 * phase_capacity(layout.max_width))),
        packed_floats(room_to_pack(layout, size, workers)),
        packed(arena.take<float>(packed_floats)),
        max_known_squares(layout.unpooled ? 0 : lesser<int64_t>(size.bags, int64_t{1} << 16)),
        known_squares(arena.take<float>(max_known_squares + 1)) {}

  // A packed gradient row must serve this many of a worker's lookups.
  static constexpr int64_t min_reuse = 3;

  // For one table's gradient rows. Tables may differ in their bags, so small batches get more than
  // a share; a copy that is larger than a level 3 cache would gain little.
  static int64_t room_to_pack(const Layout& layout, const Capacity& size, int workers) {
    constexpr int64_t least = int64_t{1} << 19, most = int64_t{1} << 22;
    const int64_t all = layout.unpooled ? 0 : lesser(size.bags, size.ids) * layout.max_width;
    const int64_t one = std::clamp(divide_up<int64_t>(all, layout.view.table_count), least, most);
    // More workers have fewer lookups each, so their total does not grow.
    return std::min({all, one, divide_up(size.ids, min_reuse * workers) * layout.max_width});
  }

  // For each of `workers`.
  static int64_t bytes(const Layout& layout, const Capacity& size, int workers) {
    Arena arena;
    const WorkerScratch measured(arena, layout, size, workers);
    return arena.bytes() - Arena().bytes();
  }
};

struct Workspace {
  Arena arena;
  uint64_t* serial;
  TablePlan* tables;  // one more than there are tables, to end the list
  FeatureIds* features;
  Lookup* lookups;  // each table's are sorted by row
  Lookup* spare;    // the sort's other buffer; later, gradient_norm's row sums
  int32_t* id_gradient_rows;
  float* id_scales;
  float* bag_scales;
  int32_t* chunk_ranks;  // the distinct rows before each chunk
  // A hot row's blocks are summed apart, into `partials`. Each window of ids has two of them.
  int64_t partial_pitch;
  int64_t partial_pairs;
  int32_t pair_spacing;  // no shorter row can be hot
  std::atomic<int32_t>* tiles_done;
  float* partials;
  KeyedSquare* keyed_squares;  // for gradient_norm

  Workspace(std::byte* base, const Layout& layout, const Capacity& size)
      : arena(base),
        serial(arena.take<uint64_t>(1)),
        tables(arena.take<TablePlan>(layout.view.table_count + 1)),
        features(arena.take<FeatureIds>(layout.view.feature_count * size.batches)),
        lookups(arena.take<Lookup>(size.ids)),
        spare(arena.take<Lookup>(size.ids)),
        id_gradient_rows(arena.take<int32_t>(layout.unpooled ? 0 : size.ids)),
        id_scales(arena.take<float>(layout.unpooled ? 0 : size.ids)),
        bag_scales(arena.take<float>(layout.unpooled ? 0 : size.bags)),
        chunk_ranks(arena.take<int32_t>(size.ids / min_chunk + layout.view.table_count + 1)),
        partial_pitch(round_up<int64_t>(layout.max_width, max_lanes)),
        partial_pairs(pairs_for(size.ids, partial_pitch)),
        pair_spacing(static_cast<int32_t>(
            greater(min_pair_spacing, divide_up(size.ids, greater<int64_t>(partial_pairs, 1))))),
        tiles_done(arena.take<std::atomic<int32_t>>(partial_pairs)),
        partials(arena.take<float>(2 * partial_pairs * partial_pitch)),
        keyed_squares(arena.take<KeyedSquare>(layout.map_bytes > 0 ? size.ids : 0)) {}

  static constexpr int64_t min_pair_spacing = 128;

  // One for each block, and more while their partials fit in a megabyte.
  static int64_t pairs_for(int64_t ids, int64_t pitch) {
    const int64_t affordable = (int64_t{1} << 17) / greater<int64_t>(pitch, 1);
    if (ids <= min_pair_spacing) return 0;
    return greater(divide_up<int64_t>(ids, run_of_runs_length),
                   lesser(divide_up(ids, min_pair_spacing), affordable));
  }
};

}  // namespace rowgrad::detail::cpu
