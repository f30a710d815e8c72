// How the tuned kernel lays rows over a wave of 64 lanes.
#pragma once

// From the include path, so that the simulator can put its models here.
#include <cdna.hpp>

#include "gpu/faults.hpp"
#include "gpu/reduce.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

inline constexpr int cdna_lanes = 64;

// DPP patterns. A DPP row is 16 lanes.
inline constexpr int dpp_swap_neighbours = 0xb1;  // quad_perm:[1,0,3,2]
inline constexpr int dpp_swap_pairs = 0x4e;       // quad_perm:[2,3,0,1]
inline constexpr int dpp_rotate_wave = 0x13c;  // each lane to the next, and the last to the first
inline constexpr int dpp_mirror_row = 0x140;
inline constexpr int dpp_mirror_half_row = 0x141;
inline constexpr int dpp_lane_15_to_next_row = 0x142;
inline constexpr int dpp_lane_31_to_upper_half = 0x143;

// A buffer descriptor: a 48-bit address, a stride of 0, a range in bytes, and a data format.
ROWGRAD_DEVICE gpu::Chunk<16> describe(uint32_t low, uint32_t high, uint32_t bytes) {
  constexpr uint32_t format_32_bits = 4 << 15;
  return {{low, high, bytes, format_32_bits}};
}

ROWGRAD_DEVICE uint32_t high_word(uint64_t address) { return (address >> 32) & 0xffff; }

ROWGRAD_DEVICE gpu::Chunk<16> describe(const void* data, uint32_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  return describe(static_cast<uint32_t>(address), high_word(address), bytes);
}

// Leaves each value's sum over the wave in its last lane. After each step the lanes of a group
// agree, so a mirror pairs the same groups as the shuffles of the shared kernel do.
template <int S>
ROWGRAD_DEVICE void add_to_last_lane(float (&values)[S]) {
  const auto step = [&](auto control) {
    ROWGRAD_UNROLL
    for (int s = 0; s < S; ++s) values[s] += dpp<decltype(control)::value>(values[s]);
  };
  step(std::integral_constant<int, dpp_swap_neighbours>{});
  step(std::integral_constant<int, dpp_swap_pairs>{});
  step(std::integral_constant<int, dpp_mirror_half_row>{});
  step(std::integral_constant<int, dpp_mirror_row>{});
  step(std::integral_constant<int, dpp_lane_15_to_next_row>{});
  step(std::integral_constant<int, dpp_lane_31_to_upper_half>{});
}

// The whole wave holds a segment, N elements a lane, in each of its slots. A row is one segment,
// or if it is wider than 256, two or four.
//
// Lane k is the steward of slot k. It reads the slot's row or term, works out its address, and
// takes its square roots and divisions; so each of those is one instruction for all the slots.
// The wave then reads what it needs from the steward into scalar registers.
template <int N>
class Segments {
 public:
  static constexpr int slots = lane_values / N;
  static constexpr int length = cdna_lanes * N;

  ROWGRAD_DEVICE explicit Segments(int32_t width)
      : width_(width), shift_(N < 4 || width <= length ? 0 : (width <= 2 * length ? 1 : 2)) {}

  ROWGRAD_DEVICE int shift() const { return shift_; }
  ROWGRAD_DEVICE int rows() const { return slots >> shift_; }
  ROWGRAD_DEVICE int row(int slot) const { return slot >> shift_; }
  ROWGRAD_DEVICE int segment(int slot) const { return slot & ((1 << shift_) - 1); }
  ROWGRAD_DEVICE int column(int slot) const { return segment(slot) * length + lane() * N; }
  ROWGRAD_DEVICE bool is_inside(int slot) const {
    return column(slot) < static_cast<int>(opaque(width_));
  }

