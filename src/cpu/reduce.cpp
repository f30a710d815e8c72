// The reduction. Each table's sorted lookups are cut into equal chunks, wherever the rows may end,
// so that skewed ids cannot unbalance the workers.
//
//   rows of the lookups   | 2 3 3 5 5 | 5 6 7 7 7 | 7 7 7 7 7 | 7 7 7 8 9 |
//   chunk                 |     0     |     1     |     2     |     3     |
//   summed by chunk         0 0 0 0 0   0 1 [ 1, 2 and 3: row 7 is hot] 3 3
//
// A chunk owns the rows that begin in it, and reads on past its end to finish the last. So a row
// has one writer, and needs no lock or atomic addition.
//
// A hot row would keep its owner busy for too long. The chunks that it crosses each sum some of its
// runs of runs into partial sums, and with many workers only some tiles of those. Neither cut
// changes the order of addition. The worker that is last to finish adds the partial sums in order,
// and gives the row to its sink.
#include "cpu/reduce.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "core/host.hpp"
#include "cpu/gradient_rows.hpp"
#include "cpu/square_cache.hpp"

namespace rowgrad::detail::cpu {
namespace {

constexpr int64_t worker_grain = 32768;  // elements of work that repay waking a worker
constexpr int64_t row_overhead = 32;     // a lookup's fixed cost, in elements

// Some of a table's sorted lookups.
struct Range {
  int32_t begin;
  int32_t end;

  int32_t size() const { return end - begin; }
};

Range chunk_range(const TablePlan& table, int64_t chunk) {
  const int64_t begin = (chunk - table.first_chunk) * table.chunk_size;
  return {static_cast<int32_t>(begin),
          static_cast<int32_t>(lesser<int64_t>(begin + table.chunk_size, table.lookup_count))};
}

// How many of the next `limit` lookups in `direction` have the same row. Most rows are short, so it
// doubles its guess before it bisects.
int32_t reach(const Lookup* lookup, ptrdiff_t direction, int64_t limit) {
  const auto leaves = [&](int64_t far) { return rows_differ(lookup[direction * far], *lookup); };
  int64_t bound = 1;
  while (bound <= limit && !leaves(bound)) bound *= 2;
  return static_cast<int32_t>(first_where(bound / 2 + 1, lesser(bound, limit + 1), leaves) - 1);
}

}  // namespace

class Reducer::Worker {
 public:
  Worker(const Reducer& reducer, const Arena& arena, Sink& sink)
      : reducer_(reducer), scratch_(arena, reducer.workspace, reducer.workers_), sink_(sink) {}

  // The worker can expect to take `expected` chunks from here on.
  void reduce(int64_t chunk, int64_t expected) {
    if (table_ == nullptr || chunk < table_->first_chunk || chunk >= table_[1].first_chunk) {
      open(reducer_.table_of(chunk), chunk, expected);
    }
    // Only the first and the last row can cross the chunk's ends, and so only they can be hot.
    const Range range = chunk_range(*table_, chunk);
    Range owned = range;
    if (const Range head = row_around(range.begin); head.begin < range.begin) {
      if (is_hot(head)) sum_hot_row(head, range);
      owned.begin = head.end;
    }
    if (owned.size() <= 0) return;
    const Range tail = row_around(range.end - 1);
    owned.end = is_hot(tail) ? tail.begin : tail.end;
    if (owned.size() > 0) sum_rows(table_->lookups + owned.begin, owned.size(), rank_before(chunk));
    if (is_hot(tail)) sum_hot_row(tail, range);
  }

 private:
  void open(int32_t table, int64_t chunk, int64_t expected_chunks) {
    table_ = workspace_.tables + table;
    layout_ = &workspace_.layout.tables[table];
    const int64_t chunks = lesser(table_[1].first_chunk - chunk, expected_chunks);
    const int64_t expected = lesser<int64_t>(chunks * table_->chunk_size, table_->lookup_count);
    gradients_.open(*table_, layout_->width, expected);
    caches_squares_ = sink_.open(*layout_) && squares_.open(*table_, layout_->width, expected);
  }

  bool is_hot(const Range& row) const { return row.size() > table_->hot_length; }

  int64_t rank_before(int64_t chunk) const {
    return reducer_.is_ranked_ ? workspace_.chunk_ranks[chunk] : 0;
  }

  Range row_around(int32_t index) const {
    const Lookup* const lookup = table_->lookups + index;
    return {index - reach(lookup, -1, index),
            index + 1 + reach(lookup, 1, table_->lookup_count - 1 - index)};
  }

