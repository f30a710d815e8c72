// The forward pass, with pooling and without.
//
//   bags      | feature 0: 0 1 2 3 4 5 | feature 1: 0  1  2  3  4  5 |
//   chunks    |       worker 0           |  worker 1  |   worker 2   |
//
// A worker owns whole bags, so each output row has one writer and its order of addition does not
// depend on the workers. It hands many bags to one call of the vector kernels, whose prefetch can
// then run ahead from one bag into the next. Without pooling, each id counts as a bag of its own.
#include <algorithm>
#include <cstring>

#include "core/summation.hpp"
#include "cpu/cpu.hpp"
#include "cpu/lookup_reader.hpp"

namespace rowgrad::detail::cpu {
namespace {

constexpr int32_t max_bags = 256;         // in one call of the vector kernels
constexpr int32_t max_columns = 1024;     // wider rows go in several tiles
constexpr int32_t staging_floats = 4096;  // hold sums on their way to a 16-bit output

// Writes a range of one feature's output rows.
class Pooler {
 public:
  Pooler(const VectorKernels& kernels, LookupReader& reader, const Output& output)
      : kernels_(kernels), reader_(reader), output_(output) {}

  void pool(int64_t begin, int64_t end) {
    const int32_t most = output_.dtype == DType::fp32
                             ? max_bags
                             : lesser(max_bags, staging_floats / lesser(width_, max_columns));
    while (begin < end) {
      // Take as many whole bags as the reader can load at once.
      const int64_t limit = start(begin) + run_of_runs_length;
      const int64_t last = first_where(begin, lesser(end, begin + most),
                                       [&](int64_t bag) { return start(bag + 1) > limit; });
      last > begin ? pool_short_bags(begin, last) : pool_long_bag(begin);
      begin = greater(last, begin + 1);
    }
  }

 private:
  void pool_short_bags(int64_t begin, int64_t end) {
    const auto count = static_cast<int32_t>(end - begin);
    const int64_t first = start(begin);
    reader_.load(first, start(end));
    const bool in_place = output_.dtype == DType::fp32;
    for (int32_t column = 0; column < width_; column += max_columns) {
      const int32_t columns = lesser(max_columns, width_ - column);
      const RowList rows = rows_from(first, column);
      float* const to = in_place ? reinterpret_cast<float*>(output_at(begin, column)) : staging_;
      const int64_t pitch = in_place ? output_rows_.stride : columns;
      Sum sums[max_bags];
      bool sums_are_final = in_place && !rows.has_absent && reader_.pooling != Pooling::mean;
      for (int32_t index = 0, next = 0; index < count; ++index) {
        const auto size = static_cast<int32_t>(start(begin + index + 1) - first) - next;
        sums[index] = {next, size, to + index * pitch};
        sums_are_final &= size > 0;
        next += size;
      }
      if (reader_.pooling == Pooling::max) {
        for (int32_t index = 0; index < count; ++index) {
          kernels_.max_rows(rows, sums[index], static_cast<int32_t>(first), columns,
                            cleared_winners(begin + index, column, columns));
        }
      } else {
        kernels_.sum_rows(rows, sums, count, columns);
      }
      for (int32_t index = 0; !sums_are_final && index < count; ++index) {
        finish(begin + index, reader_.present(sums[index]), sums[index].result, column, columns);
      }
    }
    // Without pooling, every output row is as wide as the widest table's.
    const int64_t blank = reader_.layout.unpooled ? reader_.layout.max_width - width_ : 0;
    for (int64_t row = begin; blank > 0 && row < end; ++row) {
      std::memset(output_at(row, width_), 0, blank * size_of(output_.dtype));
    }
  }

  // A bag that is longer than a run of runs is loaded one of those at a time, for each tile anew.
  void pool_long_bag(int64_t bag) {
    constexpr int32_t tile = 256;
    const bool is_max = reader_.pooling == Pooling::max;
    const int64_t earlier_bad_ids = reader_.bad_ids;
    for (int32_t column = 0; column < width_; column += tile) {
      const int32_t columns = lesser(tile, width_ - column);
      int32_t* const winners = is_max ? cleared_winners(bag, column, columns) : nullptr;
      RunSum totals[tile];
      int64_t present = 0;
      reader_.bad_ids = earlier_bad_ids;  // each tile meets the same ones
      for (int64_t first = start(bag); first < start(bag + 1); first += run_of_runs_length) {
        reader_.load(first, lesser(first + run_of_runs_length, start(bag + 1)));
        const RowList rows = rows_from(first, column);
        const Sum all{0, rows.count, staging_};
        present += reader_.present(all);
        if (is_max) {
          kernels_.max_rows(rows, all, static_cast<int32_t>(first), columns, winners);
        } else {
          kernels_.sum_rows(rows, &all, 1, columns);
          for (int32_t at = 0; at < columns; ++at) totals[at].add(staging_[at]);
        }
      }
      for (int32_t at = 0; !is_max && at < columns; ++at) staging_[at] = totals[at].total();
      finish(bag, present, staging_, column, columns);
    }
  }

  // Turns a sum into output: +0 for an empty bag, divided for the mean, and rounded to the dtype.
  void finish(int64_t bag, int64_t present, const float* values, int32_t column, int32_t columns) {
    std::byte* const to = output_at(bag, column);
    if (present == 0) {
      std::memset(to, 0, columns * size_of(output_.dtype));
    } else if (reader_.pooling == Pooling::mean) {
      kernels_.store_row(values, mean_scale(present), columns, output_.dtype, to);
    } else if (to != reinterpret_cast<const std::byte*>(values)) {
      kernels_.store_row(values, 1, columns, output_.dtype, to);
    }
  }

  // The position of a bag's first id.
  int64_t start(int64_t bag) const {
    return reader_.pooling == Pooling::none ? bag : offset_at(batch_, bag);
  }

  RowList rows_from(int64_t position, int32_t column) const {
    const float* const weights = batch_.sample_weights;
    return reader_.rows(column, weights != nullptr ? weights + position : nullptr);
  }

  RowLayout rows_with_stride(int64_t stride) const {
    return rows_of(reader_.layout.view, batch_.feature_bags, reader_.feature, stride);
  }

  std::byte* output_at(int64_t bag, int64_t column) const {
    return static_cast<std::byte*>(output_.data) +
           (start_of(output_rows_, bag - first_bag_) + column) * size_of(output_.dtype);
  }

  int32_t* cleared_winners(int64_t bag, int32_t column, int32_t columns) const {
    const RowLayout rows = rows_with_stride(reader_.layout.output_width);
    int32_t* const winners = batch_.winners + start_of(rows, bag - first_bag_) + column;
    std::fill_n(winners, columns, -1);
    return winners;
  }

  const VectorKernels& kernels_;
  LookupReader& reader_;
  const Output& output_;
  const BatchView& batch_ = reader_.batch;
  const int32_t width_ = reader_.table.width;
  const RowLayout output_rows_ = rows_with_stride(output_.row_stride);
  const int64_t first_bag_ = reader_.layout.unpooled ? 0 : first_bag(batch_, reader_.feature);
  alignas(64) float staging_[staging_floats];
};

}  // namespace

void Cpu::forward(const Call& call, const void* weights, const BatchView& batch,
                  const Output& output) const {
  const auto pool = [&](LookupReader& reader, int64_t begin, int64_t end) {
    Pooler(kernels_, reader, output).pool(begin, end);
  };
  const int64_t bad_ids = read_batch(call, weights, batch, pool);
  count_skipped(call.layout.view.status->skipped_by_forward, bad_ids);
}

}  // namespace rowgrad::detail::cpu
