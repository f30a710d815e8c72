// What a GPU plan leaves in the workspace, and the scratch that goes with it.
#pragma once

#include "core/arena.hpp"
#include "gpu/quads.hpp"
#include "gpu/schedule.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

struct Header {
  uint64_t serial;
  uint32_t failed;  // the plan met a fault, so it is empty and no step applies
  uint32_t warm_rows;
  uint32_t hot_rows;
};

// A row with at least this many lookups is long, and a launch of their own sums its runs. A long
// row has at least this many lookups for each of its runs. So the place of a run's sum follows from
// where the row's lookups start, and no list of places is needed: see run_sum_index.
inline constexpr uint32_t long_length = run_length / 2;

// A row with more than warm_length lookups is warm, and with more than hot_length it is hot. The
// run sums of such rows are added beforehand too, so that no row holds up a wave of the last
// launch.
inline constexpr uint32_t warm_length = 8 * run_length;
inline constexpr uint32_t hot_length = 4 * run_of_runs_length;

// The number of run sums that the last launch must add for a row with so many lookups.
ROWGRAD_DEVICE uint32_t summed_runs(uint32_t lookups) {
  if (lookups < long_length) return 0;
  return lookups > warm_length ? 1 : divide_up<uint32_t>(lookups, run_length);
}

struct alignas(8) Run {
  uint32_t row;     // its rank among the distinct rows
  uint32_t number;  // within that row
};

// How many distinct rows, and how many runs of long rows, start in some range of the sorted
// lookups.
struct alignas(8) Counts {
  uint32_t rows;
  uint32_t runs;

  ROWGRAD_DEVICE void operator+=(const Counts& other) {
    rows += other.rows;
    runs += other.runs;
  }
};

// A lookup's sort key is its id plus its table's first_sort_key. It has 32 bits unless the trained
// tables have too many rows for that.
struct SortKeys {
  Array<uint32_t> words;
  bool wide;

  template <class SortKey>
  ROWGRAD_DEVICE Array<SortKey> as() const {
    return {reinterpret_cast<SortKey*>(words.data), words.size * 4 / int64_t{sizeof(SortKey)}};
  }
  ROWGRAD_DEVICE int64_t get(int64_t index) const {
    return static_cast<int64_t>(wide ? as<uint64_t>().get(index) : words.get(index));
  }
};

struct Workspace {
  static constexpr int64_t most_chunks = 8192;
  // Set in a lookup's bag if its feature takes the maximum.
  static constexpr uint32_t max_flag = 1u << 31;

  Header* header;
  // The sorted lookups, each with its sort key and its bag. Bags are numbered over all the batches.
  // Without pooling, a lookup's position stands for its bag.
  SortKeys sort_keys;
  Array<uint32_t> bags;
  // Only if the plan scales: the bits of each lookup's scale, or under max pooling its position.
  Array<uint32_t> factors;
  // Where each distinct row's lookups start, and each table's rows and runs. Both end with a total.
  Array<uint32_t> row_starts;
  Array<Counts> table_starts;
  Array<uint32_t> run_schedule;
  Array<Run> runs;            // only those of long rows
  Array<uint32_t> warm_rows;  // includes the hot ones
  Array<uint32_t> hot_rows;

  // These serve only while planning, though the norm later borrows `bag_at` and `spare`. The sort's
  // second pair of arrays becomes `factors` and `row_starts`.
  Array<uint32_t> bag_at;   // for each position, where the sort carries those
  Array<float> bag_scales;  // 0 under max pooling
  Array<Counts> chunk_starts;
  Array<uint32_t> table_positions;  // of each table's first sorted lookup
  Array<float> spare;               // for the sort

  // These serve only while reducing.
  Array<Rule> rules;
  Array<uint32_t> row_schedule;
  Array<Quad> run_sums;  // a sum for each run; a warm row's total replaces its first
  uint32_t run_sum_quads;

  int64_t bytes;

