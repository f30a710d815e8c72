// The calls that read the tables straight from a batch. A piece is a stretch of one feature's
// bags, or of its ids where there is no pooling.
#include <algorithm>
#include <cstring>

#include "core/summation.hpp"
#include "cpu/cpu.hpp"
#include "cpu/screen.hpp"
#include "cpu/threads.hpp"

namespace rowgrad::detail::cpu {
namespace {

// Elements of work that repay waking a worker, and that make a piece.
constexpr int64_t worker_grain = 65536;
constexpr int64_t piece_grain = 1048576;  // prefetch starts cold in each
constexpr int64_t row_overhead = 16;      // a lookup's fixed cost, in elements

constexpr int32_t max_bags = 256;      // in one call of the vector kernels
constexpr int32_t max_columns = 1024;  // wider rows go in several passes
constexpr int32_t staging_floats = 4096;

// One feature's ids, a window at a time, as a list of table rows.
class Lookups {
 public:
  Lookups(const Call& call, const void* weights, const BatchView& batch, int32_t feature)
      : pooling(call.layout.features[feature].pooling),
        table(call.layout.tables[call.layout.features[feature].table]),
        batch_(batch),
        rows_(reinterpret_cast<uintptr_t>(weights) + table.weights.offset * size_of(table.dtype)) {}

  const Pooling pooling;
  const TableLayout& table;

  // Loads up to block_length ids. Returns how many are outside the table.
  int64_t load(int64_t begin, int64_t end) {
    const auto rows = static_cast<uint64_t>(table.rows);
    const auto padding = static_cast<uint64_t>(pooling == Pooling::none ? -1 : table.padding_id);
    const auto count = static_cast<int32_t>(end - begin);
    source_.count = count;
    source_.has_absent = with_indices(batch_.ids, batch_.ids_are_int64, [&](const auto* ids) {
      IdScreen screen(table.rows, static_cast<int64_t>(padding));
      for (int32_t index = 0; index < count; ++index)
        items_[index] = screen.pass(ids[begin + index]);
      return !screen.all_good();
    });
    int64_t bad = 0;
    for (int32_t index = 0; source_.has_absent && index < count; ++index) {
      bad += items_[index] >= rows ? 1 : 0;
      if (items_[index] >= rows || items_[index] == padding) items_[index] = Source::absent;
    }
    return bad;
  }

  Source source(int32_t column, const float* scales = nullptr) const {
    Source source = source_;
    source.base = rows_ + column * size_of(table.dtype);
    // Absent items are prefetched too, and the weights may be null if there are no rows.
    if (table.rows == 0) source.base = reinterpret_cast<uintptr_t>(items_);
    source.stride = table.weights.stride * size_of(table.dtype);
    source.items = items_;
    source.dtype = table.dtype;
    source.bytes_ahead = 18432;  // far, because under skew most rows are cached and go by quickly
    source.scales = scales;
    return source;
  }

  int32_t members(int32_t first, int32_t count) const {
    if (!source_.has_absent) return count;
    return count -
           static_cast<int32_t>(std::count(items_ + first, items_ + first + count, Source::absent));
  }

 private:
  const BatchView& batch_;
  uintptr_t rows_;
  Source source_;
  uint64_t items_[block_length];
};

// Writes a stretch of one feature's output rows.
class Pooler {
 public:
  Pooler(const VectorKernels& kernels, const Call& call, const void* weights,
         const BatchView& batch, int32_t feature, const Output& output)
      : kernels_(kernels),
        batch_(batch),
        lookups_(call, weights, batch, feature),
        output_(output),
        rows_(rows_of(call.layout.view, batch.blocks, feature, output.row_stride)),
        winner_rows_(rows_of(call.layout.view, batch.blocks, feature, call.layout.output_width)),
        first_row_(call.layout.unpooled ? 0 : first_bag(batch, feature)),
        blank_columns_(call.layout.unpooled ? call.layout.max_width - lookups_.table.width : 0) {}

  // Takes bags, or positions without pooling. Returns the number of bad ids.
  int64_t run(int64_t begin, int64_t end) {
    const int32_t width = lookups_.table.width;
    const int32_t most = output_.dtype == DType::fp32
                             ? max_bags
                             : lesser(max_bags, staging_floats / lesser(width, max_columns));
    int64_t bad = 0;
    while (begin < end) {
      const int64_t limit = start(begin) + block_length;
      const int64_t last = first_where(begin, lesser(end, begin + most),
                                       [&](int64_t bag) { return start(bag + 1) > limit; });
      bad += last > begin ? pool_short(begin, last) : pool_long(begin);
      begin = greater(last, begin + 1);
    }
    return bad;
  }

