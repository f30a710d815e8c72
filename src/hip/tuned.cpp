// The backward kernel for AMD's 64-lane waves. It takes the place of an update's last launch; the
// plan, the sums of long rows and the optimizers are the shared ones.
#include "hip/tuned.hpp"

#include <algorithm>

#include "gpu/task_update.hpp"
#include "hip/wave_task.hpp"
#include "rowgrad/detail/hip_tuned.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// With fewer elements a lane, a wave would need more descriptors than it has scalar registers.
constexpr int least_span = Segments<2>::length;
static_assert(hip_tuned::max_width == int64_t{lane_values} * cdna_lanes);

// A wave owns a task: 8 rows of up to 128 elements, 4 of 256, 2 of 512 or 1 of 1,024.
template <class Method, class T>
struct TunedRows {
  static constexpr const char* name = "tuned_rows";
  static constexpr int threads = 256;
  using Shared = gpu::Nothing;

  Reducer reducer;
  Buffers buffers;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    if (!is_cdna()) return;
    const Gradients gradients(reducer);
    for_each_table(reducer, threads, [&](int32_t index, const Tasks& tasks) {
      const TableLayout table = read_constant(reducer.layout.tables + index);
      if (table.dtype != dtype_for<T>) return;
      if (table.width <= least_span) return take(gradients, index, Segments<2>(table.width), tasks);
      take(gradients, index, Segments<4>(table.width), tasks);
    });
  }

  template <int N>
  ROWGRAD_DEVICE void take(const Gradients& gradients, int32_t index, const Segments<N>& segments,
                           const Tasks& tasks) const {
    // Scalar registers are scarce, and only vector instructions need these.
    const int32_t table_begin = awaited(tasks.first_row);
    const int32_t table_end = awaited(tasks.end_row);
    const auto first_row = [&](uint32_t task) {
      return table_begin + static_cast<int32_t>(task) * segments.rows();
    };
    const auto rows = [&](uint32_t task) {
      return lesser(segments.rows(), table_end - first_row(task));
    };
    const auto fetch_rows = [&](uint32_t wanted) {
      const uint32_t task = lesser(wanted, tasks.end - 1);
      return reducer.workspace.rows.get(first_row(task) + lesser(segments.row(lane()), rows(task)));
    };
    // Rows are fetched two tasks ahead and terms one, so a task asks for its weights, state and
    // gradients all at once.
    Row row = fetch_rows(tasks.first);
    Row next_row = fetch_rows(tasks.first + tasks.stride);
    row = awaited(row);
    gpu::Chunk<16> terms = awaited(TaskTerms<N>(reducer, segments, row).fetch(0));
    next_row = awaited(next_row);
    for (uint32_t task = tasks.first; task < tasks.end; task += tasks.stride) {
      // Read again for each task, so that they hold no scalar registers in between.
      TableLayout table = read_constant(reducer.layout.tables + opaque(index));
      Rule rule = reducer.workspace.rules.constant(opaque(index));
      if constexpr (sizeof(T) == 2) {
        // Stochastic rounding needs these last, and many scalar registers of its own.
        table.first_row = awaited(table.first_row);
        table.weights = awaited(table.weights);
        if constexpr (constexpr int slot = row_slot<Method>; slot >= 0) {
          table.state[slot] = awaited(table.state[slot]);
        }
        rule.noise_key = awaited(rule.noise_key);
      }
      const WaveTask<N> own(reducer, gradients, segments, table.first_key, rows(task), row, terms);
      row = next_row;
      terms = TaskTerms<N>(reducer, segments, row).fetch(0);
      next_row = fetch_rows(task + 2 * tasks.stride);
      TaskUpdate<Method, T, WaveTask<N>>(buffers, table, rule, own).run();
    }
  }
};

bool serves(const gpu::Device& device, const Layout& layout) {
  return hip_tuned::serves_architecture(device.architecture) && !layout.has_max &&
         std::all_of(layout.tables.begin(), layout.tables.end(), [](const TableLayout& table) {
           return table.frozen || hip_tuned::serves_width(table.width);
         });
}

}  // namespace

void TunedBackend::update(const Call& call, const Reduction& reduction, const Storage& storage,
                          const Step& step) const {
  Stream stream = open(call);
  if (!serves(stream.device(), call.layout))
    return GpuBackend::update(call, reduction, storage, step);
  const Reducer reducer = prepare(stream, call, reduction, {least_span, true, step});
  const Buffers buffers{storage.weights.data, {storage.state1.data, storage.state2.data}};
  Optimizers::at(call.layout.optimizer, [&](auto method) {
    for_each_dtype(call.layout, [&](auto element) {
      using Kernel = TunedRows<typename decltype(method)::Type, typename decltype(element)::Type>;
      stream.launch(row_grid(stream, reduction.plan, Kernel::threads), Kernel{reducer, buffers});
    });
  });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
