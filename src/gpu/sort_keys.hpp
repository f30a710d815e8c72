// The first half of a plan: from ids to sorted lookups.
#pragma once

#include "gpu/workspace.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// A plan's batches. Positions and bags are each numbered over all of them, as if they were one.
struct Batches {
  BatchView views[limits::batches];
  int32_t count;
  // The sort usually carries each lookup's bag, which is enough to find its gradient. It carries
  // the position instead where that matters too: for sample weights, max pooling, and no pooling.
  bool by_position;

  Batches(const Layout& layout, const PlanData& plan)
      : views{},
        count(static_cast<int32_t>(plan.size.batches)),
        by_position(layout.unpooled || layout.has_max) {
    for (int32_t number = 0; number < count; ++number) {
      views[number] = plan.batches[number];
      by_position |= views[number].sample_weights != nullptr;
    }
  }
};

// Validates the batches, and fills in the workspace's `sort_keys` and `bags`, and
// `plan.in_second_pair`. Where the sort carries positions, `bags` holds those until ListRows has
// run.
void sort_lookups(Stream& stream, const Call& call, const Batches& batches, PlanData& plan);

}  // namespace rowgrad::detail::ROWGRAD_GPU
