// Records bad data in the tables' Status, where `check` finds it.
#pragma once

#include "gpu/lanes.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// Returns true to the first thread that asks, which then fills the Status in.
ROWGRAD_DEVICE bool claim(Status* status) { return atomic_exchange(&status->claimed, 1u) == 0; }

// The first index in [begin, end) at which `is_bad` holds, or -1. The whole wave searches.
template <class Predicate>
ROWGRAD_DEVICE int32_t find_first(int64_t begin, int64_t end, const Predicate& is_bad) {
  for (int64_t first = begin; first < end; first += wave_size()) {
    const LaneMask found = ballot(first + lane() < end && is_bad(first + lane()));
    if (found != 0) return static_cast<int32_t>(first + lowest_bit(found));
  }
  return -1;
}

// Threads meet faults in any order, but the report must name the first by position, as the
// reference does. So one of the waves that met any searches the batches again from the start. That
// is slow, but a step without faults pays nothing for it.
ROWGRAD_DEVICE void report_first_fault(const LayoutView& layout, const BatchView* batches,
                                       int32_t count) {
  if (lane() == 0 && layout.alarm != nullptr) *layout.alarm = 1;
  if (!any(lane() == 0 && claim(layout.status))) return;
  const auto record = [&](ErrorKind kind, const Fault& fault) {
    if (lane() != 0) return;
    layout.status->fault = fault;
    layout.status->kind = kind;
  };
  for (int32_t number = 0; number < count; ++number) {
    const BatchView& batch = batches[number];
    const int32_t at = find_first(0, int64_t{batch.bag_count} + 1, [&](int64_t index) {
      return is_offset_fault(layout, batch, static_cast<int32_t>(index));
    });
    if (at >= 0) return record(ErrorKind::bad_offsets, offset_fault(layout, batch, number, at));
  }
  for (int32_t number = 0; number < count; ++number) {
    const BatchView& batch = batches[number];
    for (int32_t feature = 0; feature < layout.feature_count; ++feature) {
      const TableLayout& table = layout.tables[layout.features[feature].table];
      const int32_t at =
          find_first(offset_at(batch, first_bag(batch, feature)),
                     offset_at(batch, first_bag(batch, feature + 1)),
                     [&](int64_t position) { return !in_table(table, id_at(batch, position)); });
      if (at >= 0) return record(ErrorKind::bad_id, {number, feature, at, id_at(batch, at)});
    }
  }
}

// Returns where a bag starts, clamped to the ids so that a bad offset leads to no bad access.
ROWGRAD_DEVICE uint32_t position_of(const BatchView& batch, int64_t bag) {
  return static_cast<uint32_t>(
      greater<int64_t>(0, lesser<int64_t>(offset_at(batch, bag), batch.id_count)));
}

// Each lane asks for one 128-byte line of these ids, so that later turns find them in the cache.
ROWGRAD_DEVICE void prefetch_ids(const BatchView& batch, Range positions) {
  const int shift = batch.ids_are_int64 ? 3 : 2;
  const uint32_t own = positions.begin + (lane() * 128 >> shift);
  if (own < positions.end) prefetch(static_cast<const char*>(batch.ids) + (uint64_t{own} << shift));
}

// The bad data that one thread has met.
struct Findings {
  uint32_t bad_ids = 0;
  bool bad_offsets = false;

  // Reads and checks a bag's offsets. A bag with bad offsets is empty.
  ROWGRAD_DEVICE Range bag(const BatchView& batch, int64_t index) {
    const int64_t begin = offset_at(batch, index);
    const int64_t end = offset_at(batch, index + 1);
    if (begin >= 0 && begin <= end && end <= batch.id_count) {
      return {static_cast<uint32_t>(begin), static_cast<uint32_t>(end)};
    }
    bad_offsets = true;
    return {0, 0};
  }

  // A feature that is a sequence has a bag for each id.
  ROWGRAD_DEVICE void check_length(Range bag, Pooling pooling) {
    if (pooling == Pooling::sequence && bag.size() > 1) bad_offsets = true;
  }

  // An empty batch still has one offset, which no bag reads.
  ROWGRAD_DEVICE void check_if_empty(const BatchView& batch) {
    if (batch.bag_count == 0 && is_bad_offset(batch, 0)) bad_offsets = true;
  }

  // The whole wave calls this. Returns whether any of it met a fault. `skipped` may be null.
  ROWGRAD_DEVICE bool report(const LayoutView& layout, const BatchView* batches, int32_t count,
                             BadIds policy, uint64_t* skipped) const {
    if (bad_ids > 0 && policy == BadIds::skip && skipped != nullptr) {
      atomic_add(skipped, uint64_t{bad_ids});
    }
    if (!any(bad_offsets || (bad_ids > 0 && policy == BadIds::fail))) return false;
    report_first_fault(layout, batches, count);
    return true;
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
