// Quick tests for bad ids and offsets. They only tell that there is a fault, and the slow loops of
// core/host.hpp then name it. They gather sign bits where one would expect comparisons, because
// plain x86-64 cannot compare vectors of 64-bit integers, and so the loops vectorise anywhere.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/batch.hpp"
#include "core/host.hpp"

namespace rowgrad::detail::cpu {

// Calls visit with a pointer of the indices' own type.
template <class Visit>
auto with_indices(const void* data, bool is_int64, const Visit& visit) {
  return is_int64 ? visit(static_cast<const int64_t*>(data))
                  : visit(static_cast<const int32_t*>(data));
}

// Throws unless the offsets are good. It comes first, since all later work trusts them.
void screen_offsets(const Call& call, Span<const BatchView> batches);

// Whether no id is negative, too large or the padding. A `padding_id` of -1 means none. On the way
// it calls visit(index, id) for each.
template <class Id, class Visit>
bool screen_ids(Span<const Id> ids, int64_t rows, int64_t padding_id, const Visit& visit) {
  const auto test = [ids, last = static_cast<uint64_t>(rows - 1), visit](uint64_t padding) {
    uint64_t signs = 0;
    for (int64_t index = 0; index < ids.size; ++index) {
      const auto id = static_cast<uint64_t>(ids.data[index]);
      signs |= id | (last - id) | (((id ^ padding) - 1) & ~padding);
      visit(index, id);
    }
    return static_cast<int64_t>(signs) >= 0;
  };
  // With a constant for "no padding", the test takes half the instructions.
  return padding_id < 0 ? test(~uint64_t{0}) : test(padding_id);
}

template <class Id>
bool screen_ids(Span<const Id> ids, int64_t rows, int64_t padding_id) {
  return screen_ids(ids, rows, padding_id, [](int64_t, uint64_t) {});
}

// Counts the ids outside their tables that the workers of one call meet.
class BadIdCount {
 public:
  void add(int64_t count) {
    if (count > 0) count_.fetch_add(count, std::memory_order_relaxed);
  }

  // Throws the first of them, or under BadIds::skip returns their number.
  int64_t raise_or_count(const Call& call, Span<const BatchView> batches) const {
    const int64_t count = count_.load(std::memory_order_relaxed);
    if (count > 0 && call.context.bad_ids == BadIds::fail) validate_data(call, batches);
    return count;
  }

 private:
  std::atomic<int64_t> count_{0};
};

}  // namespace rowgrad::detail::cpu
