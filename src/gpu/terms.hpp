// The loop at the heart of every sum: of a bag's rows, or of a row's gradients.
//
// One lane, the term's steward, reads a lookup, checks it and works out where its row lies. So that
// work costs one instruction for a whole wave of lookups. The group then takes the terms from their
// stewards in order, several at a time, and each lane loads its own quad of each.
#pragma once

#include "gpu/quads.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

template <bool Lean>
struct Term {
  Start<Lean> start{};  // nowhere, if it takes no part
  float scale = 1;
};

// Where terms lie, and what is done to them as they are loaded.
struct Source {
  uintptr_t origin;
  Format format;  // whole if the origin and the width allow it
  int32_t width;
  bool scales;  // if not, every term's scale is 1
  Unscale unscale;
  bool changes_terms = any(scales || !unscale.changes_nothing());

  // The whole wave calls this with its terms.
  template <bool Lean>
  ROWGRAD_DEVICE Format format_of(const Term<Lean>& own) const {
    return {format.dtype, Lean || (format.is_whole && !any(own.start.is_odd()))};
  }

  ROWGRAD_DEVICE uintptr_t origin_at(int column) const {
    return opaque_address(origin +
                          uint64_t{element_bytes(format.dtype)} * static_cast<uint32_t>(column));
  }
};

template <int S>
ROWGRAD_DEVICE void unscale(const Unscale& by, Quad (&values)[S]) {
  if (by.changes_nothing()) return;
  if (!by.clamps()) return unrolled<S>([&](int s) { values[s] *= by.factor; });
  unrolled<S>(
      [&](int s) { unrolled<4>([&](int e) { values[s].of[e] = unscaled(values[s].of[e], by); }); });
}

// What is done to terms that have been loaded. The whole wave calls scale_of(slot).
template <int S, class ScaleOf>
ROWGRAD_DEVICE void adjust(const Source& source, Quad (&values)[S], const ScaleOf& scale_of) {
  if (!source.changes_terms) return;
  unscale(source.unscale, values);
  if (source.scales) unrolled<S>([&](int s) { values[s] *= scale_of(s); });
}

// Each lane brings the term that it is steward of, and loads those of the lanes from `steward` on,
// each from the lane's own origin. Says where each came from.
template <bool Lean, int S>
ROWGRAD_DEVICE void load_terms(const Source& source, const Term<Lean>& own, int steward,
                               uintptr_t origin, const Room& room, Place (&places)[S],
                               Quad (&values)[S]) {
  unrolled<S>([&](int s) {
    places[s] = from_lane(own.start, steward + s).place(origin, source.format.dtype, room);
  });
  load<Reuse::likely>(source.format_of(own), places, values);
  adjust(source, values, [&](int s) { return from_lane(own.scale, steward + s); });
}

// Each group walks a range of lookups, which may be empty, for the quad at `column`. The whole wave
// calls term_at(position, is_inside), and each lane visit(position, quad) for the terms that take
// part, in order. A group has at least `Depth` lanes.
template <int Depth, class TermAt, class Visit>
ROWGRAD_DEVICE void for_each_term(const Source& source, const Groups& groups, Range range,
                                  int column, const TermAt& term_at, const Visit& visit) {
  constexpr bool lean = std::is_same_v<decltype(term_at(0u, false)), Term<true>>;
  // Lanes past the end of a lean row repeat its last quad.
  const uintptr_t origin = source.origin_at(lean ? lesser(column, source.width - 4) : column);
  const Room room = lean ? Room::whole() : Room::of(source.width - column);
  uint32_t first = range.begin;
  int left = static_cast<int>(range.size());
  ROWGRAD_NO_UNROLL
  do {
    const bool is_inside = groups.seat() < left;
    const auto own = term_at(first + groups.seat(), is_inside);
    const int end = groups.first_lane() + lesser(left, groups.size());
    int steward = groups.first_lane();
    const auto position = [&](int k) { return first + (steward - groups.first_lane()) + k; };

    // While every group has terms left that need no arithmetic, no load needs a test.
    const auto walk_plainly = [&](auto constant) {
      constexpr DType dtype = decltype(constant)::value;
      constexpr int bytes = dtype == DType::fp32 ? 16 : 8;
      ROWGRAD_NO_UNROLL
      for (; !any(steward + Depth > end); steward += Depth) {
        Bits bits[Depth];
        unrolled<Depth>([&](int k) {
          const uintptr_t address = from_lane(own.start, steward + k).address(origin, dtype);
          bits[k] = pad_bits(load_always<bytes>(reinterpret_cast<const void*>(address)));
        });
        Quad values[Depth];
        widen(dtype, bits, values);
        unrolled<Depth>([&](int k) { visit(position(k), values[k]); });
      }
    };
    if constexpr (lean) {
      if (!any(source.changes_terms || (is_inside && !own.start.is_present()))) {
        with_dtype(source.format.dtype, walk_plainly);
      }
    }

    ROWGRAD_NO_UNROLL
    for (; any(steward < end); steward += 4) {
      Place places[4];
      Quad values[4];
      load_terms(source, own, steward, origin, room, places, values);
      unrolled<4>([&](int k) {
        if (places[k].is_active) visit(position(k), values[k]);
      });
    }
    first += groups.size();
    left -= groups.size();
  } while (any(left > 0));
}

// For a range of at most one run.
template <int Depth, class TermAt>
ROWGRAD_DEVICE Quad sum_terms(const Source& source, const Groups& groups, Range range, int column,
                              const TermAt& term_at) {
  Quad sum = Quad::all(identity());
  for_each_term<Depth>(source, groups, range, column, term_at,
                       [&](uint32_t, const Quad& term) { sum += term; });
  return sum;
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
