// Finds the gradient row and the scale behind each of a table's sorted lookups.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/batch.hpp"
#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

// Each worker has its own.
class GradientRows {
 public:
  GradientRows(const VectorKernels& kernels, const Reduction& reduction,
               const WorkerScratch& scratch)
      : kernels_(kernels), reduction_(reduction), scratch_(scratch) {}

  // Moves on to a table, of whose lookups this worker can expect to sum `expected`.
  void open(const TablePlan& table, int32_t width, int64_t expected) {
    table_ = &table;
    row_bytes_ = int64_t{width} * 4;
    // Where many workers sum one table, all their copies compete for the last level of cache.
    constexpr int64_t min_reuse = WorkerScratch::min_reuse, min_shared_reuse = 8;
    const bool is_shared = 3 * expected < table.lookup_count;
    is_reused_ = expected >= (is_shared ? min_shared_reuse : min_reuse) * table.gradient_rows;

    const RowList first = rows_in(table.features.data[0]);
    const bool is_as_if_packed = table.features.size == 1 && !table.has_mean && first.is_plain() &&
                                 first.dtype == DType::fp32 && first.stride == row_bytes_;
    // A row's lookups read the gradient in order, so each row is at most one pass over it.
    const int64_t most_passes =
        row_of(table.lookups[table.lookup_count - 1]) - row_of(table.lookups[0]) + 1;
    is_packed_ = is_reused_ && !is_as_if_packed && most_passes >= min_reuse &&
                 int64_t{table.gradient_rows} * width <= scratch_.packed_floats;
    if (is_packed_) pack(width);
  }

  // Lists the rows for up to WorkerScratch::max_lookups. The list holds until the next call.
  RowList rows_for(const Lookup* lookups, int32_t count) const {
    RowList list = is_packed_ ? RowList{reinterpret_cast<uintptr_t>(scratch_.packed), row_bytes_}
                              : rows_in(table_->features.data[0]);
    list.numbers = lookups;
    list.mask = payload_mask;
    list.count = count;
    if (is_reused_) list.bytes_ahead = 0;
    if (table_->by_id_index) {
      for (int32_t at = 0; at < count; ++at) {
        scratch_.numbers[at] = table_->id_gradient_rows[payload_of(lookups[at])];
        scratch_.scales[at] = table_->scales[payload_of(lookups[at])];
      }
      list.numbers = scratch_.numbers;
      list.scales = scratch_.scales;
    } else if (table_->has_mean && !is_packed_) {
      for (int32_t at = 0; at < count; ++at)
        scratch_.scales[at] = table_->scales[payload_of(lookups[at])];
      list.scales = scratch_.scales;
    }
    if (table_->has_max) add_winners(lookups, list);
    if (!is_packed_ && table_->features.size > 1) number_by_address(list);
    return list;
  }

 private:
  // Where a feature's gradient rows lie, and how their values are read.
  RowList rows_in(const FeatureIds& ids) const {
    const Input& gradient = reduction_.gradients[ids.batch];
    const RowLayout rows = layout_of(ids, gradient.row_stride);
    const int64_t first = start_of(rows, layout_.unpooled ? ids.first_position : 0);
    const int64_t unit = size_of(gradient.dtype);
    RowList list{reinterpret_cast<uintptr_t>(gradient.data) + first * unit, rows.stride * unit};
    list.dtype = gradient.dtype;
    if (!unscale_.changes_nothing()) list.unscale = &unscale_;
    return list;
  }

  RowLayout layout_of(const FeatureIds& ids, int64_t stride) const {
    return rows_of(layout_.view, reduction_.plan.batches[ids.batch].feature_bags, ids.feature,
                   stride);
  }

  const FeatureIds& feature_of(int32_t gradient_row) const {
    return *std::partition_point(
        table_->features.begin(), table_->features.end() - 1, [&](const FeatureIds& ids) {
          return ids.first_gradient_row + ids.gradient_rows <= gradient_row;
        });
  }

  // In the gradient, a feature's rows are strided, often by a power of two that crowds them into a
  // few cache sets. The packed copy is dense, in fp32, and already unscaled and divided for the
  // mean.
  void pack(int32_t width) const {
    constexpr int32_t at_once = 128;
    uint64_t numbers[at_once];
    Sum copies[at_once];
    for (const FeatureIds& ids : table_->features) {
      RowList list = rows_in(ids);
      list.numbers = numbers;
      for (int32_t first = 0; first < ids.gradient_rows; first += list.count) {
        const int64_t to = int64_t{ids.first_gradient_row} + first;
        list.count = lesser(at_once, ids.gradient_rows - first);
        for (int32_t row = 0; row < list.count; ++row) {
          numbers[row] = first + row;
          copies[row] = {row, 1, scratch_.packed + (to + row) * width};
        }
        if (table_->has_mean && !table_->by_id_index) list.scales = table_->scales + to;
        kernels_.sum_rows(list, copies, list.count, width);
      }
    }
  }

  // Under max pooling, a lookup gets the gradient only in the columns that its position won.
  void add_winners(const Lookup* lookups, RowList& list) const {
    for (int32_t at = 0; at < list.count; ++at) {
      const int32_t row = payload_of(list.numbers[at]);
      const FeatureIds& ids = feature_of(row);
      const int32_t* const winners = reduction_.plan.batches[ids.batch].winners;
      const RowLayout rows = layout_of(ids, layout_.output_width);
      const bool is_max = layout_.features[ids.feature].pooling == Pooling::max;
      scratch_.winners[at] =
          is_max ? winners + start_of(rows, row - ids.first_gradient_row) : nullptr;
      scratch_.positions[at] = ids.first_position + (payload_of(lookups[at]) - ids.first_id);
    }
    list.winners = scratch_.winners;
    list.positions = scratch_.positions;
  }

  // The rows of several features have no common base or stride, so each number becomes an address.
  void number_by_address(RowList& list) const {
    for (int32_t at = 0; at < list.count; ++at) {
      const int32_t row = payload_of(list.numbers[at]);
      const FeatureIds& ids = feature_of(row);
      const RowList own = rows_in(ids);
      scratch_.numbers[at] = own.base + (row - ids.first_gradient_row) * own.stride;
    }
    list.base = 0;
    list.stride = 1;
    list.numbers = scratch_.numbers;
    list.mask = ~uint64_t{0};
  }

  const VectorKernels& kernels_;
  const Reduction& reduction_;
  const WorkerScratch& scratch_;
  const Layout& layout_ = scratch_.layout;
  const Unscale unscale_{reduction_.scaling};
  const TablePlan* table_ = nullptr;
  int64_t row_bytes_ = 0;   // in fp32
  bool is_reused_ = false;  // so that most reads of the gradient find it in a cache
  bool is_packed_ = false;
};

}  // namespace rowgrad::detail::cpu
