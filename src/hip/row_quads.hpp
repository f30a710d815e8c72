// How the tuned kernel spreads rows over a wave. A group of lanes holds a row as several tiles,
// with one quad of each tile in each lane. The shared kernel makes a group as wide as the row,
// rounded up to a power of two, which at width 160 leaves 24 lanes of 64 idle. hip_tuned::Spread
// instead chooses a group whose tiles the row fills:
//
//   width   lanes in a group   tiles   rows in a turn
//   16      4                  1       64               with one tile, a group holds four rows
//   128     32                 1       8
//   160     8                  5       8
//   512     16                 8       4
//   528     16                 9       4
#pragma once

#include "hip/buffer_view.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// The quads that a lane holds in a turn: either one of each of four rows, or from `Least` to `Most`
// of one row. In the second case quad 0 is of the last tile, since only that may lie partly outside
// the row, and the other quads are of the tiles from the first on.
template <int Least, int Most>
class RowQuads {
 public:
  static constexpr int least_tiles = Least;
  static constexpr int most_tiles = Most;
  static constexpr int rows = Most == 1 ? 4 : 1;
  static constexpr int count = rows * Most;
  using Offsets = uint32_t[count];

  const Groups groups;

  // Holds `tiles` tiles of the row, from `first_tile` on.
  ROWGRAD_DEVICE RowQuads(int32_t width, int lanes, int first_tile, int tiles)
      : groups(4 * lanes, 4),
        whole_(Most == 1 ? 0 : tiles - 1),
        first_quad_(first_tile * lanes + groups.lane_in_group()),
        last_quad_(first_quad_ + whole_ * lanes),
        is_inside_(4 * last_quad_ < width) {}

  static ROWGRAD_DEVICE int rows_in_turn(int lanes) { return rows * Groups(4 * lanes, 4).count(); }

  // The row of the turn whose lookups this lane reads, and whose optimizer it runs.
  ROWGRAD_DEVICE int own_row() const { return rows * groups.index() + lane() % rows; }
  ROWGRAD_DEVICE bool is_first_leader() const { return groups.lane_in_group() < rows; }

  template <class Visit>
  ROWGRAD_DEVICE void for_each(const Visit& visit) const {
    unrolled<count>([&](int q) {
      if (q < Least * rows) return visit(q);
      branch(fresh(q) <= whole_, [&] { visit(q); });
    });
  }

  ROWGRAD_DEVICE int skip(int quad, int quad_bytes) const {
    return Most == 1 || quad <= 1 ? 0 : groups.size() * fresh((quad - 1) * quad_bytes);
  }

  ROWGRAD_DEVICE uint32_t column(int quad) const {
    return 4 * (Most == 1 || quad == 0 ? last_quad_ : first_quad_ + skip(quad, 1));
  }

  // Takes what each lane knows of its own row, and returns that for the row of this quad.
  template <class T>
  ROWGRAD_DEVICE T of_quad(const T& own, int quad) const {
    if constexpr (rows == 1) return own;
    return map_words(own, [quad](uint32_t word) {
      if (quad < 2) return quad == 0 ? quad_broadcast<0>(word) : quad_broadcast<1>(word);
      return quad == 2 ? quad_broadcast<2>(word) : quad_broadcast<3>(word);
    });
  }

  // Works out each quad's offset, given where this lane's own row starts in the view.
  ROWGRAD_DEVICE void place(const BufferView& view, uint32_t start, Offsets& offsets) const {
    const uint32_t first = first_quad_ << view.shift();
    const uint32_t last = is_inside_ ? last_quad_ << view.shift() : BufferView::nowhere;
    unrolled<count>(
        [&](int q) { offsets[q] = of_quad(start, q) + (Most == 1 || q == 0 ? last : first); });
  }

  // Calls visit(quad) in the lanes whose row is present.
  template <class Visit>
  ROWGRAD_DEVICE void where_placed(const Offsets& offsets, const Visit& visit) const {
    if constexpr (rows == 1) {
      branch(offsets[1] < BufferView::nowhere, [&] { for_each(visit); });
    } else {
      unrolled<count>([&](int q) { branch(offsets[q] < BufferView::nowhere, [&] { visit(q); }); });
    }
  }

  // Takes the sum of each quad, and returns that of this lane's own row. The values are squares, so
  // a missing one may count as +0.
  ROWGRAD_DEVICE float add_across(const float (&sums)[count]) const {
    const auto inside = [&](float sum) { return is_inside_ ? sum : 0; };
    if constexpr (rows == 4) {
      return groups.add_across(
          {inside(sums[0]), inside(sums[1]), inside(sums[2]), inside(sums[3])});
    } else {
      // Four tiles share one set of shuffles, which leaves each tile's sum in one of four lanes.
      const float last = inside(sums[0]);
      float fours[4] = {};
      unrolled<divide_up(Most, 4)>([&](int four) {
        if (4 * four >= Least && fresh(4 * four) > whole_) return;
        float of_tiles[4];
        unrolled<4>([&](int k) {
          const int tile = 4 * four + k;
          const bool is_whole = tile + 1 < Most && (tile + 1 < Least || fresh(tile) < whole_);
          of_tiles[k] =
              is_whole ? sums[tile + 1] : (tile < Most && fresh(tile) == whole_ ? last : 0);
        });
        fours[four] = groups.add_across(of_tiles);
        fours[four] += shuffle_xor(fours[four], 1);
        fours[four] += shuffle_xor(fours[four], 2);
      });
      return Most <= 8 ? fours[0] + fours[1] : (fours[0] + fours[1]) + (fours[2] + fours[3]);
    }
  }

 private:
  int whole_;  // the tiles before the last
  int first_quad_;
  int last_quad_;
  bool is_inside_;  // whether the last quad lies within the row
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
