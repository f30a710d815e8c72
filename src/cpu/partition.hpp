// Sorts a list of lookups that is too long for one worker. The rows' high bits put each lookup in a
// bucket, here a, b, c or d:
//
//                        worker 0       worker 1
//   input chunks      | c a d a b c | b a d d c a |
//   after `spread`    | a a b c c d | a a b c d d |   each orders its own chunk by bucket
//   after `collect`   | a a a a b b | c c c d d d |   each sorts whole buckets, in its own cache
//   output chunks        worker 0       worker 1
//
// Both kinds of chunk are cut by position, so no skew in the ids can unbalance them, and the
// lookups cross between cores only once. A bucket that is too long for a cache is only copied to
// its place. It then becomes a partition of its own, by the next bits, in the next round.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "cpu/radix_sort.hpp"
#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

// The lengths, in lookups, by which a sort of `ids` is divided among `workers`.
struct SortSizes {
  static constexpr int64_t min_per_worker = 2048;  // repays the extra pass and barrier
  static constexpr int64_t in_cache = 1 << 16;     // with its spare buffer, 1 MB

  int64_t ids;
  int workers;
  // A table with more ids than this is partitioned.
  int64_t per_worker = greater(min_per_worker, divide_up<int64_t>(ids, workers));
  int64_t bucket = lesser(2 * per_worker, in_cache);  // the most that `collect` sorts at once
  int64_t input_chunk = lesser(per_worker, in_cache / 2);
  int64_t output_chunk = lesser(per_worker / 2, in_cache / 4);
  // Each output chunk of a partition visits all its input chunks, so their number is limited.
  int64_t inputs_per_partition = greater(workers, 128);

  // These bound a whole round, in which each partition is longer than `per_worker` or `in_cache`.
  int64_t max_partitions =
      ids <= per_worker ? 0
                        : greater(lesser<int64_t>(workers, ids / min_per_worker), ids / in_cache);
  int64_t max_inputs = max_partitions == 0 ? 0 : 3 * max_partitions + 2;
};

struct Partition;

struct alignas(64) InputChunk {
  const Partition* partition;
  int32_t begin;  // in the partition
  int32_t count;
  bool is_sorted;
  uint32_t starts[max_buckets + 1];  // of its buckets, counted from `begin`, and then their end
};

// The partitions of the next round. Any worker may add one.
struct NextRound {
  Partition* partitions;
  std::atomic<int32_t> count{0};
};

struct Partition {
  // There are `size` lookups, whose rows are among the 2^row_bits from `first_row` on.
  Lookup* lookups;
  Lookup* spare;
  int32_t size;
  int64_t first_row;
  int row_bits;
  TablePlan* table = nullptr;  // in the first round, when the lookups have yet to be gathered

  int digit_bits = 0;
  Span<InputChunk> inputs{};
  int32_t first_output = 0;  // among the output chunks of the round
  int32_t outputs = 0;

  // Takes as many of `unused` as it needs.
  void cut_inputs(const SortSizes& sizes, InputChunk* unused) {
    inputs = {unused,
              lesser(divide_up<int64_t>(size, sizes.input_chunk), sizes.inputs_per_partition)};
    digit_bits = lesser(row_bits, widest_digit(size / inputs.size));
    for (int32_t index = 0; index < inputs.size; ++index) {
      unused[index].partition = this;
      unused[index].begin = boundary(index, inputs.size);
      unused[index].count = boundary(index + 1, inputs.size) - unused[index].begin;
    }
  }

  // Orders the chunk's lookups, which lie at `from`, by bucket into its part of `spare`.
  void spread(InputChunk& input, const Lookup* from) const {
    const Digit digit(first_row, low_bits(), digit_bits);
    Lookup* const to = spare + input.begin;
    input.is_sorted = std::is_sorted(from, from + input.count);
    if (input.is_sorted) {
      for (int32_t bucket = 0, start = 0; bucket <= digit.buckets(); ++bucket) {
        const auto past = [&](int32_t at) { return row_of(from[at]) >= first_row_of(bucket); };
        if (start < input.count && !past(start)) start = first_where(start, input.count, past);
        input.starts[bucket] = start;
      }
      std::copy_n(from, input.count, to);
      // If all chunks turn out to be in order, nothing will be collected, and this is the result.
      if (from != lookups + input.begin) std::copy_n(from, input.count, lookups + input.begin);
      return;
    }
    // The scatter moves each bucket's start to its end, which is the start of the next.
    uint32_t* const next = input.starts + 1;
    std::fill_n(input.starts, digit.buckets() + 1, 0);
    count_digits<1>({from, input.count}, digit, next, to);
    counts_to_starts(next, digit.buckets());
    scatter({from, input.count}, digit, next, to);
  }

