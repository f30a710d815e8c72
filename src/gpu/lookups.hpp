// The loop at the heart of every sum: of a bag's rows going forward, and of a row's gradients going
// backward.
//
// Before a row can be loaded, its lookup must be read and checked, and its address worked out. If
// every lane of a group did that, they would all repeat the same work. So each lane does it for a
// different lookup, whose leader it is, and one instruction serves a whole wave of lookups. The
// group then takes the addresses from the leaders in order, by shuffles:
//
//              lane 0      lane 1      lane 2      ...
//   prepare    lookup 0    lookup 1    lookup 2          one load of ids, one check
//   turn 0     quad 0      quad 1      quad 2            of lookups 0 to 3, four loads in flight
//   turn 1     quad 0      quad 1      quad 2            of lookups 4 to 7
//
// Each lane adds its own quads in the order of the lookups, which gives the reference's bits.
#pragma once

#include "gpu/quads.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// What a leader works out: where the lookup's row or gradient starts, and what multiplies it.
template <bool Lean>
struct Lookup {
  Start<Lean> start{};  // absent if the lookup takes no part, as with padding or a bad id
  float scale = 1;
};

// The rows that lookups point into, and what is done to their values as they are loaded.
struct Source {
  uintptr_t origin;
  Format format;  // whole if the origin and the width allow it
  int32_t width;
  bool scales;  // if not, every lookup's scale is 1
  Unscale unscale;
  // The vote tells the compiler that all lanes agree. Room::of says what that saves.
  bool changes_values = any(scales || !unscale.changes_nothing());

  // The whole wave calls this. One misaligned row makes all lanes load single elements.
  template <bool Lean>
  ROWGRAD_DEVICE Format format_of(const Lookup<Lean>& own) const {
    return {format.dtype, Lean || (format.is_whole && !any(own.start.is_odd()))};
  }

  ROWGRAD_DEVICE uintptr_t origin_at(int column) const {
    return address_of_column(origin, format.dtype, column);
  }
};

template <int S>
ROWGRAD_DEVICE void unscale(const Unscale& by, Quad (&values)[S]) {
  if (by.changes_nothing()) return;
  if (!by.clamps()) return unrolled<S>([&](int q) { values[q] *= by.factor; });
  unrolled<S>(
      [&](int q) { unrolled<4>([&](int e) { values[q].of[e] = unscaled(values[q].of[e], by); }); });
}

// Applies the loss scale and the lookups' own scales. The whole wave calls scale_of(quad).
template <int S, class ScaleOf>
ROWGRAD_DEVICE void adjust(const Source& source, Quad (&values)[S], const ScaleOf& scale_of) {
  if (!source.changes_values) return;
  unscale(source.unscale, values);
  if (source.scales) unrolled<S>([&](int q) { values[q] *= scale_of(q); });
}

// Loads this lane's quad for each of the lookups that lanes `leader` to `leader + S - 1` have
// prepared. Every lane passes its own lookup in. `places` tells afterwards which were present.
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

// Each group walks its own range of lookups, which may be empty, and each lane loads the quad at
// its `column`. The whole wave calls lookup_at(position, is_inside) to prepare lookups. Each lane
// then calls visit(position, quad), in order, for those that take part. A group must have at least
// `Depth` lanes.
template <int Depth, class LookupAt, class Visit>
ROWGRAD_DEVICE void for_each_lookup(const Source& source, const Groups& groups, Range range,
                                    int column, const LookupAt& lookup_at, const Visit& visit) {
  constexpr bool lean = std::is_same_v<decltype(lookup_at(0u, false)), Lookup<true>>;
  // Lanes past the end of a lean row load its last quad again, so that they need no test.
  const uintptr_t origin = source.origin_at(lean ? lesser(column, source.width - 4) : column);
  const Room room = lean ? Room::whole() : Room::of(source.width - column);
  uint32_t first = range.begin;
  int left = static_cast<int>(range.size());
  do {
    const bool is_inside = groups.lane_in_group() < left;
    const auto own = lookup_at(first + groups.lane_in_group(), is_inside);
    const int end = groups.first_lane() + lesser(left, groups.size());
    int leader = groups.first_lane();
    const auto position = [&](int k) { return first + (leader - groups.first_lane()) + k; };

    // The fast path, for as long as every group has `Depth` more lookups, all present and unscaled.
    const auto walk_plainly = [&](auto constant) {
      constexpr DType dtype = decltype(constant)::value;
      constexpr int bytes = dtype == DType::fp32 ? 16 : 8;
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

    // The general path takes whatever is left.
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

// Sums a range of at most one run. The order of a longer sum is a tree: see core/summation.hpp.
template <int Depth, class LookupAt>
ROWGRAD_DEVICE Quad sum_lookups(const Source& source, const Groups& groups, Range range, int column,
                                const LookupAt& lookup_at) {
  Quad sum = Quad::all(identity());
  for_each_lookup<Depth>(source, groups, range, column, lookup_at,
                         [&](uint32_t, const Quad& values) { sum += values; });
  return sum;
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