  // Fills in each row's start and id, and returns how many rows there are. The loop has no branch,
  // since no processor can predict where a row ends. Only the last row reaches past the chunk.
  int32_t list_rows(const Lookup* lookups, int32_t count) const {
    int32_t* const starts = scratch_.starts;
    int32_t rows = 1;
    starts[0] = 0;
#pragma GCC unroll 4  // saves 1.4% of backward's instructions on `kaggle`
    for (int32_t index = 1, end = lesser(count, table_->chunk_size); index < end; ++index) {
      starts[rows] = index;
      rows += rows_differ(lookups[index], lookups[index - 1]) ? 1 : 0;
    }
    starts[rows] = count;
    for (int32_t row = 0; row < rows; ++row) scratch_.ids[row] = row_of(lookups[starts[row]]);
    std::fill_n(scratch_.ids + rows, max_rows_ahead, scratch_.ids[rows - 1]);
    return rows;
  }

  // Takes whole rows, none of them hot.
  void sum_rows(const Lookup* lookups, int32_t count, int64_t rank) {
    const int32_t rows = list_rows(lookups, count);
    const int32_t* const starts = scratch_.starts;
    const RowList list = gradients_.rows_for(lookups, count);
    const bool is_plain_fp32 = list.is_plain() && list.dtype == DType::fp32;
    const bool has_squares = caches_squares_ && is_plain_fp32;
    float* const known = has_squares && list.numbers == lookups ? squares_.known : nullptr;
    if (sink_.take_sorted(
            *layout_, {scratch_.ids, rows, list, starts, is_plain_fp32, scratch_.sums, known})) {
      return;
    }

    // A row that is looked up once needs no sum, if its gradient can be used where it lies. List
    // the others, again without a branch.
    const int32_t most_unsummed = is_plain_fp32 ? 1 : 0;
    int32_t* end = scratch_.summed_rows;
    for (int32_t row = 0; row < rows; ++row) {
      scratch_.gradients[row] = list.row<float>(starts[row]);
      const bool is_summed = starts[row + 1] - starts[row] > most_unsummed;
      *end = row;
      end += is_summed ? 1 : 0;
    }
    *end = rows;

    // The sink gets as many rows at once as there is room for their sums.
    const int32_t width = layout_->width, pitch = round_up(width, max_lanes);
    const int32_t room = greater(WorkerScratch::sum_floats / pitch, 1);
    const int32_t* next = scratch_.summed_rows;
    for (int32_t first = 0; first < rows; first = *next) {
      Sum sums[WorkerScratch::sum_floats / max_lanes];
      int32_t used = 0;
      for (; used < room && next != end; ++used, ++next) {
        float* const sum = scratch_.sums + ptrdiff_t{used} * pitch;
        sums[used] = {starts[*next], starts[*next + 1] - starts[*next], sum};
        scratch_.gradients[*next] = sum;
      }
      if (used > 0) kernels_.sum_rows(list, sums, used, width);
      SummedRows summed{scratch_.ids + first, scratch_.gradients + first, *next - first,
                        rows - first, scratch_.phase};
      if (has_squares) summed.squares = squares_.find(summed, width, lookups, starts + first);
      sink_.take(*layout_, summed, rank + first);
    }
  }

  // Of each run of runs, a chunk sums the same fraction of the tiles as it has of the lookups.
  void sum_hot_row(const Range& row, const Range& chunk) {
    // Narrow tiles are slower, so they serve only where a run of runs is too much for one worker.
    // They cannot serve max pooling, which finds its winners by the column in the whole row.
    const int32_t width = layout_->width;
    const int32_t tile = table_->hot_length == run_of_runs_length || table_->has_max ? width : 64;
    const int64_t tiles = divide_up(width, tile);
    const int64_t partials = divide_up<int64_t>(row.size(), run_of_runs_length);
    for (int64_t index = greater(chunk.begin - row.begin, 0) / run_of_runs_length;; ++index) {
      const int64_t begin = row.begin + index * run_of_runs_length;
      if (begin >= lesser(row.end, chunk.end)) return;
      const int64_t count = lesser<int64_t>(run_of_runs_length, row.end - begin);
      const auto tiles_before = [&](int64_t lookup) {
        return static_cast<int32_t>(
            divide_up(tiles * std::clamp<int64_t>(lookup - begin, 0, count), count));
      };
      const int32_t first = tiles_before(chunk.begin), last = tiles_before(chunk.end);
      if (first == last) continue;
      const int32_t column = first * tile;
      const Sum sum{0, static_cast<int32_t>(count), partial_sum(row, index) + column};
      RowList list = gradients_.rows_for(table_->lookups + begin, sum.count);
      list.base += column * size_of(list.dtype);
      kernels_.sum_rows(list, &sum, 1, lesser(last * tile, width) - column);

      std::atomic<int32_t>& counter = workspace_.tiles_done[interval_of(row.begin)];
      const int32_t done =
          counter.fetch_add(last - first, std::memory_order_acq_rel) + last - first;
      if (done == partials * tiles) finish_hot_row(row, partials);
    }
  }

