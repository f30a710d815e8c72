// How a table's distinct rows are laid over a wave. In one turn, each lane has four lane_quads, and
// each quad holds a quad. With 32 lanes:
//
//   width   group   quad 0      quad 1      quad 2      quad 3
//   64      0       row 0       row 1       row 2       row 3
//           1       row 4       row 5       row 6       row 7
//   128     0       row 0       row 1       row 2       row 3
//   256     0       row 0       row 0       row 1       row 1
//   512     0       row 0       row 0       row 0       row 0     and wider rows a tile at a time
//
// Lane 4t + s of a group is the leader of the group's quad s in turn t. So a group of n lanes
// prepares n / 4 turns at once, which is a chunk. lookups.hpp explains leaders.
#pragma once

#include "gpu/quads.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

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

  ROWGRAD_DEVICE int quads_of_row() const { return 1 << split_; }
  ROWGRAD_DEVICE int tiles() const { return (width - 1) / (lane_quads * wave_columns()) + 1; }
  ROWGRAD_DEVICE uint32_t rows_in_turn() const { return lane_quads * groups.count() >> split_; }
  ROWGRAD_DEVICE uint32_t rows_in_chunk() const { return wave_size() >> split_; }
  ROWGRAD_DEVICE uint32_t turns(uint32_t rows) const { return divide_up(rows, rows_in_turn()); }

  // Where a quad starts in its tile. It also takes a lane, for the quad of which that is leader.
  ROWGRAD_DEVICE int quad_column(int quad) const {
    return (quad & (quads_of_row() - 1)) * wave_columns();
  }
  // From there to this lane's quad.
  ROWGRAD_DEVICE int lane_column(int tile) const {
    return tile * lane_quads * wave_columns() + 4 * groups.lane_in_group();
  }

  // Within the chunk.
  ROWGRAD_DEVICE uint32_t led_row() const {
    return groups.lane_in_group() / lane_quads * rows_in_turn() +
           ((lane_quads * groups.index() + lane() % lane_quads) >> split_);
  }

 private:
  int split_;
};

// The quads that a lane holds in one tile.
struct Columns {
  int tile;
  int first;                // from the start of a quad
  int in_quad[lane_quads];  // the elements from the start of each quad to the end of the row
  Room rooms[lane_quads];

  ROWGRAD_DEVICE Columns(const WaveLayout& wave_layout, int number)
      : tile(number), first(wave_layout.lane_column(number)) {
    unrolled<lane_quads>([&](int q) {
      in_quad[q] = wave_layout.width - wave_layout.quad_column(q);
      rooms[q] = Room::of(in_quad[q] - first);
    });
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