  // `start` is the first element of the row that this lane is steward of. The hardware masks the
  // row's tail and the idle slots, so there is no branch, and every width is a multiple of N, so
  // no access lies across the end of a range.
  template <class T>
  ROWGRAD_DEVICE void load(const void* base, int64_t start, bool active,
                           Pack<T, N> (&packs)[slots]) const {
    constexpr int bytes = Pack<T, N>::bytes;
    const Extent own = extent<T>(base, start, active);
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      packs[s] = bit_cast<Pack<T, N>>(buffer_load<bytes>(own.descriptor(s), lane() * bytes));
    }
  }

  template <class T>
  ROWGRAD_DEVICE void store(void* base, int64_t start, bool active,
                            const Pack<T, N> (&packs)[slots]) const {
    constexpr int bytes = Pack<T, N>::bytes;
    const Extent own = extent<T>(base, start, active);
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      buffer_store(own.descriptor(s), lane() * bytes, bit_cast<gpu::Chunk<bytes>>(packs[s]));
    }
  }

 private:
  // Each segment has its own descriptor, so a table may be of any size.
  struct Extent {
    uint32_t low;
    uint32_t high;
    uint32_t bytes;

    ROWGRAD_DEVICE gpu::Chunk<16> descriptor(int slot) const {
      return describe(read_lane(low, slot), read_lane(high, slot), read_lane(bytes, slot));
    }
  };

  template <class T>
  ROWGRAD_DEVICE Extent extent(const void* base, int64_t start, bool active) const {
    const int first = segment(lane()) * length;
    const uint64_t address = reinterpret_cast<uintptr_t>(base) + (start + first) * sizeof(T);
    const int count = active ? greater(0, lesser(int{length}, width_ - first)) : 0;
    return {opaque(static_cast<uint32_t>(address)), opaque(high_word(address)),
            opaque(count * sizeof(T))};
  }

  int32_t width_;
  int shift_;
};

// A task's terms. Each lane brings the row that it is steward of; those past the last row bring
// the next, where the terms end.
template <int N>
class TaskTerms {
 public:
  const Range all;

  ROWGRAD_DEVICE TaskTerms(const Reducer& reducer, const Segments<N>& segments, const Row& row)
      : all{read_lane(row.first_term, 0), read_lane(row.first_term, cdna_lanes - 1)},
        data_(reducer.workspace.terms.data + all.begin),
        own_(segments.row(lane() % Segments<N>::slots)) {}

  // A steward's term in the set that starts `skip` terms in; zeros past the last. They stay one
  // value until they are used, or the compiler would wait for them in order to take them apart.
  ROWGRAD_DEVICE gpu::Chunk<16> fetch(uint32_t skip) const {
    return buffer_load<16>(describe(data_, all.size() * sizeof(Term)),
                           (skip + own_) * sizeof(Term));
  }

 private:
  const Term* data_;
  uint32_t own_;
};

// A Task for TaskUpdate.
template <int N>
class WaveTask {
 public:
  static constexpr int pack = N;
  static constexpr int slots = Segments<N>::slots;
  static constexpr int keeps = 1;
  using Tile = float[slots][N];

  ROWGRAD_DEVICE WaveTask(const Reducer& reducer, const Gradients& gradients,
                          const Segments<N>& segments, int64_t first_key, int32_t rows,
                          const Row& row, const gpu::Chunk<16>& first_terms)
      : reducer_(reducer),
        gradients_(gradients),
        segments_(segments),
        row_(row),
        active_(segments.row(lane()) < rows),
        id_(active_ ? row.key - first_key : 0),
        terms_(reducer, segments, row),
        first_terms_{first_terms, terms_.fetch(segments.rows())} {}

  static ROWGRAD_DEVICE constexpr int tiles() { return 1; }
  ROWGRAD_DEVICE bool is_active(int) const { return active_; }
  ROWGRAD_DEVICE bool leads(int) const { return active_ && segments_.segment(lane()) == 0; }
  ROWGRAD_DEVICE int64_t id(int) const { return id_; }
  ROWGRAD_DEVICE int column(int slot, int) const { return segments_.column(slot); }

  template <class Value>
  ROWGRAD_DEVICE Value for_slot(const Value (&kept)[keeps], int slot) const {
    return map_words(kept[0], [slot](uint32_t word) { return read_lane(word, slot); });
  }

  template <class T>
  ROWGRAD_DEVICE void load_rows(const void* base, const RowLayout& layout, int, bool,
                                Pack<T, N> (&packs)[slots]) const {
    segments_.load(base, start_of(layout, id_), active_, packs);
  }

  template <class T>
  ROWGRAD_DEVICE void store_rows(void* base, const RowLayout& layout, int,
                                 const Pack<T, N> (&packs)[slots]) const {
    segments_.store(base, start_of(layout, id_), active_, packs);
  }

  ROWGRAD_DEVICE void gradient(int, Tile& result) const {
    const bool one_each = ballot(active_ && row_.terms != 1) == 0;
    Sums sums = {};
    sums = -sums;
    const uint32_t last = reducer_.dtype == DType::fp32 ? stream_terms<float>(result, sums)
                                                        : stream_terms<uint16_t>(result, sums);
    if (one_each) return;
    add(result, last, sums);
    for_each_element<slots, N>([&](int s, int e) { result[s][e] = sums[s * N + e]; });
    take_long_rows(result);
  }

