// Puts a keyed or cached table's squared gradients in the order of their keys. The norm adds them
// in that order, so that it does not depend on which slot each key was given.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/host.hpp"
#include "cpu/radix_sort.hpp"

namespace rowgrad::detail::cpu {

// One pass sorts the rows into equal ranges of keys, which leaves few comparisons unless the keys
// are crowded. `order` is scratch, and it and `squares` have room for each row.
inline void order_by_key(Span<const KeyedSquare> rows, uint32_t* order, float* squares) {
  if (rows.size == 0) return;
  int64_t least = rows.data[0].key, most = least;
  for (const KeyedSquare& row : rows) {
    least = lesser(least, row.key);
    most = greater(most, row.key);
  }
  const auto above_least = [least](int64_t key) {
    return static_cast<uint64_t>(key) - static_cast<uint64_t>(least);
  };
  const int bits = widest_digit(rows.size);
  int shift = 0;
  while (above_least(most) >> shift >> bits != 0) ++shift;

  uint32_t next[max_buckets];
  std::fill_n(next, 1 << bits, 0);
  for (const KeyedSquare& row : rows) ++next[above_least(row.key) >> shift];
  counts_to_starts(next, 1 << bits);
  for (uint32_t index = 0; index < rows.size; ++index) {
    order[next[above_least(rows.data[index].key) >> shift]++] = index;
  }
  for (uint32_t range = 0, begin = 0; begin < rows.size; begin = next[range++]) {
    std::sort(order + begin, order + next[range],
              [&](uint32_t one, uint32_t other) { return rows.data[one] < rows.data[other]; });
  }
  for (int64_t rank = 0; rank < rows.size; ++rank) squares[rank] = rows.data[order[rank]].square;
}

}  // namespace rowgrad::detail::cpu
