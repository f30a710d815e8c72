// The four things that can be done with a summed row.
#include <algorithm>
#include <cstring>

#include "core/batch.hpp"
#include "core/host.hpp"
#include "core/scalar_lanes.hpp"
#include "cpu/cpu.hpp"
#include "cpu/key_order.hpp"
#include "cpu/reduce.hpp"

namespace rowgrad::detail::cpu {
namespace {

// Applies the optimizer, or with no step adds the rows to the weights.
class RowSink final : public Sink {
 public:
  RowSink(const VectorKernels& kernels, const Layout& layout, const Storage& storage,
          const Step* step)
      : kernels_(kernels), layout_(layout), storage_(storage), step_(step) {}

  bool open(int32_t table) override {
    table_ = &layout_.tables[table];
    rule_ = step_ != nullptr ? make_rule(*table_, *step_) : plain_rule();
    update_ = step_ != nullptr ? kernels_.optimizer(layout_.optimizer, table_->dtype)
                               : kernels_.accumulator(table_->dtype);
    bool takes_squares = false;
    scalar::Optimizers::at(layout_.optimizer, [&](auto tag) {
      using Method = typename decltype(tag)::Type;
      takes_squares = Method::sums0 == 1 && Method::opens_with_gradient_alone(rule_);
    });
    return step_ != nullptr && takes_squares;
  }

  void take(const SummedRows& summed, int64_t) override { update_(target(), summed); }

  bool take_sorted(const SortedRows& rows) override {
    const UpdateSorted update =
        step_ != nullptr ? kernels_.fused_optimizer(target(), rows.is_in_place) : nullptr;
    if (update != nullptr) update(target(), rows);
    return update != nullptr;
  }

 private:
  Target target() const { return {*table_, rule_, storage_}; }

  const VectorKernels& kernels_;
  const Layout& layout_;
  const Storage& storage_;
  const Step* step_;
  const TableLayout* table_ = nullptr;
  Rule rule_{};
  UpdateRows update_ = nullptr;
};

// For the sinks that need only a table's layout: calls take(summed, rank, table).
template <class Take>
class ReadingSink final : public Sink {
 public:
  ReadingSink(const Layout& layout, const Take& take, bool takes_squares)
      : layout_(layout), take_(take), takes_squares_(takes_squares) {}

  bool open(int32_t table) override {
    table_ = &layout_.tables[table];
    return takes_squares_;
  }

  void take(const SummedRows& summed, int64_t rank) override { take_(summed, rank, *table_); }

 private:
  const Layout& layout_;
  const Take& take_;
  const bool takes_squares_;
  const TableLayout* table_ = nullptr;
};

float sum_in_runs(const float* values, int64_t count) {
  RunSum total;
  for (int64_t first = 0; first < count; first += run_length) {
    float run = identity();
    for (int64_t at = first; at < lesser(first + run_length, count); ++at) run += values[at];
    total.add(run);
  }
  return total.total();
}

}  // namespace

void Cpu::update(const Call& call, const Reduction& reduction, const Storage& storage,
                 const Step& step) const {
  const FloatMode mode;
  Reducer reducer(kernels_, call, reduction);
  if (is_skipped(step)) return;
  const auto count_step = [&] {
    if (reducer.has_run() && step.count.address != nullptr) ++*step.count.address;
  };
  try {
    reducer.run([&] { return RowSink(kernels_, call.layout, storage, &step); });
  } catch (...) {
    // From the caller's parallel-for. The step has applied wholly or not at all.
    count_step();
    throw;
  }
  count_step();
}

void Cpu::dense_gradient(const Call& call, const Reduction& reduction, void* dense) const {
  Storage storage;
  storage.weights.data = dense;
  Reducer(kernels_, call, reduction).run([&] {
    return RowSink(kernels_, call.layout, storage, nullptr);
  });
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
  const auto write = [&](const SummedRows& summed, int64_t rank, const TableLayout& table) {
    std::copy_n(summed.ids, summed.count, result.rows.data + rank);
    const SparseRows to(table, call.value_starts, values.row_stride,
                        static_cast<int32_t>(call.layout.max_width));
    for (int32_t row = 0; values.data != nullptr && row < summed.count; ++row) {
      auto* const first =
          static_cast<std::byte*>(values.data) + start_of(to.rows, rank + row) * unit;
      kernels_.store_row(summed.gradients[row], 1, table.width, values.dtype, first);
      std::memset(first + table.width * unit, 0, (to.width - table.width) * unit);
    }
  };
  reducer.run([&] { return ReadingSink(call.layout, write, false); });
}

void Cpu::gradient_norm(const Call& call, const Reduction& reduction, const Norm& result) const {
  const FloatMode mode;
  Reducer reducer(kernels_, call, reduction);
  const int64_t rows = reducer.rank_rows();
  auto* const squares = reinterpret_cast<float*>(reducer.workspace().spare);
  KeyedSquare* const keyed = reducer.workspace().keyed_squares;
  const auto measure = [&](const SummedRows& summed, int64_t rank, const TableLayout& table) {
    if (summed.squares == nullptr) {
      kernels_.square_sums(summed, table.width, squares + rank);
    } else {
      std::copy_n(summed.squares, summed.count, squares + rank);
    }
    for (int32_t row = 0; table.slots_at != 0 && row < summed.count; ++row) {
      keyed[rank + row] = {key_of(table, result.map.data, summed.ids[row]), squares[rank + row]};
    }
  };
  reducer.run([&] { return ReadingSink(call.layout, measure, true); });

  const auto order_table = [&](int64_t index) {
    const auto table = static_cast<int32_t>(index);
    if (call.layout.tables[table].slots_at == 0) return;
    const int64_t first = reducer.first_rank(table);
    const int64_t end = reducer.first_rank(table + 1);
    auto* const order = reinterpret_cast<uint32_t*>(squares + rows);  // the spare's other half
    order_by_key({keyed + first, end - first}, order + first, squares + first);
  };
  if (call.layout.map_bytes > 0) {
    for_each_chunk(call.context, workers_for(call.context, rows, 1024),
                   call.layout.view.table_count, order_table);
  }

  // Each run_of_runs's sum replaces its first row's.
  const int64_t runs_of_runs = divide_up<int64_t>(rows, run_of_runs_length);
  for_each_chunk(call.context, workers_for(call.context, runs_of_runs, 4), runs_of_runs,
                 [&](int64_t run_of_runs) {
                   const int64_t first = run_of_runs * run_of_runs_length;
                   squares[first] = sum_in_runs(squares + first,
                                                lesser<int64_t>(run_of_runs_length, rows - first));
                 });
  RunSum total;
  for (int64_t run_of_runs = 0; run_of_runs < runs_of_runs; ++run_of_runs)
    total.add(squares[run_of_runs * run_of_runs_length]);
  write_norm(result, total.total());
}

}  // namespace rowgrad::detail::cpu
