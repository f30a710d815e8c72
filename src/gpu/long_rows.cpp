// The first two launches of a reduction, which sum the rows that have many lookups. If one group
// summed such a row alone, the device would wait for it. So its runs are summed side by side, and
// the run sums are added afterwards, always in the same order.
//
//   lookups of a row    its runs are summed by    and the run sums are added by
//   under 32            ReduceRows                (there is only one)
//   32 to 512: long     SumRuns                   ReduceRows
//   to 16,384: warm     SumRuns                   waves of FinishRuns
//   more: hot           SumRuns                   blocks of FinishRuns
#include "gpu/reduce.hpp"
#include "gpu/scan.hpp"
#include "gpu/wave_layout.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// A group of lanes owns one run in one tile of columns, sums it in registers, and leaves the sum in
// the workspace. Runs are about equal in cost, so skewed ids cannot unbalance the waves. For rows
// of 64 elements on 32 lanes:
//
//             lanes 0-15      lanes 16-31
//   turn 0    row 7, run 0    row 7, run 1      each through for_each_lookup
//   turn 1    row 7, run 2    row 9, run 0
template <bool Lean>
struct SumRuns {
  static constexpr const char* name = "sum_runs";
  static constexpr int threads = gpu::block_threads;
  [[maybe_unused]] static constexpr int least_blocks = Lean ? compiled_tuning.sum_blocks : 1;
  using Shared = gpu::Nothing;

  Reducer reducer;
  RunTurns run_turns;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const Workspace& workspace = reducer.workspace;
    if (!reducer.is_current()) return;
    Schedule::take(workspace.run_schedule, [&](uint32_t table, Range chunk) {
      const TableLayout& table_layout = read_constant(reducer.layout.tables + table);
      if (reducer.forms.is_lean(table_layout) != Lean) return;
      const Gradients<Lean> gradients(reducer, table_layout);
      const Groups groups = run_turns.groups(gradients.source.width).in_register();
      const Range runs = workspace.runs_of_table(table);
      const uint32_t turns = groups.turns(runs.size());
      uint32_t tile = chunk.begin / turns;
      uint32_t turn = chunk.begin - tile * turns;
      for (uint32_t done = chunk.begin; done < chunk.end; ++done) {
        const uint32_t index = runs.begin + turn * groups.count() + groups.index();
        const auto column = static_cast<int>(tile * groups.columns() + 4 * groups.lane_in_group());
        const Run run = workspace.runs.get(lesser(index, runs.end - 1));
        const Range row = workspace.lookups_of(run.row);
        const uint32_t first = row.begin + run.number * run_length;
        const Range own{first, index < runs.end ? lesser(first + run_length, row.end) : first};
        const Quad sum =
            gradients.may_have_max()
                ? gradients.sum_winners(own, column)
                : sum_lookups<compiled_tuning.rows_in_flight>(
                      gradients.source, groups, own, column, [&](uint32_t lookup, bool is_inside) {
                        return gradients.lookup_at(lookup, is_inside);
                      });
        if (index < runs.end && column < gradients.source.width) {
          workspace.run_sums.set(workspace.run_sum_index(row.begin, run.number, column), sum);
        }
        if (++turn == turns) turn = 0, ++tile;
      }
    });
  }
};

// Adds the run sums of each warm and hot row, and leaves the total in place of the first of them.
//
//   block 0        makes each table's rule, publishes the next launch's schedule, counts the step
//   other blocks   take the hot rows, 16 columns at a time
//   their waves    then take the warm rows, with a quad in each lane
//
// A hot row has too many run sums for one lane, so the threads of a block share them:
//
//                     quad 0    quad 1    quad 2    quad 3
//   run sums 0-63     thread 0  thread 1  thread 2  thread 3
//   run sums 64-127   thread 4  thread 5  thread 6  thread 7    and so on to thread 255
//
// Threads 0 to 3 then add their columns of those results in order, through shared memory.
struct FinishRuns {
  static constexpr const char* name = "finish_runs";
  static constexpr int threads = 256;
  static constexpr int quads = threads / run_length;
  struct Shared {
    Scan<uint32_t, threads> turns;
    Quad sums[threads];
  };

  Reducer reducer;
  Preparation preparation;
  Schedule schedule;        // of the next launch
  uint32_t blocks_per_row;  // that share a hot row's columns
  uint32_t waves_per_row;   // that share a warm row's columns

