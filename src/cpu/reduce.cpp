// A chunk is a chunk of one table's sorted lookups, and owns the rows that begin in it. A hot row
// is shared instead: the chunks that a run_of_runs of it crosses each sum some of the run_of_runs's
// columns, and whichever worker sums the last of those finishes the row.
#include "cpu/reduce.hpp"

#include <algorithm>
#include <numeric>

#include "core/host.hpp"
#include "cpu/gradient_rows.hpp"
#include "cpu/square_cache.hpp"

namespace rowgrad::detail::cpu {
namespace {

constexpr int64_t worker_grain = 32768;  // elements of work that repay waking a worker
constexpr int64_t row_overhead = 32;     // a lookup's fixed cost, in elements

struct Range {
  int32_t begin;
  int32_t end;
};

Range chunk_range(const TablePlan& table, int64_t chunk) {
  const int64_t begin = (chunk - table.first_chunk) * table.chunk_size;
  return {static_cast<int32_t>(begin),
          static_cast<int32_t>(lesser<int64_t>(begin + table.chunk_size, table.lookups))};
}

// How many steps of `direction` from `lookup` stay in its row, of at most `limit`. It gallops, as
// most rows are short.
int32_t reach(const Lookup* lookup, ptrdiff_t direction, int32_t limit) {
  const auto leaves = [&](int64_t steps) {
    return row_of(lookup[direction * steps]) != row_of(*lookup);
  };
  int64_t bound = 1;
  while (bound <= limit && !leaves(bound)) bound *= 2;
  return static_cast<int32_t>(
      first_where(bound / 2 + 1, lesser<int64_t>(bound, int64_t{limit} + 1), leaves) - 1);
}

}  // namespace

// One worker's state.
class ChunkReducer {
 public:
  ChunkReducer(const Reducer& reducer, Arena arena, Sink& sink)
      : reducer_(reducer),
        workspace_(reducer.workspace_),
        scratch_(arena, reducer.call_.layout, reducer.reduction_.plan.size, reducer.workers_),
        gradients_(reducer.kernels_, reducer.call_.layout, reducer.reduction_, workspace_,
                   scratch_),
        squares_(reducer.kernels_, scratch_),
        sink_(sink) {}

  // The worker can expect to take `expected` chunks from here on.
  void run(int64_t chunk, int64_t expected) {
    if (table_ == nullptr || chunk < table_->first_chunk || chunk >= table_[1].first_chunk) {
      open(reducer_.table_of(chunk), chunk, expected);
    }
    const Range range = chunk_range(*table_, chunk);
    Range body = range;
    if (const Range head = row_around(range.begin); head.begin < range.begin) {
      sum_hot_row(head, range);
      body.begin = head.end;
    }
    if (body.begin >= body.end) return;
    const Range tail = row_around(range.end - 1);
    body.end = is_hot(tail) ? tail.begin : tail.end;
    if (body.begin < body.end) sum_rows(body, rank_before(chunk));
    sum_hot_row(tail, range);
  }

 private:
  bool is_hot(const Range& row) const { return row.end - row.begin > table_->hot_length; }

  void open(int32_t table, int64_t chunk, int64_t expected) {
    table_ = workspace_.tables + table;
    lookups_ = workspace_.lookups + table_->first_id;
    width_ = reducer_.call_.layout.tables[table].width;
    const int64_t chunks = lesser(table_[1].first_chunk - chunk, expected);
    const int64_t expected_lookups = lesser<int64_t>(chunks * table_->chunk_size, table_->lookups);
    gradients_.open(table, expected_lookups);
    caches_squares_ = sink_.open(table) && squares_.open(*table_, width_, expected_lookups);
  }

  int64_t rank_before(int64_t chunk) const {
    return reducer_.ranked_ ? workspace_.chunk_ranks[chunk] : 0;
  }

  Range row_around(int32_t index) const {
    return {index - reach(lookups_ + index, -1, index),
            index + 1 + reach(lookups_ + index, 1, table_->lookups - 1 - index)};
  }

  // Returns how many rows there are. None but the last reaches past the chunk.
  int32_t find_starts(const Lookup* lookups, int32_t count) const {
    int32_t* const starts = scratch_.starts;
    int32_t rows = 1;
    starts[0] = 0;
#pragma GCC unroll 4
    for (int32_t index = 1, end = lesser(count, table_->chunk_size); index < end; ++index) {
      starts[rows] = index;
      rows += (lookups[index] ^ lookups[index - 1]) > payload_mask ? 1 : 0;
    }
    starts[rows] = count;
    return rows;
  }

