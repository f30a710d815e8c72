// Quick tests for bad data. They only tell that there is some: validate_data then names it.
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

// Notes any id that is negative, too large or the padding. Without comparisons, a loop over it
// vectorises on any instruction set.
class IdScreen {
 public:
  IdScreen(int64_t rows, int64_t padding_id) : last_(rows - 1), padding_(padding_id) {}

  uint64_t pass(int64_t value) {
    const auto id = static_cast<uint64_t>(value);
    signs_ |= id | (last_ - id) | (((id ^ padding_) - 1) & ~padding_);
    return id;
  }

  bool all_good() const { return static_cast<int64_t>(signs_) >= 0; }

 private:
  uint64_t last_;
  uint64_t padding_;
  uint64_t signs_ = 0;
};

// The ids outside their tables that the workers of one call meet.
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