  // The sort leaves its result in either pair of arrays, and `in_second_pair` says which. With a
  // null base, this only works out `bytes`.
  Workspace(std::byte* base, const Layout& layout, const Capacity& size, bool in_second_pair) {
    Arena arena(base);
    const auto take = [&](auto& array, int64_t count) {
      array = {arena.take<std::remove_pointer_t<decltype(array.data)>>(count), count};
    };
    const int64_t tables = layout.view.table_count;
    header = arena.take<Header>(1);
    // The greatest sort key marks the lookups that take no part.
    sort_keys.wide = layout.trained_rows > UINT32_MAX;
    take(in_second_pair ? factors : sort_keys.words, size.ids * (sort_keys.wide ? 2 : 1));
    take(in_second_pair ? row_starts : bags, size.ids + 1);
    take(in_second_pair ? sort_keys.words : factors, size.ids * (sort_keys.wide ? 2 : 1));
    take(in_second_pair ? bags : row_starts, size.ids + 1);
    take(table_starts, tables + 1);
    take(run_schedule, Schedule::published_size(tables));
    take(runs, size.ids / long_length);
    take(warm_rows, size.ids / (warm_length + 1));
    take(hot_rows, size.ids / (hot_length + 1));

    take(bag_at, size.ids);
    take(bag_scales, layout.has_mean || layout.has_max ? size.bags : 0);
    take(chunk_starts, lesser(size.ids / 32 + 1, most_chunks) + 1);
    take(table_positions, tables + 1);
    // The vendors' sorts need up to one byte for each id. We set aside two.
    take(spare, size.ids / 2 + (64 << 10));

    take(rules, tables);
    take(row_schedule, Schedule::published_size(tables));
    run_sum_quads = static_cast<uint32_t>(divide_up<int64_t>(layout.max_trained_width, 4));
    take(run_sums, runs.size * run_sum_quads);
    bytes = arena.bytes();
  }

  Workspace(const Layout& layout, const PlanData& plan)
      : Workspace(plan.workspace.data, layout, plan.size, plan.in_second_pair) {}

  ROWGRAD_DEVICE Range lookups_of(uint32_t row) const {
    return {row_starts.get(row), row_starts.get(int64_t{row} + 1)};
  }

  ROWGRAD_DEVICE Range rows_of_table(uint32_t table) const {
    return {table_starts.constant(table).rows, table_starts.constant(table + 1).rows};
  }

  ROWGRAD_DEVICE Range runs_of_table(uint32_t table) const {
    return {table_starts.constant(table).runs, table_starts.constant(table + 1).runs};
  }

  // The index of a run's sum at `column`, for the row whose lookups start at `row_start`.
  ROWGRAD_DEVICE int64_t run_sum_index(uint32_t row_start, uint32_t run, uint32_t column) const {
    return static_cast<int64_t>(uint64_t{row_start / long_length + run} * run_sum_quads +
                                column / 4);
  }
};

template <class T>
Span<std::byte> bytes_of(const Array<T>& array) {
  return {reinterpret_cast<std::byte*>(array.data), array.size * int64_t{sizeof(T)}};
}

// Whether a plan has `factors`.
inline bool scales(const Layout& layout, const PlanData& plan) {
  bool found = layout.has_mean || layout.has_max;
  for (int64_t number = 0; number < plan.size.batches; ++number) {
    found |= plan.batches[number].sample_weights != nullptr;
  }
  return found;
}

// Cuts a table's runs into turns. In a turn each group of lanes sums one run, in one tile of
// columns. All of a table's runs go through one tile before the next.
class RunTurns {
 public:
  Schedule schedule;

  // A bag's gradient is read once for each of its ids. So a tile is made narrow enough for a
  // table's gradient to stay in the cache, unless even one cache line of each bag is too much.
  RunTurns(const gpu::Device& device, const Layout& layout, const Capacity& size)
      : schedule(device,
                 divide_up<int64_t>(size.ids, run_length) *
                     divide_up<int64_t>(layout.max_trained_width, int64_t{4} * device.wave_size),
                 device.tuning.wave_runs),
        columns_(4 * device.wave_size) {
    if (layout.unpooled || size.ids < 2 * size.bags) return;
    const int64_t column_bytes = 4 * size.bags / layout.view.feature_count;
    for (int32_t columns = columns_; columns >= 32; columns /= 2) {
      if (columns * column_bytes > int64_t{device.tuning.cache_megabytes} << 20) continue;
      columns_ = columns;
      return;
    }
  }

  ROWGRAD_DEVICE Groups groups(int32_t width) const {
    return {lesser(width, columns_), compiled_tuning.rows_in_flight};
  }

  ROWGRAD_DEVICE uint32_t count(int32_t width, uint32_t runs) const {
    return groups(width).tiles(width) * groups(width).turns(runs);
  }

 private:
  int32_t columns_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
