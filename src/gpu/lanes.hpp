// How rows are laid over the lanes of a wave, and sums across them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/batch.hpp"
#include "core/rule.hpp"
#include "core/summation.hpp"
#include "gpu/platform.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

#include "core/optimizers-inl.h"
#include "core/rounding-inl.h"
#include "core/terms-inl.h"

ROWGRAD_DEVICE int lane() { return thread_index() & (wave_size() - 1); }
ROWGRAD_DEVICE int wave_in_block() { return uniform(thread_index() / wave_size()); }

// Passes each 32-bit word of a value through `change`. The compiler drops those that go unused.
template <class T, class Change>
ROWGRAD_DEVICE T map_words(const T& value, const Change& change) {
  struct Words {
    uint32_t of[sizeof(T) / 4];
  };
  auto words = bit_cast<Words>(value);
  ROWGRAD_UNROLL
  for (uint32_t& word : words.of) word = change(word);
  return bit_cast<T>(words);
}

// Waits here for a loaded value. AMD's loads return in order, so a wait that is left for later,
// where paths have joined, holds up the other paths for loads that they do not need yet.
template <class T>
ROWGRAD_DEVICE T awaited(const T& value) {
  return map_words(value, [](uint32_t word) { return opaque(word); });
}

// An array in the workspace or in shared memory.
template <class T>
struct Array {
  T* data;
  int64_t size;

  ROWGRAD_DEVICE T* at(int64_t index) const {
    expect(index >= 0 && index < size, "an index lies inside its array");
    return data + index;
  }
  ROWGRAD_DEVICE T get(int64_t index) const { return read(at(index)); }
  ROWGRAD_DEVICE decltype(auto) constant(int64_t index) const { return read_constant(at(index)); }
  ROWGRAD_DEVICE void set(int64_t index, const T& value) const { write(at(index), value); }
};

// Adjacent pairs, then pairs of pairs.
template <int N>
ROWGRAD_DEVICE float add_pairs(const float* values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    return add_pairs<N / 2>(values) + add_pairs<N / 2>(values + N / 2);
  }
}

// A seat holds N adjacent elements of a row, and each lane has `Slots` seats. A row takes the
// least power of two of seats that holds it, so narrow rows share a wave. One that needs more
// seats than there are goes through them a tile at a time.
template <int N, int Slots>
class Seating {
 public:
  ROWGRAD_DEVICE explicit Seating(int32_t width) : width_(width) {
    while ((N << shift_) < width && (1 << shift_) < seats()) ++shift_;
  }

  static ROWGRAD_DEVICE int seats() { return Slots * wave_size(); }
  ROWGRAD_DEVICE int seat(int slot) const { return slot * wave_size() + lane_; }
  // From here on, columns and addresses are worked out again. The compilers would otherwise keep
  // them all for the whole kernel, in some fifty registers, and spill.
  ROWGRAD_DEVICE void forget() const {
    lane_ = static_cast<int>(opaque(thread_index())) & (wave_size() - 1);
  }

  ROWGRAD_DEVICE int rows() const { return seats() >> shift_; }
  ROWGRAD_DEVICE int tiles() const { return divide_up(width_, N * seats()); }
  ROWGRAD_DEVICE int row_seats() const { return 1 << shift_; }

  ROWGRAD_DEVICE int row(int slot) const { return seat(slot) >> shift_; }
  ROWGRAD_DEVICE int seat_in_row(int slot) const { return seat(slot) & (row_seats() - 1); }
  ROWGRAD_DEVICE int column(int slot, int tile) const {
    return (tile * seats() + seat_in_row(slot)) * N;
  }
  // The elements of a seat that lie inside the row.
  ROWGRAD_DEVICE int count(int slot, int tile) const {
    return greater(0, lesser(N, width_ - column(slot, tile)));
  }

  // Gives every seat the sum over its row's seats.
  ROWGRAD_DEVICE void fold(float (&values)[Slots]) const {
    ROWGRAD_UNROLL
    for (int distance = 1; distance < wave_size(); distance *= 2) {
      if (distance >= row_seats()) continue;
      ROWGRAD_UNROLL
      for (int slot = 0; slot < Slots; ++slot) values[slot] += shuffle_xor(values[slot], distance);
    }
    ROWGRAD_UNROLL
    for (int distance = 1; distance < Slots; distance *= 2) {
      if (distance * wave_size() >= row_seats()) continue;
      ROWGRAD_UNROLL
      for (int slot = 0; slot < Slots; ++slot) {
        if ((slot & distance) != 0) continue;
        values[slot] = values[slot + distance] = values[slot] + values[slot + distance];
      }
    }
  }

 private:
  int32_t width_;
  int shift_ = 0;
  mutable int lane_ = lane();
};

// Adds the sums of a wide row's tiles in pairs. It is a binary counter whose digit k lies in
// lane k, so it costs one register.
class TileSum {
 public:
  // After the last tile, returns the total.
  ROWGRAD_DEVICE float add(float sum, int tile, bool is_last) {
    int digit = 0;
    for (; (is_last ? tile >> digit : (tile >> digit) & 1) != 0; ++digit) {
      if (((tile >> digit) & 1) != 0) sum = shuffle(digit_, digit) + sum;
    }
    if (lane() == digit) digit_ = sum;
    return sum;
  }

 private:
  float digit_ = 0;
};

// Adds term(0) to term(count - 1) in order, with several loads in flight.
template <class Term>
ROWGRAD_DEVICE float add_in_order(int count, const Term& term) {
  constexpr int depth = 8;
  float sum = identity();
  for (int first = 0; first < count; first += depth) {
    float terms[depth];
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) terms[k] = term(lesser(first + k, count - 1));
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) sum += first + k < count ? terms[k] : identity();
  }
  return sum;
}

inline int64_t grid_for(int64_t work, int64_t per_block, int64_t most = gpu::max_blocks) {
  return greater<int64_t>(1, lesser(divide_up(work, per_block), most));
}

// Calls visit(Tag<T>) for each dtype that a table has.
template <class Visit>
void for_each_dtype(const Layout& layout, const Visit& visit) {
  if (layout.common_dtype) return ElementTypes::at(*layout.common_dtype, visit);
  bool present[ElementTypes::size] = {};
  for (const TableLayout& table : layout.tables) present[static_cast<int>(table.dtype)] = true;
  for (int dtype = 0; dtype < ElementTypes::size; ++dtype) {
    if (present[dtype]) ElementTypes::at(dtype, visit);
  }
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
