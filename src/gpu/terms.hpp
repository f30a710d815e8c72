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

  // `owned` is the part of `all` that belongs to each seat's row. With `one_each`, every row that
  // the caller uses owns one term, which then lands in the right seats already.
  ROWGRAD_DEVICE void sum(Range all, const Range (&owned)[slots], bool one_each, int tile,
                          Tile& sums) const {
    for_each_element<slots, N>([&](int s, int e) { sums[s][e] = identity(); });
    if (all.size() == 0) return;
    Term next[slots];
    fetch(all, next);
    for (Range left = all; left.begin < left.end; left.begin += seating.rows()) {
      seating.forget();
      Term terms[slots];
      ROWGRAD_UNROLL
      for (int s = 0; s < slots; ++s) terms[s] = next[s];
      const uint32_t later = left.begin + seating.rows();
      if (later < left.end) fetch({later, left.end}, next);

      Tile values;
      load_terms(terms, left.size(), tile, values);
      if (one_each) {
        for_each_element<slots, N>([&](int s, int e) { sums[s][e] = values[s][e]; });
        return;
      }
      put(values);
      sync_wave();
      ROWGRAD_UNROLL
      for (int s = 0; s < slots; ++s) {
        for (uint32_t term = greater(owned[s].begin, left.begin);
             term < lesser(owned[s].end, later); ++term) {
          add((term - left.begin) * seating.row_seats() + seating.seat_in_row(s), sums[s]);
        }
      }
      sync_wave();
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
  ROWGRAD_DEVICE void add(uint32_t seat, float (&sums)[N]) const {
    ROWGRAD_UNROLL
    for (int quad = 0; quad < N / 4; ++quad) {
      const Quad staged = stage_.get(quad * seating.seats() + seat);
      ROWGRAD_UNROLL
      for (int e = 0; e < 4; ++e) sums[quad * 4 + e] += staged.values[e];
    }
  }

  // Seats past the end repeat the last term, which keeps their unused addresses sound.
  ROWGRAD_DEVICE void fetch(Range range, Term (&terms)[slots]) const {
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      terms[s] = reducer_.workspace.terms.get(lesser(range.begin + seating.row(s), range.end - 1));
    }
  }

  ROWGRAD_DEVICE Place place_of(const Term& term, const void* base, uint32_t stride, int slot,
                                int tile, bool active) const {
    return {base, term.start(stride) + seating.column(slot, tile),
            active ? seating.count(slot, tile) : 0};
  }

  ROWGRAD_DEVICE void load_terms(const Term (&terms)[slots], uint32_t count, int tile,
                                 Tile& values) const {
    Place places[slots];
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      const GradientView view = gradients_.of(terms[s]);
      places[s] = place_of(terms[s], view.data, view.stride, s, tile,
                           static_cast<uint32_t>(seating.row(s)) < count);
    }
    load_floats(reducer_.dtype, places, values);
    gradients_.unscale(values);
    for_each_element<slots, N>([&](int s, int e) {
      values[s][e] *= terms[s].is_max != 0 ? 1.0f : as_float(terms[s].factor);
    });
    if (!reducer_.has_max) return;

    seating.forget();
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      const Term& term = terms[s];
      const GradientView view = gradients_.of(term);
      const Place place[] = {place_of(term, view.winners, view.winner_stride, s, tile,
                                      term.is_max != 0 && places[s].count > 0)};
      Pack<int32_t, N> winners[1];
      load(place, winners);
      ROWGRAD_UNROLL
      for (int e = 0; e < N; ++e) {
        if (term.is_max != 0 && winners[0].bits(e) != term.factor) values[s][e] = identity();
      }
    }
  }

  const Reducer& reducer_;
  const Gradients gradients_;
  const Array<Quad> stage_;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
