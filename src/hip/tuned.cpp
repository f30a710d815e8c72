// The update for AMD's 64-lane waves. Its own kernels sum the long rows' runs and update the rows.
// The plan, and the small launch between those two, are the shared ones.
#include "hip/tuned.hpp"

#include <algorithm>

#include "hip/tuned_rows.hpp"
#include "hip/tuned_runs.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// The first of the kinds that share it. They must all be served, or all refused.
template <class Method>
constexpr OptimizerKind kind_of = std::is_same_v<Method, PlainRowwiseAdagrad>
                                      ? OptimizerKind::rowwise_adagrad
                                      : static_cast<OptimizerKind>(Optimizers::index_of<Method>());

template <class Test>
bool any_trained(const Layout& layout, const Test& test) {
  return std::any_of(layout.tables.begin(), layout.tables.end(),
                     [&](const TableLayout& table) { return !table.frozen && test(table); });
}

// This much `explain` can tell.
bool serves(const gpu::Device& device, const Layout& layout) {
  return hip_tuned::refusal(device.architecture) == nullptr &&
         hip_tuned::refusal(layout.optimizer) == nullptr && !layout.has_max &&
         !any_trained(layout, [&](const TableLayout& table) {
           return hip_tuned::refusal(layout.optimizer, table.width) != nullptr;
         });
}

// Null if the call's memory suits the tuned kernels.
const char* refusal(const Layout& layout, const PlanData& plan, const Reducer& reducer,
                    const Buffers& buffers) {
  const auto rounds_by_key = [](const TableLayout& table) {
    return table.slots_at != 0 && table.dtype != DType::fp32;
  };
  if (any_trained(layout, rounds_by_key)) return "a keyed or cached table has 16 bits";
  const Forms forms{are_aligned(buffers) && reducer.forms.is_aligned};
  if (any_trained(layout, [&](const TableLayout& table) { return !forms.is_lean(table); })) {
    return "its rows do not suit the lean form";
  }
  for (int32_t number = 0; number < reducer.batches; ++number) {
    const GradientView& view = reducer.gradients[number];
    const Shape& shape = plan.shapes[number];
    const int64_t end = view.start + shape.rows * view.stride + shape.width;
    if (end * size_of(reducer.dtype) > BufferView::bytes) return "its gradients span 2 GiB or more";
  }
  const Workspace& workspace = reducer.workspace;
  if (greater(bytes_of(workspace.bags).size, bytes_of(workspace.partials).size) >
      BufferView::bytes) {
    return "its lookups, or the sums of its runs, take 2 GiB or more";
  }
  return nullptr;
}

void sum_runs(Stream& stream, const Layout& layout, const PlanData& plan, const Reducer& reducer) {
  stream.mark_unwritten(bytes_of(reducer.workspace.partials));
  if (plan.size.ids < long_length) return;
  const RunTurns run_turns(stream.device(), layout, plan.size);
  const DieOrder order(stream.device());
  stream.launch(order.blocks(run_turns.schedule), TunedRuns{reducer, run_turns, order});
}

// A launch for each kind of quads that some table needs.
template <class Method>
void update_rows(Stream& stream, const Layout& layout, const PlanData& plan, const Reducer& reducer,
                 const Buffers& buffers) {
  const DieOrder order(stream.device());
  const int64_t blocks = order.blocks(schedule_of_rows(stream.device(), layout, plan));
  const auto launch = [&](auto quads) {
    using Kernel = TunedRows<Method, typename decltype(quads)::Type>;
    if (any_trained(layout, [](const TableLayout& table) { return Kernel::takes(table); })) {
      stream.launch(blocks, Kernel{reducer, buffers, order});
    }
  };
  launch(Tag<RowQuads<1, 1>>{});
  if constexpr (!holds_whole_rows<Method>) {
    launch(Tag<RowQuads<2, 4>>{});
  } else {
    launch(Tag<RowQuads<3, 8>>{});
    if constexpr (Method::shape1 != StateShape::element) launch(Tag<RowQuads<9, 15>>{});
  }
}

}  // namespace

void TunedBackend::update(const Call& call, const Reduction& reduction, const Storage& storage,
                          const Step& step) const {
  Stream stream = open(call);
  if (!serves(stream.device(), call.layout))
    return GpuBackend::update(call, reduction, storage, step);
  const Buffers buffers = Buffers::of(storage);
  const Reducer reducer = make_reducer(call.layout, reduction);
  if (const char* reason = refusal(call.layout, reduction.plan, reducer, buffers)) {
    hip_tuned::log_refusal(reason);
    return GpuBackend::update(call, reduction, storage, step);
  }
  sum_runs(stream, call.layout, reduction.plan, reducer);
  finish_runs(stream, call, reduction.plan, reducer, {true, step});
  with_method(call.layout, step, [&](auto tag) {
    using Method = typename decltype(tag)::Type;
    if constexpr (hip_tuned::refusal(kind_of<Method>) == nullptr) {
      update_rows<Method>(stream, call.layout, reduction.plan, reducer, buffers);
    }
  });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