  // Gives each steward its row's sum.
  ROWGRAD_DEVICE void add_across(Tile& terms, int, TileSum&, float (&sums)[keeps]) const {
    float partial[slots];
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      partial[s] = segments_.is_inside(s) ? add_pairs<N>(terms[s]) : identity();
    }
    add_to_last_lane(partial);
    float sum = 0;
    ROWGRAD_UNROLL
    for (int s = slots - 1; s >= 0; --s) {
      sum = dpp<dpp_rotate_wave>(lane() == cdna_lanes - 1 ? partial[s] : sum);
    }
    if (segments_.shift() >= 1) sum += dpp<dpp_swap_neighbours>(sum);
    if (segments_.shift() >= 2) sum += dpp<dpp_swap_pairs>(sum);
    sums[0] = sum;
  }

 private:
  // A vector, so that an index in a scalar register picks a vector register, and not scratch.
  using Sums = float __attribute__((vector_size(lane_values * sizeof(float))));

  // The terms stream through the slots whichever rows own them, so the loads stay full under any
  // skew. One set is added while the next is on its way. The last is left in `values`; returns
  // the number of terms before it.
  template <class T>
  ROWGRAD_DEVICE uint32_t stream_terms(Tile& values, Sums& sums) const {
    Pack<T, N> arriving[slots];
    request(bit_cast<Term>(first_terms_[0]), 0, arriving);
    receive(bit_cast<Term>(first_terms_[0]), arriving, values);
    const uint32_t step = segments_.rows();
    uint32_t done = 0;
    for (gpu::Chunk<16> next = first_terms_[1]; done + step < terms_.all.size(); done += step) {
      const auto term = bit_cast<Term>(next);
      next = terms_.fetch(done + 2 * step);
      request(term, done + step, arriving);
      add(values, done, sums);
      receive(term, arriving, values);
    }
    return done;
  }

  template <class T>
  ROWGRAD_DEVICE void request(const Term& term, uint32_t skip, Pack<T, N> (&packs)[slots]) const {
    const GradientView view = gradients_.of(term);
    segments_.load(view.data, term.start(view.stride),
                   skip + segments_.row(lane()) < terms_.all.size(), packs);
  }

  template <class T>
  ROWGRAD_DEVICE void receive(const Term& term, const Pack<T, N> (&packs)[slots],
                              Tile& values) const {
    if constexpr (sizeof(T) == 4) {
      for_each_element<slots, N>([&](int s, int e) { values[s][e] = as_float(packs[s].words[e]); });
    } else {
      // Before the branch on the format. Else the compiler sees a path on which these are still on
      // their way, and makes fp32 gradients wait for the weights.
      Pack<T, N> arrived[slots];
      ROWGRAD_UNROLL
      for (int s = 0; s < slots; ++s) arrived[s] = awaited(packs[s]);
      widen_packs(reducer_.dtype, arrived, values);
    }
    gradients_.unscale(values);
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      const float scale = as_float(read_lane(term.factor, s));
      ROWGRAD_UNROLL
      for (int e = 0; e < N; ++e) values[s][e] *= scale;
    }
  }

  ROWGRAD_DEVICE void add(const Tile& values, uint32_t skip, Sums& sums) const {
    const uint32_t end = active_ ? row_.first_term + greater(row_.terms, 0) : ~0u;
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      const uint32_t term = terms_.all.begin + skip + segments_.row(s);
      if (term >= terms_.all.end) break;
      // The term's row comes after the slots whose rows have ended.
      const int slot = count_bits(ballot(end <= term)) + segments_.segment(s);
      expect(slot < slots, "every term has a row");
      ROWGRAD_UNROLL
      for (int e = 0; e < N; ++e) sums[slot * N + e] += values[s][e];
    }
  }

  ROWGRAD_DEVICE void take_long_rows(Tile& result) const {
    const bool is_long = active_ && row_.terms < 0;
    const uint64_t long_slots = ballot(is_long);
    if (long_slots == 0) return;
    const Place place = reducer_.partial(is_long ? ~row_.terms : 0, 0, 0);
    Pack<float, N> partials[slots];
    segments_.load(place.base, place.first, is_long, partials);
    for_each_element<slots, N>([&](int s, int e) {
      if (((long_slots >> s) & 1) != 0) result[s][e] = as_float(partials[s].words[e]);
    });
  }

  const Reducer& reducer_;
  const Gradients& gradients_;
  const Segments<N>& segments_;
  const Row row_;
  const bool active_;
  const int64_t id_;
  const TaskTerms<N> terms_;
  const gpu::Chunk<16> first_terms_[2];
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
