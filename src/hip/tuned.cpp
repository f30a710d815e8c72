// The update for AMD's 64-lane waves. Its own kernels sum the long rows' runs and update the rows.
// The plan, and the small launch between those two, are the shared ones.
#include "hip/tuned.hpp"

#include <algorithm>

#include "core/messages.hpp"
#include "hip/tuned_rows.hpp"
#include "hip/tuned_runs.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// The first OptimizerKind that uses this struct. All such kinds must be served, or all refused.
template <class Method>
constexpr OptimizerKind kind_of = std::is_same_v<Method, PlainRowwiseAdagrad>
                                      ? OptimizerKind::rowwise_adagrad
                                      : static_cast<OptimizerKind>(Optimizers::index_of<Method>());

template <class Test>
bool any_trained(const Layout& layout, const Test& test) {
  return std::any_of(layout.tables.begin(), layout.tables.end(),
                     [&](const TableLayout& table) { return !table.frozen && test(table); });
}

hip_tuned::CallMemory memory_of(const PlanData& plan, const Reducer& reducer,
                                const Buffers& buffers) {
  hip_tuned::CallMemory memory{are_aligned(buffers) && reducer.forms.is_aligned};
  for (int32_t number = 0; number < reducer.batches; ++number) {
    const GradientView& view = reducer.gradients[number];
    const Shape& shape = plan.shapes[number];
    const int64_t end = view.start + shape.rows * view.stride + shape.width;
    memory.gradients_fit &= end * size_of(reducer.dtype) <= BufferView::bytes;
  }
  const Workspace& workspace = reducer.workspace;
  memory.workspace_fits = greater(bytes_of(workspace.bags).size,
                                  bytes_of(workspace.run_sums).size) <= BufferView::bytes;
  return memory;
}

void sum_runs(Stream& stream, const Layout& layout, const PlanData& plan, const Reducer& reducer) {
  stream.mark_unwritten(bytes_of(reducer.workspace.run_sums));
  if (plan.size.ids < long_length) return;
  const RunTurns run_turns(stream.device(), layout, plan.size);
  const DieOrder order(stream.device());
  stream.launch(order.blocks(run_turns.schedule), TunedRuns{reducer, run_turns, order});
}

// Makes a launch for each kind of RowQuads that some table needs.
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
  const Buffers buffers = Buffers::of(storage);
  const Reducer reducer = make_reducer(call.layout, reduction);
  const std::string_view architecture = stream.device().architecture;
  const hip_tuned::Verdict verdict =
      hip_tuned::serves(architecture, call.layout, memory_of(reduction.plan, reducer, buffers));
  if (!verdict) {
    // The log has named a kernel already, but without seeing the call's memory.
    if (is_logging() && hip_tuned::serves(architecture, call.layout)) {
      log_once("an update takes gpu_generic after all, since hip_tuned does not serve " +
               verdict.text());
    }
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
