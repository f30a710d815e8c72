// The last launch of a tuned update. A wave owns a stretch of a table's distinct rows. It reads 64
// of them at a time, one in each lane, and then takes them in turns: see row_quads.hpp.
#pragma once

#include "gpu/wave_layout.hpp"
#include "hip/dies.hpp"
#include "hip/serves.hpp"
#include "hip/turn_update.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// An optimizer that sums across a row holds all of it at once. Others take 2 to 4 tiles at a time.
template <class Method>
inline constexpr bool holds_whole_rows = Method::sums0 + Method::sums1 != 0;

// It takes the tables whose rows suit these Quads.
template <class Method, class Quads>
struct TunedRows {
  static constexpr const char* name = "tuned_rows";
  static constexpr int threads = Schedule::threads;
  using Shared = gpu::Nothing;
  using Spread = hip_tuned::Spread;

  Reducer reducer;
  Buffers buffers;
  DieOrder order;

  static constexpr bool splits_rows = !holds_whole_rows<Method> && Quads::rows == 1;

  static ROWGRAD_INLINE bool takes(const TableLayout& table) {
    const int tiles = Spread::of(table.width).chunks;
    return tiles >= Quads::least_tiles && (splits_rows || tiles <= Quads::most_tiles);
  }

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const Workspace& workspace = reducer.workspace;
    if (!is_cdna() || !reducer.is_current()) return;
    order.take(workspace.row_schedule, [&](uint32_t index, Range turns) {
      const TableLayout& table = read_constant(reducer.layout.tables + index);
      if (!takes(table)) return;
      const Spread spread = Spread::of(table.width);
      // The published counts the shared kernel's turns.
      const uint32_t rows_in_turn = Quads::rows_in_turn(spread.lanes);
      const Range all{workspace.table_starts.constant(index).rows,
                      workspace.table_starts.constant(index + 1).rows};
      const auto row_at = [&](uint32_t turn) {
        const uint32_t before = turn * WaveLayout(table.width).rows_in_turn();
        return all.begin + lesser((before + rows_in_turn - 1) & -rows_in_turn, all.size());
      };
      const LookupReader reader(reducer, table);
      ROWGRAD_NO_UNROLL
      for (Range rest{row_at(turns.begin), row_at(turns.end)}; rest.begin < rest.end;) {
        rest.begin += take_chunk(table, spread, reader, rest);
      }
    });
  }

 private:
  // Takes the first of these rows, and returns how many.
  ROWGRAD_DEVICE int take_chunk(const TableLayout& table, const Spread& spread,
                                const LookupReader& reader, Range rows) const {
    const Workspace& workspace = reducer.workspace;
    const Range lookups = workspace.lookups_of(lesser(rows.begin + lane(), rows.end - 1));
    const SortedLookup first = reader.request(lookups.begin, true);
    const auto id =
        static_cast<uint32_t>(workspace.sort_keys.get(lookups.begin) - table.first_sort_key);

    // Ids ascend, so windows that start at the first row hold the chunk. It ends where they do, and
    // a table may be larger than a view.
    const uint32_t first_id = first_lane(id);
    const TurnUpdate<Method, Quads> update(workspace, reader, buffers, table, first_id);
    const bool has_row = rows.begin + lane() < rows.end && id - first_id < update.reach();
    const int count = count_bits(ballot(has_row));
    const TurnRow led{id - first_id,
                      {lookups.begin, has_row ? lookups.end : lookups.begin},
                      reader.offset_of(first, has_row && lookups.size() < long_length),
                      first.scale,
                      update.noise_key(id)};

    ROWGRAD_NO_UNROLL
    for (int done = 0; done < count; done += Quads::rows_in_turn(spread.lanes)) {
      int tile = 0;
      ROWGRAD_NO_UNROLL
      do {
        const int left = spread.chunks - tile;
        const int tiles = splits_rows ? (left % 4 == 0 ? 4 : lesser(left, 3)) : left;
        const Quads used(table.width, spread.lanes, tile, tiles);
        update.run(used, from_lane(led, done + used.own_row()));
        tile += tiles;
      } while (splits_rows && tile < spread.chunks);
    }
    return count;
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
