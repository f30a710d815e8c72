// The four things that can be done with a summed row: an optimizer's step, a dense gradient, a
// sparse gradient and the norm. The worker that has summed a row does them while it is in cache.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/batch.hpp"
#include "core/host.hpp"
#include "core/scalar_lanes.hpp"
#include "cpu/cpu.hpp"
#include "cpu/key_order.hpp"
#include "cpu/reduce.hpp"

namespace rowgrad::detail::cpu {
namespace {

class OptimizerSink final : public Sink {
 public:
  OptimizerSink(const VectorKernels& kernels, OptimizerKind kind, const Storage& storage,
                const Step& step)
      : kernels_(kernels), kind_(kind), buffers_(Buffers::of(storage)), step_(step) {}

  bool open(const TableLayout& table) override {
    rule_ = make_rule(table, step_);
    update_ = kernels_.optimizer(kind_, table.dtype);
    bool takes_squares = false;
    scalar::Optimizers::at(kind_, [&](auto tag) {
      using Method = typename decltype(tag)::Type;
      takes_squares = Method::sums0 == 1 && Method::opens_with_gradient_alone(rule_);
    });
    return takes_squares;
  }

  void take(const TableLayout& table, const SummedRows& rows, int64_t) override {
    update_({table, rule_, buffers_}, rows);
  }

  bool take_sorted(const TableLayout& table, const SortedRows& rows) override {
    const Target target{table, rule_, buffers_};
    const UpdateSorted update = kernels_.fused_optimizer(target, rows.is_plain_fp32);
    if (update != nullptr) update(target, rows);
    return update != nullptr;
  }

 private:
  const VectorKernels& kernels_;
  const OptimizerKind kind_;
  const Buffers buffers_;
  const Step& step_;
  Rule rule_{};
  UpdateSummed update_ = nullptr;
};

// A sink that keeps nothing for a table, and only calls function(table, rows, rank).
template <class Function>
class FunctionSink final : public Sink {
 public:
  explicit FunctionSink(const Function& function, bool takes_squares = false)
      : function_(function), takes_squares_(takes_squares) {}

  bool open(const TableLayout&) override { return takes_squares_; }
  void take(const TableLayout& table, const SummedRows& rows, int64_t rank) override {
    function_(table, rows, rank);
  }

 private:
  const Function& function_;
  const bool takes_squares_;
};

// Adds the values in runs, with a worker for each run of runs. It overwrites some of them.
float sum_in_runs(const Context& context, float* values, int64_t count) {
  const int workers = workers_for(context, divide_up<int64_t>(count, run_of_runs_length), 4);
  for_each_range(context, workers, count, run_of_runs_length, [&](int64_t begin, int64_t end) {
    RunSum total;
    for (int64_t first = begin; first < end; first += run_length) {
      total.add(
          std::accumulate(values + first, values + lesser(first + run_length, end), identity()));
    }
    values[begin] = total.total();
  });
  RunSum total;
  for (int64_t begin = 0; begin < count; begin += run_of_runs_length) total.add(values[begin]);
  return total.total();
}

}  // namespace

void Cpu::update(const Call& call, const Reduction& reduction, const Storage& storage,
                 const Step& step) const {
  const FloatMode mode;
  const Reducer reducer(kernels_, call, reduction);  // a stale plan fails even if it is skipped
  if (is_skipped(step)) return;
  reducer.reduce_into(OptimizerSink(kernels_, call.layout.optimizer, storage, step),
                      step.count.address);
}

void Cpu::dense_gradient(const Call& call, const Reduction& reduction, void* dense) const {
  const Rule rule = plain_rule();
  const auto add = [&](const TableLayout& table, const SummedRows& rows, int64_t) {
    kernels_.accumulator(table.dtype)({table, rule, {dense, {}}}, rows);
  };
  Reducer(kernels_, call, reduction).reduce_into(FunctionSink(add));
}

void Cpu::sparse_gradient(const Call& call, const Reduction& reduction,
                          const SparseGradient& result) const {
  Reducer reducer(kernels_, call, reduction);
  reducer.rank_rows();
  for (int32_t table = 0; table <= call.layout.view.table_count; ++table) {
    result.table_starts.data[table] = reducer.first_rank(table);
  }
  const Output& values = result.values;
  const int64_t unit = size_of(values.dtype);
  const auto write = [&](const TableLayout& table, const SummedRows& rows, int64_t rank) {
    std::copy_n(rows.ids, rows.count, result.rows.data + rank);
    const SparseRows to(table, call.value_starts, values.row_stride,
                        static_cast<int32_t>(call.layout.max_width));
    for (int32_t row = 0; values.data != nullptr && row < rows.count; ++row) {
      auto* const first =
          static_cast<std::byte*>(values.data) + start_of(to.rows, rank + row) * unit;
      kernels_.store_row(rows.gradients[row], 1, table.width, values.dtype, first);
      std::memset(first + table.width * unit, 0, (to.width - table.width) * unit);
    }
  };
  reducer.reduce_into(FunctionSink(write));
}

// Each row's sum of squares is stored at its rank, so their total does not depend on the workers.
void Cpu::gradient_norm(const Call& call, const Reduction& reduction, const Norm& result) const {
  const FloatMode mode;
  Reducer reducer(kernels_, call, reduction);
  const int64_t distinct = reducer.rank_rows();
  // The sort's spare buffer has eight bytes for each row, which is enough for these two arrays.
  auto* const squares = reinterpret_cast<float*>(reducer.workspace.spare);
  auto* const order = reinterpret_cast<uint32_t*>(squares + distinct);
  KeyedSquare* const keyed = reducer.workspace.keyed_squares;
  const auto measure = [&](const TableLayout& table, const SummedRows& rows, int64_t rank) {
    if (rows.squares == nullptr) {
      kernels_.square_sums(rows, table.width, squares + rank);
    } else {
      std::copy_n(rows.squares, rows.count, squares + rank);
    }
    for (int32_t row = 0; table.slots_at != 0 && row < rows.count; ++row) {
      keyed[rank + row] = {key_of(table, result.map.data, rows.ids[row]), squares[rank + row]};
    }
  };
  reducer.reduce_into(FunctionSink(measure, true));

  const auto order_table = [&](int64_t index) {
    const auto table = static_cast<int32_t>(index);
    if (call.layout.tables[table].slots_at == 0) return;
    const int64_t first = reducer.first_rank(table), end = reducer.first_rank(table + 1);
    order_by_key({keyed + first, end - first}, order + first, squares + first);
  };
  if (call.layout.map_bytes > 0) {
    for_each_chunk(call.context, workers_for(call.context, distinct, 1024),
                   call.layout.view.table_count, order_table);
  }
  write_norm(result, sum_in_runs(call.context, squares, distinct));
}

}  // namespace rowgrad::detail::cpu
