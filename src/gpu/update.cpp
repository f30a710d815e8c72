// The sinks that change rows in place: the optimizers, and the dense gradient.
#include "gpu/backend.hpp"
#include "gpu/rows.hpp"
#include "gpu/task_update.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

template <class Method, class T>
struct Update {
  static constexpr bool optimizes = !std::is_same_v<Method, Accumulate>;
  static constexpr const char* name = optimizes ? "update_rows" : "accumulate_rows";
  static constexpr int pack = pack_size<T>;
  // 128 registers, or 168 with a tile of state.
  [[maybe_unused]] static constexpr int least_blocks =
      Method::shape1 == StateShape::element ? 3 : 4;

  Buffers buffers;

  static ROWGRAD_DEVICE bool serves(const TableLayout& table) {
    return table.dtype == dtype_for<T>;
  }

  ROWGRAD_DEVICE void take(const TableLayout& table, const Rule& rule,
                           const RowTask<pack>& task) const {
    TaskUpdate<Method, T, RowTask<pack>>(buffers, table, rule, task).run();
  }
};

template <class Method>
void update_rows(Stream& stream, const Call& call, const Reduction& reduction,
                 const Preparation& preparation, const Buffers& buffers) {
  const Reducer reducer = prepare(stream, call, reduction, preparation);
  for_each_dtype(call.layout, [&](auto tag) {
    reduce_rows(stream, reduction.plan, reducer,
                Update<Method, typename decltype(tag)::Type>{buffers});
  });
}

}  // namespace

void GpuBackend::update(const Call& call, const Reduction& reduction, const Storage& storage,
                        const Step& step) const {
  Stream stream = open(call);
  Optimizers::at(call.layout.optimizer, [&](auto tag) {
    update_rows<typename decltype(tag)::Type>(
        stream, call, reduction, {0, true, step},
        {storage.weights.data, {storage.state1.data, storage.state2.data}});
  });
}

void GpuBackend::dense_gradient(const Call& call, const Reduction& reduction, void* dense) const {
  Stream stream = open(call);
  update_rows<Accumulate>(stream, call, reduction, {}, {dense, {}});
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
