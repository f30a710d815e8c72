// The loop at the heart of every sum: of a bag's rows, or of a row's gradients.
//
// One lane, the lookup's leader, reads a lookup, checks it and works out where its row lies. So
// that work costs one instruction for a whole wave of lookups. The group then takes the lookups
// from their leaders in order, several at a time, and each lane loads its own quad of each.
#pragma once

#include "gpu/quads.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

template <bool Lean>
struct Lookup {
  Start<Lean> start{};  // nowhere, if it takes no part
  float scale = 1;
};

// Where lookups lie, and what is done to them as they are loaded.
struct Source {
  uintptr_t origin;
  Format format;  // whole if the origin and the width allow it
  int32_t width;
  bool scales;  // if not, every lookup's scale is 1
  Unscale unscale;
  bool changes_values = any(scales || !unscale.changes_nothing());

  // The whole wave calls this with its lookups.
  template <bool Lean>
  ROWGRAD_DEVICE Format format_of(const Lookup<Lean>& own) const {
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
  if (!by.clamps()) return unrolled<S>([&](int q) { values[q] *= by.factor; });
  unrolled<S>(
      [&](int q) { unrolled<4>([&](int e) { values[q].of[e] = unscaled(values[q].of[e], by); }); });
}

// What is done to lookups that have been loaded. The whole wave calls scale_of(quad).
template <int S, class ScaleOf>
ROWGRAD_DEVICE void adjust(const Source& source, Quad (&values)[S], const ScaleOf& scale_of) {
  if (!source.changes_values) return;
  unscale(source.unscale, values);
  if (source.scales) unrolled<S>([&](int q) { values[q] *= scale_of(q); });
}

// Each lane brings the lookup that it is leader of, and loads those of the lanes from `leader` on,
// each from the lane's own origin. Says where each came from.
template <bool Lean, int S>
ROWGRAD_DEVICE void load_lookups(const Source& source, const Lookup<Lean>& own, int leader,
                                 uintptr_t origin, const Room& room, Place (&places)[S],
                                 Quad (&values)[S]) {
  unrolled<S>([&](int q) {
    places[q] = from_lane(own.start, leader + q).place(origin, source.format.dtype, room);
  });
  load<Reuse::likely>(source.format_of(own), places, values);
  adjust(source, values, [&](int q) { return from_lane(own.scale, leader + q); });
}

// Each group walks a range of lookups, which may be empty, for the quad at `column`. The whole wave
// calls lookup_at(position, is_inside), and each lane visit(position, quad) for the lookups that
// take part, in order. A group has at least `Depth` lanes.
template <int Depth, class LookupAt, class Visit>
ROWGRAD_DEVICE void for_each_lookup(const Source& source, const Groups& groups, Range range,
                                    int column, const LookupAt& lookup_at, const Visit& visit) {
  constexpr bool lean = std::is_same_v<decltype(lookup_at(0u, false)), Lookup<true>>;
  // Lanes past the end of a lean row repeat its last quad.
  const uintptr_t origin = source.origin_at(lean ? lesser(column, source.width - 4) : column);
  const Room room = lean ? Room::whole() : Room::of(source.width - column);
  uint32_t first = range.begin;
  int left = static_cast<int>(range.size());
  ROWGRAD_NO_UNROLL
  do {
    const bool is_inside = groups.lane_in_group() < left;
    const auto own = lookup_at(first + groups.lane_in_group(), is_inside);
    const int end = groups.first_lane() + lesser(left, groups.size());
    int leader = groups.first_lane();
    const auto position = [&](int k) { return first + (leader - groups.first_lane()) + k; };

    // While every group has lookups left that need no arithmetic, no load needs a test.
    const auto walk_plainly = [&](auto constant) {
      constexpr DType dtype = decltype(constant)::value;
      constexpr int bytes = dtype == DType::fp32 ? 16 : 8;
      ROWGRAD_NO_UNROLL
      for (; !any(leader + Depth > end); leader += Depth) {
        Bits bits[Depth];
        unrolled<Depth>([&](int k) {
          const uintptr_t address = from_lane(own.start, leader + k).address(origin, dtype);
          bits[k] = pad_bits(load_always<bytes>(reinterpret_cast<const void*>(address)));
        });
        Quad values[Depth];
        widen(dtype, bits, values);
        unrolled<Depth>([&](int k) { visit(position(k), values[k]); });
      }
    };
    if constexpr (lean) {
      if (!any(source.changes_values || (is_inside && !own.start.is_present()))) {
        with_dtype(source.format.dtype, walk_plainly);
      }
    }

    ROWGRAD_NO_UNROLL
    for (; any(leader < end); leader += 4) {
      Place places[4];
      Quad values[4];
      load_lookups(source, own, leader, origin, room, places, values);
      unrolled<4>([&](int k) {
        if (places[k].is_active) visit(position(k), values[k]);
      });
    }
    first += groups.size();
    left -= groups.size();
  } while (any(left > 0));
}

// For a range of at most one run.
template <int Depth, class LookupAt>
ROWGRAD_DEVICE Quad sum_lookups(const Source& source, const Groups& groups, Range range, int column,
                                const LookupAt& lookup_at) {
  Quad sum = Quad::all(identity());
  for_each_lookup<Depth>(source, groups, range, column, lookup_at,
                         [&](uint32_t, const Quad& values) { sum += values; });
  return sum;
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