  ROWGRAD_DEVICE void operator()(Shared& shared) const {
    const Workspace& workspace = reducer.workspace;
    if (!reducer.is_current()) {
      if (block_index() == 0 && thread_index() == 0) reducer.layout.status->is_stale = 1;
    } else if (block_index() == 0) {
      ready_tables(shared.turns);
    } else if (read_constant(&workspace.header->failed) == 0) {
      const uint32_t hot_parts = read_constant(&workspace.header->hot_rows) * blocks_per_row;
      for (uint32_t part = block_index() - 1; part < hot_parts; part += block_count() - 1) {
        const uint32_t row = workspace.hot_rows.constant(part / blocks_per_row);
        const int32_t width = width_of(row);
        for (uint32_t column = part % blocks_per_row * 4 * quads;
             column < static_cast<uint32_t>(width); column += blocks_per_row * 4 * quads) {
          add_hot(workspace.lookups_of(row), static_cast<int>(column), width, shared.sums);
        }
      }
      // Warm rows start from the other end of the grid, whose blocks had fewer hot rows.
      const uint32_t waves = waves_in_grid(threads) - threads / wave_size();
      const uint32_t warm_parts = read_constant(&workspace.header->warm_rows) * waves_per_row;
      for (uint32_t part = waves_in_grid(threads) - 1 - wave_in_grid(threads); part < warm_parts;
           part += waves) {
        const uint32_t row = workspace.warm_rows.constant(part / waves_per_row);
        add_warm(workspace.lookups_of(row), part % waves_per_row, width_of(row));
      }
    }
  }

  ROWGRAD_DEVICE int32_t width_of(uint32_t row) const {
    const uint32_t table = search(
        {0, static_cast<uint32_t>(reducer.layout.table_count - 1)},
        [&](uint32_t index) { return reducer.workspace.table_starts.get(index + 1).rows > row; });
    return reducer.layout.tables[table].width;
  }

  // Adds up to run_length of a row's run sums, from number `first` on.
  ROWGRAD_DEVICE Quad add_runs(Range row, int first, int column) const {
    const Workspace& workspace = reducer.workspace;
    const auto runs = static_cast<int>(divide_up<uint32_t>(row.size(), run_length));
    Quad sum = Quad::all(identity());
    add_in_order<gpu::run_sums_in_flight>(sum, lesser(runs - first, int{run_length}), [&](int k) {
      return workspace.run_sums.get(workspace.run_sum_index(row.begin, first + k, column));
    });
    return sum;
  }

  ROWGRAD_DEVICE void add_warm(Range row, uint32_t wave_of_row, int32_t width) const {
    if (row.size() > hot_length) return;
    const Workspace& workspace = reducer.workspace;
    const auto stride = static_cast<int>(4 * wave_size() * waves_per_row);
    for (auto column = static_cast<int>(4 * (wave_of_row * wave_size() + lane())); column < width;
         column += stride) {
      Quad sum = Quad::all(identity());
      for (uint32_t done = 0; done < row.size(); done += run_of_runs_length) {
        sum += add_runs(row, static_cast<int>(done / run_length), column);
      }
      workspace.run_sums.set(workspace.run_sum_index(row.begin, 0, column), sum);
    }
  }

  ROWGRAD_DEVICE void add_hot(Range row, int first_column, int32_t width, Quad* sums) const {
    const Workspace& workspace = reducer.workspace;
    const auto runs = static_cast<int>(divide_up<uint32_t>(row.size(), run_length));
    const int column = first_column + 4 * (thread_index() % quads);
    const bool adds_totals = thread_index() < quads && column < width;
    TreeSum<run_length, max_run_levels - 3> totals[4];
    for (int done = 0; done < runs; done += run_of_runs_length) {
      const int first = done + thread_index() / quads * run_length;
      Quad sum = column < width ? add_runs(row, first, column) : Quad{};
      write(sums + thread_index(), sum);
      sync_block();
      if (adds_totals) {
        const int count = lesser(divide_up(runs - done, int{run_length}), int{run_length});
        add_in_order<8>(sum, count - 1,
                        [&](int k) { return read(sums + ((k + 1) * quads + thread_index())); });
        unrolled<4>([&](int e) { totals[e].add(sum.of[e]); });
      }
      sync_block();
    }
    if (!adds_totals) return;
    Quad total;
    unrolled<4>([&](int e) { total.of[e] = totals[e].total(); });
    workspace.run_sums.set(workspace.run_sum_index(row.begin, 0, column), total);
  }

  ROWGRAD_DEVICE void ready_tables(Scan<uint32_t, threads>& scan) const {
    const Workspace& workspace = reducer.workspace;
    const Array<Counts>& starts = workspace.table_starts;
    const Step& step = preparation.step;
    const bool applies = read_constant(&workspace.header->failed) == 0 && !is_skipped(step);
    const int32_t tables = reducer.layout.table_count;
    for (int32_t table = thread_index(); table <= tables; table += threads) {
      if (preparation.table_starts != nullptr)
        preparation.table_starts[table] = starts.get(table).rows;
      if (!preparation.optimizes || table == tables) continue;
      const TableLayout& table_layout = reducer.layout.tables[table];
      Optimizer settings = preparation.settings;
      if (step.optimizer == nullptr) settings = table_layout.optimizer;
      workspace.rules.set(table, make_rule(settings, table_layout, step));
    }
    schedule.publish(scan, workspace.row_schedule, [&](int32_t table) {
      const uint32_t rows = starts.get(table + 1).rows - starts.get(table).rows;
      return applies ? WaveLayout(reducer.layout.tables[table].width).turns(rows) : 0;
    });
    // The count advances only after the barrier in `publish`, since making the rules reads it.
    if (thread_index() == 0 && applies && step.count.address != nullptr) ++*step.count.address;
  }
};

}  // namespace

