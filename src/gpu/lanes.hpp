// What the lanes of a wave do together: pass values, search, and split into groups that hold a row.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/batch.hpp"
#include "core/rule.hpp"
#include "core/summation.hpp"
#include "gpu/platform.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

#include "core/lookup-inl.h"
#include "core/optimizers-inl.h"
#include "core/rounding-inl.h"

ROWGRAD_DEVICE int lane() { return thread_index() & (wave_size() - 1); }
ROWGRAD_DEVICE int wave_in_block() {
  return uniform(static_cast<int>(static_cast<uint32_t>(thread_index()) / wave_size()));
}

ROWGRAD_DEVICE uint32_t wave_in_grid(int threads) {
  return block_index() * (threads / wave_size()) + wave_in_block();
}

ROWGRAD_DEVICE uint32_t waves_in_grid(int threads) {
  return block_count() * (threads / wave_size());
}

// The number of blocks for so much work. A launch needs at least one.
inline int64_t grid_for(int64_t work, int64_t per_block, int64_t most = gpu::max_blocks) {
  return greater<int64_t>(1, lesser(divide_up(work, per_block), most));
}

// The number of blocks that hold so many waves.
inline int64_t grid_of_waves(const gpu::Device& device, int64_t waves) {
  return grid_for(waves, gpu::block_threads / device.wave_size);
}

// Calls visit(0) to visit(Count - 1) as straight code. An array stays in registers only if every
// index into it is a constant, so all loops over such arrays go through here.
template <int Count, class Visit>
ROWGRAD_DEVICE void unrolled(const Visit& visit) {
  ROWGRAD_UNROLL
  for (int index = 0; index < Count; ++index) visit(index);
}

// Passes each 32-bit word of a value through `change`. The compiler drops those that go unused.
template <class T, class Change>
ROWGRAD_DEVICE T map_words(const T& value, const Change& change) {
  struct Words {
    uint32_t of[sizeof(T) / 4];
  };
  auto words = bit_cast<Words>(value);
  unrolled<sizeof(T) / 4>([&](int word) { words.of[word] = change(words.of[word]); });
  return bit_cast<T>(words);
}

// Returns the value that lane `source` passed in. The whole wave must call this.
template <class T>
ROWGRAD_DEVICE T from_lane(const T& value, int source) {
  return map_words(value, [source](uint32_t word) { return shuffle(word, source); });
}

// An array in global memory, whose accesses the simulator checks. `constant` is for an index that
// all lanes agree on, in an array that this launch does not write.
template <class T>
struct Array {
  T* data;
  int64_t size;

  ROWGRAD_DEVICE T* at(int64_t index) const {
    expect(index >= 0 && index < size, "an index lies inside its array");
    return in_global(data) + index;
  }
  ROWGRAD_DEVICE T get(int64_t index) const { return read(at(index)); }
  ROWGRAD_DEVICE decltype(auto) constant(int64_t index) const { return read_constant(at(index)); }
  ROWGRAD_DEVICE void set(int64_t index, const T& value) const { write(at(index), value); }
};

// A half-open range of positions in the ids, sorted lookups, samples, rows or turns.
struct Range {
  uint32_t begin;
  uint32_t end;

  ROWGRAD_DEVICE uint32_t size() const { return end - begin; }
};

// Returns the first index at which `past` holds, or else the end. Each lane tries one index, so a
// million indices take four loads one after another, where a binary search takes twenty.
template <class Predicate>
ROWGRAD_DEVICE uint32_t search(Range range, const Predicate& past) {
  while (range.begin < range.end) {
    const uint32_t stride = range.size() / wave_size() + 1;
    const uint32_t own = range.begin + (lane() + 1) * stride - 1;
    const int passed = lowest_bit(ballot(own >= range.end || past(own)));
    range.begin += passed * stride;
    range.end = lesser(range.end, range.begin + stride - 1);
  }
  return range.end;
}

