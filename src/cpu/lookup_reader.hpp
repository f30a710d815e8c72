// What the forward pass and the gradient of the sample weights have in common. Both read the tables
// straight from a batch, without a plan.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/summation.hpp"
#include "cpu/screen.hpp"
#include "cpu/threads.hpp"
#include "cpu/vector_kernels.hpp"

namespace rowgrad::detail::cpu {

// Checks one feature's ids, up to run_of_runs_length at a time, and lists their rows in the table.
class LookupReader {
 public:
  LookupReader(const Layout& all, const void* weights, const BatchView& view, int32_t index)
      : layout(all), batch(view), feature(index), weights_(reinterpret_cast<uintptr_t>(weights)) {}

  const Layout& layout;
  const BatchView& batch;
  const int32_t feature;
  const Pooling pooling = layout.features[feature].pooling;
  const TableLayout& table = layout.tables[layout.features[feature].table];
  int64_t bad_ids = 0;  // of all that have been loaded

  // Loads the ids at these positions. Bad ids and padding become absent.
  void load(int64_t begin, int64_t end) {
    const int64_t padding = is_pooled(pooling) ? table.padding_id : -1;
    const auto count = static_cast<int32_t>(end - begin);
    list_.count = count;
    list_.numbers = numbers_;
    with_indices(batch.ids, batch.ids_are_int64, [&](const auto* all_ids) {
      const auto* const ids = all_ids + begin;
      list_.has_absent = !screen_ids(Span(ids, count), table.rows, padding);
      if (batch.ids_are_int64 && !list_.has_absent && count > 0) {
        list_.numbers = reinterpret_cast<const uint64_t*>(ids);
      } else {
        std::copy_n(ids, count, numbers_);
      }
    });
    for (int32_t index = 0; list_.has_absent && index < count; ++index) {
      const auto id = static_cast<int64_t>(numbers_[index]);
      bad_ids += in_table(table, id) ? 0 : 1;
      if (!in_table(table, id) || id == padding) numbers_[index] = RowList::absent;
    }
  }

  // The rows of the loaded lookups, from `column` on.
  RowList rows(int32_t column, const float* scales = nullptr) const {
    RowList list = list_;
    list.base = weights_ + (table.weights.offset + column) * size_of(table.dtype);
    // Absent lookups are prefetched too, and the weights may be null if there are no rows.
    if (table.rows == 0) list.base = reinterpret_cast<uintptr_t>(numbers_);
    list.stride = table.weights.stride * size_of(table.dtype);
    list.dtype = table.dtype;
    list.bytes_ahead = 10240;  // far, because under skew most rows are cached and go by quickly
    list.scales = scales;
    return list;
  }

  // How many of a sum's lookups are not absent.
  int64_t present(const Sum& sum) const {
    if (!list_.has_absent) return sum.count;
    const uint64_t* const first = numbers_ + sum.first;
    return sum.count - std::count(first, first + sum.count, RowList::absent);
  }

 private:
  const uintptr_t weights_;
  RowList list_;
  uint64_t numbers_[run_of_runs_length];
};

// Cuts a batch into chunks, and calls visit(reader, begin, end) for each feature's part of each.
// The range counts *units*: bags, or positions in the ids where there is no pooling. Throws the
// first bad offset or id, or under BadIds::skip returns the number of bad ids.
template <class Visit>
int64_t read_batch(const Call& call, const void* weights, const BatchView& batch,
                   const Visit& visit) {
  // Work is counted in a table's elements.
  constexpr int64_t worker_grain = 65536;   // repays waking a worker
  constexpr int64_t chunk_grain = 1048576;  // is large because prefetch starts cold in each chunk
  constexpr int64_t row_overhead = 16;      // is a lookup's fixed cost

  screen_offsets(call, {&batch, 1});
  const Layout& layout = call.layout;
  const int32_t features = layout.view.feature_count;
  const auto first_unit = [&](int32_t feature) {
    const int64_t bag = first_bag(batch, feature);
    return layout.unpooled ? offset_at(batch, bag) : bag;
  };
  const int64_t first = first_unit(0), last = first_unit(features);
  const int64_t ids = offset_at(batch, batch.bag_count) - offset_at(batch, 0);
  const int64_t width =
      layout.unpooled || layout.has_sequences ? layout.max_width : layout.output_width / features;
  const int64_t work = (ids + last - first) * (width + row_overhead);
  const int workers = workers_for(call.context, work, worker_grain);
  const int64_t chunks =
      workers == 1 ? 1 : lesser(last - first, greater(work / chunk_grain, int64_t{16} * workers));

  // Features differ in their bags' lengths, so chunks have equal numbers of ids and bags together.
  const auto cost_before = [&](int64_t unit) {
    return unit - first + (layout.unpooled ? 0 : offset_at(batch, unit) - offset_at(batch, first));
  };
  const int64_t size = divide_up(cost_before(last), chunks);
  const auto start = [&](int64_t chunk) {
    if (chunk == 0 || chunk == chunks) return chunk == 0 ? first : last;
    return first_where(first, last, [&](int64_t at) { return cost_before(at) >= chunk * size; });
  };

  BadIdCount bad;
  for_each_chunk(call.context, workers, chunks, [&](int64_t chunk) {
    int64_t begin = start(chunk);
    const int64_t end = start(chunk + 1);
    int32_t index = first_where(0, features, [&](int32_t f) { return first_unit(f + 1) > begin; });
    for (; begin < end; ++index) {
      const int64_t stop = lesser(end, first_unit(index + 1));
      if (stop == begin) continue;
      LookupReader reader(layout, weights, batch, index);
      visit(reader, begin, stop);
      bad.add(reader.bad_ids);
      begin = stop;
    }
  });
  return bad.raise_or_count(call, {&batch, 1});
}

}  // namespace rowgrad::detail::cpu
