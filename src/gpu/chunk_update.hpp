// The sink that takes each row through an optimizer. rows.hpp shows which lane holds what.
//
// An optimizer has work for each element, and work for each row, such as row-wise Adagrad's square
// root and division. A row's leader does the latter, so one instruction serves all the turn's rows:
//
//   every lane    asks for its quads of the weights and state, and sums those of the gradient
//   every lane    measures its elements, and the group adds the results across each row
//   each leader   gets its row's sum, and works out the row's rate
//   every lane    takes the rates from the leaders, applies the step, rounds and stores
#pragma once

#include "core/addresser.hpp"
#include "gpu/rows.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// The third state is left out. It has one value for each row, which needs no alignment.
inline bool are_aligned(const Buffers& buffers) {
  return Forms::suits(buffers.weights) && Forms::suits(buffers.state[0]) &&
         Forms::suits(buffers.state[1]);
}

// Calls visit(Tag<Method>) with the optimizer that takes this step in the fewest instructions.
template <class Visit>
void with_method(const Layout& layout, const Step& step, const Visit& visit) {
  bool is_plain = layout.optimizer == OptimizerKind::rowwise_adagrad;
  for (const TableLayout& table : layout.tables) {
    is_plain &=
        PlainRowwiseAdagrad::serves(step.optimizer != nullptr ? *step.optimizer : table.optimizer);
  }
  is_plain ? visit(Tag<PlainRowwiseAdagrad>{}) : Optimizers::at(layout.optimizer, visit);
}

// Rows that fit one tile are read once and stay in registers. Wider ones take a pass over their
// tiles for each phase of the optimizer, and sum the gradient again for the tiles that were not
// saved.
template <class Method, bool Lean>
class ChunkUpdate {
 public:
  ROWGRAD_DEVICE ChunkUpdate(const Buffers& buffers, const TableLayout& table, const Rule& rule,
                             RowChunk<Lean>& chunk)
      : buffers_(buffers),
        table_(table),
        rule_(rule),
        chunk_(chunk),
        weights_(buffers.weights, table.weights, table.width, table.dtype, Lean) {}

  template <class Shared>
  ROWGRAD_DEVICE void run(Shared& saved) {
    if constexpr (row_state_index<Method> >= 0) {
      own_.row_state = as_float(load_if<4>(chunk_.has_row(), row_state()).words[0]);
    }
    own_.begin(rule_);
    if (is_stochastic()) {
      const int64_t key = Addresser(table_, buffers_).key(chunk_.has_row() ? chunk_.id() : 0);
      noise_key_ = row_noise_key(rule_, table_, key) + chunk_.own_column();
    }
    do {
      take_turn(saved);
    } while (chunk_.next_turn());
    if constexpr (row_state_index<Method> >= 0) {
      store_if<4>(chunk_.is_first_leader(), row_state(), {{as_bits(own_.row_state)}});
    }
  }

 private:
  static constexpr bool has_state1 = Method::shape1 == StateShape::element;
  static constexpr bool has_state2 = Method::shape2 == StateShape::element;
  using Tile = Quad[lane_quads];
  using Starts = Start<Lean>[lane_quads];

  // Passes 0 and 1 measure, and pass 2 applies the step. Narrow rows do all three in the last.
  template <class Shared>
  ROWGRAD_DEVICE void take_turn(Shared& saved) {
    const bool wide = chunk_.tiles() > 1;
    bool is_first_pass = true;
    ROWGRAD_NO_UNROLL
    for (int pass = wide ? 0 : 2; pass <= 2; ++pass) {
      if ((pass == 0 && !runs<0>()) || (pass == 1 && !runs<1>())) continue;
      TileSum earlier[2];
      chunk_.for_each_tile([&](int tile) {
        Starts starts[3];
        Bits weights[lane_quads];
        // The rows are asked for first, so that they arrive while the gradient is summed.
        const bool needed = pass > 0 || !Method::opens_with_gradient_alone(rule_);
        fetch(weights_, needed, starts[0], weights);
        if constexpr (has_state1) load_state(0, needed, starts[1], state1_);
        if constexpr (has_state2) load_state(1, needed, starts[2], state2_);
        sum_gradient(saved, tile, is_first_pass, pass == 2);
        widen(weights_.format.dtype, weights, weight_);
        if (pass == 0 || !wide) measure<0>(tile, earlier);
        if (pass == 1 || !wide) measure<1>(tile, earlier);
        if (pass < 2) return;
        apply();
        if (weights_.format.dtype == DType::fp32) {
          store_floats(weights_, starts[0], weight_);
        } else {
          round(weights);
          chunk_.store_rows(weights_, starts[0], weights);
        }
        if constexpr (has_state1) store_floats(state(0), starts[1], state1_);
        if constexpr (has_state2) store_floats(state(1), starts[2], state2_);
      });
      is_first_pass = false;
    }
  }

  ROWGRAD_DEVICE void sum_gradient(gpu::Nothing&, int, bool, bool) { chunk_.gradient(gradient_); }

  ROWGRAD_DEVICE void sum_gradient(SavedTiles& saved, int tile, bool is_first_pass,
                                   bool is_last_pass) {
    if (!is_first_pass && tile < SavedTiles::tiles) {
      return unrolled<lane_quads>([&](int q) { gradient_[q] = read(saved.at(tile, q)); });
    }
    chunk_.gradient(gradient_);
    if (is_last_pass || tile >= SavedTiles::tiles) return;
    unrolled<lane_quads>([&](int q) { write(saved.at(tile, q), gradient_[q]); });
  }

  template <int Index>
  ROWGRAD_DEVICE bool runs() const {
    return sums_in<Method, Index> != 0 && Method::runs(Phase<Index>{}, rule_);
  }

