// The lookup, with pooling and without.
#include <algorithm>
#include <cstring>

#include "core/summation.hpp"
#include "cpu/cpu.hpp"
#include "cpu/lookup_reader.hpp"

namespace rowgrad::detail::cpu {
namespace {

constexpr int32_t max_bags = 256;      // in one call of the vector kernels
constexpr int32_t max_columns = 1024;  // wider rows go in several passes
constexpr int32_t staging_floats = 4096;

// Writes a range of one feature's output rows.
class Pooler {
 public:
  Pooler(const VectorKernels& kernels, const Call& call, const void* weights,
         const BatchView& batch, int32_t feature, const Output& output)
      : kernels_(kernels),
        batch_(batch),
        reader_(call, weights, batch, feature),
        output_(output),
        rows_(rows_of(call.layout.view, batch.feature_bags, feature, output.row_stride)),
        winner_rows_(
            rows_of(call.layout.view, batch.feature_bags, feature, call.layout.output_width)),
        first_row_(call.layout.unpooled ? 0 : first_bag(batch, feature)),
        blank_columns_(call.layout.unpooled ? call.layout.max_width - reader_.table.width : 0) {}

  // Takes bags, or positions without pooling. Returns the number of bad ids.
  int64_t run(int64_t begin, int64_t end) {
    const int32_t width = reader_.table.width;
    const int32_t most = output_.dtype == DType::fp32
                             ? max_bags
                             : lesser(max_bags, staging_floats / lesser(width, max_columns));
    int64_t bad = 0;
    while (begin < end) {
      const int64_t limit = start(begin) + run_of_runs_length;
      const int64_t last = first_where(begin, lesser(end, begin + most),
                                       [&](int64_t bag) { return start(bag + 1) > limit; });
      bad += last > begin ? pool_short(begin, last) : pool_long(begin);
      begin = greater(last, begin + 1);
    }
    return bad;
  }

 private:
  int64_t start(int64_t bag) const {
    return reader_.pooling == Pooling::none ? bag : offset_at(batch_, bag);
  }

  std::byte* output_at(int64_t bag, int64_t column) const {
    return static_cast<std::byte*>(output_.data) +
           (start_of(rows_, bag - first_row_) + column) * size_of(output_.dtype);
  }

  int32_t* cleared_winners(int64_t bag, int32_t column, int32_t columns) const {
    int32_t* const winners = batch_.winners + start_of(winner_rows_, bag - first_row_) + column;
    std::fill_n(winners, columns, -1);
    return winners;
  }

  const float* scales_from(int64_t position) const {
    return batch_.sample_weights != nullptr ? batch_.sample_weights + position : nullptr;
  }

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

  // Bags whose ids fit in one window together.
  int64_t pool_short(int64_t begin, int64_t end) {
    const auto count = static_cast<int32_t>(end - begin);
    const int64_t first = start(begin);
    const int64_t bad = reader_.load(first, start(end));
    const bool direct = output_.dtype == DType::fp32;
    for (int32_t column = 0; column < reader_.table.width; column += max_columns) {
      const int32_t columns = lesser(max_columns, reader_.table.width - column);
      const Source source = reader_.source(column, scales_from(first));
      float* const results = direct ? reinterpret_cast<float*>(output_at(begin, column)) : staging_;
      const int64_t pitch = direct ? rows_.stride : columns;
      Sum sums[max_bags];
      bool finished = direct && !source.has_absent && reader_.pooling != Pooling::mean;
      for (int32_t index = 0, next = 0; index < count; ++index) {
        const auto size = static_cast<int32_t>(start(begin + index + 1) - first) - next;
        sums[index] = {next, size, results + index * pitch};
        finished &= size > 0;
        next += size;
      }
      if (reader_.pooling == Pooling::max) {
        for (int32_t index = 0; index < count; ++index) {
          kernels_.max_rows(source, sums[index], static_cast<int32_t>(first), columns,
                            cleared_winners(begin + index, column, columns));
        }
      } else {
        kernels_.sum_rows(source, sums, count, columns);
      }
      for (int32_t index = 0; !finished && index < count; ++index) {
        const Sum& sum = sums[index];
        finish(begin + index, reader_.present(sum.first, sum.count), sum.result, column, columns);
      }
    }
    for (int64_t row = begin; blank_columns_ > 0 && row < end; ++row) {
      std::memset(output_at(row, reader_.table.width), 0, blank_columns_ * size_of(output_.dtype));
    }
    return bad;
  }

  // One bag of more than a loaded_begin, whose blocks are summed in runs in their turn.
  int64_t pool_long(int64_t bag) {
    constexpr int32_t tile = 256;
    const bool is_max = reader_.pooling == Pooling::max;
    int64_t bad = 0;
    for (int32_t column = 0; column < reader_.table.width; column += tile) {
      const int32_t columns = lesser(tile, reader_.table.width - column);
      int32_t* const winners = is_max ? cleared_winners(bag, column, columns) : nullptr;
      RunSum totals[tile];
      int64_t present = 0;
      bad = 0;
      for (int64_t first = start(bag); first < start(bag + 1); first += run_of_runs_length) {
        bad += reader_.load(first, lesser(first + run_of_runs_length, start(bag + 1)));
        const Source source = reader_.source(column, scales_from(first));
        const Sum all{0, source.count, staging_};
        present += reader_.present(0, source.count);
        if (is_max) {
          kernels_.max_rows(source, all, static_cast<int32_t>(first), columns, winners);
        } else {
          kernels_.sum_rows(source, &all, 1, columns);
          for (int32_t at = 0; at < columns; ++at) totals[at].add(staging_[at]);
        }
      }
      for (int32_t at = 0; !is_max && at < columns; ++at) staging_[at] = totals[at].total();
      finish(bag, present, staging_, column, columns);
    }
    return bad;
  }

  const VectorKernels& kernels_;
  const BatchView& batch_;
  LookupReader reader_;
  const Output& output_;
  const RowLayout rows_;
  const RowLayout winner_rows_;
  const int64_t first_row_;
  const int64_t blank_columns_;
  alignas(64) float staging_[staging_floats];
};

}  // namespace

void Cpu::forward(const Call& call, const void* weights, const BatchView& batch,
                  const Output& output) const {
  count_skipped(call.layout.view.status->skipped_by_forward,
                for_each_batch_chunk(call, batch, [&](int32_t feature, int64_t begin, int64_t end) {
                  return Pooler(kernels_, call, weights, batch, feature, output).run(begin, end);
                }));
}

}  // namespace rowgrad::detail::cpu
