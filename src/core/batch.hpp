// Reading a batch: its bags, its ids, and where each bag's row lies in an output or gradient.
#pragma once

#include <cstdint>

#include "core/scalar.hpp"
#include "rowgrad/detail/backend.hpp"

namespace rowgrad::detail {

ROWGRAD_INLINE bool is_pooled(Pooling pooling) {
  return pooling != Pooling::none && pooling != Pooling::sequence;
}

ROWGRAD_INLINE int64_t index_at(const void* data, bool is_int64, int64_t index) {
  return is_int64 ? static_cast<const int64_t*>(data)[index]
                  : static_cast<const int32_t*>(data)[index];
}

ROWGRAD_INLINE int64_t id_at(const BatchView& batch, int64_t position) {
  return index_at(batch.ids, batch.ids_are_int64, position);
}

ROWGRAD_INLINE int64_t offset_at(const BatchView& batch, int64_t bag) {
  return index_at(batch.offsets, batch.offsets_are_int64, bag);
}

// Returns a feature's first bag. Past the last feature, that is the number of bags.
ROWGRAD_INLINE int64_t first_bag(const BatchView& batch, int64_t feature) {
  return batch.feature_bags != nullptr ? batch.feature_bags[feature].first_bag
                                       : feature * batch.batch_size;
}

ROWGRAD_INLINE int32_t feature_of(const LayoutView& layout, const BatchView& batch, int32_t bag) {
  if (batch.feature_bags == nullptr) return batch.batch_size > 0 ? bag / batch.batch_size : 0;
  return first_where(0, layout.feature_count - 1, [&](int32_t feature) {
    return batch.feature_bags[feature + 1].first_bag > bag;
  });
}

// A feature's rows in an output or gradient with this row stride. They are numbered by sample,
// or by position in the ids where there is no pooling.
ROWGRAD_INLINE RowLayout rows_of(const LayoutView& layout, const FeatureBags* feature_bags,
                                 int32_t feature, int64_t stride) {
  const FeatureLayout& found = layout.features[feature];
  if (found.pooling == Pooling::none) return {0, stride};
  if (feature_bags == nullptr) return {found.column, stride};
  return {feature_bags[feature].output_start, feature_bags[feature].row_stride};
}

ROWGRAD_INLINE int64_t start_of(const RowLayout& rows, int64_t row) {
  return rows.offset + row * rows.stride;
}

// Where `sparse_gradient` writes a table's rows, by their rank among all rows, and how many values
// each gets.
struct SparseRows {
  RowLayout rows;
  int32_t width;

  ROWGRAD_INLINE SparseRows(const TableLayout& table, const int64_t* value_starts, int64_t stride,
                            int32_t max_width)
      : rows{value_starts != nullptr ? value_starts[table.index] : 0,
             value_starts != nullptr ? table.width : stride},
        width(value_starts != nullptr ? table.width : max_width) {}
};

ROWGRAD_INLINE bool in_table(const TableLayout& table, int64_t id) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(table.rows);
}

// Whether an id counts in a pooled bag.
ROWGRAD_INLINE bool takes_part(const TableLayout& table, int64_t id) {
  return in_table(table, id) && id != table.padding_id;
}

// Without pooling a padding id still gives its row, as in torch's Embedding.
ROWGRAD_INLINE bool gives_row(const TableLayout& table, Pooling pooling, int64_t id) {
  return is_pooled(pooling) ? takes_part(table, id) : in_table(table, id);
}

// Whether a lookup gives its row a gradient. A plan leaves out all others.
ROWGRAD_INLINE bool is_trained(const TableLayout& table, int64_t id) {
  return takes_part(table, id) && id >= table.frozen_rows;
}

ROWGRAD_INLINE bool is_bad_offset(const BatchView& batch, int64_t index) {
  const int64_t offset = offset_at(batch, index);
  return offset < 0 || offset > batch.id_count ||
         (index > 0 && offset < offset_at(batch, index - 1));
}

// Whether an offset is bad, or gives a sequence's bag a second id.
ROWGRAD_INLINE bool is_offset_fault(const LayoutView& layout, const BatchView& batch,
                                    int32_t index) {
  if (is_bad_offset(batch, index)) return true;
  return index > 0 && offset_at(batch, index) - 1 > offset_at(batch, index - 1) &&
         layout.features[feature_of(layout, batch, index - 1)].pooling == Pooling::sequence;
}

ROWGRAD_INLINE Fault offset_fault(const LayoutView& layout, const BatchView& batch, int32_t number,
                                  int32_t index) {
  return {number, feature_of(layout, batch, greater(index - 1, 0)), index, offset_at(batch, index)};
}

// What mean pooling multiplies by. An empty bag has nothing to scale.
ROWGRAD_INLINE float mean_scale(int64_t lookups) {
  return 1 / static_cast<float>(greater<int64_t>(lookups, 1));
}

// What a bag's gradient is multiplied by on its way to each row. Only mean pooling has a scale.
ROWGRAD_INLINE float bag_scale(const TableLayout& table, Pooling pooling, const BatchView& batch,
                               int64_t begin, int64_t end) {
  if (pooling != Pooling::mean) return 1;
  int64_t lookups = 0;
  for (int64_t position = begin; position < end; ++position) {
    lookups += takes_part(table, id_at(batch, position)) ? 1 : 0;
  }
  return mean_scale(lookups);
}

}  // namespace rowgrad::detail
