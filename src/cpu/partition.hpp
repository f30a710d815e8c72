// Sorts a list of lookups that is too long for one worker, in two steps with a
// barrier between them. Both are cut by position, so no skew in the ids can unbalance them.
//
// 1. Each *input_chunk* of the input is ordered by the rows' high bits, into buckets of its own.
// 2. Each *output_chunk* of the result collects its buckets from every input_chunk, and sorts them
// in its cache.
//
// A bucket that is too long for that is only collected, and becomes a partition in the next round.
#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/radix_sort.hpp"
#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

// The lengths, in lookups, by which a sort of `ids` is divided among `workers`.
struct SortSizes {
  static constexpr int64_t min_per_worker = 2048;  // repays the extra pass and barrier
  static constexpr int64_t in_cache = 1 << 16;     // with its spare buffer, 1 MB

  int64_t per_worker;  // a longer table is partitioned
  int64_t bucket;      // the most that a output_chunk sorts
  int64_t input_chunk;
  int64_t output_chunk;
  int64_t most_inputs;  // of one partition, since each of its chunks visits them all

  SortSizes(int64_t ids, int workers)
      : per_worker(greater(min_per_worker, divide_up<int64_t>(ids, workers))),
        bucket(lesser(2 * per_worker, in_cache)),
        input_chunk(lesser(per_worker, in_cache / 2)),
        output_chunk(lesser(per_worker / 2, in_cache / 4)),
        most_inputs(greater(workers, 128)) {}

  // In one round, for up to `ids`. A partition is longer than a per_worker, or than `in_cache`.
  static int64_t max_partitions(int64_t ids, int workers) {
    if (ids <= SortSizes(ids, workers).per_worker) return 0;
    return greater(lesser<int64_t>(workers, ids / min_per_worker), ids / in_cache);
  }

  static int64_t max_inputs(int64_t ids, int workers) {
    const int64_t partitions = max_partitions(ids, workers);
    return partitions == 0 ? 0 : 3 * partitions + 2;
  }
};

struct InputChunk {
  static constexpr int64_t pitch = max_buckets + 16;  // of `starts`, which have one for the end

  int32_t begin;  // in its partition
  int32_t count;
  bool is_sorted;
  uint32_t* starts;  // of its buckets, from `begin`
};

class Partition {
 public:
  // The partitions of the next round. Any worker may add one.
  struct List {
    Partition* numbers;
    std::atomic<int32_t> count{0};
  };

  // The rows of the `size` lookups are among the 2^row_bits from `first_row` on.
  Partition(Lookup* lookups, Lookup* spare, int32_t size, int64_t first_row, int row_bits)
      : lookups_(lookups), spare_(spare), size_(size), first_row_(first_row), row_bits_(row_bits) {}

  // Takes as many of `inputs`, and of their `starts`, as it needs.
  void cut(const SortSizes& sizes, InputChunk* inputs, uint32_t* starts);
  Span<InputChunk> inputs() const { return {inputs_, input_count_}; }
  Lookup* lookups() const { return lookups_; }
  int32_t size() const { return size_; }

  // Step 1. The input_chunk's lookups are at `from`. The caller may have dropped some from its
  // count.
  void spread(InputChunk& input_chunk, const Lookup* from) const;
  // Between the steps. Returns the number of chunks, which is 0 if all is in order already.
  int32_t cut_output(const SortSizes& sizes);
  // Step 2. `buffer` has room for SortSizes::bucket lookups.
  void collect(int32_t output_chunk, const SortSizes& sizes, Lookup* buffer,
               List& next_round) const;

  // For the caller, which numbers the chunks of a round.
  int32_t first_output = 0;

 private:
  int low_bits() const { return row_bits_ - digit_bits_; }
  int64_t first_row_of(int bucket) const { return first_row_ + (int64_t{bucket} << low_bits()); }
  int32_t start_of(int bucket) const;
  Span<const Lookup> lookups_in(const InputChunk& input_chunk, int first_bucket,
                                int end_bucket) const;
  void copy_bucket(int bucket, int32_t start, int32_t begin, int32_t end) const;

  Lookup* lookups_;
  Lookup* spare_;
  int32_t size_;
  int64_t first_row_;
  int row_bits_;
  int digit_bits_ = 0;
  InputChunk* inputs_ = nullptr;
  int32_t input_count_ = 0;
  int32_t output_count_ = 0;
};

}  // namespace rowgrad::detail::cpu
