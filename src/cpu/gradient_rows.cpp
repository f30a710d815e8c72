#include "cpu/gradient_rows.hpp"

#include "core/batch.hpp"

namespace rowgrad::detail::cpu {

void GradientRows::open(int32_t table, int64_t expected_lookups) {
  constexpr int64_t min_reuse = WorkerScratch::min_reuse;
  table_ = workspace_.tables + table;
  width_ = layout_.tables[table].width;
  const bool ready = table_->feature_count == 1 && !table_->has_mean &&
                     reduction_.gradients[0].dtype == DType::fp32 && unscale_.changes_nothing() &&
                     rows_in(table_->features[0]).stride == int64_t{width_} * 4;
  // A row's lookups read the gradient in order, so each row is at most one pass over it.
  const Lookup* const lookups = workspace_.lookups + table_->first_id;
  const int64_t most_passes = row_of(lookups[table_->lookups - 1]) - row_of(lookups[0]) + 1;
  // Where many workers expected_lookups a table, all their copies compete for the last level of
  // cache.
  constexpr int64_t min_shared_reuse = 8;
  const bool is_shared = 3 * expected_lookups < table_->lookups;
  is_reused_ =
      expected_lookups >= (is_shared ? min_shared_reuse : min_reuse) * table_->gradient_rows;
  packed_ = !ready && most_passes >= min_reuse && is_reused_ &&
            int64_t{table_->gradient_rows} * width_ <= scratch_.packed_floats;
  if (packed_) pack();
}

GradientRows::Rows GradientRows::rows_in(const FeatureIds& feature_ids) const {
  const Input& gradient = reduction_.gradients[feature_ids.batch];
  const RowLayout rows =
      rows_of(layout_.view, reduction_.plan.batches[feature_ids.batch].feature_bags,
              feature_ids.feature, gradient.row_stride);
  const int64_t unit = size_of(gradient.dtype);
  return {reinterpret_cast<uintptr_t>(gradient.data) +
              start_of(rows, layout_.unpooled ? feature_ids.first_position : 0) * unit,
          rows.stride * unit};
}

const FeatureIds& GradientRows::feature_of(int32_t source) const {
  return table_->features[first_where(0, table_->feature_count - 1, [&](int32_t index) {
    return table_->features[index + 1].first_gradient_row > source;
  })];
}

// A feature's slice of the gradient is strided, often by a power of two that crowds it into a few
// cache sets. The packed copy is dense, in fp32, and already unscaled and divided for the mean.
void GradientRows::pack() {
  constexpr int32_t batch_rows = 128;
  uint64_t numbers[batch_rows];
  Sum copies[batch_rows];
  for (int32_t index = 0; index < table_->feature_count; ++index) {
    const FeatureIds& feature_ids = table_->features[index];
    const int32_t end = index + 1 < table_->feature_count
                            ? table_->features[index + 1].first_gradient_row
                            : table_->gradient_rows;
    const Rows rows = rows_in(feature_ids);
    Source source{rows.first, rows.stride, numbers};
    source.dtype = reduction_.gradients[0].dtype;
    source.unscale = unscale_.changes_nothing() ? nullptr : &unscale_;
    for (int32_t first = feature_ids.first_gradient_row; first < end; first += batch_rows) {
      source.count = lesser(batch_rows, end - first);
      for (int32_t row = 0; row < source.count; ++row) {
        numbers[row] = first + row - feature_ids.first_gradient_row;
        copies[row] = {row, 1, scratch_.packed + int64_t{first + row} * width_};
      }
      if (table_->has_mean && !table_->by_id_index) {
        source.scales = workspace_.bag_scales + table_->first_bag + first;
      }
      kernels_.sum_rows(source, copies, source.count, width_);
    }
  }
}

Source GradientRows::source(const Lookup* lookups, int32_t count) const {
  Source source{0, 1, lookups, payload_mask, count};
  if (is_reused_) source.bytes_ahead = 0;
  if (table_->by_id_index) {
    for (int32_t index = 0; index < count; ++index) {
      const int64_t id_index =
          table_->first_id + static_cast<int64_t>(lookups[index] & payload_mask);
      scratch_.numbers[index] = workspace_.id_gradient_rows[id_index];
      scratch_.scales[index] = workspace_.id_scales[id_index];
    }
    source.numbers = scratch_.numbers;
    source.scales = scratch_.scales;
  } else if (table_->has_mean && !packed_) {
    const float* const bag_scales = workspace_.bag_scales + table_->first_bag;
    for (int32_t index = 0; index < count; ++index) {
      scratch_.scales[index] = bag_scales[lookups[index] & payload_mask];
    }
    source.scales = scratch_.scales;
  }
  if (table_->has_max) {
    find_winners(lookups, count);
    source.winners = scratch_.winners;
    source.positions = scratch_.positions;
  }

  if (packed_) {
    source.base = reinterpret_cast<uintptr_t>(scratch_.packed);
    source.stride = int64_t{width_} * 4;
    return source;
  }
  source.dtype = reduction_.gradients[0].dtype;
  source.unscale = unscale_.changes_nothing() ? nullptr : &unscale_;
  if (table_->feature_count == 1) {
    const Rows rows = rows_in(table_->features[0]);
    source.base = rows.first;
    source.stride = rows.stride;
    return source;
  }
  // Rows from several features expected_lookups no base or stride, so each item becomes an address.
  for (int32_t index = 0; index < count; ++index) {
    const auto number = static_cast<int32_t>(source.numbers[index] & payload_mask);
    const FeatureIds& feature_ids = feature_of(number);
    const Rows rows = rows_in(feature_ids);
    scratch_.numbers[index] = rows.first + (number - feature_ids.first_gradient_row) * rows.stride;
  }
  source.numbers = scratch_.numbers;
  source.mask = ~uint64_t{0};
  return source;
}

// The numbers hold the lookups' gradient_rows.
void GradientRows::find_winners(const Lookup* lookups, int32_t count) const {
  for (int32_t index = 0; index < count; ++index) {
    const auto number = static_cast<int32_t>(scratch_.numbers[index]);
    const FeatureIds& feature_ids = feature_of(number);
    const BatchView& batch = reduction_.plan.batches[feature_ids.batch];
    const RowLayout rows =
        rows_of(layout_.view, batch.feature_bags, feature_ids.feature, layout_.output_width);
    scratch_.winners[index] =
        layout_.features[feature_ids.feature].pooling == Pooling::max
            ? batch.winners + start_of(rows, number - feature_ids.first_gradient_row)
            : nullptr;
    scratch_.positions[index] =
        feature_ids.first_position +
        (static_cast<int32_t>(lookups[index] & payload_mask) - feature_ids.first_id);
  }
}

}  // namespace rowgrad::detail::cpu
