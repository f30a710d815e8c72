// The two launches before a reduction's last: they leave each long row's sum in the workspace.
#include "gpu/terms.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// A block owns a piece. Its waves sum a run each; then each thread adds those sums, in order, for
// four columns.
struct SumPieces {
  static constexpr const char* name = "sum_pieces";
  static constexpr int threads = 256;
  using Shared = Stage<threads>;
  using Sum = TermSum<4>;

  Reducer reducer;

  ROWGRAD_DEVICE void operator()(Shared& stage) const {
    if (!reducer.is_current()) return;
    const uint32_t pieces = read_constant(&reducer.workspace.header->pieces);
    const int wave = wave_in_block();
    for (uint32_t index = block_index(); index < pieces; index += block_count()) {
      const Stretch piece = reducer.workspace.pieces.constant(index);
      const Sum terms(reducer, stage.of_wave(wave), piece.width);
      for (int tile = 0; tile < terms.seating.tiles(); ++tile) {
        float total[1][4] = {{identity(), identity(), identity(), identity()}};
        const int column = (tile * terms.seating.seats() + thread_index()) * 4;
        const bool adds = thread_index() < terms.seating.row_seats() && column < piece.width;
        const int waves = threads / wave_size();
        const int runs = divide_up(piece.count, int32_t{run_length});
        for (int first = 0; first < runs; first += waves) {
          if (first + wave < runs) sum_run(terms, piece, first + wave, tile);
          sync_block();
          for (int other = 0; adds && other < lesser(waves, runs - first); ++other) {
            const Quad run = stage.of_wave(other).get(thread_index());
            ROWGRAD_UNROLL
            for (int e = 0; e < 4; ++e) total[0][e] += run.values[e];
          }
          sync_block();
        }
        const Place place[] = {reducer.partial(index, column, adds ? 4 : 0)};
        store_floats<float>(place, total);
      }
    }
  }

  // Leaves the sum in the first seats of the wave's stage.
  static ROWGRAD_DEVICE void sum_run(const Sum& terms, const Stretch& piece, int run, int tile) {
    const uint32_t begin = piece.first + run * run_length;
    const Range all{begin, lesser(begin + run_length, piece.first + piece.count)};
    const auto owned = [&](int slot) { return terms.seating.row(slot) == 0 ? all : Range{0, 0}; };
    Sum::Tile sums;
    terms.sum(all, owned, false, tile, sums);
    terms.put(sums);
  }
};

// The first block readies the tables for the next launch, and counts the step. Each other block
// owns hot rows, and each of its threads a column of their pieces' sums.
struct FinishPieces {
  static constexpr const char* name = "finish_pieces";
  static constexpr int threads = 256;
  struct Shared {
    uint32_t tasks[threads];
  };

  Reducer reducer;
  Preparation preparation;

  ROWGRAD_DEVICE void operator()(Shared& shared) const {
    if (!reducer.is_current()) {
      if (block_index() == 0 && thread_index() == 0) reducer.layout.status->is_stale = 1;
    } else if (block_index() == 0) {
      ready_tables({shared.tasks, threads});
    } else {
      const uint32_t rows = read_constant(&reducer.workspace.header->hot_rows);
      for (uint32_t row = block_index() - 1; row < rows; row += block_count() - 1) {
        add_pieces(reducer.workspace.hot_rows.constant(row));
      }
    }
  }

  ROWGRAD_DEVICE void add_pieces(const Stretch& row) const {
    const Array<float>& partials = reducer.workspace.partials;
    for (int column = thread_index(); column < row.width; column += threads) {
      const auto index_of = [&](int32_t piece) {
        return reducer.partial(int64_t{row.first} + piece, column, 1).first;
      };
      TreeSum<run_length, max_run_levels - 3> runs;
      for (int32_t first = 0; first < row.count; first += run_length) {
        runs.add(add_in_order(lesser(row.count - first, int32_t{run_length}),
                              [&](int k) { return partials.get(index_of(first + k)); }));
      }
      partials.set(index_of(0), runs.total());
    }
  }

