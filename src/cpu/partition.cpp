#include "cpu/partition.hpp"

#include <algorithm>

namespace rowgrad::detail::cpu {
namespace {

// A span was written long ago or by another core, and may end before the hardware notices it.
void prefetch_start(Span<const Lookup> span) {
  constexpr int64_t line = 64 / sizeof(Lookup), most = 32 * line;
  for (int64_t at = 0; at < lesser(span.size, most); at += line) __builtin_prefetch(span.data + at);
}

}  // namespace

void Partition::cut(const SortSizes& sizes, InputChunk* inputs, uint32_t* starts) {
  inputs_ = inputs;
  input_count_ =
      static_cast<int32_t>(lesser(divide_up<int64_t>(size_, sizes.input_chunk), sizes.most_inputs));
  digit_bits_ = lesser(row_bits_, widest_digit(size_ / input_count_));
  for (int32_t index = 0, begin = 0; index < input_count_; ++index) {
    const auto end = static_cast<int32_t>(int64_t{size_} * (index + 1) / input_count_);
    inputs[index] = {begin, end - begin, false, starts + index * InputChunk::pitch};
    begin = end;
  }
}

void Partition::spread(InputChunk& input_chunk, const Lookup* from) const {
  const Digit digit(first_row_, low_bits(), digit_bits_);
  Lookup* const to = spare_ + input_chunk.begin;
  input_chunk.is_sorted = std::is_sorted(from, from + input_chunk.count);
  if (input_chunk.is_sorted) {
    int32_t start = 0;
    for (int bucket = 0; bucket <= digit.buckets(); ++bucket) {
      const auto past = [&](int32_t at) { return row_of(from[at]) >= first_row_of(bucket); };
      if (start < input_chunk.count && !past(start))
        start = first_where(start, input_chunk.count, past);
      input_chunk.starts[bucket] = start;
    }
    std::copy_n(from, input_chunk.count, to);
    // If every input_chunk is in order, there is no second step to bring them back.
    if (from != lookups_ + input_chunk.begin)
      std::copy_n(from, input_chunk.count, lookups_ + input_chunk.begin);
    return;
  }
  // The scatter moves each bucket's start to its end, which is the start of the next.
  uint32_t* const next = input_chunk.starts + 1;
  std::fill_n(input_chunk.starts, digit.buckets() + 1, 0);
  count_digits<1>({from, input_chunk.count}, digit, next, to);
  counts_to_starts(next, digit.buckets());
  scatter({from, input_chunk.count}, digit, next, to);
}

int32_t Partition::cut_output(const SortSizes& sizes) {
  bool in_order = true;
  size_ = 0;
  for (const InputChunk& input_chunk : inputs()) {
    if (input_chunk.count == 0) continue;
    in_order = in_order && input_chunk.is_sorted && input_chunk.begin == size_ &&
               (size_ == 0 || lookups_[size_ - 1] <= lookups_[size_]);
    size_ += input_chunk.count;
  }
  output_count_ =
      in_order ? 0 : static_cast<int32_t>(divide_up<int64_t>(size_, sizes.output_chunk));
  return output_count_;
}

// A output_chunk sorts the short buckets that begin in it, and copies its own part of the long
// ones.
void Partition::collect(int32_t output_chunk, const SortSizes& sizes, Lookup* buffer,
                        List& next_round) const {
  const auto begin = static_cast<int32_t>(int64_t{size_} * output_chunk / output_count_);
  const auto end = static_cast<int32_t>(int64_t{size_} * (output_chunk + 1) / output_count_);
  const int buckets = 1 << digit_bits_;
  for (int32_t at = begin, bucket = 0; at < end;) {
    bucket = first_where(bucket, buckets, [&](int other) { return start_of(other + 1) > at; });
    const int32_t start = start_of(bucket);
    at = start_of(bucket + 1);
    if (at - start > sizes.bucket) {
      copy_bucket(bucket, start, begin, end);
      if (start >= begin && low_bits() > 0) {
        next_round.numbers[next_round.count++] = {lookups_ + start, spare_ + start, at - start,
                                                  first_row_of(bucket), low_bits()};
      }
    } else if (start >= begin) {
      const int stop = first_where(bucket + 1, buckets, [&](int other) {
        return start_of(other) >= end || start_of(other + 1) - start > sizes.bucket;
      });
      at = start_of(stop);
      const auto for_each_span = [&](const auto& visit) {
        for (int32_t index = 0; index < input_count_; ++index) {
          if (index + 1 < input_count_)
            prefetch_start(lookups_in(inputs_[index + 1], bucket, stop));
          visit(lookups_in(inputs_[index], bucket, stop));
        }
      };
      RadixSort(first_row_of(bucket), int64_t{stop - bucket} << low_bits(), at - start)
          .run(for_each_span, at - start, lookups_ + start, buffer);
    }
  }
}

int32_t Partition::start_of(int bucket) const {
  uint32_t start = 0;
  for (const InputChunk& input_chunk : inputs()) start += input_chunk.starts[bucket];
  return static_cast<int32_t>(start);
}

Span<const Lookup> Partition::lookups_in(const InputChunk& input_chunk, int first_bucket,
                                         int end_bucket) const {
  return {spare_ + input_chunk.begin + input_chunk.starts[first_bucket],
          int64_t{input_chunk.starts[end_bucket] - input_chunk.starts[first_bucket]}};
}

// Of a bucket that begins at `start` in the result, the lookups that fall in [begin, end).
void Partition::copy_bucket(int bucket, int32_t start, int32_t begin, int32_t end) const {
  for (const InputChunk& input_chunk : inputs()) {
    const Span<const Lookup> span = lookups_in(input_chunk, bucket, bucket + 1);
    const auto stop = static_cast<int32_t>(start + span.size);
    const int32_t first = greater(start, begin), last = lesser(stop, end);
    if (first < last) std::copy_n(span.data + (first - start), last - first, lookups_ + first);
    start = stop;
  }
}

}  // namespace rowgrad::detail::cpu
