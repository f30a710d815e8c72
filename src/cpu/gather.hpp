// The plan's first step: from one table's ids to its entries.
#pragma once

#include <cstdint>

#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

struct Gathered {
  int32_t entries;
  int64_t bad_ids;
};

// Writes the entries of the slice's slots that take part to `to`, in order and without gaps, and
// fills in the slice's share of the scales. For a frozen table it only counts the bad ids.
Gathered gather(const Call& call, const PlanData& plan, const Workspace& workspace,
                const Slice& slice, Entry* to);

}  // namespace rowgrad::detail::cpu
