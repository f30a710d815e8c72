// A stable sort of lookups by row, which one worker does alone and in its own cache.
//
//   row, here of 19 bits     | digit 1: 9 bits | digit 0: 10 bits |
//
//   result --count both digits, scatter by digit 0--> spare --scatter by digit 1--> result
//
// It sorts by the lowest digit first, and only by the bits that the rows use, so most tables take
// one or two passes.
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

// A digit is `bits` bits of a row's distance from `first_row`, above the lowest `low_bits`.
struct Digit {
  Lookup base;
  int shift;
  int bits;

  Digit(int64_t first_row, int low_bits, int own_bits)
      : base(static_cast<Lookup>(first_row) << payload_bits),
        shift(payload_bits + low_bits),
        bits(own_bits) {}

  int buckets() const { return 1 << bits; }
  Lookup with_higher_digits(Lookup lookup) const { return (lookup - base) >> shift; }
  Lookup of(Lookup lookup) const { return with_higher_digits(lookup) & (buckets() - 1); }
};

// The next two loops load all the lookups of a turn before they store anything. Under skew,
// neighbours often share a counter, and one at a time the scatter took three times as long. The
// pragmas change nothing at -O3, but at -O2 they save a tenth of backward's instructions.
inline constexpr int lookups_per_turn = 4;

// Adds to the histogram of this digit and, if `Digits` is 2, to that of the next, which follows it.
// Meanwhile it prefetches as many lookups of `target`, where the scatter would miss at random.
template <int Digits>
void count_digits(Span<const Lookup> lookups, const Digit digit, uint32_t* counts,
                  const Lookup* target) {
  const Lookup mask = digit.buckets() - 1;
  uint32_t* const next_counts = counts + digit.buckets();
  const auto add = [&](Lookup sort_key) {
    ++counts[sort_key & mask];
    if (Digits == 2) ++next_counts[(sort_key >> digit.bits) & mask];
  };
  int64_t at = 0;
  for (; at + lookups_per_turn <= lookups.size; at += lookups_per_turn) {
    __builtin_prefetch(target + at);
    Lookup sort_keys[lookups_per_turn];
#pragma GCC unroll 4
    for (int index = 0; index < lookups_per_turn; ++index) {
      sort_keys[index] = digit.with_higher_digits(lookups.data[at + index]);
    }
#pragma GCC unroll 4
    for (const Lookup sort_key : sort_keys) add(sort_key);
  }
  for (; at < lookups.size; ++at) add(digit.with_higher_digits(lookups.data[at]));
}

// Moves each lookup to its bucket. `next` holds the place in `to` of each bucket's next lookup.
inline void scatter(Span<const Lookup> lookups, const Digit digit, uint32_t* next, Lookup* to) {
  int64_t at = 0;
  for (; at + lookups_per_turn <= lookups.size; at += lookups_per_turn) {
    Lookup loaded[lookups_per_turn];
    uint32_t places[lookups_per_turn];
#pragma GCC unroll 4
    for (int index = 0; index < lookups_per_turn; ++index) loaded[index] = lookups.data[at + index];
#pragma GCC unroll 4
    for (int index = 0; index < lookups_per_turn; ++index) {
      places[index] = next[digit.of(loaded[index])]++;
    }
#pragma GCC unroll 4
    for (int index = 0; index < lookups_per_turn; ++index) {
      to[places[index]] = loaded[index];
      __builtin_prefetch(to + places[index] + 8);  // the hardware cannot follow so many streams
    }
  }
  for (; at < lookups.size; ++at) to[next[digit.of(lookups.data[at])]++] = lookups.data[at];
}

inline void counts_to_starts(uint32_t* counts, int buckets) {
  uint32_t total = 0;
  for (int bucket = 0; bucket < buckets; ++bucket) total += std::exchange(counts[bucket], total);
}

// Sorts about `count` lookups, whose rows are among the `rows` from `first_row` on.
class RadixSort {
 public:
  RadixSort(int64_t first_row, int64_t rows, int32_t count)
      : first_row_(first_row),
        passes_(divide_up(greater(bits_for(rows), 1), widest_digit(count))),
        bits_(divide_up(bits_for(rows), passes_)) {}

  // The passes go to and fro between two buffers, and end in `result`. This is the buffer that the
  // first pass does not write, so the input may lie there.
  Lookup* input_buffer(Lookup* result, Lookup* spare) const {
    return passes_ % 2 == 0 ? result : spare;
  }

  // for_each_span(visit) gives the input, as spans in their order. It is called twice.
  template <class ForEachSpan>
  void sort(const ForEachSpan& for_each_span, int32_t count, Lookup* result, Lookup* spare) const {
    Lookup* from = input_buffer(result, spare);
    Lookup* to = from == result ? spare : result;
    uint32_t counts[2 * max_buckets];
    for (int pass = 0; pass < passes_; ++pass, std::swap(from, to)) {
      const auto read = [&](const auto& visit) {
        return pass == 0 ? for_each_span(visit) : visit(Span<const Lookup>{from, count});
      };
      const Digit digit(first_row_, pass * bits_, bits_);
      if (pass % 2 == 0) {  // one read counts the digits of two passes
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

}  // namespace rowgrad::detail::cpu
