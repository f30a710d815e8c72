// The last launch of a tuned update. A wave owns a stretch of a table's distinct rows. It reads 64
// of them at a time, one in each lane, and then takes them in steps: see row_slots.hpp.
#pragma once

#include "gpu/seating.hpp"
#include "hip/dies.hpp"
#include "hip/step_update.hpp"
#include "rowgrad/detail/hip_tuned.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// An optimizer that sums across a row holds all of it at once. Others take 2 to 4 chunks at a time.
template <class Method>
inline constexpr bool holds_whole_rows = Method::sums0 + Method::sums1 != 0;

// It takes the tables whose rows suit these Slots.
template <class Method, class Slots>
struct TunedRows {
  static constexpr const char* name = "tuned_rows";
  static constexpr int threads = Dealer::threads;
  using Shared = gpu::Nothing;
  using Spread = hip_tuned::Spread;

  Reducer reducer;
  Buffers buffers;
  DieOrder order;

  static constexpr bool splits_rows = !holds_whole_rows<Method> && Slots::rows == 1;

  static ROWGRAD_INLINE bool takes(const TableLayout& table) {
    const int chunks = Spread::of(table.width).chunks;
    return chunks >= Slots::least_chunks && (splits_rows || chunks <= Slots::most_chunks);
  }

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const Workspace& workspace = reducer.workspace;
    if (!is_cdna() || !reducer.is_current()) return;
    order.take(workspace.step_deal, [&](uint32_t index, Range steps) {
      const TableLayout& table = read_constant(reducer.layout.tables + index);
      if (!takes(table)) return;
      const Spread spread = Spread::of(table.width);
      // The deal counts the shared kernel's steps.
      const uint32_t rows_in_step = Slots::rows_in_step(spread.lanes);
      const Range all{workspace.table_starts.constant(index).rows,
                      workspace.table_starts.constant(index + 1).rows};
      const auto row_at = [&](uint32_t step) {
        const uint32_t before = step * Seating(table.width).rows_in_step();
        return all.begin + lesser((before + rows_in_step - 1) & -rows_in_step, all.size());
      };
      const LookupReader reader(reducer, table);
      ROWGRAD_NO_UNROLL
      for (Range rest{row_at(steps.begin), row_at(steps.end)}; rest.begin < rest.end;) {
        rest.begin += take_task(table, spread, reader, rest);
      }
    });
  }

 private:
  // Takes the first of these rows, and returns how many.
  ROWGRAD_DEVICE int take_task(const TableLayout& table, const Spread& spread,
                               const LookupReader& reader, Range rows) const {
    const Workspace& workspace = reducer.workspace;
    const Range lookups = workspace.lookups_of(lesser(rows.begin + lane(), rows.end - 1));
    const Lookup first = reader.request(lookups.begin, true);
    const auto id = static_cast<uint32_t>(workspace.keys.get(lookups.begin) - table.first_sort_key);

    // Ids ascend, so windows that start at the first row hold the task. It ends where they do, and
    // a table may be larger than a window.
    const uint32_t first_id = first_lane(id);
    const StepUpdate<Method, Slots> update(workspace, reader, buffers, table, first_id);
    const bool has_row = rows.begin + lane() < rows.end && id - first_id < update.reach();
    const int count = count_bits(ballot(has_row));
    const StepRow stewarded{id - first_id,
                            {lookups.begin, has_row ? lookups.end : lookups.begin},
                            reader.offset_of(first, has_row && lookups.size() < long_length),
                            first.scale,
                            update.noise_key(id)};

    ROWGRAD_NO_UNROLL
    for (int done = 0; done < count; done += Slots::rows_in_step(spread.lanes)) {
      int chunk = 0;
      ROWGRAD_NO_UNROLL
      do {
        const int left = spread.chunks - chunk;
        const int chunks = splits_rows ? (left % 4 == 0 ? 4 : lesser(left, 3)) : left;
        const Slots used(table.width, spread.lanes, chunk, chunks);
        update.run(used, from_lane(stewarded, done + used.own_row()));
        chunk += chunks;
      } while (splits_rows && chunk < spread.chunks);
    }
    return count;
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