  ROWGRAD_DEVICE bool is_stochastic() const {
    return weights_.format.dtype != DType::fp32 && rule_.rounding == Rounding::stochastic;
  }

  ROWGRAD_DEVICE float* row_state() const {
    return Addresser(table_, buffers_).state(row_state_index<Method>)[chunk_.id()];
  }

  ROWGRAD_DEVICE Matrix state(int state_index) const {
    return {buffers_.state[state_index], table_.state[state_index], chunk_.wave_layout.width,
            DType::fp32, Lean};
  }

  ROWGRAD_DEVICE void fetch(const Matrix& matrix, bool needed, Starts& starts,
                            Bits (&bits)[lane_quads]) const {
    chunk_.find_rows(matrix, chunk_.id(), starts, needed);
    chunk_.request_rows(matrix, starts, bits);
  }

  ROWGRAD_DEVICE void load_state(int state_index, bool needed, Starts& starts, Tile& values) const {
    Bits bits[lane_quads];
    fetch(state(state_index), needed, starts, bits);
    widen(DType::fp32, bits, values);
  }

  ROWGRAD_DEVICE void store_floats(const Matrix& matrix, const Starts& starts,
                                   const Tile& values) const {
    Bits bits[lane_quads];
    narrow(DType::fp32, values, bits);
    chunk_.store_rows(matrix, starts, bits);
  }

  // Calls visit(method, element, q, e) for each of this lane's elements. With `HasSums`, `method`
  // is the leader's copy of the optimizer, which knows the row's sums.
  template <bool HasSums, class Visit>
  ROWGRAD_DEVICE void for_each_element(const Visit& visit) const {
    unrolled<lane_quads>([&](int q) {
      Method method;
      if constexpr (HasSums) method = chunk_.from_leader(own_, q);
      unrolled<4>([&](int e) {
        visit(method,
              Element<float>{weight_[q].of[e], gradient_[q].of[e],
                             has_state1 ? state1_[q].of[e] : 0, has_state2 ? state2_[q].of[e] : 0},
              q, e);
      });
    });
  }

  template <int Index>
  ROWGRAD_DEVICE void measure(int tile, TileSum (&earlier)[2]) {
    if constexpr (sums_in<Method, Index> != 0) {
      if (!runs<Index>()) return;
      Tile values[2];
      const auto measure_elements = [&] {
        for_each_element<Index == 1 && Method::sums0 != 0>(
            [&](const Method& method, const Element<float>& element, int q, int e) {
              const Measures<float> own = method.measure(Phase<Index>{}, rule_, element);
              values[0][q].of[e] = own.first;
              values[1][q].of[e] = own.second;
            });
      };
      // The two branches are alike on purpose. Each is compiled knowing the condition, so the
      // settings are tested once and not for each element. With one copy, row-wise Adagrad with
      // decay takes 13% more instructions on sm_90.
      const bool is_gradient = Index == 0 && Method::opens_with_gradient_alone(rule_);
      // NOLINTNEXTLINE(bugprone-branch-clone)
      if (is_gradient) {
        measure_elements();
      } else {
        measure_elements();
      }
      Measures<float> sums{chunk_.add_across(values[0], is_gradient, earlier[0]), 0};
      if constexpr (sums_in<Method, Index> == 2)
        sums.second = chunk_.add_across(values[1], false, earlier[1]);
      if (tile + 1 == chunk_.tiles() && chunk_.is_in_turn())
        own_.use_sums(Phase<Index>{}, rule_, sums);
    }
  }

  ROWGRAD_DEVICE void apply() {
    for_each_element<differs_by_row<Method>>(
        [&](const Method& method, Element<float> element, int q, int e) {
          method.apply(rule_, element);
          weight_[q].of[e] = element.weight;
          state1_[q].of[e] = element.state1;
          state2_[q].of[e] = element.state2;
        });
  }

  ROWGRAD_DEVICE void round(Bits (&bits)[lane_quads]) const {
    if (!is_stochastic()) return narrow(weights_.format.dtype, weight_, bits);
    uint32_t noise_keys[lane_quads];
    unrolled<lane_quads>(
        [&](int q) { noise_keys[q] = chunk_.from_leader(noise_key_, q) + chunk_.column(); });
    const auto round_to = [&](auto type) {
      pack_halves(bits, [&](int q, int e) {
        return round_stochastic(type, weight_[q].of[e], noise(noise_keys[q] + e));
      });
    };
    weights_.format.dtype == DType::fp16 ? round_to(Tag<Half>{}) : round_to(Tag<BFloat16>{});
  }

  const Buffers& buffers_;
  const TableLayout& table_;
  const Rule rule_;
  RowChunk<Lean>& chunk_;
  const Matrix weights_;

  // The optimizer and the noise key of the row that this lane leads.
  Method own_;
  uint32_t noise_key_ = 0;

  Tile weight_;
  Tile gradient_;
  Tile state1_;
  Tile state2_;
};

// The Sink that changes rows in place.
template <class Method>
struct Update {
  static constexpr bool optimizes = !std::is_same_v<Method, Accumulate>;
  static constexpr const char* name = optimizes ? "update_rows" : "accumulate_rows";
  [[maybe_unused]] static constexpr int least_blocks = Method::shape1 == StateShape::element
                                                           ? compiled_tuning.state_blocks
                                                           : compiled_tuning.row_blocks;

  Buffers buffers;

  template <bool Lean, class Shared>
  ROWGRAD_DEVICE void take(const Reducer& reducer, const TableLayout& table, RowChunk<Lean>& chunk,
                           Shared& saved) const {
    const Rule rule = optimizes ? reducer.workspace.rules.constant(table.index) : plain_rule();
    ChunkUpdate<Method, Lean>(buffers, table, rule, chunk).run(saved);
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