  void finish_hot_row(const Range& row, int64_t partials) {
    for (int32_t column = 0; column < layout_->width; ++column) {
      RunSum total;
      for (int64_t index = 0; index < partials; ++index) total.add(partial_sum(row, index)[column]);
      scratch_.sums[column] = total.total();
    }
    const int64_t id = row_of(table_->lookups[row.begin]);
    // A hot row is the last to begin in its chunk.
    const int64_t next_chunk = table_->first_chunk + row.begin / table_->chunk_size + 1;
    sink_.take(*layout_, {&id, &scratch_.sums, 1, 1, scratch_.phase}, rank_before(next_chunk) - 1);
  }

  int64_t interval_of(int64_t lookup) const {
    return (table_->lookups + lookup - workspace_.lookups) / workspace_.interval_length;
  }

  // An interval is shorter than any hot row, and no longer than a run of runs. So at most two runs
  // of runs begin in it: a row's first, and one that is not a first.
  float* partial_sum(const Range& row, int64_t index) const {
    const int64_t interval = interval_of(row.begin + index * run_of_runs_length);
    return workspace_.partial_sums +
           (2 * interval + (index == 0 ? 1 : 0)) * workspace_.partial_pitch;
  }

  const Reducer& reducer_;
  const VectorKernels& kernels_ = reducer_.kernels_;
  const Workspace& workspace_ = reducer_.workspace;
  const WorkerScratch scratch_;
  Sink& sink_;
  GradientRows gradients_{kernels_, reducer_.reduction_, scratch_};
  const SquareCache squares_{kernels_, scratch_};
  // These describe the table of the latest chunk.
  const TablePlan* table_ = nullptr;
  const TableLayout* layout_ = nullptr;
  bool caches_squares_ = false;
};

Reducer::Reducer(const VectorKernels& kernels, const Call& call, const Reduction& reduction)
    : workspace(reduction.plan.workspace.data, call.layout, reduction.plan.size),
      kernels_(kernels),
      call_(call),
      reduction_(reduction) {
  require_current(reduction.plan, *workspace.serial);
  const int32_t tables = call.layout.view.table_count;
  chunks_ = workspace.tables[tables].first_chunk;
  int64_t work = 0;
  for (int32_t table = 0; table < tables; ++table) {
    work += workspace.tables[table].lookup_count * (call.layout.tables[table].width + row_overhead);
  }
  // The plan may have been made, and its workspace sized, for fewer threads.
  const int64_t room = reduction.plan.workspace.size - workspace.arena.bytes();
  const int wanted = workers_with_chunks(workers_for(call.context, work, worker_grain), chunks_);
  workers_ = first_where(1, wanted, [&](int fit) {
    return WorkerScratch::bytes(workspace, fit + 1) * (fit + 1) > room;
  });
  worker_bytes_ = WorkerScratch::bytes(workspace, workers_);
  for (int64_t index = 0; index < workspace.intervals; ++index) {
    workspace.tiles_done[index].store(0, std::memory_order_relaxed);
  }
}

int32_t Reducer::table_of(int64_t chunk) const {
  return first_where(0, call_.layout.view.table_count, [&](int32_t table) {
    return workspace.tables[table + 1].first_chunk > chunk;
  });
}

int64_t Reducer::rank_rows() {
  int32_t* const ranks = workspace.chunk_ranks;
  for_each_chunk(call_.context, workers_, chunks_, [&](int64_t chunk) {
    const TablePlan& table = workspace.tables[table_of(chunk)];
    const Range range = chunk_range(table, chunk);
    uint64_t rows = range.begin == 0 ? 1 : 0;
    // This counts the changes of row by a sign bit, so that it vectorises as screen.hpp's loops do.
    for (int32_t at = greater(range.begin, 1); at < range.end; ++at) {
      rows += static_cast<uint64_t>(-row_of(table.lookups[at] ^ table.lookups[at - 1])) >> 63;
    }
    ranks[chunk + 1] = static_cast<int32_t>(rows);
  });
  ranks[0] = 0;
  std::partial_sum(ranks, ranks + chunks_ + 1, ranks);
  is_ranked_ = true;
  return ranks[chunks_];
}

void Reducer::drain(ChunkQueue& queue, int worker, Sink& sink) const {
  Arena arena = workspace.arena;
  arena.take<std::byte>(worker * worker_bytes_);  // skips the earlier workers' scratch
  Worker state(*this, arena, sink);
  queue.drain(worker, [&](int64_t chunk) { state.reduce(chunk, queue.expected(worker, chunk)); });
}

}  // namespace rowgrad::detail::cpu
