// How a table's distinct rows are laid over a wave. In one turn each lane holds four quads, so that
// four loads are in flight whatever the width. With 32 lanes:
//
//   width   lanes    quad 0    quad 1    quad 2    quad 3
//   64      0-15     row 0     row 1     row 2     row 3
//           16-31    row 4     row 5     row 6     row 7
//   128     0-31     row 0     row 1     row 2     row 3
//   256     0-31     row 0     row 0     row 1     row 1
//   512     0-31     row 0     row 0     row 0     row 0     and wider rows a tile at a time
//
// Every lane is also the leader of one quad's row (lookups.hpp explains leaders). Lanes 0 to 3 of a
// group lead its four quads in the first turn, lanes 4 to 7 in the second, and so on. So a group of
// n lanes prepares n / 4 turns at once, which make a chunk.
#pragma once

#include "gpu/quads.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// The quads that a lane holds in a turn.
inline constexpr int lane_quads = 4;

class WaveLayout {
 public:
  const int32_t width;
  const Groups groups;

  ROWGRAD_DEVICE explicit WaveLayout(int32_t row_width)
      : width(row_width),
        groups(width, lane_quads),
        split_(width <= wave_columns() ? 0 : (width <= 2 * wave_columns() ? 1 : 2)) {}

  static ROWGRAD_DEVICE int wave_columns() { return 4 * wave_size(); }

  // How many of a lane's four quads belong to one row: 1, 2 or 4.
  ROWGRAD_DEVICE int quads_of_row() const { return 1 << split_; }
  ROWGRAD_DEVICE int tiles() const { return (width - 1) / (lane_quads * wave_columns()) + 1; }
  ROWGRAD_DEVICE uint32_t rows_in_turn() const { return lane_quads * groups.count() >> split_; }
  ROWGRAD_DEVICE uint32_t rows_in_chunk() const { return wave_size() >> split_; }
  ROWGRAD_DEVICE uint32_t turns(uint32_t rows) const { return divide_up(rows, rows_in_turn()); }

  // The column of the tile at which the group's first lane has this quad. Given a lane's number
  // instead, it answers for the quad that the lane leads.
  ROWGRAD_DEVICE int quad_column(int quad) const {
    return (quad & (quads_of_row() - 1)) * wave_columns();
  }
  // What this lane adds to quad_column, in the given tile.
  ROWGRAD_DEVICE int lane_column(int tile) const {
    return tile * lane_quads * wave_columns() + 4 * groups.lane_in_group();
  }

  // The row of the chunk whose leader this lane is.
  ROWGRAD_DEVICE uint32_t led_row() const {
    return groups.lane_in_group() / lane_quads * rows_in_turn() +
           ((lane_quads * groups.index() + lane() % lane_quads) >> split_);
  }

 private:
  int split_;  // the logarithm of quads_of_row()
};

// The four quads that a lane holds in one tile.
struct Columns {
  int tile;
  int first;  // see WaveLayout::lane_column
  Room rooms[lane_quads];

  ROWGRAD_DEVICE Columns(const WaveLayout& layout, int number)
      : tile(number), first(layout.lane_column(number)) {
    unrolled<lane_quads>(
        [&](int q) { rooms[q] = Room::of(layout.width - layout.quad_column(q) - first); });
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
