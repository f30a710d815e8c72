// Takes the rows of one step of the tuned kernel through their sums and an optimizer. Each is read
// once and written once, past the caches as far as the hardware allows.
#pragma once

#include "gpu/task_update.hpp"
#include "hip/lookup_reader.hpp"
#include "hip/row_slots.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// What a lane knows of its own row.
struct StepRow {
  uint32_t number;      // its id, from the first of the task
  Range lookups;        // empty if there is no row
  uint32_t first_term;  // in the gradient's window, unless the row is long
  float first_scale;
  uint32_t noise_key;
};

template <class Method, class Slots>
class StepUpdate {
  static_assert(Method::shape3 == StateShape::none);

 public:
  ROWGRAD_DEVICE StepUpdate(const Workspace& workspace, const LookupReader& reader,
                            const Buffers& buffers, const TableLayout& table, uint32_t first_id)
      : workspace_(workspace),
        reader_(reader),
        table_(table),
        rule_(workspace.rules.constant(table.index)),
        weights_(buffers.weights, table.weights, table.dtype, first_id),
        state_{{buffers.state[0], table.state[0], DType::fp32, first_id},
               {buffers.state[1], table.state[1], DType::fp32, first_id}} {}

  // The rows that all the windows hold: at least one.
  ROWGRAD_DEVICE uint32_t reach() const {
    uint64_t strides = table_.weights.stride;
    if (Method::shape1 != StateShape::none) strides |= table_.state[0].stride;
    if (Method::shape2 != StateShape::none) strides |= table_.state[1].stride;
    return greater(Window::bytes / 8 >> highest_bit(strides), 1u);
  }

  ROWGRAD_DEVICE uint32_t noise_key(uint32_t id) const {
    return is_stochastic() ? row_noise_key(rule_, table_, id) : 0;
  }

  ROWGRAD_DEVICE void run(const Slots& used, const StepRow& row) const {
    Step step{used, row};
    Offsets weights;
    Offsets state[2];
    const auto fetch = [&](const Rows& rows, Offsets& offsets, Tile& values) {
      used.place(rows.window, rows.start(row), offsets);
      request<Reuse::unlikely>(used, rows.window, offsets, values);
    };
    // Asked for first, so that they arrive while the gradient is summed.
    fetch(weights_, weights, step.weight);
    if constexpr (has_state1) fetch(state_[0], state[0], step.state1);
    if constexpr (has_state2) fetch(state_[1], state[1], step.state2);
    if constexpr (row_state_index<Method> >= 0) {
      const Rows& rows = state_[row_state_index<Method>];
      step.own.row_state = as_float(rows.window.template load<4>(rows.start(row)).words[0]);
    }
    step.own.begin(rule_);
    sum_gradient(used, row, step.gradient);
    widen(used, weights_.window.dtype, step.weight);
    measure<0>(step);
    measure<1>(step);
    step.template for_each_element<differs_by_row<Method>>(
        [&](const Method& method, Element<Packed> element, int s) {
          method.apply(rule_, element);
          step.weight[s] = element.weight;
          step.state1[s] = element.state1;
          step.state2[s] = element.state2;
        });

    if constexpr (row_state_index<Method> >= 0) {
      const Rows& rows = state_[row_state_index<Method>];
      rows.window.template store<4>({{as_bits(step.own.row_state)}},
                                    used.leads() ? rows.start(row) : Window::nowhere);
    }
    if constexpr (has_state1) store_floats(used, state_[0].window, state[0], step.state1);
    if constexpr (has_state2) store_floats(used, state_[1].window, state[1], step.state2);
    store_weights(step, weights);
  }

 private:
  static constexpr bool has_state1 = Method::shape1 == StateShape::element;
  static constexpr bool has_state2 = Method::shape2 == StateShape::element;
  using Offsets = typename Slots::Offsets;
  using Tile = Packed[Slots::count];

  // Of the table or of a state, from the first row of the task on.
  struct Rows {
    Window window;
    uint32_t stride;  // in bytes

    ROWGRAD_DEVICE Rows(const void* base, const RowLayout& rows, DType dtype, uint32_t first_id)
        : window{Matrix(base, rows, 0, dtype, true).address(first_id, 0), dtype},
          stride(static_cast<uint32_t>(rows.stride) * element_bytes(dtype)) {}

    ROWGRAD_DEVICE uint32_t start(const StepRow& row) const {
      return row.lookups.size() > 0 ? row.number * stride : Window::nowhere;
    }
  };

  struct Step {
    const Slots& used;
    const StepRow& row;
    Method own{};
    Tile weight{};
    Tile gradient{};
    Tile state1{};
    Tile state2{};

    template <bool HasSums, class Visit>
    ROWGRAD_DEVICE void for_each_element(const Visit& visit) const {
      used.for_each([&](int s) {
        visit(HasSums ? used.of_slot(own, s) : Method{},
              Element<Packed>{weight[s], gradient[s], state1[s], state2[s]}, s);
      });
    }
  };

