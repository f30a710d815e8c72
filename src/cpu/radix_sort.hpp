// A stable sort of entries by row, least significant digit first, over just the bits in use.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

struct Digits {
  int passes;
  int bits;

  // Digits are narrower for few entries, whose cost would otherwise be in the histogram.
  Digits(int64_t rows, int64_t entries) {
    const int widest = std::clamp(bits_for(entries), 4, max_digit_bits);
    passes = divide_up(greater(bits_for(rows), 1), widest);
    bits = divide_up(bits_for(rows), passes);
  }

  int buckets() const { return 1 << bits; }
  int shift(int pass) const { return payload_bits + pass * bits; }
};

inline void count_digits(const Entry* begin, const Entry* end, const Digits& digits, int pass,
                         uint32_t* counts) {
  const int shift = digits.shift(pass);
  const Entry mask = digits.buckets() - 1;
  std::fill_n(counts, digits.buckets(), 0);
#pragma GCC unroll 4
  for (const Entry* entry = begin; entry != end; ++entry) ++counts[(*entry >> shift) & mask];
}

// `next` holds the place in `to` of each bucket's next entry.
inline void scatter(const Entry* begin, const Entry* end, const Digits& digits, int pass,
                    uint32_t* next, Entry* to) {
  const int shift = digits.shift(pass);
  const Entry mask = digits.buckets() - 1;
#pragma GCC unroll 4
  for (const Entry* entry = begin; entry != end; ++entry) {
    const Entry value = *entry;
    Entry* const place = to + next[(value >> shift) & mask]++;
    *place = value;
    __builtin_prefetch(place + 8);  // the hardware cannot follow so many streams
  }
}

inline void counts_to_starts(uint32_t* counts, int buckets) {
  uint32_t total = 0;
  for (int bucket = 0; bucket < buckets; ++bucket) total += std::exchange(counts[bucket], total);
}

// The result is in `from` after an even number of passes, and in `to` after an odd one.
inline void radix_sort(Entry* from, Entry* to, int32_t count, const Digits& digits) {
  // Any other ids end this test at once.
  if (std::is_sorted(from, from + count)) {
    if (digits.passes % 2 != 0) std::copy_n(from, count, to);
    return;
  }
  uint32_t next[max_buckets];
  for (int pass = 0; pass < digits.passes; ++pass, std::swap(from, to)) {
    count_digits(from, from + count, digits, pass, next);
    counts_to_starts(next, digits.buckets());
    scatter(from, from + count, digits, pass, next, to);
  }
}

inline constexpr int32_t max_insertion_sort = 24;

// Payloads rise through a table's slots, so whole entries compare in the stable order.
inline void insertion_sort(Entry* entries, int32_t count) {
  for (int32_t sorted = 1; sorted < count; ++sorted) {
    const Entry entry = entries[sorted];
    int32_t at = sorted;
    for (; at > 0 && entries[at - 1] > entry; --at) entries[at] = entries[at - 1];
    entries[at] = entry;
  }
}

}  // namespace rowgrad::detail::cpu
