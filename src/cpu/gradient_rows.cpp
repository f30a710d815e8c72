#include "cpu/gradient_rows.hpp"

#include "core/batch.hpp"

namespace rowgrad::detail::cpu {

void GradientRows::open(int32_t table, int64_t share) {
  constexpr int64_t min_reuse = WorkerScratch::min_reuse;
  table_ = workspace_.tables + table;
  width_ = layout_.tables[table].width;
  const bool ready = table_->segment_count == 1 && !table_->has_mean &&
                     reduction_.gradients[0].dtype == DType::fp32 && unscale_.changes_nothing() &&
                     rows_in(table_->segments[0]).stride == int64_t{width_} * 4;
  // A row's entries read the gradient in order, so each row is at most one pass over it.
  const Entry* const entries = workspace_.entries + table_->first_slot;
  const int64_t most_passes = row_of(entries[table_->entries - 1]) - row_of(entries[0]) + 1;
  // Where many workers share a table, all their copies compete for the last level of cache.
  constexpr int64_t min_shared_reuse = 8;
  const bool is_shared = 3 * share < table_->entries;
  is_reused_ = share >= (is_shared ? min_shared_reuse : min_reuse) * table_->sources;
  packed_ = !ready && most_passes >= min_reuse && is_reused_ &&
            int64_t{table_->sources} * width_ <= scratch_.packed_floats;
  if (packed_) pack();
}

GradientRows::Rows GradientRows::rows_in(const Segment& segment) const {
  const Input& gradient = reduction_.gradients[segment.batch];
  const RowLayout rows = rows_of(layout_.view, reduction_.plan.batches[segment.batch].feature_bags,
                                 segment.feature, gradient.row_stride);
  const int64_t unit = size_of(gradient.dtype);
  return {reinterpret_cast<uintptr_t>(gradient.data) +
              start_of(rows, layout_.unpooled ? segment.first_position : 0) * unit,
          rows.stride * unit};
}

const Segment& GradientRows::segment_of(int32_t source) const {
  return table_->segments[first_where(0, table_->segment_count - 1, [&](int32_t index) {
    return table_->segments[index + 1].first_source > source;
  })];
}

// A feature's slice of the gradient is strided, often by a power of two that crowds it into a few
// cache sets. The packed copy is dense, in fp32, and already unscaled and divided for the mean.
void GradientRows::pack() {
  constexpr int32_t batch_rows = 128;
  uint64_t items[batch_rows];
  Sum copies[batch_rows];
  for (int32_t index = 0; index < table_->segment_count; ++index) {
    const Segment& segment = table_->segments[index];
    const int32_t end = index + 1 < table_->segment_count ? table_->segments[index + 1].first_source
                                                          : table_->sources;
    const Rows rows = rows_in(segment);
    Source source{rows.first, rows.stride, items};
    source.dtype = reduction_.gradients[0].dtype;
    source.unscale = unscale_.changes_nothing() ? nullptr : &unscale_;
    for (int32_t first = segment.first_source; first < end; first += batch_rows) {
      source.count = lesser(batch_rows, end - first);
      for (int32_t row = 0; row < source.count; ++row) {
        items[row] = first + row - segment.first_source;
        copies[row] = {row, 1, scratch_.packed + int64_t{first + row} * width_};
      }
      if (table_->has_mean && !table_->by_slot) {
        source.scales = workspace_.bag_scales + table_->first_bag + first;
      }
      kernels_.sum_rows(source, copies, source.count, width_);
    }
  }
}

Source GradientRows::source(const Entry* entries, int32_t count) const {
  Source source{0, 1, entries, payload_mask, count};
  if (is_reused_) source.bytes_ahead = 0;
  if (table_->by_slot) {
    for (int32_t index = 0; index < count; ++index) {
      const int64_t slot = table_->first_slot + static_cast<int64_t>(entries[index] & payload_mask);
      scratch_.items[index] = workspace_.slot_sources[slot];
      scratch_.scales[index] = workspace_.slot_scales[slot];
    }
    source.items = scratch_.items;
    source.scales = scratch_.scales;
  } else if (table_->has_mean && !packed_) {
    const float* const bag_scales = workspace_.bag_scales + table_->first_bag;
    for (int32_t index = 0; index < count; ++index) {
      scratch_.scales[index] = bag_scales[entries[index] & payload_mask];
    }
    source.scales = scratch_.scales;
  }
  if (table_->has_max) {
    find_winners(entries, count);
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
  if (table_->segment_count == 1) {
    const Rows rows = rows_in(table_->segments[0]);
    source.base = rows.first;
    source.stride = rows.stride;
    return source;
  }
  // Rows from several segments share no base or stride, so each item becomes an address.
  for (int32_t index = 0; index < count; ++index) {
    const auto number = static_cast<int32_t>(source.items[index] & payload_mask);
    const Segment& segment = segment_of(number);
    const Rows rows = rows_in(segment);
    scratch_.items[index] = rows.first + (number - segment.first_source) * rows.stride;
  }
  source.items = scratch_.items;
  source.mask = ~uint64_t{0};
  return source;
}

// The items hold the entries' sources.
void GradientRows::find_winners(const Entry* entries, int32_t count) const {
  for (int32_t index = 0; index < count; ++index) {
    const auto number = static_cast<int32_t>(scratch_.items[index]);
    const Segment& segment = segment_of(number);
    const BatchView& batch = reduction_.plan.batches[segment.batch];
    const RowLayout rows =
        rows_of(layout_.view, batch.feature_bags, segment.feature, layout_.output_width);
    scratch_.winners[index] = layout_.features[segment.feature].pooling == Pooling::max
                                  ? batch.winners + start_of(rows, number - segment.first_source)
                                  : nullptr;
    scratch_.positions[index] =
        segment.first_position +
        (static_cast<int32_t>(entries[index] & payload_mask) - segment.first_slot);
  }
}

}  // namespace rowgrad::detail::cpu
