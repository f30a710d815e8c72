// A stable sort of lookups by row, least significant digit first, over just the bits in use.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

inline constexpr int max_digit_bits = 11;
inline constexpr int max_buckets = 1 << max_digit_bits;

// Digits are narrower for few lookups, whose cost would otherwise be in the histogram.
inline int widest_digit(int64_t lookups) {
  return std::clamp(bits_for(lookups), 4, max_digit_bits);
}

// `bits` bits of a lookup's distance from `first_row`, above the lowest `low_bits`.
class Digit {
 public:
  Digit(int64_t first_row, int low_bits, int bits)
      : base_(static_cast<Lookup>(first_row) << payload_bits),
        shift_(payload_bits + low_bits),
        bits_(bits) {}

  int bits() const { return bits_; }
  int buckets() const { return 1 << bits_; }
  Lookup and_above(Lookup lookup) const { return (lookup - base_) >> shift_; }
  Lookup of(Lookup lookup) const { return and_above(lookup) & (buckets() - 1); }

 private:
  Lookup base_;
  int shift_;
  int bits_;
};

// The loops below take lookups in groups, with a group's loads ahead of its stores. Under skew
// neighbours often share a counter, and one at a time the scatter then takes three times as long.
inline constexpr int lookups_per_turn = 4;

// Adds to the histograms of this digit and, if `Count` is 2, of the next, which follows it.
// Meanwhile it fetches as many lookups of `target`, where a scatter would miss at random.
template <int Count>
void count_digits(Span<const Lookup> lookups, const Digit digit, uint32_t* counts,
                  const Lookup* target) {
  const Lookup mask = digit.buckets() - 1;
  uint32_t* const next_counts = counts + digit.buckets();
  const auto add = [&](Lookup sort_key) {
    ++counts[sort_key & mask];
    if (Count == 2) ++next_counts[(sort_key >> digit.bits()) & mask];
  };
  int64_t at = 0;
  for (; at + lookups_per_turn <= lookups.size; at += lookups_per_turn) {
    __builtin_prefetch(target + at);
    Lookup sort_keys[lookups_per_turn];
#pragma GCC unroll 4
    for (int index = 0; index < lookups_per_turn; ++index) {
      sort_keys[index] = digit.and_above(lookups.data[at + index]);
    }
#pragma GCC unroll 4
    for (const Lookup sort_key : sort_keys) add(sort_key);
  }
  for (; at < lookups.size; ++at) add(digit.and_above(lookups.data[at]));
}

// `next` holds the place in `to` of each bucket's next lookup.
inline void scatter(Span<const Lookup> lookups, const Digit digit, uint32_t* next, Lookup* to) {
  int64_t at = 0;
  for (; at + lookups_per_turn <= lookups.size; at += lookups_per_turn) {
    Lookup values[lookups_per_turn];
    uint32_t places[lookups_per_turn];
#pragma GCC unroll 4
    for (int index = 0; index < lookups_per_turn; ++index) values[index] = lookups.data[at + index];
#pragma GCC unroll 4
    for (int index = 0; index < lookups_per_turn; ++index) {
      places[index] = next[digit.of(values[index])]++;
    }
#pragma GCC unroll 4
    for (int index = 0; index < lookups_per_turn; ++index) {
      to[places[index]] = values[index];
      __builtin_prefetch(to + places[index] + 8);  // the hardware cannot follow so many streams
    }
  }
  for (; at < lookups.size; ++at) to[next[digit.of(lookups.data[at])]++] = lookups.data[at];
}

inline void counts_to_starts(uint32_t* counts, int buckets) {
  uint32_t total = 0;
#pragma GCC unroll 4
  for (int bucket = 0; bucket < buckets; ++bucket) total += std::exchange(counts[bucket], total);
}

// For `count` lookups whose rows are among the `rows` from `first_row` on.
class RadixSort {
 public:
  RadixSort(int64_t first_row, int64_t rows, int32_t count)
      : first_row_(first_row),
        passes_(divide_up(greater(bits_for(rows), 1), widest_digit(count))),
        bits_(divide_up(bits_for(rows), passes_)) {}

  // Which of its two buffers `run` leaves alone in the first pass, so that the input may lie there.
  Lookup* input_buffer(Lookup* result, Lookup* spare) const {
    return passes_ % 2 == 0 ? result : spare;
  }

  // for_each_span(visit) gives the input, as spans in their order. It is called twice.
  template <class ForEachRun>
  void run(const ForEachRun& for_each_span, int32_t count, Lookup* result, Lookup* spare) const {
    Lookup* from = input_buffer(result, spare);
    Lookup* to = from == result ? spare : result;
    uint32_t counts[2 * max_buckets];
    for (int pass = 0; pass < passes_; ++pass, std::swap(from, to)) {
      const auto read = [&](const auto& visit) {
        return pass == 0 ? for_each_span(visit) : visit(Span<const Lookup>{from, count});
      };
      const Digit digit(first_row_, pass * bits_, bits_);
      if (pass % 2 == 0) {
        const bool both = pass + 1 < passes_;
        std::fill_n(counts, (both ? 2 : 1) * digit.buckets(), 0);
        const Lookup* target = result;
        read([&](Span<const Lookup> lookups) {
          (both ? count_digits<2> : count_digits<1>)(lookups, digit, counts, target);
          target += lookups.size;
        });
      }
      uint32_t* const next = pass % 2 == 0 ? counts : counts + digit.buckets();
      counts_to_starts(next, digit.buckets());
      read([&](Span<const Lookup> lookups) { scatter(lookups, digit, next, to); });
    }
  }

 private:
  int64_t first_row_;
  int passes_;
  int bits_;
};

inline constexpr int32_t max_insertion_sort = 24;

// Payloads rise through a table's ids, so whole lookups compare in the stable order.
inline void insertion_sort(Lookup* lookups, int32_t count) {
  for (int32_t sorted = 1; sorted < count; ++sorted) {
    const Lookup lookup = lookups[sorted];
    int32_t at = sorted;
    for (; at > 0 && lookups[at - 1] > lookup; --at) lookups[at] = lookups[at - 1];
    lookups[at] = lookup;
  }
}

}  // namespace rowgrad::detail::cpu
