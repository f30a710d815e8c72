// Takes the tuned kernels from a sorted lookup to its gradient. Reading the lookup and loading the
// gradient are separate calls, so a kernel can ask for the next lookup while it loads this one's.
#pragma once

#include "gpu/reduce.hpp"
#include "hip/buffer_view.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

struct SortedLookup {
  uint32_t bag;
  float scale;
};

class LookupReader {
 public:
  const BufferView gradient;

  ROWGRAD_DEVICE LookupReader(const Reducer& reducer, const TableLayout& table)
      : gradient{reducer.origin, reducer.dtype},
        reducer_(reducer),
        gradients_(reducer, table),
        unscale_(scalar_unscale(reducer.scaling)) {
    const bool unscales = !unscale_.clamps() && !unscale_.changes_nothing();
    changes_ = uniform((reducer.scales ? scaled : 0) | (unscale_.clamps() ? clamped : 0) |
                       (unscales ? only_unscaled : 0));
  }

  ROWGRAD_DEVICE SortedLookup request(uint32_t position, bool is_inside) const {
    const uint32_t offset = is_inside ? 4 * position : BufferView::nowhere;
    SortedLookup lookup{word_of(reducer_.workspace.bags, offset), 1};
    if (are(scaled)) lookup.scale = as_float(word_of(reducer_.workspace.factors, offset));
    return lookup;
  }

  // Returns the offset of the lookup's row in `gradient`.
  ROWGRAD_DEVICE uint32_t offset_of(const SortedLookup& lookup, bool is_inside) const {
    return is_inside ? gradients_.quads_before(lookup.bag) << gradient.shift()
                     : BufferView::nowhere;
  }

  // Widens and scales what was requested from `gradient`. The whole wave calls scale_of(quad).
  template <class Quads, int Count, class ScaleOf>
  ROWGRAD_DEVICE void finish(const Quads& used, Packed (&values)[Count],
                             const ScaleOf& scale_of) const {
    widen(used, gradient.dtype, values);
    if (!are(clamped | only_unscaled | scaled)) return;
    if (are(clamped)) {
      used.for_each([&](int q) {
        unrolled<4>([&](int e) { values[q].of[e] = unscaled(values[q].of[e], unscale_); });
      });
    }
    if (are(only_unscaled)) {
      used.for_each([&](int q) { values[q] = values[q] * Packed(unscale_.factor); });
    }
    if (are(scaled)) used.for_each([&](int q) { values[q] = values[q] * Packed(scale_of(q)); });
  }

 private:
  // What must be done to the values is kept as the bits of one scalar register, since those are
  // scarce.
  static constexpr int clamped = 1;
  static constexpr int only_unscaled = 2;
  static constexpr int scaled = 4;

  ROWGRAD_DEVICE bool are(int change) const { return (changes_ & fresh(change)) != 0; }

  static ROWGRAD_DEVICE Unscale scalar_unscale(const Scaling& scaling) {
    return map_words(Unscale(scaling), [](uint32_t word) { return first_lane(word); });
  }

  static ROWGRAD_DEVICE uint32_t word_of(const Array<uint32_t>& array, uint32_t offset) {
    return BufferView{reinterpret_cast<uintptr_t>(array.data)}.load<4>(offset).words[0];
  }

  const Reducer& reducer_;
  const Gradients<true> gradients_;
  const Unscale unscale_;
  int changes_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
