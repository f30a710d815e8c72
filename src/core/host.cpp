#include "core/host.hpp"

#include "core/batch.hpp"
#include "core/messages.hpp"

namespace rowgrad::detail {

void validate_offsets(const Call& call, Span<const BatchView> batches) {
  const LayoutView& layout = call.layout.view;
  for (int32_t number = 0; number < batches.size; ++number) {
    const BatchView& batch = batches.data[number];
    for (int32_t index = 0; index <= batch.bag_count; ++index) {
      if (!is_offset_fault(layout, batch, index)) continue;
      throw_fault(call.layout, ErrorKind::bad_offsets, offset_fault(layout, batch, number, index));
    }
  }
}

int64_t validate_data(const Call& call, Span<const BatchView> batches) {
  validate_offsets(call, batches);
  const LayoutView& layout = call.layout.view;
  int64_t bad = 0;
  for (int32_t number = 0; number < batches.size; ++number) {
    const BatchView& batch = batches.data[number];
    for (int32_t feature = 0; feature < layout.feature_count; ++feature) {
      const TableLayout& table = layout.tables[layout.features[feature].table];
      const int64_t end = offset_at(batch, first_bag(batch, feature + 1));
      for (int64_t at = offset_at(batch, first_bag(batch, feature)); at < end; ++at) {
        if (in_table(table, id_at(batch, at))) continue;
        if (call.context.bad_ids == BadIds::fail) {
          throw_fault(call.layout, ErrorKind::bad_id, {number, feature, at, id_at(batch, at)});
        }
        ++bad;
      }
    }
  }
  return bad;
}

void require_current(const PlanData& plan, uint64_t stored) {
  if (stored != plan.serial) throw_stale_plan();
}

}  // namespace rowgrad::detail
