// A piece is a chunk of one table's sorted entries, and owns the rows that begin in it. A hot row
// is shared instead: the chunks that a block of it crosses each sum some of the block's columns,
// and whichever worker sums the last of those finishes the row.
#include "cpu/reduce.hpp"

#include <algorithm>
#include <numeric>

#include "core/host.hpp"
#include "cpu/gradient_rows.hpp"
#include "cpu/square_cache.hpp"

namespace rowgrad::detail::cpu {
namespace {

constexpr int64_t worker_grain = 32768;  // elements of work that repay waking a worker
constexpr int64_t row_overhead = 32;     // an entry's fixed cost, in elements

struct Range {
  int32_t begin;
  int32_t end;
};

Range chunk_range(const TablePlan& table, int64_t chunk) {
  const int64_t begin = (chunk - table.first_chunk) * table.chunk_size;
  return {static_cast<int32_t>(begin),
          static_cast<int32_t>(lesser<int64_t>(begin + table.chunk_size, table.entries))};
}

// How many steps of `direction` from `entry` stay in its row, of at most `limit`. It gallops, as
// most rows are short.
int32_t reach(const Entry* entry, ptrdiff_t direction, int32_t limit) {
  const auto leaves = [&](int64_t steps) {
    return row_of(entry[direction * steps]) != row_of(*entry);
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
      sum_blocks(head, range);
      body.begin = head.end;
    }
    if (body.begin >= body.end) return;
    const Range tail = row_around(range.end - 1);
    body.end = is_hot(tail) ? tail.begin : tail.end;
    if (body.begin < body.end) sum_rows(body, rank_before(chunk));
    sum_blocks(tail, range);
  }

 private:
  bool is_hot(const Range& row) const { return row.end - row.begin > table_->hot_length; }

  void open(int32_t table, int64_t chunk, int64_t expected) {
    table_ = workspace_.tables + table;
    entries_ = workspace_.entries + table_->first_slot;
    width_ = reducer_.call_.layout.tables[table].width;
    const int64_t chunks = lesser(table_[1].first_chunk - chunk, expected);
    const int64_t share = lesser<int64_t>(chunks * table_->chunk_size, table_->entries);
    gradients_.open(table, share);
    caches_squares_ = sink_.open(table) && squares_.open(*table_, width_, share);
  }

  int64_t rank_before(int64_t chunk) const {
    return reducer_.ranked_ ? workspace_.chunk_ranks[chunk] : 0;
  }

  Range row_around(int32_t index) const {
    return {index - reach(entries_ + index, -1, index),
            index + 1 + reach(entries_ + index, 1, table_->entries - 1 - index)};
  }

  // Returns how many rows there are. None but the last reaches past the chunk.
  int32_t find_starts(const Entry* entries, int32_t count) const {
    int32_t* const starts = scratch_.starts;
    int32_t rows = 1;
    starts[0] = 0;
#pragma GCC unroll 4
    for (int32_t index = 1, end = lesser(count, table_->chunk_size); index < end; ++index) {
      starts[rows] = index;
      rows += (entries[index] ^ entries[index - 1]) > payload_mask ? 1 : 0;
    }
    starts[rows] = count;
    return rows;
  }

  // Whole rows, none of them hot.
  void sum_rows(const Range& range, int64_t rank) {
    const WorkerScratch scratch = scratch_;  // a copy, so that stores cannot alias it
    const Entry* const entries = entries_ + range.begin;
    const int32_t rows = find_starts(entries, range.end - range.begin);
    const int32_t* const starts = scratch.starts;

    // A row that is seen once needs no sum, if its gradient can be used where it lies.
    const Source source = gradients_.source(entries, range.end - range.begin);
    const int32_t in_place = source.is_plain() && source.dtype == DType::fp32 ? 1 : 0;
    for (int32_t row = 0; row < rows; ++row) scratch.ids[row] = row_of(entries[starts[row]]);
    std::fill_n(scratch.ids + rows, max_rows_ahead, scratch.ids[rows - 1]);
    if (sink_.take_sorted({scratch.ids, source, in_place != 0, starts, rows, scratch.sums,
                           caches_squares_ && in_place != 0 && source.items == entries
                               ? squares_.known()
                               : nullptr}))
      return;

    int32_t* end = scratch.summed_rows;
    for (int32_t row = 0; row < rows; ++row) {
      const int32_t start = starts[row];
      const Entry entry = entries[start];
      const bool is_summed = starts[row + 1] - start > in_place;
      scratch.gradients[row] = source.row<float>(start);
      scratch.keys[row] = SquareCache::key_of(entry, is_summed);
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
                       scratch.terms};
      if (caches_squares_ && in_place != 0) {
        squares_.find(taken, scratch.keys + first, scratch.squares);
        taken.squares = scratch.squares;
      }
      sink_.take(taken, rank + first);
    }
  }