  // Each thread takes a slice of the tables.
  ROWGRAD_DEVICE void ready_tables(const Array<uint32_t>& slice_tasks) const {
    const Workspace& workspace = reducer.workspace;
    const Step& step = preparation.step;
    const bool applies = read_constant(&workspace.header->failed) == 0 && !is_skipped(step);
    const int32_t tables = reducer.layout.table_count;
    const int32_t slice = divide_up(tables + 1, int32_t{threads});
    const int32_t begin = thread_index() * slice;
    const int32_t end = lesser(begin + slice, tables + 1);

    uint32_t tasks = 0;
    for (int32_t table = begin; table < lesser(end, tables); ++table) {
      if (applies) tasks += tasks_in(table);
      if (!preparation.optimizes) continue;
      const TableLayout& laid = reducer.layout.tables[table];
      Optimizer settings = preparation.settings;
      if (step.optimizer == nullptr) settings = laid.optimizer;
      workspace.rules.set(table, make_rule(settings, laid, step));
    }
    slice_tasks.set(thread_index(), tasks);
    sync_block();
    if (thread_index() == 0 && applies && step.count.address != nullptr) ++*step.count.address;
    if (begin >= end) return;

    uint32_t before = 0;
    for (int other = 0; other < thread_index(); ++other) before += slice_tasks.get(other);
    for (int32_t table = begin; table < end; ++table) {
      workspace.task_starts.set(table, before);
      if (applies && table < tables) before += tasks_in(table);
      if (preparation.table_starts == nullptr) continue;
      preparation.table_starts[table] = workspace.table_starts.get(table);
    }
  }

  ROWGRAD_DEVICE uint32_t tasks_in(int32_t index) const {
    const TableLayout& table = reducer.layout.tables[index];
    const int tile = lane_values * wave_size();
    int span = preparation.least_span;
    if (span == 0) span = table.dtype == DType::fp32 ? pack_size<float> : pack_size<Half>;
    while (span < lesser(table.width, tile)) span *= 2;
    const Array<int32_t>& starts = reducer.workspace.table_starts;
    return divide_up<uint32_t>(starts.get(index + 1) - starts.get(index), tile / span);
  }
};

}  // namespace

Reducer prepare(Stream& stream, const Call& call, const Reduction& reduction,
                const Preparation& preparation) {
  const PlanData& plan = reduction.plan;
  Reducer reducer{call.layout.view,
                  Workspace(plan.workspace.data, call.layout, plan.size),
                  plan.serial,
                  reduction.scaling,
                  reduction.gradients[0].dtype,
                  call.layout.has_max,
                  {}};
  for (int64_t number = 0; number < plan.size.batches; ++number) {
    const Input& gradient = reduction.gradients[number];
    const auto stride = [&](int64_t given) {
      return static_cast<uint32_t>(plan.shapes[number].flat ? Term::flat_stride : given);
    };
    reducer.gradients[number] = {gradient.data, plan.batches[number].winners,
                                 stride(gradient.row_stride), stride(call.layout.output_width)};
  }

  const Workspace& workspace = reducer.workspace;
  stream.forget(bytes_of(workspace.partials));
  stream.forget(bytes_of(workspace.task_starts));
  const gpu::Device& device = stream.device();
  if (workspace.pieces.size > 0) {
    // However the ids fall, the pieces of the hot rows can have a block each.
    const int64_t most =
        2 * workspace.hot_rows.size + int64_t{device.processors} * device.tuning.piece_blocks;
    stream.launch(grid_for(workspace.pieces.size, 1, most), SumPieces{reducer});
  }
  stream.launch(1 + lesser<int64_t>(workspace.hot_rows.size, int64_t{4} * device.processors),
                FinishPieces{reducer, preparation});
  return reducer;
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