Reducer make_reducer(const Layout& layout, const Reduction& reduction) {
  const PlanData& plan = reduction.plan;
  Reducer reducer{layout.view,
                  Workspace(layout, plan),
                  plan.serial,
                  reduction.scaling,
                  UINTPTR_MAX,
                  reduction.gradients[0].dtype,
                  {},
                  scales(layout, plan),
                  layout.has_max,
                  layout.unpooled,
                  static_cast<uint32_t>(layout.output_width),
                  static_cast<int32_t>(plan.size.batches),
                  {}};
  const auto address_of = [&](int32_t number) {
    return reinterpret_cast<uintptr_t>(reduction.gradients[number].data);
  };
  for (int32_t number = 0; number < reducer.batches; ++number) {
    if (address_of(number) != 0) reducer.origin = lesser(reducer.origin, address_of(number));
  }
  reducer.origin -= reducer.origin % 16;
  bool is_aligned = reducer.workspace.run_sums.size < UINT32_MAX;
  uint32_t bags = 0;
  for (int32_t number = 0; number < reducer.batches; ++number) {
    const BatchView& batch = plan.batches[number];
    const Input& gradient = reduction.gradients[number];
    const int64_t start =
        gradient.data == nullptr
            ? 0
            : static_cast<int64_t>(address_of(number) - reducer.origin) / size_of(reducer.dtype);
    reducer.gradients[number] = {
        start, batch.winners,   batch.feature_bags, static_cast<uint32_t>(gradient.row_stride),
        bags,  batch.batch_size};
    const Shape& shape = plan.shapes[number];
    is_aligned &= start % 4 == 0 &&
                  (shape.flat ? batch.has_aligned_bags : gradient.row_stride % 4 == 0) &&
                  (start + shape.rows * gradient.row_stride) / 4 < UINT32_MAX;
    bags += layout.unpooled ? batch.id_count : batch.bag_count;
  }
  reducer.forms = {is_aligned};
  return reducer;
}

Schedule schedule_of_rows(const gpu::Device& device, const Layout& layout, const PlanData& plan) {
  // The widest table has the fewest rows in a turn, which bounds the number of turns.
  const int group_shift =
      bits_for(greater<int64_t>(divide_up<int64_t>(layout.max_trained_width, 4), lane_quads));
  const int64_t least_rows =
      greater<int64_t>(int64_t{lane_quads} * device.wave_size >> group_shift, 1);
  return {device, plan.max_rows / least_rows + layout.view.table_count, device.tuning.wave_turns};
}

void finish_runs(Stream& stream, const Call& call, const PlanData& plan, const Reducer& reducer,
                 const Preparation& preparation) {
  const Workspace& workspace = reducer.workspace;
  const gpu::Device& device = stream.device();
  stream.mark_unwritten(bytes_of(workspace.row_schedule));
  const int64_t blocks_per_row =
      grid_for(call.layout.max_trained_width, int64_t{4} * FinishRuns::quads, 16);
  const int64_t waves_per_row =
      grid_for(call.layout.max_trained_width, int64_t{4} * device.wave_size, 8);
  const int64_t blocks = workspace.hot_rows.size * blocks_per_row +
                         divide_up<int64_t>(workspace.warm_rows.size * waves_per_row,
                                            FinishRuns::threads / device.wave_size);
  stream.launch(
      1 + lesser(blocks, int64_t{8} * device.processors),
      FinishRuns{reducer, preparation, schedule_of_rows(device, call.layout, plan),
                 static_cast<uint32_t>(blocks_per_row), static_cast<uint32_t>(waves_per_row)});
}

Reducer prepare(Stream& stream, const Call& call, const Reduction& reduction,
                const Preparation& preparation) {
  const Reducer reducer = make_reducer(call.layout, reduction);
  const Capacity& size = reduction.plan.size;
  stream.mark_unwritten(bytes_of(reducer.workspace.run_sums));
  if (size.ids >= long_length) {
    const RunTurns run_turns(stream.device(), call.layout, size);
    for_each_form(
        call.layout, [&](const TableLayout& table) { return reducer.forms.is_lean(table); },
        [&](auto form) {
          stream.launch(run_turns.schedule.blocks(),
                        SumRuns<decltype(form)::value>{reducer, run_turns});
        });
  }
  finish_runs(stream, call, reduction.plan, reducer, preparation);
  return reducer;
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
