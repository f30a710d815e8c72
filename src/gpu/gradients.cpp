// The sinks that leave the tables alone: the sparse gradient and the norm. Both run in ReduceRows,
// and rows.hpp shows which lane holds what.
#include <utility>

#include "gpu/backend.hpp"
#include "gpu/key_order.hpp"
#include "gpu/rows.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// Writes each distinct row's id and gradient at the row's rank, so that the output has no gaps:
//
//   rank      0       1       2
//   ids       3       7       9        each written by the row's leader
//   values    . . .   . . .   . . .    each quad by the lane that summed it
struct WriteRows {
  static constexpr const char* name = "write_rows";
  [[maybe_unused]] static constexpr int least_blocks = compiled_tuning.row_blocks;

  int64_t* ids;
  void* values;
  DType dtype;
  const int64_t* value_starts;
  int64_t stride;
  int32_t max_width;

  template <class Chunk, class Shared>
  ROWGRAD_DEVICE void take(const Reducer&, const TableLayout& table, Chunk& chunk, Shared&) const {
    if (chunk.is_first_leader()) ids[chunk.rank()] = chunk.id();
    if (values == nullptr) return;
    const SparseRows rows(table, value_starts, stride, max_width);
    const Matrix to(values, rows.rows, table.width, dtype);
    do {
      chunk.for_each_tile([&](int) {
        Quad sums[lane_quads];
        chunk.gradient(sums);
        Bits bits[lane_quads];
        narrow(dtype, sums, bits);
        Start<false> starts[lane_quads];
        chunk.find_rows(to, chunk.rank(), starts);
        chunk.store_rows(to, starts, bits);
      });
      if (rows.width > table.width) pad(chunk, to, rows.width);
    } while (chunk.next_turn());
  }

  // Writes zeros from the end of the turn's rows up to `width`.
  template <class Chunk>
  static ROWGRAD_DEVICE void pad(const Chunk& chunk, const Matrix& to, int32_t width) {
    const Groups& groups = chunk.wave_layout.groups;
    ROWGRAD_NO_UNROLL
    for (int quad = 0; quad < lane_quads; ++quad) {
      const uint32_t rank = chunk.from_leader(chunk.is_first_leader() ? chunk.rank() : ~0u, quad);
      for (int column = chunk.wave_layout.width + 4 * groups.lane_in_group();
           rank != ~0u && column < width; column += groups.columns()) {
        store<Reuse::likely>({to.format.dtype, to.format.is_whole && width % 4 == 0},
                             {Place::at(to.address(rank, column), width - column)}, {Bits{}});
      }
    }
  }
};

// Each lane squares its quads of the gradient, and the group adds them across the row. The leader
// keeps the sum until the chunk ends, and then the whole wave writes its rows' sums side by side.
// For rows of 128 elements on 32 lanes, the sums are kept by:
//
//             lane 0    ...   lane 3    lane 4    ...   lane 7
//   turn 0    row 0           row 3
//   turn 1                              row 4           row 7
struct SquareRows {
  static constexpr const char* name = "square_rows";
  [[maybe_unused]] static constexpr int least_blocks = compiled_tuning.row_blocks;

  Array<float> squares;

  template <class Chunk, class Shared>
  ROWGRAD_DEVICE void take(const Reducer&, const TableLayout&, Chunk& chunk, Shared&) const {
    float own = 0;
    do {
      TileSum earlier;
      chunk.for_each_tile([&](int) {
        Quad values[lane_quads];
        chunk.gradient(values);
        unrolled<lane_quads>(
            [&](int q) { unrolled<4>([&](int e) { values[q].of[e] *= values[q].of[e]; }); });
        const float sum = chunk.add_across(values, true, earlier);
        if (chunk.is_in_turn()) own = sum;
      });
    } while (chunk.next_turn());
    if (chunk.is_first_leader()) squares.set(chunk.rank(), own);
  }
};

// One level of the sum over the rows' squares. A thread adds one run of them in order, so the norm
// has the reference's bits. The launch is repeated until one value is left:
//
//   values    0-63       64-127     128-191
//   first     thread 0   thread 1   thread 2
//   second    thread 0 adds those three
struct AddRuns {
  static constexpr const char* name = "add_runs";
  static constexpr int threads = 64;  // there are few runs, and small blocks spread them further
  using Shared = gpu::Nothing;

  Reducer reducer;
  Array<float> values;
  Array<float> sums;
  int64_t rows_per_value;
  bool is_last;
  Norm norm;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    if (!reducer.is_current()) return;
    const int64_t rows = reducer.workspace.table_starts.constant(reducer.layout.table_count).rows;
    const int64_t run = int64_t{block_index()} * threads + thread_index();
    const int64_t left = divide_up(rows, rows_per_value) - run * run_length;
    if (left <= 0 && run > 0) return;
    float sum = identity();
    add_in_order<gpu::squares_in_flight>(sum, static_cast<int>(lesser<int64_t>(left, run_length)),
                                         [&](int k) { return values.get(run * run_length + k); });
    is_last ? write_norm(norm, sum) : sums.set(run, sum);
  }
};

}  // namespace

void GpuBackend::sparse_gradient(const Call& call, const Reduction& reduction,
                                 const SparseGradient& result) const {
  Stream stream = open(call);
  const Reducer reducer = prepare(stream, call, reduction, {false, {}, result.table_starts.data});
  reduce_rows(
      stream, call, reduction.plan, reducer,
      WriteRows{result.rows.data, result.values.data, result.values.dtype, call.value_starts,
                result.values.row_stride, static_cast<int32_t>(call.layout.max_width)});
}

void GpuBackend::gradient_norm(const Call& call, const Reduction& reduction,
                               const Norm& result) const {
  Stream stream = open(call);
  const Reducer reducer = prepare(stream, call, reduction, {});
  // The sum goes back and forth between two arrays that the plan no longer needs.
  const Workspace& workspace = reducer.workspace;
  AddRuns level{
      reducer,         {reinterpret_cast<float*>(workspace.bag_at.data), workspace.bag_at.size},
      workspace.spare, 1,
      false,           result};
  stream.mark_unwritten(bytes_of(level.values));
  reduce_rows(stream, call, reduction.plan, reducer, SquareRows{level.values});
  if (call.layout.map_bytes > 0) {
    level.values = order_by_key(stream, call, reduction.plan, level.values, result.map.data);
  }
  for (; !level.is_last; level.rows_per_value *= run_length) {
    const int64_t runs = divide_up(reduction.plan.max_rows, level.rows_per_value * run_length);
    level.is_last = runs <= 1;
    stream.mark_unwritten(bytes_of(level.sums));
    stream.launch(grid_for(runs, AddRuns::threads), level);
    std::swap(level.values, level.sums);
  }
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
