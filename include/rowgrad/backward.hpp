// The backward pass. `plan` sorts the lookups by row, and each call after it sums every touched
// row's gradient and hands the sum to a sink: an optimizer, a writer of gradients, or the norm.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "rowgrad/batch.hpp"
#include "rowgrad/context.hpp"
#include "rowgrad/detail/validate.hpp"
#include "rowgrad/step.hpp"
#include "rowgrad/tables.hpp"

namespace rowgrad {

class Plan;

namespace detail {
inline PlanData& data_of(Plan& plan);
inline const PlanData& data_of(const Plan& plan);
}  // namespace detail

/// The lookups of one or more batches, checked and sorted by row. plan() makes one.
///
/// It lives in its workspace and serves any number of calls, one at a time, until another plan() or
/// map_keys() takes that workspace. Using it after that is an error. It does not read ids, offsets
/// or sample weights again, but does read Batch::winners.
class Plan {
 public:
  /// Returns a bound on the number of distinct rows that the batches touch.
  int64_t max_rows() const { return data_.max_rows; }

 private:
  friend detail::PlanData& detail::data_of(Plan& plan);
  friend const detail::PlanData& detail::data_of(const Plan& plan);

  detail::PlanData data_;
};

namespace detail {

inline PlanData& data_of(Plan& plan) { return plan.data_; }
inline const PlanData& data_of(const Plan& plan) { return plan.data_; }

uint64_t next_plan_serial();

// Checks the batches and the workspace, and fills in all of the plan that the host can know.
inline void describe_plan(const Dispatch& dispatch, const OneOrMore<Batch>& batches,
                          Span<std::byte> workspace, PlanData& plan) {
  plan.size = dispatch.capacity(batches);
  for (int64_t index = 0; index < batches.size(); ++index) {
    plan.batches[static_cast<size_t>(index)] = dispatch.batch(batches[index]);
    plan.shapes[static_cast<size_t>(index)] = dispatch.shape(batches[index]);
    const BatchSizes* const sizes = batches[index].sizes;
    if (sizes != nullptr) plan.sizes[static_cast<size_t>(index)] = layout_of(*sizes);
  }
  dispatch.array(workspace.data, workspace.size,
                 dispatch.backend().least_workspace_size(dispatch.call, plan.size), 1,
                 "the workspace", " bytes");
  plan.workspace = workspace;
  for (size_t index = 0; index < static_cast<size_t>(batches.size()); ++index) {
    dispatch.outside(plan, plan.batches[index], plan.shapes[index]);
  }
  plan.backend = dispatch.choice.kernel->backend;
  plan.fingerprint = dispatch.layout().fingerprint;
  plan.serial = next_plan_serial();
  plan.max_rows = std::min(plan.size.ids, dispatch.layout().trained_rows);
}

}  // namespace detail

/// Returns the bytes of workspace that serve any plan() or map_keys() within the capacity. A
/// workspace lies in the back end's memory, and needs no alignment and no clearing. It must not
/// overlap any other array of a call.
inline int64_t workspace_size(const Context& context, const Tables& tables,
                              const Capacity& capacity) {
  const detail::Dispatch dispatch("workspace_size", context, tables);
  dispatch.capacity(capacity);
  return std::max(dispatch.backend().workspace_size(dispatch.call, capacity),
                  detail::map_workspace_size(dispatch.layout(), capacity.ids));
}

/// Returns the bytes of workspace from one capacity for each feature.
inline int64_t workspace_size(const Context& context, const Tables& tables,
                              const std::vector<Capacity>& features) {
  const detail::Dispatch dispatch("workspace_size", context, tables);
  dispatch.require(features.size() == tables.features().size(), "there are ", features.size(),
                   " capacities for ", tables.features().size(), " features");
  Capacity total;
  for (const Capacity& feature : features) {
    dispatch.capacity(feature);
    total = {total.ids + feature.ids, total.bags + feature.bags,
             std::max(total.batches, feature.batches)};
  }
  return workspace_size(context, tables, total);
}

/// Returns the bytes of workspace for these batches, and for any that are no larger.
inline int64_t workspace_size(const Context& context, const Tables& tables,
                              const OneOrMore<Batch>& batches) {
  return workspace_size(context, tables,
                        detail::Dispatch("workspace_size", context, tables).capacity(batches));
}

/// Checks the batches' ids and offsets, and sorts their lookups by row.
///
/// It needs no gradient, so it can overlap other work. Several batches make one step, as in
/// gradient accumulation. `workspace` needs workspace_size() bytes. Bad data throws at once on the
/// CPU, and from check() on a GPU.
inline Plan plan(const Context& context, const Tables& tables, const OneOrMore<Batch>& batches,
                 Span<std::byte> workspace) {
  const detail::Dispatch dispatch("plan", context, tables);
  Plan result;
  detail::describe_plan(dispatch, batches, workspace, detail::data_of(result));
  dispatch.backend().plan(dispatch.call, detail::data_of(result));
  return result;
}

/// Sums each touched row's gradient, and applies the optimizer to that row once.
///
/// `gradients` has one gradient for each batch of the plan, shaped like that batch's output, and
/// all are of one dtype. Rows that were not looked up keep their bits, and so does their state.
inline void update(const Context& context, const Tables& tables, const Storage& storage,
                   const Plan& plan, const OneOrMore<Input>& gradients, const Step& step = {}) {
  const detail::Dispatch dispatch("update", context, tables);
  dispatch.step(storage, step);
  dispatch.outside(detail::data_of(plan), storage);
  dispatch.backend().update(dispatch.call,
                            dispatch.reduction(detail::data_of(plan), gradients, step.scaling),
                            storage, step);
}

/// Calls plan() and then update(). The arguments of both are checked before anything is written.
inline void backward(const Context& context, const Tables& tables, const Storage& storage,
                     const OneOrMore<Batch>& batches, const OneOrMore<Input>& gradients,
                     Span<std::byte> workspace, const Step& step = {}) {
  const detail::Dispatch dispatch("backward", context, tables);
  detail::PlanData plan;
  detail::describe_plan(dispatch, batches, workspace, plan);
  dispatch.step(storage, step);
  dispatch.outside(plan, storage);
  const detail::Reduction reduction = dispatch.reduction(plan, gradients, step.scaling);
  dispatch.backend().plan(dispatch.call, plan);
  dispatch.backend().update(dispatch.call, reduction, storage, step);
}

/// Adds each touched row's gradient into `dense`, which has the layout and dtypes of the weights.
///
/// `gradients` is as in update(). For fp32 sums of 16-bit tables, pass an fp32 copy of the Tables:
/// the same plan serves both.
inline void dense_gradient(const Context& context, const Tables& tables, const Plan& plan,
                           const OneOrMore<Input>& gradients, const Weights& dense,
                           const Scaling& scaling = {}) {
  const detail::Dispatch dispatch("dense_gradient", context, tables);
  dispatch.weights(dense, "the dense gradient");
  dispatch.outside(detail::data_of(plan), dense.data, 0, "the dense gradient");
  dispatch.backend().dense_gradient(
      dispatch.call, dispatch.reduction(detail::data_of(plan), gradients, scaling), dense.data);
}

/// Writes the plan's distinct rows and their summed gradients. `gradients` is as in update().
inline void sparse_gradient(const Context& context, const Tables& tables, const Plan& plan,
                            const OneOrMore<Input>& gradients, const SparseGradient& result,
                            const Scaling& scaling = {}) {
  const detail::Dispatch dispatch("sparse_gradient", context, tables);
  const detail::Reduction reduction = dispatch.reduction(detail::data_of(plan), gradients, scaling);
  dispatch.array(result.rows, plan.max_rows(), "rows");
  dispatch.array(result.table_starts, dispatch.layout().view.table_count + 1, "table_starts");
  SparseGradient filled_in = result;
  const detail::Shape shape{plan.max_rows(), tables.max_width(), false};
  filled_in.values = dispatch.rows(result.values, shape, "values");
  dispatch.outside(reduction.plan, filled_in.values, shape, "values");
  dispatch.outside(reduction.plan, {"rows", result.rows.data, 0, plan.max_rows() * 8});
  dispatch.outside(reduction.plan, {"table_starts", result.table_starts.data, 0,
                                    (dispatch.layout().view.table_count + int64_t{1}) * 8});
  dispatch.backend().sparse_gradient(dispatch.call, reduction, filled_in);
}

/// Writes the squared L2 norm of all the rows' summed gradients, for global clipping and for
/// overflow checks. `gradients` is as in update().
inline void gradient_norm(const Context& context, const Tables& tables, const Plan& plan,
                          const OneOrMore<Input>& gradients, const Norm& result,
                          const Scaling& scaling = {}) {
  const detail::Dispatch dispatch("gradient_norm", context, tables);
  dispatch.array(Span<float>(result.squared, 1), 1, "Norm::squared");
  dispatch.map(result.map, "Norm::map");
  dispatch.backend().gradient_norm(
      dispatch.call, dispatch.reduction(detail::data_of(plan), gradients, scaling), result);
}

}  // namespace rowgrad