  int64_t window_of(int64_t entry) const {
    return (table_->first_slot + entry) / workspace_.window_length;
  }

  // A window holds the starts of at most two blocks: a row's first, and one other.
  float* partial(const Range& row, int64_t block) const {
    const int64_t window = window_of(row.begin + block * run_of_runs_length);
    return workspace_.partials + (2 * window + (block == 0 ? 1 : 0)) * workspace_.partial_pitch;
  }

  // Columns that are summed together. Narrow strips are slower, so they serve only where a whole
  // block is too large a piece. Winners are found by the column's number in the whole row.
  int32_t strip_width() const {
    constexpr int32_t narrow = 64;
    return table_->hot_length == run_of_runs_length || table_->has_max ? width_ : narrow;
  }

  // If the row is hot, sums as large a share of each block's strips as the chunk has of its
  // entries.
  void sum_blocks(const Range& row, const Range& chunk) {
    if (!is_hot(row)) return;
    const int32_t strip = strip_width();
    const int64_t strips = divide_up(width_, strip);
    const int64_t blocks = divide_up<int64_t>(row.end - row.begin, run_of_runs_length);
    int64_t block = greater(chunk.begin - row.begin, 0) / run_of_runs_length;
    for (; block < blocks && row.begin + block * run_of_runs_length < chunk.end; ++block) {
      const int64_t begin = row.begin + block * run_of_runs_length;
      const int64_t count = lesser<int64_t>(run_of_runs_length, row.end - begin);
      const auto strips_before = [&](int64_t entry) {
        return static_cast<int32_t>(
            divide_up(strips * std::clamp<int64_t>(entry - begin, 0, count), count));
      };
      const int32_t first = strips_before(chunk.begin), last = strips_before(chunk.end);
      if (first == last) continue;
      const int32_t column = first * strip;
      const Sum sum{0, static_cast<int32_t>(count), partial(row, block) + column};
      Source source = gradients_.source(entries_ + begin, sum.count);
      source.base += column * size_of(source.dtype);
      reducer_.kernels_.sum_rows(source, &sum, 1, lesser(last * strip, width_) - column);

      std::atomic<int32_t>& done = workspace_.strips_done[window_of(row.begin)];
      if (done.fetch_add(last - first, std::memory_order_acq_rel) + last - first ==
          blocks * strips) {
        finish_hot_row(row, blocks);
      }
    }
  }

  void finish_hot_row(const Range& row, int64_t blocks) {
    for (int32_t column = 0; column < width_; ++column) {
      RunSum total;
      for (int64_t block = 0; block < blocks; ++block) total.add(partial(row, block)[column]);
      scratch_.sums[column] = total.total();
    }
    const int64_t id = row_of(entries_[row.begin]);
    const int64_t next_chunk = table_->first_chunk + row.begin / table_->chunk_size + 1;
    sink_.take({&id, &scratch_.sums, 1, 1, scratch_.terms}, rank_before(next_chunk) - 1);
  }

  const Reducer& reducer_;
  const Workspace& workspace_;
  const WorkerScratch scratch_;
  GradientRows gradients_;
  SquareCache squares_;
  Sink& sink_;
  const TablePlan* table_ = nullptr;
  const Entry* entries_ = nullptr;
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
    work += workspace_.tables[table].entries * (call.layout.tables[table].width + row_overhead);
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
  for (int64_t index = 0; index < workspace_.windows; ++index) {
    workspace_.strips_done[index].store(0, std::memory_order_relaxed);
  }
}

int32_t Reducer::table_of(int64_t chunk) const {
  return first_where(0, call_.layout.view.table_count, [&](int32_t table) {
    return workspace_.tables[table + 1].first_chunk > chunk;
  });
}

int64_t Reducer::rank_rows() {
  int32_t* const ranks = workspace_.chunk_ranks;
  for_each_piece(call_.context, workers_, chunks_, [&](int64_t chunk) {
    const TablePlan& table = workspace_.tables[table_of(chunk)];
    const Entry* const entries = workspace_.entries + table.first_slot;
    const Range range = chunk_range(table, chunk);
    int32_t rows = range.begin == 0 ? 1 : 0;
    for (int32_t index = greater(range.begin, 1); index < range.end; ++index) {
      rows += (entries[index] ^ entries[index - 1]) > payload_mask ? 1 : 0;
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

void Reducer::drain(Pieces& pieces, int worker, Sink& sink) {
  started_.store(true, std::memory_order_relaxed);
  Arena arena = workspace_.arena;
  arena.take<std::byte>(worker * worker_bytes_);
  ChunkReducer reducer(*this, arena, sink);
  pieces.drain(worker, [&](int64_t chunk) { reducer.run(chunk, pieces.expected(worker, chunk)); });
}

}  // namespace rowgrad::detail::cpu
