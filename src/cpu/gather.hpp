// The plan's first step: from one table's ids to its lookups.
#pragma once

#include <cstdint>

#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

// The ids [begin, end) of a table, which are part `index` of its `count`.
struct TablePart {
  int32_t table;
  int32_t index;
  int32_t count;
  int32_t begin;
  int32_t end;
};

struct Gathered {
  int32_t lookups;
  int64_t bad_ids;
};

// Writes the lookups of the part's ids that take part to `to`, in order and without gaps, and
// fills in the part's share of the scales. For a frozen table it only counts the bad ids.
Gathered gather(const Call& call, const PlanData& plan, const Workspace& workspace,
                const TablePart& part, Lookup* to);

}  // namespace rowgrad::detail::cpu
