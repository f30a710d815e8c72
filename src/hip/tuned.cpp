// The backward kernel for AMD's 64-lane waves. It takes the place of an update's last launch; the
// plan, the sums of long rows and the optimizers are the shared ones.
#include "hip/tuned.hpp"

#include <algorithm>

#include "gpu/task_update.hpp"
#include "hip/wave_lanes.hpp"
#include "rowgrad/detail/hip_tuned.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

template <class Method>
struct TunedUpdate : Update<Method> {
  template <class Task>
  ROWGRAD_DEVICE void take(const Reducer& reducer, const TableLayout& table, Task& task,
                           gpu::Nothing& shared) const {
    Rule rule = reducer.workspace.rules.constant(table.index);
    // Scalar registers are scarce, and only vector instructions need these.
    const auto in_lanes = [](auto&... values) {
      ((values = as_float(opaque(as_bits(values)))), ...);
    };
    in_lanes(rule.learning_rate, rule.eps, rule.weight_decay, rule.width);
    if constexpr (Method::counts_steps)
      in_lanes(rule.beta1, rule.beta2, rule.unbias1, rule.unbias2);
    if constexpr (std::is_same_v<Method, Ftrl>) in_lanes(rule.l1, rule.l2, rule.beta);
    TaskUpdate<Method, Task>(this->buffers, table, rule, task).run(shared);
  }
};

// A wave owns consecutive steps, each of 4 rows of up to 256 elements, 2 of 512 or 1 of 1,024.
template <class Method>
struct TunedRows : ReduceRows<TunedUpdate<Method>, RowTask<true, WaveLanes>> {
  static constexpr const char* name = "tuned_rows";

  ROWGRAD_DEVICE void operator()(gpu::Nothing& shared) const {
    if (is_cdna()) TunedRows::ReduceRows::operator()(shared);
  }
};

bool serves(const gpu::Device& device, const Layout& layout, Forms forms) {
  return hip_tuned::serves_architecture(device.architecture) && !layout.has_max &&
         std::all_of(layout.tables.begin(), layout.tables.end(), [&](const TableLayout& table) {
           return table.frozen || (hip_tuned::serves_width(table.width) && forms.is_lean(table));
         });
}

}  // namespace

void TunedBackend::update(const Call& call, const Reduction& reduction, const Storage& storage,
                          const Step& step) const {
  Stream stream = open(call);
  const Buffers buffers{storage.weights.data, {storage.state1.data, storage.state2.data}};
  const Forms forms{buffers.are_aligned() && make_reducer(call.layout, reduction).forms.is_aligned};
  if (!serves(stream.device(), call.layout, forms))
    return GpuBackend::update(call, reduction, storage, step);
  const Reducer reducer = prepare(stream, call, reduction, {true, step});
  with_method(call.layout, step, [&](auto tag) {
    stream.launch(step_dealer(stream.device(), call.layout, reduction.plan).blocks(),
                  TunedRows<typename decltype(tag)::Type>{
                      {reducer, {forms, hip_tuned::max_width}, {{buffers}}}});
  });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