  // Whole rows, none of them hot.
  void sum_rows(const Range& range, int64_t rank) {
    const WorkerScratch scratch = scratch_;  // a copy, so that stores cannot alias it
    const Lookup* const lookups = lookups_ + range.begin;
    const int32_t rows = find_starts(lookups, range.end - range.begin);
    const int32_t* const starts = scratch.starts;

    // A row that is seen once needs no sum, if its gradient can be used where it lies.
    const Source source = gradients_.source(lookups, range.end - range.begin);
    const int32_t in_place = source.is_plain() && source.dtype == DType::fp32 ? 1 : 0;
    for (int32_t row = 0; row < rows; ++row) scratch.ids[row] = row_of(lookups[starts[row]]);
    std::fill_n(scratch.ids + rows, max_rows_ahead, scratch.ids[rows - 1]);
    if (sink_.take_sorted({scratch.ids, source, in_place != 0, starts, rows, scratch.sums,
                           caches_squares_ && in_place != 0 && source.numbers == lookups
                               ? squares_.known()
                               : nullptr}))
      return;

    int32_t* end = scratch.summed_rows;
    for (int32_t row = 0; row < rows; ++row) {
      const int32_t start = starts[row];
      const Lookup lookup = lookups[start];
      const bool is_summed = starts[row + 1] - start > in_place;
      scratch.gradients[row] = source.row<float>(start);
      scratch.cache_indices[row] = SquareCache::index_of(lookup, is_summed);
      *end = row;
      end += is_summed ? 1 : 0;
    }
    *end = rows;

    // The sink gets as many rows at once as there is room for their sums.
    const int32_t pitch = round_up(width_, max_lanes);
    const int32_t room = greater(WorkerScratch::sum_floats / pitch, 1);
    const int32_t* next = scratch.summed_rows;
    for (int32_t first = 0; first < rows; first = *next) {
      Sum sums[WorkerScratch::sum_floats / max_lanes];
      int32_t count = 0;
      for (; count < room && next != end; ++count, ++next) {
        float* const sum = scratch.sums + ptrdiff_t{count} * pitch;
        sums[count] = {starts[*next], starts[*next + 1] - starts[*next], sum};
        scratch.gradients[*next] = sum;
      }
      if (count > 0) reducer_.kernels_.sum_rows(source, sums, count, width_);
      SummedRows taken{scratch.ids + first, scratch.gradients + first, *next - first, rows - first,
                       scratch.fold};
      if (caches_squares_ && in_place != 0) {
        squares_.find(taken, scratch.cache_indices + first, scratch.squares);
        taken.squares = scratch.squares;
      }
      sink_.take(taken, rank + first);
    }
  }

  int64_t partial_pair_of(int64_t lookup) const {
    return (table_->first_id + lookup) / workspace_.pair_spacing;
  }

  // A pair holds the starts of at most two runs_of_runs: a row's first, and one other.
  float* partial(const Range& row, int64_t run_of_runs) const {
    const int64_t pair = partial_pair_of(row.begin + run_of_runs * run_of_runs_length);
    return workspace_.partials + (2 * pair + (run_of_runs == 0 ? 1 : 0)) * workspace_.partial_pitch;
  }

  // Columns that are summed together. Narrow tiles are slower, so they serve only where a whole
  // run_of_runs is too large a chunk. Winners are found by the column's number in the whole row.
  int32_t tile_width() const {
    constexpr int32_t narrow = 64;
    return table_->hot_length == run_of_runs_length || table_->has_max ? width_ : narrow;
  }

  // If the row is hot, sums as large a expected_lookups of each run_of_runs's tiles as the chunk
  // has of its lookups.
  void sum_hot_row(const Range& row, const Range& chunk) {
    if (!is_hot(row)) return;
    const int32_t tile = tile_width();
    const int64_t tiles = divide_up(width_, tile);
    const int64_t runs_of_runs = divide_up<int64_t>(row.end - row.begin, run_of_runs_length);
    int64_t run_of_runs = greater(chunk.begin - row.begin, 0) / run_of_runs_length;
    for (; run_of_runs < runs_of_runs && row.begin + run_of_runs * run_of_runs_length < chunk.end;
         ++run_of_runs) {
      const int64_t begin = row.begin + run_of_runs * run_of_runs_length;
      const int64_t count = lesser<int64_t>(run_of_runs_length, row.end - begin);
      const auto tiles_before = [&](int64_t lookup) {
        return static_cast<int32_t>(
            divide_up(tiles * std::clamp<int64_t>(lookup - begin, 0, count), count));
      };
      const int32_t first = tiles_before(chunk.begin), last = tiles_before(chunk.end);
      if (first == last) continue;
      const int32_t column = first * tile;
      const Sum sum{0, static_cast<int32_t>(count), partial(row, run_of_runs) + column};
      Source source = gradients_.source(lookups_ + begin, sum.count);
      source.base += column * size_of(source.dtype);
      reducer_.kernels_.sum_rows(source, &sum, 1, lesser(last * tile, width_) - column);

      std::atomic<int32_t>& done = workspace_.tiles_done[partial_pair_of(row.begin)];
      if (done.fetch_add(last - first, std::memory_order_acq_rel) + last - first ==
          runs_of_runs * tiles) {
        finish_hot_row(row, runs_of_runs);
      }
    }
  }

