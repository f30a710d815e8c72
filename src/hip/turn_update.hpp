// Takes the rows of one turn of TunedRows through their sums and an optimizer. The order is that of
// gpu/chunk_update.hpp, but the arithmetic is on whole quads, and a row of any width is read once
// and written once.
#pragma once

#include "gpu/chunk_update.hpp"
#include "hip/lookup_reader.hpp"
#include "hip/row_quads.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// What a lane knows of its own row.
struct TurnRow {
  uint32_t number;        // its id, less that of the chunk's first row
  Range lookups;          // empty if there is no row
  uint32_t first_offset;  // of its first lookup's gradient, or nowhere if the row is long
  float first_scale;
  uint32_t noise_key;
};

template <class Method, class Quads>
class TurnUpdate {
  static_assert(Method::shape3 == StateShape::none);

 public:
  ROWGRAD_DEVICE TurnUpdate(const Workspace& workspace, const LookupReader& reader,
                            const Buffers& buffers, const TableLayout& table, uint32_t first_id)
      : workspace_(workspace),
        reader_(reader),
        table_(table),
        rule_(workspace.rules.constant(table.index)),
        weights_(buffers.weights, table.weights, table.dtype, first_id),
        state_{{buffers.state[0], table.state[0], DType::fp32, first_id},
               {buffers.state[1], table.state[1], DType::fp32, first_id}} {}

  // How many rows, from the chunk's first on, lie within all the views. It is at least one.
  ROWGRAD_DEVICE uint32_t reach() const {
    uint64_t strides = table_.weights.stride;
    if (Method::shape1 != StateShape::none) strides |= table_.state[0].stride;
    if (Method::shape2 != StateShape::none) strides |= table_.state[1].stride;
    return greater(BufferView::bytes / 8 >> highest_bit(strides), 1u);
  }

  ROWGRAD_DEVICE uint32_t noise_key(uint32_t id) const {
    return is_stochastic() ? row_noise_key(rule_, table_, id) : 0;
  }

  ROWGRAD_DEVICE void run(const Quads& used, const TurnRow& row) const {
    Turn turn{used, row};
    Offsets weights;
    Offsets state[2];
    const auto fetch = [&](const Rows& rows, Offsets& offsets, Tile& values) {
      used.place(rows.view, rows.start(row), offsets);
      request<Reuse::unlikely>(used, rows.view, offsets, values);
    };
    // The rows are asked for first, so that they arrive while the gradient is summed.
    fetch(weights_, weights, turn.weight);
    if constexpr (has_state1) fetch(state_[0], state[0], turn.state1);
    if constexpr (has_state2) fetch(state_[1], state[1], turn.state2);
    if constexpr (row_state_index<Method> >= 0) {
      const Rows& rows = state_[row_state_index<Method>];
      turn.own.row_state = as_float(rows.view.template load<4>(rows.start(row)).words[0]);
    }
    turn.own.begin(rule_);
    sum_gradient(used, row, turn.gradient);
    widen(used, weights_.view.dtype, turn.weight);
    measure<0>(turn);
    measure<1>(turn);
    turn.template for_each_element<differs_by_row<Method>>(
        [&](const Method& method, Element<Packed> element, int q) {
          method.apply(rule_, element);
          turn.weight[q] = element.weight;
          turn.state1[q] = element.state1;
          turn.state2[q] = element.state2;
        });

    if constexpr (row_state_index<Method> >= 0) {
      const Rows& rows = state_[row_state_index<Method>];
      rows.view.template store<4>({{as_bits(turn.own.row_state)}},
                                  used.is_first_leader() ? rows.start(row) : BufferView::nowhere);
    }
    if constexpr (has_state1) store_floats(used, state_[0].view, state[0], turn.state1);
    if constexpr (has_state2) store_floats(used, state_[1].view, state[1], turn.state2);
    store_weights(turn, weights);
  }

 private:
  static constexpr bool has_state1 = Method::shape1 == StateShape::element;
  static constexpr bool has_state2 = Method::shape2 == StateShape::element;
  using Offsets = typename Quads::Offsets;
  using Tile = Packed[Quads::count];

  // The rows of the table or of a state, from the first row of the chunk on.
  struct Rows {
    BufferView view;
    uint32_t stride;  // in bytes

    ROWGRAD_DEVICE Rows(const void* base, const RowLayout& rows, DType dtype, uint32_t first_id)
        : view{Matrix(base, rows, 0, dtype, true).address(first_id, 0), dtype},
          stride(static_cast<uint32_t>(rows.stride) * element_bytes(dtype)) {}

    ROWGRAD_DEVICE uint32_t start(const TurnRow& row) const {
      return row.lookups.size() > 0 ? row.number * stride : BufferView::nowhere;
    }
  };

  struct Turn {
    const Quads& used;
    const TurnRow& row;
    Method own{};
    Tile weight{};
    Tile gradient{};
    Tile state1{};
    Tile state2{};

    template <bool HasSums, class Visit>
    ROWGRAD_DEVICE void for_each_element(const Visit& visit) const {
      used.for_each([&](int q) {
        visit(HasSums ? used.of_quad(own, q) : Method{},
              Element<Packed>{weight[q], gradient[q], state1[q], state2[q]}, q);
      });
    }
  };

