// Takes the rows that a wave holds through an optimizer.
#pragma once

#include "gpu/packs.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

struct Buffers {
  void* weights;
  float* state[2];
};

// Rows that fit one tile are read once and stay in registers. Wider ones take a pass over their
// tiles for each phase, and sum the gradient again.
//
// The Task decides which lane holds what: see RowTask. A lane has `slots` packs of elements, and
// keeps the optimizer objects of `keeps` rows.
template <class Method, class T, class Task>
class TaskUpdate {
 public:
  ROWGRAD_DEVICE TaskUpdate(const Buffers& buffers, const TableLayout& table, const Rule& rule,
                            const Task& task)
      : buffers_(buffers), table_(table), rule_(rule), task_(task) {}

  ROWGRAD_DEVICE void run() {
    if constexpr (row_slot<Method> >= 0) {
      ROWGRAD_UNROLL
      for (int k = 0; k < keeps; ++k) {
        const bool loads = task_.is_active(k) && !repeats_row(k);
        methods_[k].row_state = as_float(load_if<4>(loads, row_state(k)).words[0]);
      }
    }
    const bool wide = task_.tiles() > 1;
    for (int pass = wide ? 0 : 2; pass <= 2; ++pass) {
      if ((pass == 0 && !runs<0>()) || (pass == 1 && !runs<1>())) continue;
      TileSum earlier[2];
      for (int tile = 0; tile < task_.tiles(); ++tile) {
        // Asked for first, so that they arrive while the gradient is summed.
        request(tile, pass > 0 || !Method::opens_with_gradient_alone(rule_));
        task_.gradient(tile, gradient_);
        share_row_state();
        forget_other_rows(wide);
        if (pass == 0 || !wide) measure<0>(tile, earlier);
        if (pass == 1 || !wide) measure<1>(tile, earlier);
        if (pass == 2) apply(tile);
      }
    }
    if constexpr (row_slot<Method> >= 0) {
      ROWGRAD_UNROLL
      for (int k = 0; k < keeps; ++k) {
        store_if(task_.leads(k), row_state(k), gpu::Chunk<4>{{as_bits(methods_[k].row_state)}});
      }
    }
  }

 private:
  static constexpr int pack = Task::pack;
  static constexpr int slots = Task::slots;
  static constexpr int keeps = Task::keeps;
  static constexpr bool has_state1 = Method::shape1 == StateShape::element;
  static constexpr bool has_state2 = Method::shape2 == StateShape::element;
  using Tile = typename Task::Tile;

  template <int Index>
  ROWGRAD_DEVICE bool runs() const {
    return sums_in<Method, Index> != 0 && Method::runs(Phase<Index>{}, rule_);
  }

  ROWGRAD_DEVICE bool repeats_row(int kept) const {
    return kept > 0 && task_.id(kept) == task_.id(kept - 1);
  }

  // Only the first object of a row loads its state. Sharing it any sooner would wait for the load.
  ROWGRAD_DEVICE void share_row_state() {
    if constexpr (row_slot<Method> >= 0) {
      ROWGRAD_UNROLL
      for (int k = 1; k < keeps; ++k) {
        if (repeats_row(k)) methods_[k].row_state = methods_[k - 1].row_state;
      }
    }
  }

  // Only a wide row takes several passes, and all its objects are alike. Saying so leaves one of
  // them in registers while the gradient is summed.
  ROWGRAD_DEVICE void forget_other_rows(bool wide) {
    ROWGRAD_UNROLL
    for (int k = 1; k < keeps; ++k) {
      const float own_state = methods_[k].row_state;
      methods_[k] = methods_[0];
      if (!wide) methods_[k].row_state = own_state;
    }
  }

  ROWGRAD_DEVICE float* row_state(int kept) const {
    constexpr int slot = row_slot<Method>;
    return buffers_.state[slot] + start_of(table_.state[slot], task_.id(kept));
  }

  ROWGRAD_DEVICE void request(int tile, bool needed) {
    task_.load_rows(buffers_.weights, table_.weights, tile, needed, weights_);
    if constexpr (has_state1)
      task_.load_rows(buffers_.state[0], table_.state[0], tile, needed, state1_);
    if constexpr (has_state2)
      task_.load_rows(buffers_.state[1], table_.state[1], tile, needed, state2_);
  }