  void finish_hot_row(const Range& row, int64_t runs_of_runs) {
    for (int32_t column = 0; column < width_; ++column) {
      RunSum total;
      for (int64_t run_of_runs = 0; run_of_runs < runs_of_runs; ++run_of_runs)
        total.add(partial(row, run_of_runs)[column]);
      scratch_.sums[column] = total.total();
    }
    const int64_t id = row_of(lookups_[row.begin]);
    const int64_t next_chunk = table_->first_chunk + row.begin / table_->chunk_size + 1;
    sink_.take({&id, &scratch_.sums, 1, 1, scratch_.fold}, rank_before(next_chunk) - 1);
  }

  const Reducer& reducer_;
  const Workspace& workspace_;
  const WorkerScratch scratch_;
  GradientRows gradients_;
  SquareCache squares_;
  Sink& sink_;
  const TablePlan* table_ = nullptr;
  const Lookup* lookups_ = nullptr;
  int32_t width_ = 0;
  bool caches_squares_ = false;
};

Reducer::Reducer(const VectorKernels& kernels, const Call& call, const Reduction& reduction)
    : kernels_(kernels),
      call_(call),
      reduction_(reduction),
      workspace_(reduction.plan.workspace.data, call.layout, reduction.plan.size) {
  require_current(reduction.plan, *workspace_.serial);
  const int32_t tables = call.layout.view.table_count;
  chunks_ = workspace_.tables[tables].first_chunk;
  int64_t work = 0;
  for (int32_t table = 0; table < tables; ++table) {
    work += workspace_.tables[table].lookups * (call.layout.tables[table].width + row_overhead);
  }
  // The plan may have been made, and its workspace sized, for fewer threads.
  const int64_t room = reduction.plan.workspace.size - workspace_.arena.bytes();
  const auto bytes_for = [&](int workers) {
    return WorkerScratch::bytes(call.layout, reduction.plan.size, workers);
  };
  const auto wanted = static_cast<int>(
      lesser<int64_t>(workers_for(call.context, work, worker_grain), greater<int64_t>(chunks_, 1)));
  workers_ = first_where(1, wanted, [&](int fit) { return bytes_for(fit + 1) * (fit + 1) > room; });
  worker_bytes_ = bytes_for(workers_);
  for (int64_t index = 0; index < workspace_.partial_pairs; ++index) {
    workspace_.tiles_done[index].store(0, std::memory_order_relaxed);
  }
}

int32_t Reducer::table_of(int64_t chunk) const {
  return first_where(0, call_.layout.view.table_count, [&](int32_t table) {
    return workspace_.tables[table + 1].first_chunk > chunk;
  });
}

int64_t Reducer::rank_rows() {
  int32_t* const ranks = workspace_.chunk_ranks;
  for_each_chunk(call_.context, workers_, chunks_, [&](int64_t chunk) {
    const TablePlan& table = workspace_.tables[table_of(chunk)];
    const Lookup* const lookups = workspace_.lookups + table.first_id;
    const Range range = chunk_range(table, chunk);
    int32_t rows = range.begin == 0 ? 1 : 0;
    for (int32_t index = greater(range.begin, 1); index < range.end; ++index) {
      rows += (lookups[index] ^ lookups[index - 1]) > payload_mask ? 1 : 0;
    }
    ranks[chunk + 1] = rows;
  });
  ranks[0] = 0;
  std::partial_sum(ranks, ranks + chunks_ + 1, ranks);
  ranked_ = true;
  return ranks[chunks_];
}

int64_t Reducer::first_rank(int32_t table) const {
  return workspace_.chunk_ranks[workspace_.tables[table].first_chunk];
}

void Reducer::drain(ChunkQueue& queue, int worker, Sink& sink) {
  started_.store(true, std::memory_order_relaxed);
  Arena arena = workspace_.arena;
  arena.take<std::byte>(worker * worker_bytes_);
  ChunkReducer reducer(*this, arena, sink);
  queue.drain(worker, [&](int64_t chunk) { reducer.run(chunk, queue.expected(worker, chunk)); });
}

}  // namespace rowgrad::detail::cpu