  // The rows of a step take their first terms together, then their second, and so on. The terms of
  // a long row are the sums of its runs.
  //
  // Clang copies the sums in each round of a loop that tests at its top, so these test at the end.
  ROWGRAD_DEVICE void sum_gradient(const Slots& used, const StepRow& row, Tile& sums) const {
    const uint32_t lookups = row.lookups.size();
    const uint32_t terms = lookups < long_length ? lookups : 0;
    const auto lookup = [&](uint32_t term) {
      return reader_.request(row.lookups.begin + term, term < terms);
    };
    Offsets offsets;
    const auto load = [&](uint32_t start, float scale, Tile& values) {
      used.place(reader_.gradient, start, offsets);
      request<Reuse::likely>(used, reader_.gradient, offsets, values);
      reader_.finish(used, values, [&](int s) { return used.of_slot(scale, s); });
    };
    const auto add = [&](const Tile& values) {
      used.where_placed(offsets, [&](int s) { sums[s] = sums[s] + values[s]; });
    };

    Lookup next{anything<uint32_t>(), anything<float>()};
    if (any(terms > 1)) next = lookup(1);
    load(row.first_term, row.first_scale, sums);
    if (uint32_t term = fresh(1); any(term < terms)) {
      ROWGRAD_NO_UNROLL
      do {
        const uint32_t start = reader_.offset_of(next, term < terms);
        const float scale = next.scale;
        next = lookup(++term);
        Tile values;
        load(start, scale, values);
        add(values);
      } while (any(term < terms));
    }

    if (any(lookups >= long_length)) {
      const uint32_t runs = summed_runs(lookups);
      const Window partials{reinterpret_cast<uintptr_t>(workspace_.partials.data)};
      const auto place = [&](uint32_t run) {
        const auto quads = static_cast<uint32_t>(workspace_.partial(row.lookups.begin, run, 0));
        used.place(partials, run < runs ? 16 * quads : Window::nowhere, offsets);
      };
      place(0);
      used.where_placed(offsets, [&](int s) { sums[s] = Packed(identity()); });
      uint32_t run = 0;
      ROWGRAD_NO_UNROLL
      do {
        place(run);
        Tile values;
        request<Reuse::unlikely>(used, partials, offsets, values);
        add(values);
      } while (any(++run < runs));
    }
  }

  template <int Index>
  ROWGRAD_DEVICE void measure(Step& step) const {
    if constexpr (sums_in<Method, Index> != 0) {
      if (!Method::runs(Phase<Index>{}, rule_)) return;
      float sums[2][Slots::count];
      unrolled<Slots::count>([&](int s) {
        sums[0][s] = anything<float>();
        if (sums_in<Method, Index> == 2) sums[1][s] = anything<float>();
      });
      step.template for_each_element<Index == 1 && Method::sums0 != 0>(
          [&](const Method& method, const Element<Packed>& element, int s) {
            const Measures<Packed> terms = method.measure(Phase<Index>{}, rule_, element);
            sums[0][s] = bit_cast<Quad>(terms.first).add_pairs();
            sums[1][s] = bit_cast<Quad>(terms.second).add_pairs();
          });
      Measures<float> totals{step.used.add_across(sums[0]), 0};
      if constexpr (sums_in<Method, Index> == 2) totals.second = step.used.add_across(sums[1]);
      step.own.use_sums(Phase<Index>{}, rule_, totals);
    }
  }

  ROWGRAD_DEVICE bool is_stochastic() const {
    return weights_.window.dtype != DType::fp32 && rule_.rounding == Rounding::stochastic;
  }

  static ROWGRAD_DEVICE void store_floats(const Slots& used, const Window& window,
                                          const Offsets& offsets, const Tile& values) {
    store_once<16>(used, window, offsets, [&](int s) { return bit_cast<Bits>(values[s]); });
  }

  ROWGRAD_DEVICE void store_weights(const Step& step, const Offsets& offsets) const {
    const Window& window = weights_.window;
    const Slots& used = step.used;
    const auto store = [&](DType dtype, const auto& bits_of) {
      if (holds(window.dtype, dtype)) store_once<8>(used, window, offsets, bits_of);
    };
    const auto nearest = [](DType dtype, Packed values) {
      Bits bits[1];
      narrow(dtype, {bit_cast<Quad>(values)}, bits);
      return bits[0];
    };
    const auto noise_key = [&](int s) {
      return used.of_slot(step.row.noise_key, s) + used.column(s);
    };

    if (holds(window.dtype, DType::fp32)) store_floats(used, window, offsets, step.weight);
    if (holds(rule_.rounding, Rounding::nearest)) {
      store(DType::fp16, [&](int s) { return nearest(DType::fp16, step.weight[s]); });
      store(DType::bf16, [&](int s) { return nearest(DType::bf16, step.weight[s]); });
    }
    if (holds(rule_.rounding, Rounding::stochastic)) {
      store(DType::fp16, [&](int s) {
        const uint32_t key = noise_key(s);
        return nearest(DType::fp16,
                       cut_to_halves(step.weight[s],
                                     {noise(key), noise(key + 1), noise(key + 2), noise(key + 3)}));
      });
      store(DType::bf16, [&](int s) {
        const uint32_t key = noise_key(s);
        Bits bits[1];
        pack_halves(bits, [&](int, int e) {
          return round_stochastic(Tag<BFloat16>{}, step.weight[s].of[e], noise(key + e));
        });
        return bits[0];
      });
    }
  }

  const Workspace& workspace_;
  const LookupReader& reader_;
  const TableLayout& table_;
  const Rule rule_;
  const Rows weights_;
  const Rows state_[2];
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
