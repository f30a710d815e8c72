// The sinks that leave the tables alone: the sparse gradient and the norm.
#include <utility>

#include "gpu/backend.hpp"
#include "gpu/rows.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

struct Reading {
  static constexpr bool optimizes = false;
  [[maybe_unused]] static constexpr int least_blocks = 4;

  static ROWGRAD_DEVICE bool serves(const TableLayout&) { return true; }
};

template <class T>
struct WriteRows : Reading {
  static constexpr const char* name = "write_rows";
  static constexpr int pack = pack_size<T>;
  using Task = RowTask<pack>;

  int64_t* ids;
  T* values;
  const int64_t* value_starts;
  int64_t stride;
  int32_t max_width;

  ROWGRAD_DEVICE void take(const TableLayout& table, const Rule&, const Task& task) const {
    ROWGRAD_UNROLL
    for (int s = 0; s < Task::slots; ++s) {
      if (task.leads(s)) ids[task.rank(s)] = task.id(s);
    }
    if (values == nullptr) return;
    const SparseRows to(table, value_starts, stride, max_width);
    for (int tile = 0; tile < task.tiles(); ++tile) {
      typename Task::Tile sums;
      task.gradient(tile, sums);
      Place places[Task::slots];
      ROWGRAD_UNROLL
      for (int s = 0; s < Task::slots; ++s) {
        places[s] = {values, start_of(to.rows, task.rank(s)) + task.column(s, tile),
                     task.count(s, tile)};
      }
      store_floats<T>(places, sums);
    }
    ROWGRAD_UNROLL
    for (int s = 0; s < Task::slots; ++s) {
      if (!task.is_active(s)) continue;
      for (int column = table.width + task.seating().seat_in_row(s); column < to.width;
           column += task.seating().row_seats()) {
        values[start_of(to.rows, task.rank(s)) + column] = T{};
      }
    }
  }
};

struct SquareRows : Reading {
  static constexpr const char* name = "square_rows";
  static constexpr int pack = 4;
  using Task = RowTask<pack>;

  Array<float> squares;

  ROWGRAD_DEVICE void take(const TableLayout&, const Rule&, const Task& task) const {
    TileSum earlier;
    float sums[Task::slots] = {};
    for (int tile = 0; tile < task.tiles(); ++tile) {
      Task::Tile terms;
      task.gradient(tile, terms);
      for_each_element<Task::slots, pack>([&](int s, int e) { terms[s][e] *= terms[s][e]; });
      task.add_across(terms, tile, earlier, sums);
    }
    ROWGRAD_UNROLL
    for (int s = 0; s < Task::slots; ++s) {
      if (task.leads(s)) squares.set(task.rank(s), sums[s]);
    }
  }
};

// One level of the sum over the rows' squares. A thread owns a run.
struct AddRuns {
  static constexpr const char* name = "add_runs";
  static constexpr int threads = 64;
  using Shared = gpu::Nothing;

  Reducer reducer;
  Array<float> terms;
  Array<float> sums;
  int64_t rows_per_term;
  bool is_last;
  Norm norm;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    if (!reducer.is_current()) return;
    const int64_t rows = reducer.workspace.table_starts.constant(reducer.layout.table_count);
    const int64_t run = int64_t{block_index()} * threads + thread_index();
    const int64_t left = divide_up(rows, rows_per_term) - run * run_length;
    if (left <= 0 && run > 0) return;
    const float sum = add_in_order(static_cast<int>(lesser<int64_t>(left, run_length)),
                                   [&](int k) { return terms.get(run * run_length + k); });
    is_last ? write_norm(norm, sum) : sums.set(run, sum);
  }
};

template <class T>
Array<float> as_floats(const Array<T>& spare) {
  return {reinterpret_cast<float*>(spare.data), spare.size};
}

}  // namespace

void GpuBackend::sparse_gradient(const Call& call, const Reduction& reduction,
                                 const SparseGradient& result) const {
  Stream stream = open(call);
  ElementTypes::at(result.values.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const Preparation preparation{pack_size<T>, false, {}, result.table_starts.data};
    reduce_rows(stream, reduction.plan, prepare(stream, call, reduction, preparation),
                WriteRows<T>{{},
                             result.rows.data,
                             static_cast<T*>(result.values.data),
                             call.value_starts,
                             result.values.row_stride,
                             static_cast<int32_t>(call.layout.max_width)});
  });
}

void GpuBackend::gradient_norm(const Call& call, const Reduction& reduction,
                               const Norm& result) const {
  Stream stream = open(call);
  const Reducer reducer = prepare(stream, call, reduction, {SquareRows::pack});
  // The sort's buffers are free by now.
  AddRuns level{reducer,
                as_floats(reducer.workspace.payloads),
                as_floats(reducer.workspace.sorted_payloads),
                1,
                false,
                result};
  stream.forget(bytes_of(level.terms));
  reduce_rows(stream, reduction.plan, reducer, SquareRows{{}, level.terms});
  for (; !level.is_last; level.rows_per_term *= run_length) {
    const int64_t runs = divide_up(reduction.plan.max_rows, level.rows_per_term * run_length);
    level.is_last = runs <= 1;
    stream.forget(bytes_of(level.sums));
    stream.launch(grid_for(runs, AddRuns::threads), level);
    std::swap(level.terms, level.sums);
  }
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