// Splits a wave into equal groups of lanes, each of which holds one row. A lane holds a quad, which
// is four adjacent elements. For rows of 64 elements on 32 lanes:
//
//   lane            0     1     ...  15      16    17    ...  31
//   index()         0     0          0       1     1          1
//   lane_in_group() 0     1          15      0     1          15
//   columns         0-3   4-7        60-63   0-3   4-7        60-63
//
// A group's size is the least power of two that holds the row and is at least `least_size`. A row
// that is too wide for the whole wave is taken a tile at a time.
class Groups {
 public:
  ROWGRAD_DEVICE Groups(int32_t width, int least_size)
      : shift_(highest_bit(lesser((width - 1) | (4 * least_size - 1), 4 * wave_size() - 1)) - 1) {}

  // Returns the same groups, for the whole wave. nvcc then keeps the size in a register, and does
  // not work it out in every loop, which saves 3% of the forward pass's instructions on sm_90.
  ROWGRAD_DEVICE Groups in_register() const {
    Groups same = *this;
    same.shift_ = uniform(shift_);
    return same;
  }

  ROWGRAD_DEVICE int size() const { return 1 << shift_; }
  ROWGRAD_DEVICE int count() const { return wave_size() >> shift_; }
  ROWGRAD_DEVICE int columns() const { return 4 * size(); }
  // The number of tiles, each `columns()` wide, that cover a row.
  ROWGRAD_DEVICE uint32_t tiles(int32_t width) const { return ((width - 1) >> (shift_ + 2)) + 1; }
  // The number of turns that so many rows take, at one row for each group.
  ROWGRAD_DEVICE uint32_t turns(uint32_t rows) const {
    return (rows + count() - 1) >> ((wave_size() == 32 ? 5 : 6) - shift_);
  }

  // The group that this lane is in, and its place there.
  ROWGRAD_DEVICE int index() const { return lane() >> shift_; }
  ROWGRAD_DEVICE int lane_in_group() const { return lane() & (size() - 1); }
  ROWGRAD_DEVICE int first_lane() const { return lane() - lane_in_group(); }

  // Counts the lanes of this lane's group that vote true.
  ROWGRAD_DEVICE int count_votes(bool vote) const {
    const LaneMask own = ~LaneMask{0} >> (8 * sizeof(LaneMask) - size()) << first_lane();
    return count_bits(ballot(vote) & own);
  }

  // Sums each of four values over the group, in pairs of neighbours and then pairs of pairs. Lane k
  // gets the sum of value k % 4. In each of the first two rounds a lane gives away half of what it
  // holds, so this takes 6 shuffles where four separate sums would take 20.
  ROWGRAD_DEVICE float add_across(const float (&values)[4]) const {
    const auto exchange = [](float even, float odd, int distance) {
      const bool is_odd = (lane() & distance) != 0;
      return (is_odd ? odd : even) + shuffle_xor(is_odd ? even : odd, distance);
    };
    const float low = exchange(values[0], values[1], 1);
    const float high = exchange(values[2], values[3], 1);
    float sum = exchange(low, high, 2);
    ROWGRAD_UNROLL
    for (int distance = 4; distance < wave_size(); distance *= 2) {
      const float other = shuffle_xor(sum, distance);
      if (distance < size()) sum += other;
    }
    return sum;
  }

 private:
  int shift_;
};

// Adds load(0) to load(count - 1) in order, with `Depth` loads in flight.
template <int Depth, class Sum, class Load>
ROWGRAD_DEVICE void add_in_order(Sum& sum, int count, const Load& load) {
  ROWGRAD_NO_UNROLL
  for (int first = 0; first < count; first += Depth) {
    Sum values[Depth];
    unrolled<Depth>([&](int k) { values[k] = load(lesser(first + k, count - 1)); });
    unrolled<Depth>([&](int k) {
      if (first + k < count) sum += values[k];
    });
  }
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