  // Follows `spread`, by when the input chunks may have lost some lookups. If all are in order and
  // in place already, there are no output chunks.
  void cut_outputs(const SortSizes& sizes) {
    bool in_order = true;
    size = 0;
    for (const InputChunk& input : inputs) {
      if (input.count == 0) continue;
      in_order = in_order && input.is_sorted && input.begin == size &&
                 (size == 0 || lookups[size - 1] <= lookups[size]);
      size += input.count;
    }
    outputs = in_order ? 0 : static_cast<int32_t>(divide_up<int64_t>(size, sizes.output_chunk));
  }

  // An output chunk sorts the short buckets that begin in it, and copies its own part of the long
  // ones. `buffer` has room for SortSizes::bucket lookups.
  void collect(int64_t output, const SortSizes& sizes, Lookup* buffer, NextRound& next) const {
    const int32_t begin = boundary(output, outputs), end = boundary(output + 1, outputs);
    const int buckets = 1 << digit_bits;
    for (int32_t at = begin, bucket = 0; at < end;) {
      bucket = first_where(bucket, buckets, [&](int other) { return start_of(other + 1) > at; });
      const int32_t start = start_of(bucket);
      at = start_of(bucket + 1);
      if (at - start > sizes.bucket) {
        copy_bucket(bucket, start, begin, end);
        if (start >= begin && low_bits() > 0) {
          next.partitions[next.count++] = {lookups + start, spare + start, at - start,
                                           first_row_of(bucket), low_bits()};
        }
      } else if (start >= begin) {
        // One sort takes as many neighbouring buckets as fit in the buffer.
        const int stop = first_where(bucket + 1, buckets, [&](int other) {
          return start_of(other) >= end || start_of(other + 1) - start > sizes.bucket;
        });
        at = start_of(stop);
        const auto for_each_span = [&](const auto& visit) {
          for (const InputChunk& input : inputs) {
            if (&input + 1 != inputs.end()) prefetch_start(lookups_in((&input)[1], bucket, stop));
            visit(lookups_in(input, bucket, stop));
          }
        };
        RadixSort(first_row_of(bucket), int64_t{stop - bucket} << low_bits(), at - start)
            .sort(for_each_span, at - start, lookups + start, buffer);
      }
    }
  }

 private:
  int low_bits() const { return row_bits - digit_bits; }
  int64_t first_row_of(int bucket) const { return first_row + (int64_t{bucket} << low_bits()); }
  int32_t boundary(int64_t chunk, int64_t chunks) const {
    return static_cast<int32_t>(size * chunk / chunks);
  }

  // Where a bucket begins in the result.
  int32_t start_of(int bucket) const {
    uint32_t start = 0;
    for (const InputChunk& input : inputs) start += input.starts[bucket];
    return static_cast<int32_t>(start);
  }

  // What an input chunk has of the buckets [first, end).
  Span<const Lookup> lookups_in(const InputChunk& input, int first, int end) const {
    return {spare + input.begin + input.starts[first],
            int64_t{input.starts[end] - input.starts[first]}};
  }

  // A span was written long ago or by another core, and may end before the hardware notices it.
  static void prefetch_start(Span<const Lookup> span) {
    constexpr int64_t line = 64 / sizeof(Lookup), most = 32 * line;
    for (int64_t at = 0; at < lesser(span.size, most); at += line)
      __builtin_prefetch(span.data + at);
  }

  // Of a bucket that begins at `start` in the result, copies the lookups that fall in [begin, end).
  void copy_bucket(int bucket, int32_t start, int32_t begin, int32_t end) const {
    for (const InputChunk& input : inputs) {
      const Span<const Lookup> span = lookups_in(input, bucket, bucket + 1);
      const auto stop = static_cast<int32_t>(start + span.size);
      const int32_t first = greater(start, begin), last = lesser(stop, end);
      if (first < last) std::copy_n(span.data + (first - start), last - first, lookups + first);
      start = stop;
    }
  }
};

}  // namespace rowgrad::detail::cpu
