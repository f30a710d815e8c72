// How a table's distinct rows are laid over a wave. In one step, each lane has four slots, and each
// slot holds a quad. With 32 lanes:
//
//   width   group   slot 0      slot 1      slot 2      slot 3
//   64      0       row 0       row 1       row 2       row 3
//           1       row 4       row 5       row 6       row 7
//   128     0       row 0       row 1       row 2       row 3
//   256     0       row 0       row 0       row 1       row 1
//   512     0       row 0       row 0       row 0       row 0     and wider rows a tile at a time
//
// Lane 4t + s of a group is the steward of the group's slot s in step t. So a group of n lanes
// prepares n / 4 steps at once, which is a task. terms.hpp explains stewards.
#pragma once

#include "gpu/quads.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

inline constexpr int slots = 4;

class Seating {
 public:
  const int32_t width;
  const Groups groups;

  ROWGRAD_DEVICE explicit Seating(int32_t row_width)
      : width(row_width),
        groups(width, slots),
        split_(width <= slot_columns() ? 0 : (width <= 2 * slot_columns() ? 1 : 2)) {}

  static ROWGRAD_DEVICE int slot_columns() { return 4 * wave_size(); }

  ROWGRAD_DEVICE int row_slots() const { return 1 << split_; }
  ROWGRAD_DEVICE int tiles() const { return (width - 1) / (slots * slot_columns()) + 1; }
  ROWGRAD_DEVICE uint32_t rows_in_step() const { return slots * groups.count() >> split_; }
  ROWGRAD_DEVICE uint32_t rows_in_task() const { return wave_size() >> split_; }
  ROWGRAD_DEVICE uint32_t steps(uint32_t rows) const { return divide_up(rows, rows_in_step()); }

  // Where a slot starts in its tile. It also takes a lane, for the slot of which that is steward.
  ROWGRAD_DEVICE int slot_column(int slot) const {
    return (slot & (row_slots() - 1)) * slot_columns();
  }
  // From there to this lane's quad.
  ROWGRAD_DEVICE int lane_column(int tile) const {
    return tile * slots * slot_columns() + 4 * groups.seat();
  }

  // Within the task.
  ROWGRAD_DEVICE uint32_t stewarded_row() const {
    return groups.seat() / slots * rows_in_step() +
           ((slots * groups.index() + lane() % slots) >> split_);
  }

 private:
  int split_;
};

// The quads that a lane holds in one tile.
struct Columns {
  int tile;
  int first;           // from the start of a slot
  int in_slot[slots];  // the elements from the start of each slot to the end of the row
  Room rooms[slots];

  ROWGRAD_DEVICE Columns(const Seating& seating, int number)
      : tile(number), first(seating.lane_column(number)) {
    unrolled<slots>([&](int s) {
      in_slot[s] = seating.width - seating.slot_column(s);
      rooms[s] = Room::of(in_slot[s] - first);
    });
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
