// The quick test of a batch's offsets.
#include "cpu/screen.hpp"

#include "cpu/threads.hpp"

namespace rowgrad::detail::cpu {
namespace {

// Whether a sequence has a bag of several ids, given that no offset is negative or falls.
bool has_crowded_bag(const Layout& layout, const BatchView& batch) {
  uint64_t lengths = 0;
  with_indices(batch.offsets, batch.offsets_are_int64, [&](const auto* offsets) {
    for (int32_t feature = 0; feature < layout.view.feature_count; ++feature) {
      if (layout.features[feature].pooling != Pooling::sequence) continue;
      const int64_t end = first_bag(batch, feature + 1);
      for (int64_t bag = first_bag(batch, feature); bag < end; ++bag) {
        lengths |= static_cast<uint64_t>(offsets[bag + 1]) - static_cast<uint64_t>(offsets[bag]);
      }
    }
  });
  return lengths > 1;
}

}  // namespace

void screen_offsets(const Call& call, Span<const BatchView> batches) {
  constexpr int64_t chunk_size = 2048;
  std::atomic<bool> bad{false};
  for (const BatchView& batch : batches) {
    const int64_t bags = batch.bag_count;
    if (offset_at(batch, 0) < 0 || offset_at(batch, bags) > batch.id_count) bad = true;
    const auto screen = [&](int64_t begin, int64_t end) {
      with_indices(batch.offsets, batch.offsets_are_int64, [&](const auto* offsets) {
        // An offset that is negative, or that falls, sets the sign bit.
        uint64_t signs = 0;
        for (int64_t bag = begin; bag < end; ++bag) {
          const auto next = static_cast<uint64_t>(offsets[bag + 1]);
          signs |= next | (next - static_cast<uint64_t>(offsets[bag]));
        }
        if (static_cast<int64_t>(signs) < 0) bad = true;
      });
    };
    for_each_range(call.context, workers_for(call.context, bags, chunk_size), bags, chunk_size,
                   screen);
    if (call.layout.has_sequences && has_crowded_bag(call.layout, batch)) bad = true;
  }
  if (bad) validate_offsets(call, batches);
}

}  // namespace rowgrad::detail::cpu
