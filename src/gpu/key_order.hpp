// Puts the rows' squares in the order of their keys, so that a norm does not depend on their slots.
#pragma once

#include "gpu/workspace.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// The scratch that it needs after the Workspace: two sort keys and two payloads for each row.
inline int64_t key_order_bytes(const Layout& layout, const Capacity& size) {
  return layout.map_bytes > 0 ? 24 * lesser(size.ids, layout.trained_rows) + 5 * Arena::alignment
                              : 0;
}

// `squares` has a value for each of the plan's distinct rows. This overwrites the workspace's
// `spare`.
Array<float> order_by_key(Stream& stream, const Call& call, const PlanData& plan,
                          const Array<float>& squares, const std::byte* map);

}  // namespace rowgrad::detail::ROWGRAD_GPU
