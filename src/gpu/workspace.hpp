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

// A row with at least so many lookups is long, and its runs are summed beforehand. Then it has at
// least this many for each of its runs, so the place of a run's sum follows from where the row
// starts.
inline constexpr uint32_t long_length = run_length / 2;

// A row with more than so many is warm, or with more than hot_length hot. The sums of its runs
// are added beforehand too, so that no row keeps a wave of the last launch for long.
inline constexpr uint32_t warm_length = 8 * run_length;
inline constexpr uint32_t hot_length = 4 * run_of_runs_length;

// The sums that the last launch finds in the workspace for a row with so many lookups.
ROWGRAD_DEVICE uint32_t summed_runs(uint32_t lookups) {
  if (lookups < long_length) return 0;
  return lookups > warm_length ? 1 : divide_up<uint32_t>(lookups, run_length);
}

struct alignas(8) Run {
  uint32_t row;  // among the distinct rows
  uint32_t number;
};

// Of the distinct rows and the runs that start in some of the sorted lookups.
struct alignas(8) Counts {
  uint32_t rows;
  uint32_t runs;

  ROWGRAD_DEVICE void operator+=(const Counts& other) {
    rows += other.rows;
    runs += other.runs;
  }
};

// Sort sort_keys, of 32 bits where the tables' rows allow.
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
  // The sorted lookups. Each has its id plus its table's first_sort_key, and its bag, numbered over
  // all the batches. Without pooling, its position stands for its bag.
  SortKeys sort_keys;
  Array<uint32_t> bags;
  // Only if the plan scales: the bits of each lookup's scale, or under max pooling its position.
  Array<uint32_t> factors;
  Array<uint32_t> row_starts;  // in the lookups; this list and the next have a closing entry
  Array<Counts> table_starts;
  Array<uint32_t> run_schedule;
  Array<Run> runs;
  Array<uint32_t> warm_rows;  // the hot ones too
  Array<uint32_t> hot_rows;

  // Only while planning, though the norm borrows `bag_at` and `spare`. The sort's second pair of
  // arrays becomes `factors` and `row_starts`.
  Array<uint32_t> bag_at;   // for each position, where the sort carries those
  Array<float> bag_scales;  // 0 under max pooling
  Array<Counts> chunk_starts;
  Array<uint32_t> table_positions;  // of each table's first sorted lookup
  Array<float> spare;               // for the sort

  // Only while reducing.
  Array<Rule> rules;
  Array<uint32_t> row_schedule;
  Array<Quad> partials;  // a sum for each run; a warm row's total replaces its first
  uint32_t partial_quads;

  int64_t bytes;

  // The sort leaves its result in either pair of arrays.
  Workspace(std::byte* base, const Layout& layout, const Capacity& size, bool in_second_pair) {
    Arena arena(base);
    const auto take = [&](auto& array, int64_t count) {
      array = {arena.take<std::remove_pointer_t<decltype(array.data)>>(count), count};
    };
    const int64_t tables = layout.view.table_count;
    header = arena.take<Header>(1);
    // The greatest sort_key marks the lookups that take no part.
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
    // The vendors' sorts need up to a byte an id, for what their blocks tell one another. This is
    // two.
    take(spare, size.ids / 2 + (64 << 10));

    take(rules, tables);
    take(row_schedule, Schedule::published_size(tables));
    partial_quads = static_cast<uint32_t>(divide_up<int64_t>(layout.max_trained_width, 4));
    take(partials, runs.size * partial_quads);
    bytes = arena.bytes();
  }

  Workspace(const Layout& layout, const PlanData& plan)
      : Workspace(plan.workspace.data, layout, plan.size, plan.in_second_pair) {}

  ROWGRAD_DEVICE Range lookups_of(uint32_t row) const {
    return {row_starts.get(row), row_starts.get(int64_t{row} + 1)};
  }

  // The index of a run's sum at `column`, for the row whose lookups start at `row_start`.
  ROWGRAD_DEVICE int64_t partial(uint32_t row_start, uint32_t run, uint32_t column) const {
    return static_cast<int64_t>(uint64_t{row_start / long_length + run} * partial_quads +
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

// How a table's runs become turns. A turn is a run for each group of lanes, in one tile of columns,
// and a table's turns go through one tile before the next.
class RunTurns {
 public:
  Schedule schedule;

  // A bag's gradient is read for each of its ids. A tile is narrow enough for that to stay in the
  // cache, unless even a cache line of each bag is too much.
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