 private:
  int64_t start(int64_t bag) const {
    return lookups_.pooling == Pooling::none ? bag : offset_at(batch_, bag);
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

  void finish(int64_t bag, int64_t members, const float* values, int32_t column, int32_t columns) {
    std::byte* const to = output_at(bag, column);
    if (members == 0) {
      std::memset(to, 0, columns * size_of(output_.dtype));
    } else if (lookups_.pooling == Pooling::mean) {
      kernels_.store_row(values, mean_scale(members), columns, output_.dtype, to);
    } else if (to != reinterpret_cast<const std::byte*>(values)) {
      kernels_.store_row(values, 1, columns, output_.dtype, to);
    }
  }

  // Bags whose ids fit in one window together.
  int64_t pool_short(int64_t begin, int64_t end) {
    const auto count = static_cast<int32_t>(end - begin);
    const int64_t first = start(begin);
    const int64_t bad = lookups_.load(first, start(end));
    const bool direct = output_.dtype == DType::fp32;
    for (int32_t column = 0; column < lookups_.table.width; column += max_columns) {
      const int32_t columns = lesser(max_columns, lookups_.table.width - column);
      const Source source = lookups_.source(column, scales_from(first));
      float* const results = direct ? reinterpret_cast<float*>(output_at(begin, column)) : staging_;
      const int64_t pitch = direct ? rows_.stride : columns;
      Sum sums[max_bags];
      bool finished = direct && !source.has_absent && lookups_.pooling != Pooling::mean;
      for (int32_t index = 0, next = 0; index < count; ++index) {
        const auto size = static_cast<int32_t>(start(begin + index + 1) - first) - next;
        sums[index] = {next, size, results + index * pitch};
        finished &= size > 0;
        next += size;
      }
      if (lookups_.pooling == Pooling::max) {
        for (int32_t index = 0; index < count; ++index) {
          kernels_.max_rows(source, sums[index], static_cast<int32_t>(first), columns,
                            cleared_winners(begin + index, column, columns));
        }
      } else {
        kernels_.sum_rows(source, sums, count, columns);
      }
      for (int32_t index = 0; !finished && index < count; ++index) {
        const Sum& sum = sums[index];
        finish(begin + index, lookups_.members(sum.first, sum.count), sum.result, column, columns);
      }
    }
    for (int64_t row = begin; blank_columns_ > 0 && row < end; ++row) {
      std::memset(output_at(row, lookups_.table.width), 0, blank_columns_ * size_of(output_.dtype));
    }
    return bad;
  }

  // One bag of more than a window, whose blocks are summed in runs in their turn.
  int64_t pool_long(int64_t bag) {
    constexpr int32_t tile = 256;
    const bool is_max = lookups_.pooling == Pooling::max;
    int64_t bad = 0;
    for (int32_t column = 0; column < lookups_.table.width; column += tile) {
      const int32_t columns = lesser(tile, lookups_.table.width - column);
      int32_t* const winners = is_max ? cleared_winners(bag, column, columns) : nullptr;
      RunSum totals[tile];
      int64_t members = 0;
      bad = 0;
      for (int64_t first = start(bag); first < start(bag + 1); first += block_length) {
        bad += lookups_.load(first, lesser(first + block_length, start(bag + 1)));
        const Source source = lookups_.source(column, scales_from(first));
        const Sum block{0, source.count, staging_};
        members += lookups_.members(0, source.count);
        if (is_max) {
          kernels_.max_rows(source, block, static_cast<int32_t>(first), columns, winners);
        } else {
          kernels_.sum_rows(source, &block, 1, columns);
          for (int32_t at = 0; at < columns; ++at) totals[at].add(staging_[at]);
        }
      }
      for (int32_t at = 0; !is_max && at < columns; ++at) staging_[at] = totals[at].total();
      finish(bag, members, staging_, column, columns);
    }
    return bad;
  }

  const VectorKernels& kernels_;
  const BatchView& batch_;
  Lookups lookups_;
  const Output& output_;
  const RowLayout rows_;
  const RowLayout winner_rows_;
  const int64_t first_row_;
  const int64_t blank_columns_;
  alignas(64) float staging_[staging_floats];
};

// Writes the sample-weight gradients of a stretch of one feature's bags.
class Dotter {
 public:
  Dotter(const VectorKernels& kernels, const Call& call, const void* weights,
         const BatchView& batch, int32_t feature, const Input& gradient, const Unscale& unscale)
      : kernels_(kernels),
        batch_(batch),
        lookups_(call, weights, batch, feature),
        gradient_(gradient),
        unscale_(unscale),
        rows_(rows_of(call.layout.view, batch.blocks, feature, gradient.row_stride)),
        first_bag_(first_bag(batch, feature)) {}

