// For the calls that read the tables straight from a batch. A chunk is a range of one feature's
// bags, or of its ids where there is no pooling.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/summation.hpp"
#include "cpu/screen.hpp"
#include "cpu/threads.hpp"
#include "cpu/vector_kernels.hpp"

namespace rowgrad::detail::cpu {

// One feature's ids, a window at a time, as a list of table rows.
class LookupReader {
 public:
  LookupReader(const Call& call, const void* weights, const BatchView& batch, int32_t feature)
      : pooling(call.layout.features[feature].pooling),
        table(call.layout.tables[call.layout.features[feature].table]),
        batch_(batch),
        rows_(reinterpret_cast<uintptr_t>(weights) + table.weights.offset * size_of(table.dtype)) {}

  const Pooling pooling;
  const TableLayout& table;

  // Loads up to run_of_runs_length ids. Returns how many are outside the table.
  int64_t load(int64_t begin, int64_t end) {
    const auto rows = static_cast<uint64_t>(table.rows);
    const auto padding = static_cast<uint64_t>(is_pooled(pooling) ? table.padding_id : -1);
    const auto count = static_cast<int32_t>(end - begin);
    source_.count = count;
    source_.numbers = numbers_;
    with_indices(batch_.ids, batch_.ids_are_int64, [&](const auto* all_ids) {
      const auto* const ids = all_ids + begin;
      const auto are_good = [&](int64_t padding_id) {
        IdScreen screen(table.rows, padding_id);
        for (int32_t index = 0; index < count; ++index) screen.pass(ids[index]);
        return screen.all_good();
      };
      // With a constant for no padding, the test takes half the instructions.
      source_.has_absent = !(padding == Source::absent ? are_good(-1) : are_good(table.padding_id));
      if (batch_.ids_are_int64 && !source_.has_absent && count > 0) {
        source_.numbers = reinterpret_cast<const uint64_t*>(ids);
      } else {
        std::copy_n(ids, count, numbers_);
      }
    });
    int64_t bad = 0;
    for (int32_t index = 0; source_.has_absent && index < count; ++index) {
      bad += numbers_[index] >= rows ? 1 : 0;
      if (numbers_[index] >= rows || numbers_[index] == padding) numbers_[index] = Source::absent;
    }
    return bad;
  }

  Source source(int32_t column, const float* scales = nullptr) const {
    Source source = source_;
    source.base = rows_ + column * size_of(table.dtype);
    // Absent numbers are prefetched too, and the weights may be null if there are no rows.
    if (table.rows == 0) source.base = reinterpret_cast<uintptr_t>(numbers_);
    source.stride = table.weights.stride * size_of(table.dtype);
    source.dtype = table.dtype;
    source.bytes_ahead = 10240;  // far, because under skew most rows are cached and go by quickly
    source.scales = scales;
    return source;
  }

  int32_t present(int32_t first, int32_t count) const {
    if (!source_.has_absent) return count;
    return count - static_cast<int32_t>(
                       std::count(numbers_ + first, numbers_ + first + count, Source::absent));
  }

 private:
  const BatchView& batch_;
  uintptr_t rows_;
  Source source_;
  uint64_t numbers_[run_of_runs_length];
};

// Cuts the batch into chunks and calls visit(feature, begin, end), which returns its bad ids.
// Returns their total under BadIds::skip.
template <class Visit>
int64_t for_each_batch_chunk(const Call& call, const BatchView& batch, const Visit& visit) {
  // Elements of work that repay waking a worker, and that make a chunk.
  constexpr int64_t worker_grain = 65536;
  constexpr int64_t chunk_grain = 1048576;  // prefetch starts cold in each
  constexpr int64_t row_overhead = 16;      // a lookup's fixed cost, in elements

  screen_offsets(call, {&batch, 1});
  const int32_t features = call.layout.view.feature_count;
  const auto boundary = [&](int32_t feature) {
    const int64_t bag = first_bag(batch, feature);
    return call.layout.unpooled ? offset_at(batch, bag) : bag;
  };
  const int64_t first = boundary(0);
  const int64_t units = boundary(features) - first;
  const int64_t width = call.layout.unpooled || call.layout.has_sequences
                            ? call.layout.max_width
                            : call.layout.output_width / features;
  const int64_t work =
      (offset_at(batch, batch.bag_count) - offset_at(batch, 0) + units) * (width + row_overhead);
  const int workers = workers_for(call.context, work, worker_grain);
  const int64_t chunks =
      workers == 1 ? 1 : lesser(units, greater(work / chunk_grain, int64_t{16} * workers));
  // ChunkQueue have equal numbers of ids and bags together, as features differ in their bags'
  // lengths.
  const auto cost_before = [&](int64_t unit) {
    return call.layout.unpooled ? unit : unit + offset_at(batch, unit);
  };
  const int64_t least = cost_before(first);
  const int64_t size = greater<int64_t>(1, divide_up(cost_before(first + units) - least, chunks));
  const auto start = [&](int64_t chunk) {
    return first_where(first, first + units,
                       [&](int64_t unit) { return cost_before(unit) - least >= chunk * size; });
  };

  BadIdCount bad;
  for_each_chunk(call.context, workers, chunks, [&](int64_t chunk) {
    int64_t begin = chunk == 0 ? first : start(chunk);
    const int64_t end = chunk + 1 == chunks ? first + units : start(chunk + 1);
    int32_t feature = first_where(0, features, [&](int32_t f) { return boundary(f + 1) > begin; });
    for (; begin < end; ++feature) {
      const int64_t stop = lesser(end, boundary(feature + 1));
      if (stop > begin) bad.add(visit(feature, begin, stop));
      begin = stop;
    }
  });
  return bad.raise_or_count(call, {&batch, 1});
}

}  // namespace rowgrad::detail::cpu
