// What every kernel that sums gradients is given, and the two launches that come before its own.
#pragma once

#include "gpu/packs.hpp"
#include "gpu/workspace.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// A lane holds this many elements of a tile, whatever their dtype.
inline constexpr int lane_values = 16;

struct GradientView {
  const void* data;
  const int32_t* winners;
  uint32_t stride;
  uint32_t winner_stride;
};

struct Reducer {
  LayoutView layout;
  Workspace workspace;
  uint64_t serial;
  Scaling scaling;
  DType dtype;  // of the gradients
  bool has_max;
  GradientView gradients[limits::batches];

  // If not, the workspace is someone else's, and nothing may be written.
  ROWGRAD_DEVICE bool is_current() const {
    return read_constant(&workspace.header->serial) == serial;
  }

  ROWGRAD_DEVICE Place partial(int64_t piece, int column, int count) const {
    return {workspace.partials.data, piece * workspace.partial_pitch + column, count};
  }
};

// What a kernel reads once, and then needs for every term.
class Gradients {
 public:
  ROWGRAD_DEVICE explicit Gradients(const Reducer& reducer)
      : all_(reducer.gradients), first_(reducer.gradients[0]), unscale_(reducer.scaling) {}

  // Most plans have one batch, and are spared a dependent load.
  ROWGRAD_DEVICE GradientView of(const Term& term) const {
    GradientView view = first_;
    if (term.batch != 0) view = awaited(all_[term.batch]);
    return view;
  }

  template <int S, int N>
  ROWGRAD_DEVICE void unscale(float (&values)[S][N]) const {
    if (unscale_.changes_nothing()) return;
    for_each_element<S, N>([&](int s, int e) { values[s][e] = unscaled(values[s][e], unscale_); });
  }

 private:
  const GradientView* all_;
  GradientView first_;
  Unscale unscale_;
};

// What the last kernel of a reduction needs done beforehand.
struct Preparation {
  // A task is the rows that a wave takes at once: as many as fit in its tile, if each takes a
  // power of two of elements and at least this many. 0 means 16 bytes of the table's dtype.
  int least_span = 0;
  bool optimizes = false;  // make the tables' rules from `step`, and count it
  Step step{};
  int64_t* table_starts = nullptr;  // optional: gets a copy of the plan's
  // A kernel cannot follow the step's pointer.
  Optimizer settings = step.optimizer != nullptr ? *step.optimizer : Optimizer{};
};

// Sums the long rows, and cuts each table's rows into tasks.
Reducer prepare(Stream& stream, const Call& call, const Reduction& reduction,
                const Preparation& preparation);

// One wave's tasks in one table.
struct Tasks {
  uint32_t first;
  uint32_t end;
  uint32_t stride;
  int32_t first_row;  // the table's, in Workspace::rows
  int32_t end_row;
};

// Waves take tasks in turn, so the device works through one table at a time, and that table's
// gradient stays in cache. Calls visit(table, tasks) for each table in which this wave has any.
template <class Visit>
ROWGRAD_DEVICE void for_each_table(const Reducer& reducer, int threads, const Visit& visit) {
  if (!reducer.is_current()) return;
  const Workspace& workspace = reducer.workspace;
  const int32_t tables = reducer.layout.table_count;
  const uint32_t waves = threads / wave_size();
  const uint32_t stride = block_count() * waves;
  const uint32_t total = workspace.task_starts.constant(tables);
  int32_t table = 0;
  for (uint32_t task = block_index() * waves + wave_in_block(); task < total; ++table) {
    table = first_where(table, tables - 1, [&](int32_t index) {
      return workspace.task_starts.constant(index + 1) > task;
    });
    const uint32_t begin = workspace.task_starts.constant(table);
    const uint32_t end = workspace.task_starts.constant(table + 1);
    visit(table, Tasks{task - begin, end - begin, stride, workspace.table_starts.constant(table),
                       workspace.table_starts.constant(table + 1)});
    task += round_up(end - task, stride);
  }
}

// Enough blocks for the most tasks that the plan can hold, or else to fill the device.
inline int64_t row_grid(const Stream& stream, const PlanData& plan, int threads) {
  const gpu::Device& device = stream.device();
  return grid_for(plan.max_rows, threads / device.wave_size,
                  int64_t{device.processors} * device.tuning.row_blocks);
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
