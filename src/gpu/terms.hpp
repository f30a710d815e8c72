// Sums consecutive terms into the rows that own them, a wave at a time.
#pragma once

#include "gpu/faults.hpp"
#include "gpu/reduce.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

struct alignas(16) Quad {
  float values[4];
};

// Room in shared memory for a tile for each wave.
template <int Threads>
struct Stage {
  static constexpr int lane_quads = lane_values / 4;

  Quad quads[Threads * lane_quads];

  ROWGRAD_DEVICE Array<Quad> of_wave(int wave) {
    const int size = wave_size() * lane_quads;
    return {quads + int64_t{wave} * size, size};
  }
};

// Rows have unequal numbers of terms, so if each row's lanes loaded its own, most would idle.
// Instead all the lanes load the next terms, whoever owns them, and pass them on through shared
// memory, where each row adds its own in order.
template <int N>
class TermSum {
 public:
  static constexpr int slots = lane_values / N;
  using Tile = float[slots][N];

  const Seating<N, slots> seating;

  ROWGRAD_DEVICE TermSum(const Reducer& reducer, Array<Quad> stage, int32_t width)
      : seating(width), reducer_(reducer), gradients_(reducer), stage_(stage) {}

  // owned(slot) is the part of `all` that belongs to a seat's row. With `one_each`, every row that
  // the caller uses owns one term, which then lands in the right seats already.
  template <class Owned>
  ROWGRAD_DEVICE void sum(Range all, const Owned& owned, bool one_each, int tile,
                          Tile& sums) const {
    for_each_element<slots, N>([&](int s, int e) { sums[s][e] = identity(); });
    if (all.size() == 0) return;
    Packed terms[slots];
    fetch(all, terms);
    for (Range left = all;;) {
      seating.forget();
      Tile values;
      load_terms(terms, left, tile, values);
      if (one_each) {
        for_each_element<slots, N>([&](int s, int e) { sums[s][e] = values[s][e]; });
        return;
      }
      put(values);
      // Only now, so that the next terms can have the registers of the values.
      const uint32_t later = left.begin + seating.rows();
      ROWGRAD_UNROLL
      for (Packed& term : terms) term = {};
      if (later < left.end) fetch({later, left.end}, terms);
      sync_wave();
      seating.forget();
      ROWGRAD_UNROLL
      for (int s = 0; s < slots; ++s) {
        const Range own = owned(s);
        for (uint32_t term = greater(own.begin, left.begin); term < lesser(own.end, later);
             ++term) {
          add((term - left.begin) * seating.row_seats() + seating.seat_in_row(s), sums[s]);
        }
      }
      sync_wave();
      if (later >= left.end) return;
      left.begin = later;
    }
  }

  // Writes a tile to the wave's stage.
  ROWGRAD_DEVICE void put(const Tile& values) const {
    for_each_element<slots, N / 4>([&](int s, int quad) {
      const float* const from = values[s] + int64_t{quad} * 4;
      stage_.set(quad * seating.seats() + seating.seat(s), {{from[0], from[1], from[2], from[3]}});
    });
  }

 private:
  // A Term that the compiler has not taken apart, which would take one more register.
  using Packed = gpu::Chunk<sizeof(Term)>;

  ROWGRAD_DEVICE void add(uint32_t seat, float (&sums)[N]) const {
    ROWGRAD_UNROLL
    for (int quad = 0; quad < N / 4; ++quad) {
      const Quad staged = stage_.get(quad * seating.seats() + seat);
      ROWGRAD_UNROLL
      for (int e = 0; e < 4; ++e) sums[quad * 4 + e] += staged.values[e];
    }
  }

  // Seats past the end repeat the last term, which keeps their unused addresses sound.
  ROWGRAD_DEVICE void fetch(Range range, Packed (&terms)[slots]) const {
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      terms[s] = bit_cast<Packed>(
          reducer_.workspace.terms.get(lesser(range.begin + seating.row(s), range.end - 1)));
    }
  }

  ROWGRAD_DEVICE Place place_of(const Term& term, const void* base, uint32_t stride, int slot,
                                int tile, bool active) const {
    return {base, term.start(stride) + seating.column(slot, tile),
            active ? seating.count(slot, tile) : 0};
  }

  ROWGRAD_DEVICE void load_terms(const Packed (&terms)[slots], Range left, int tile,
                                 Tile& values) const {
    Place places[slots];
    float scales[slots];
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      const auto term = bit_cast<Term>(awaited(terms[s]));
      const GradientView view = gradients_.of(term);
      places[s] = place_of(term, view.data, view.stride, s, tile,
                           static_cast<uint32_t>(seating.row(s)) < left.size());
      scales[s] = awaited(term.is_max != 0 ? 1.0f : as_float(term.factor));
    }
    load_floats(reducer_.dtype, places, values);
    gradients_.unscale(values);
    for_each_element<slots, N>([&](int s, int e) { values[s][e] *= scales[s]; });
    if (!reducer_.has_max) return;
    seating.forget();
    const uint32_t lost = losers(left, tile);
    for_each_element<slots, N>([&](int s, int e) {
      if (((lost >> (s * N + e)) & 1) != 0) values[s][e] = identity();
    });
  }

  // A bit for each element that another id won under max pooling. It takes a slot at a time and
  // reads the term again, so that the other modes pay no registers for it.
  ROWGRAD_DEVICE uint32_t losers(Range left, int tile) const {
    uint32_t lost = 0;
    ROWGRAD_NO_UNROLL
    for (int s = 0; s < slots; ++s) {
      if (static_cast<uint32_t>(seating.row(s)) >= left.size()) break;
      const Term term = reducer_.workspace.terms.get(left.begin + seating.row(s));
      if (term.is_max == 0) continue;
      const GradientView view = gradients_.of(term);
      const Place place[] = {place_of(term, view.winners, view.winner_stride, s, tile, true)};
      Pack<int32_t, N> winners[1];
      load(place, winners);
      ROWGRAD_UNROLL
      for (int e = 0; e < N; ++e)
        lost |= (winners[0].bits(e) != term.factor ? 1u : 0u) << (s * N + e);
    }
    return lost;
  }

  const Reducer& reducer_;
  const Gradients gradients_;
  const Array<Quad> stage_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
