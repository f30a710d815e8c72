// The last launch of a tuned update, in place of ReduceRows. A wave owns a chunk of one table's
// distinct rows. Each lane prepares one of 64 rows, and the wave then takes those in turns. For
// rows of 160 elements:
//
//             lanes 0-7    lanes 8-15    ...    lanes 56-63
//   prepare   lane k reads the id and the first lookup of row k
//   turn 0    row 0        row 1                row 7          five quads in each lane
//   turn 1    row 8        row 9                row 15
//
// Small groups keep all lanes busy and many loads in flight. row_quads.hpp has the other widths.
#pragma once

#include "gpu/wave_layout.hpp"
#include "hip/dies.hpp"
#include "hip/serves.hpp"
#include "hip/turn_update.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// An optimizer that sums across a row must hold all of it at once. Others take 2 to 4 tiles at a
// time.
template <class Method>
inline constexpr bool holds_whole_rows = Method::sums0 + Method::sums1 != 0;

// Each launch takes the tables whose rows suit its Quads.
template <class Method, class Quads>
struct TunedRows {
  static constexpr const char* name = "tuned_rows";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;
  using Spread = hip_tuned::Spread;

  Reducer reducer;
  Buffers buffers;
  DieOrder order;

  static constexpr bool splits_rows = !holds_whole_rows<Method> && Quads::rows == 1;

  static ROWGRAD_INLINE bool takes(const TableLayout& table) {
    const int tiles = Spread::of(table.width).tiles;
    return tiles >= Quads::least_tiles && (splits_rows || tiles <= Quads::most_tiles);
  }

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const Workspace& workspace = reducer.workspace;
    if (!is_cdna() || !reducer.is_current()) return;
    order.take(workspace.row_schedule, [&](uint32_t index, Range turns) {
      const TableLayout& table = read_constant(reducer.layout.tables + index);
      if (!takes(table)) return;
      const Spread spread = Spread::of(table.width);
      // The schedule counts the shared kernel's turns. row_at rounds them up to this kernel's.
      const uint32_t rows_in_turn = Quads::rows_in_turn(spread.lanes);
      const Range all = workspace.rows_of_table(index);
      const auto row_at = [&](uint32_t turn) {
        const uint32_t before = turn * WaveLayout(table.width).rows_in_turn();
        return all.begin + lesser((before + rows_in_turn - 1) & -rows_in_turn, all.size());
      };
      const LookupReader reader(reducer, table);
      for (Range rest{row_at(turns.begin), row_at(turns.end)}; rest.begin < rest.end;) {
        rest.begin += take_chunk(table, spread, reader, rest);
      }
    });
  }

 private:
  // Takes up to 64 rows from the start of this range, and returns how many.
  ROWGRAD_DEVICE int take_chunk(const TableLayout& table, const Spread& spread,
                                const LookupReader& reader, Range rows) const {
    const Workspace& workspace = reducer.workspace;
    const Range lookups = workspace.lookups_of(lesser(rows.begin + lane(), rows.end - 1));
    const SortedLookup first = reader.request(lookups.begin, true);
    const auto id =
        static_cast<uint32_t>(workspace.sort_keys.get(lookups.begin) - table.first_sort_key);

    // A table may be larger than a BufferView. Ids ascend, so the views start at the first row, and
    // the chunk ends where they do.
    const uint32_t first_id = first_lane(id);
    const TurnUpdate<Method, Quads> update(workspace, reader, buffers, table, first_id);
    const bool has_row = rows.begin + lane() < rows.end && id - first_id < update.reach();
    const int count = count_bits(ballot(has_row));
    const TurnRow led{id - first_id,
                      {lookups.begin, has_row ? lookups.end : lookups.begin},
                      reader.offset_of(first, has_row && lookups.size() < long_length),
                      first.scale,
                      update.noise_key(id)};

    for (int done = 0; done < count; done += Quads::rows_in_turn(spread.lanes)) {
      int tile = 0;
      do {
        const int left = spread.tiles - tile;
        const int tiles = splits_rows ? (left % 4 == 0 ? 4 : lesser(left, 3)) : left;
        const Quads used(table.width, spread.lanes, tile, tiles);
        update.run(used, from_lane(led, done + used.own_row()));
        tile += tiles;
      } while (splits_rows && tile < spread.tiles);
    }
    return count;
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