  // Returns the number of bad ids.
  int64_t run(int64_t begin, int64_t end, float* results) {
    const int64_t last = offset_at(batch_, end);
    int64_t bad = 0;
    int64_t window = 0;
    int64_t window_end = 0;
    for (int64_t bag = begin; bag < end; ++bag) {
      const int64_t bag_end = offset_at(batch_, bag + 1);
      int64_t at = offset_at(batch_, bag);
      const float scale = bag_scale(lookups_.table, lookups_.pooling, batch_, at, bag_end);
      while (at < bag_end) {
        if (at >= window_end) {
          window = at;
          window_end = lesser(last, at + block_length);
          bad += lookups_.load(window, window_end);
        }
        const int64_t count = std::min({int64_t{dot_items}, bag_end - at, window_end - at});
        dot(bag, {static_cast<int32_t>(at - window), static_cast<int32_t>(count), results + at},
            scale);
        at += count;
      }
    }
    return bad;
  }

 private:
  void dot(int64_t bag, const Sum& items, float scale) {
    const int32_t width = lookups_.table.width;
    float parts[dot_items][limits::width / dot_width];
    int32_t tiles = 0;
    for (int32_t column = 0; column < width; column += dot_width, ++tiles) {
      const int32_t columns = lesser(dot_width, width - column);
      float vector[dot_width];
      load_gradient(bag, column, columns, vector);
      kernels_.dot_rows(lookups_.source(column), items, vector, columns);
      for (int32_t item = 0; item < items.count; ++item) parts[item][tiles] = items.result[item];
    }
    for (int32_t item = 0; item < items.count; ++item) {
      if (tiles > 1) {
        PairSum total;
        for (int32_t tile = 0; tile < tiles; ++tile) total.add(parts[item][tile]);
        items.result[item] = total.total();
      }
      items.result[item] *= scale;
    }
  }

  void load_gradient(int64_t bag, int32_t column, int32_t columns, float* vector) const {
    const uint64_t item = start_of(rows_, bag - first_bag_) + column;
    Source source{reinterpret_cast<uintptr_t>(gradient_.data), size_of(gradient_.dtype), &item};
    source.count = 1;
    source.dtype = gradient_.dtype;
    source.unscale = unscale_.changes_nothing() ? nullptr : &unscale_;
    const Sum copy{0, 1, vector};
    kernels_.sum_rows(source, &copy, 1, columns);
  }

  const VectorKernels& kernels_;
  const BatchView& batch_;
  Lookups lookups_;
  const Input& gradient_;
  const Unscale unscale_;
  const RowLayout rows_;
  const int64_t first_bag_;
};

// Cuts the batch into pieces and calls visit(feature, begin, end), which returns its bad ids.
// Returns their total under BadIds::skip.
template <class Visit>
int64_t for_each_stretch(const Call& call, const BatchView& batch, const Visit& visit) {
  screen_offsets(call, {&batch, 1});
  const int32_t features = call.layout.view.feature_count;
  const auto boundary = [&](int32_t feature) {
    const int64_t bag = first_bag(batch, feature);
    return call.layout.unpooled ? offset_at(batch, bag) : bag;
  };
  const int64_t first = boundary(0);
  const int64_t units = boundary(features) - first;
  const int64_t width = call.layout.output_width / (call.layout.unpooled ? 1 : features);
  const int64_t work =
      (offset_at(batch, batch.bag_count) - offset_at(batch, 0) + units) * (width + row_overhead);
  const int workers = workers_for(call.context, work, worker_grain);
  const int64_t pieces = workers == 1 ? 1 : greater(work / piece_grain, int64_t{8} * workers);
  const int64_t size = greater<int64_t>(1, divide_up(units, pieces));

  BadIdCount bad;
  for_each_piece(call.context, workers, divide_up(units, size), [&](int64_t piece) {
    int64_t begin = first + piece * size;
    const int64_t end = lesser(begin + size, first + units);
    int32_t feature = first_where(0, features, [&](int32_t f) { return boundary(f + 1) > begin; });
    for (; begin < end; ++feature) {
      const int64_t stop = lesser(end, boundary(feature + 1));
      if (stop > begin) bad.add(visit(feature, begin, stop));
      begin = stop;
    }
  });
  return bad.settle(call, {&batch, 1});
}

}  // namespace

void Cpu::forward(const Call& call, const void* weights, const BatchView& batch,
                  const Output& output) const {
  count_skipped(call.layout.view.status->skipped_by_forward,
                for_each_stretch(call, batch, [&](int32_t feature, int64_t begin, int64_t end) {
                  return Pooler(kernels_, call, weights, batch, feature, output).run(begin, end);
                }));
}

void Cpu::sample_weight_gradient(const Call& call, const void* weights, const BatchView& batch,
                                 const Input& gradient, const Scaling& scaling,
                                 float* result) const {
  for_each_stretch(call, batch, [&](int32_t feature, int64_t begin, int64_t end) {
    return Dotter(kernels_, call, weights, batch, feature, gradient, Unscale(scaling))
        .run(begin, end, result);
  });
  std::fill(result, result + offset_at(batch, 0), 0.0f);
  std::fill(result + offset_at(batch, batch.bag_count), result + batch.id_count, 0.0f);
}

}  // namespace rowgrad::detail::cpu
