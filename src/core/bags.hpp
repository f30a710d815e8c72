// The plainest walk over a batch whose offsets are known to be good.
#pragma once

#include <cstdint>

#include "core/batch.hpp"

namespace rowgrad::detail {

struct Bag {
  const TableLayout& table;
  int32_t table_index;
  int32_t feature;
  Pooling pooling;
  int64_t sample;
  int64_t begin;  // positions in the ids
  int64_t end;
};

template <class Visit>
void for_each_bag(const LayoutView& layout, const BatchView& batch, const Visit& visit) {
  for (int32_t feature = 0; feature < layout.feature_count; ++feature) {
    const FeatureLayout& found = layout.features[feature];
    const int64_t first = first_bag(batch, feature);
    for (int64_t bag = first; bag < first_bag(batch, feature + 1); ++bag) {
      visit(Bag{layout.tables[found.table], found.table, feature, found.pooling, bag - first,
                offset_at(batch, bag), offset_at(batch, bag + 1)});
    }
  }
}

}  // namespace rowgrad::detail