  // The rows of a turn load their first lookups together, then their second, and so on. A long row
  // adds its run sums in place of its lookups. The loops test at their end, since with a test at
  // the top clang copies all the sums in every round.
  ROWGRAD_DEVICE void sum_gradient(const Quads& used, const TurnRow& row, Tile& sums) const {
    const uint32_t lookups = row.lookups.size();
    const uint32_t count = lookups < long_length ? lookups : 0;
    const auto lookup = [&](uint32_t number) {
      return reader_.request(row.lookups.begin + number, number < count);
    };
    Offsets offsets;
    const auto load = [&](uint32_t start, float scale, Tile& values) {
      used.place(reader_.gradient, start, offsets);
      request<Reuse::likely>(used, reader_.gradient, offsets, values);
      reader_.finish(used, values, [&](int q) { return used.of_quad(scale, q); });
    };
    const auto add = [&](const Tile& values) {
      used.where_placed(offsets, [&](int q) { sums[q] = sums[q] + values[q]; });
    };

    SortedLookup next{anything<uint32_t>(), anything<float>()};
    if (any(count > 1)) next = lookup(1);
    load(row.first_offset, row.first_scale, sums);
    if (uint32_t number = fresh(1); any(number < count)) {
      do {
        const uint32_t start = reader_.offset_of(next, number < count);
        const float scale = next.scale;
        next = lookup(++number);
        Tile values;
        load(start, scale, values);
        add(values);
      } while (any(number < count));
    }

    if (any(lookups >= long_length)) {
      const uint32_t runs = summed_runs(lookups);
      const BufferView run_sums{reinterpret_cast<uintptr_t>(workspace_.run_sums.data)};
      const auto place = [&](uint32_t run) {
        const auto quads =
            static_cast<uint32_t>(workspace_.run_sum_index(row.lookups.begin, run, 0));
        used.place(run_sums, run < runs ? 16 * quads : BufferView::nowhere, offsets);
      };
      place(0);
      used.where_placed(offsets, [&](int q) { sums[q] = Packed(identity()); });
      uint32_t run = 0;
      do {
        place(run);
        Tile values;
        request<Reuse::unlikely>(used, run_sums, offsets, values);
        add(values);
      } while (any(++run < runs));
    }
  }

  template <int Index>
  ROWGRAD_DEVICE void measure(Turn& turn) const {
    if constexpr (sums_in<Method, Index> != 0) {
      if (!Method::runs(Phase<Index>{}, rule_)) return;
      float sums[2][Quads::count];
      unrolled<Quads::count>([&](int q) {
        sums[0][q] = anything<float>();
        if (sums_in<Method, Index> == 2) sums[1][q] = anything<float>();
      });
      turn.template for_each_element<Index == 1 && Method::sums0 != 0>(
          [&](const Method& method, const Element<Packed>& element, int q) {
            const Measures<Packed> values = method.measure(Phase<Index>{}, rule_, element);
            sums[0][q] = bit_cast<Quad>(values.first).add_pairs();
            sums[1][q] = bit_cast<Quad>(values.second).add_pairs();
          });
      Measures<float> totals{turn.used.add_across(sums[0]), 0};
      if constexpr (sums_in<Method, Index> == 2) totals.second = turn.used.add_across(sums[1]);
      turn.own.use_sums(Phase<Index>{}, rule_, totals);
    }
  }

  ROWGRAD_DEVICE bool is_stochastic() const {
    return weights_.view.dtype != DType::fp32 && rule_.rounding == Rounding::stochastic;
  }

  static ROWGRAD_DEVICE void store_floats(const Quads& used, const BufferView& view,
                                          const Offsets& offsets, const Tile& values) {
    store_once<16>(used, view, offsets, [&](int q) { return bit_cast<Bits>(values[q]); });
  }

  ROWGRAD_DEVICE void store_weights(const Turn& turn, const Offsets& offsets) const {
    const BufferView& view = weights_.view;
    const Quads& used = turn.used;
    const auto store = [&](DType dtype, const auto& bits_of) {
      if (holds(view.dtype, dtype)) store_once<8>(used, view, offsets, bits_of);
    };
    const auto nearest = [](DType dtype, Packed values) {
      Bits bits[1];
      narrow(dtype, {bit_cast<Quad>(values)}, bits);
      return bits[0];
    };
    const auto noise_key = [&](int q) {
      return used.of_quad(turn.row.noise_key, q) + used.column(q);
    };

    if (holds(view.dtype, DType::fp32)) store_floats(used, view, offsets, turn.weight);
    if (holds(rule_.rounding, Rounding::nearest)) {
      store(DType::fp16, [&](int q) { return nearest(DType::fp16, turn.weight[q]); });
      store(DType::bf16, [&](int q) { return nearest(DType::bf16, turn.weight[q]); });
    }
    if (holds(rule_.rounding, Rounding::stochastic)) {
      store(DType::fp16, [&](int q) {
        const uint32_t first = noise_key(q);
        const uint32_t random[4] = {noise(first), noise(first + 1), noise(first + 2),
                                    noise(first + 3)};
        return nearest(DType::fp16, cut_to_halves(turn.weight[q], random));
      });
      store(DType::bf16, [&](int q) {
        const uint32_t first = noise_key(q);
        Bits bits[1];
        pack_halves(bits, [&](int, int e) {
          return round_stochastic(Tag<BFloat16>{}, turn.weight[q].of[e], noise(first + e));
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