  ROWGRAD_DEVICE Element<float> element(int s, int e) const {
    return {from_bits<T>(weights_[s].bits(e)), gradient_[s][e],
            has_state1 ? as_float(state1_[s].bits(e)) : 0,
            has_state2 ? as_float(state2_[s].bits(e)) : 0};
  }

  template <int Index>
  ROWGRAD_DEVICE void measure_elements(Tile (&terms)[2]) const {
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      const Method method = task_.for_slot(methods_, s);
      ROWGRAD_UNROLL
      for (int e = 0; e < pack; ++e) {
        const Terms<float> own = method.measure(Phase<Index>{}, rule_, element(s, e));
        terms[0][s][e] = own.first;
        terms[1][s][e] = own.second;
      }
    }
  }

  template <int Index>
  ROWGRAD_DEVICE void measure(int tile, TileSum (&earlier)[2]) {
    if constexpr (sums_in<Method, Index> != 0) {
      if (!runs<Index>()) return;
      Tile terms[2];
      // Two copies, so that the settings are tested once and not for each element.
      // NOLINTNEXTLINE(bugprone-branch-clone)
      if (Index == 0 && Method::opens_with_gradient_alone(rule_)) {
        measure_elements<Index>(terms);
      } else {
        measure_elements<Index>(terms);
      }
      constexpr int last = sums_in<Method, Index> - 1;
      float sums[2][keeps];
      task_.add_across(terms[0], tile, earlier[0], sums[0]);
      if constexpr (last == 1) task_.add_across(terms[1], tile, earlier[1], sums[1]);
      if (tile + 1 < task_.tiles()) return;
      ROWGRAD_UNROLL
      for (int k = 0; k < keeps; ++k) {
        methods_[k].settle(Phase<Index>{}, rule_, {sums[0][k], sums[last][k]});
      }
    }
  }

  ROWGRAD_DEVICE void apply(int tile) {
    Tile moved;
    ROWGRAD_UNROLL
    for (int s = 0; s < slots; ++s) {
      const Method method = task_.for_slot(methods_, s);
      ROWGRAD_UNROLL
      for (int e = 0; e < pack; ++e) {
        Element<float> own = element(s, e);
        method.apply(rule_, own);
        moved[s][e] = own.weight;
        state1_[s].set_bits(e, as_bits(own.state1));
        state2_[s].set_bits(e, as_bits(own.state2));
      }
    }
    round(moved, tile);
    task_.store_rows(buffers_.weights, table_.weights, tile, weights_);
    if constexpr (has_state1) task_.store_rows(buffers_.state[0], table_.state[0], tile, state1_);
    if constexpr (has_state2) task_.store_rows(buffers_.state[1], table_.state[1], tile, state2_);
  }

  ROWGRAD_DEVICE void round(const Tile& moved, int tile) {
    if constexpr (sizeof(T) == 2) {
      if (rule_.rounding == Rounding::stochastic) {
        uint32_t keys[keeps];
        ROWGRAD_UNROLL
        for (int k = 0; k < keeps; ++k) keys[k] = row_noise_key(rule_, table_, task_.id(k));
        ROWGRAD_UNROLL
        for (int s = 0; s < slots; ++s) {
          const uint32_t key = task_.for_slot(keys, s) + task_.column(s, tile);
          ROWGRAD_UNROLL
          for (int e = 0; e < pack; ++e) {
            weights_[s].set_bits(e, round_stochastic(Tag<T>{}, moved[s][e], noise(key + e)));
          }
        }
        return;
      }
    }
    for_each_element<slots, pack>(
        [&](int s, int e) { weights_[s].set_bits(e, to_bits<T>(moved[s][e])); });
  }

  const Buffers& buffers_;
  const TableLayout& table_;
  const Rule& rule_;
  const Task& task_;
  Method methods_[keeps];
  Tile gradient_;
  Pack<T, pack> weights_[slots];
  Pack<float, pack> state1_[slots];
  Pack<float, pack> state2_[slots];
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
