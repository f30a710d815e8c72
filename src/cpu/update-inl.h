// The phased update serves every optimizer. One worker takes its summed rows through the
// optimizer's phases (core/optimizers-inl.h), several rows together:
//
//                        rows 0 to 7    rows 8 to 15   ...
//   load row state            1              5
//   measure, phase 0          2              6
//   measure, phase 1          3              7
//   apply, and prefetch       4              8
//
// The rows of a phase are independent, which hides the latency of their sums, square roots and
// divisions. Narrow rows also share vectors in their sums: see fold_rows.

template <class T>
ROWGRAD_INLINE bool is_stochastic(const Rule& rule) {
  return sizeof(T) == 2 && rule.rounding == Rounding::stochastic;
}

// Stores values_at(extent, column) in the 16-bit weights of row `id`, rounded stochastically.
template <class T, class ValuesAt>
ROWGRAD_INLINE void store_stochastic(const Target& target, const Rule& rule, int64_t id, T* row,
                                     ptrdiff_t width, const ValuesAt& values_at) {
  if constexpr (sizeof(T) == 2) {
    const Bits first = Bits(row_noise_key(rule, target.table, target.rows().key(id))) +
                       Bits(hn::Iota(bits_tag, 0));
    across(width, [&](auto extent, ptrdiff_t column) HWY_ATTR {
      const Bits random = noise(first + Bits(static_cast<uint32_t>(column)));
      store_shorts(extent, round_stochastic(Tag<T>{}, values_at(extent, column), random),
                   row + column);
    });
  }
}

template <class Method, class T>
struct PhasedUpdate {
  static constexpr bool has_state1 = Method::shape1 == StateShape::element;
  static constexpr bool has_state2 = Method::shape2 == StateShape::element;
  static constexpr int row_state = row_state_index<Method>;
  static constexpr int32_t element_bytes = sizeof(T) + 4 * (has_state1 + has_state2);

  const Target& target;
  // Vector stores may alias anything, so the loops read copies. References would add 30% to the
  // instructions of Adam on `zipf`.
  const SummedRows rows;
  const Rule rule = target.rule;
  const ptrdiff_t width = target.table.width;
  // This many rows are read before the first of them is applied, so prefetch must pass them all.
  const ptrdiff_t measured =
      reads_rows<0>() || reads_rows<1>() ? rows_per_phase(target.table.width) : 0;
  const ptrdiff_t ahead = measured + rows_ahead(4096, target.table.width* element_bytes);
  const StridedRows<T> weights = target.rows().template weights<T>();
  const StridedRows<float> states[max_states]{state_rows(0), state_rows(1), state_rows(2)};

  ROWGRAD_INLINE void update() const {
    // Each row has an optimizer object. An array of them would be initialised whole in every call.
    alignas(Method) std::byte room[max_phase_rows * sizeof(Method)];
    auto* const methods = reinterpret_cast<Method*>(room);
    const ptrdiff_t most = measured > 0 ? measured : max_phase_rows;
    for (ptrdiff_t first = 0; first < rows.count; first += most) {
      const ptrdiff_t count = lesser(most, rows.count - first);
      for (ptrdiff_t at = 0; at < count; ++at) start(methods + at, first + at);
      measure<0>(methods, first, count);
      measure<1>(methods, first, count);
      for (ptrdiff_t at = 0; at < count; ++at) {
        prefetch_row(later(first + at, ahead));
        apply(methods[at], first + at);
      }
    }
  }

  struct Row {
    T* weight;
    const float* gradient;
    float* state1;
    float* state2;

    template <class Extent>
    ROWGRAD_INLINE Element<Floats> at(Extent extent, ptrdiff_t column) const {
      return {load(extent, weight + column), load(extent, gradient + column),
              has_state1 ? load(extent, state1 + column) : Floats(0.0f),
              has_state2 ? load(extent, state2 + column) : Floats(0.0f)};
    }
  };

  ROWGRAD_INLINE StridedRows<float> state_rows(int index) const {
    // dense_gradient has null states, whatever offsets its tables give them.
    if (Method::shape1 == StateShape::none || (index == 2 && row_state != 2)) return {};
    return target.rows().state(index);
  }

  ROWGRAD_INLINE Row row_at(ptrdiff_t index) const {
    const int64_t id = rows.ids[index];
    return {weights[id], rows.gradients[index], states[0][id], states[1][id]};
  }

  ROWGRAD_INLINE ptrdiff_t later(ptrdiff_t index, ptrdiff_t distance) const {
    return lesser<ptrdiff_t>(index + distance, rows.known - 1);
  }

  ROWGRAD_INLINE void prefetch_row(ptrdiff_t index) const {
    const Row row = row_at(index);
    const ptrdiff_t columns = lesser<ptrdiff_t>(width, 1024);  // the hardware follows a longer row
    prefetch(row.weight, columns);
    // Squares are cached only where gradient rows are reused, and so likely to be in a cache.
    if (rows.squares == nullptr) prefetch(row.gradient, columns);
    if constexpr (has_state1) prefetch(row.state1, columns);
    if constexpr (has_state2) prefetch(row.state2, columns);
  }

  ROWGRAD_INLINE void start(Method* method, ptrdiff_t index) const {
    new (method) Method;
    if constexpr (row_state >= 0) {
      method->row_state = *states[row_state][rows.ids[index]];
      __builtin_prefetch(states[row_state][rows.ids[later(index, max_phase_rows)]]);
    }
    method->begin(rule);
  }

  // Whether a phase has sums to take from the rows. Those of phase 0 may have come with them.
  template <int Index>
  ROWGRAD_INLINE bool reads_rows() const {
    return sums_in<Method, Index> > 0 && Method::runs(Phase<Index>{}, rule) &&
           (Index > 0 || rows.squares == nullptr);
  }

  template <int Index>
  ROWGRAD_INLINE void measure(Method* methods, ptrdiff_t first, ptrdiff_t count) const {
    if constexpr (constexpr int sums = sums_in<Method, Index>; sums > 0) {
      if (!Method::runs(Phase<Index>{}, rule)) return;
      if (reads_rows<Index>()) {
        sum_across<sums>(count, width, rows.scratch, [&](ptrdiff_t at) HWY_ATTR {
          return
              [this, method = methods[at], row = row_at(first + at)](auto extent, ptrdiff_t column)
                  HWY_ATTR { return method.measure(Phase<Index>{}, rule, row.at(extent, column)); };
        });
      }
      const float* totals = reads_rows<Index>() ? rows.scratch : rows.squares + first;
      for (ptrdiff_t at = 0; at < count; ++at, totals += sums) {
        methods[at].use_sums(Phase<Index>{}, rule, {totals[0], totals[sums - 1]});
      }
    }
  }

  ROWGRAD_INLINE void apply(const Method method, ptrdiff_t index) const {
    const Row row = row_at(index);
    if constexpr (row_state >= 0) *states[row_state][rows.ids[index]] = method.row_state;
    const auto new_weights = [&](auto extent, ptrdiff_t column) HWY_ATTR {
      Element<Floats> element = row.at(extent, column);
      method.apply(rule, element);
      if constexpr (has_state1) store(extent, element.state1, row.state1 + column);
      if constexpr (has_state2) store(extent, element.state2, row.state2 + column);
      return element.weight;
    };
    if (is_stochastic<T>(rule)) {
      return store_stochastic(target, rule, rows.ids[index], row.weight, width, new_weights);
    }
    // Four vectors in a turn save 3% of Adam's instructions on `zipf`.
    across<4>(width, [&](auto extent, ptrdiff_t column) HWY_ATTR {
      store(extent, new_weights(extent, column), row.weight + column);
    });
  }
};

template <class Method, class T>
HWY_FLATTEN void update_rows(const Target& target, const SummedRows& rows) {
  PhasedUpdate<Method, T>{target, rows}.update();
}

template <class Method>
UpdateSummed update_for(DType dtype) {
  constexpr UpdateSummed by_dtype[] = {update_rows<Method, float>, update_rows<Method, Half>,
                                       update_rows<Method, BFloat16>};
  return by_dtype[static_cast<int>(dtype)];
}

UpdateSummed optimizer(OptimizerKind kind, DType dtype) {
  UpdateSummed found = nullptr;
  Optimizers::at(
      kind, [&](auto tag) HWY_ATTR { found = update_for<typename decltype(tag)::Type>(dtype); });
  return found;
}

HWY_FLATTEN void square_sums(const SummedRows& rows, int32_t width, float* results) {
  const int32_t most = rows_per_phase(width);
  for (int32_t first = 0; first < rows.count; first += most) {
    const int32_t count = lesser(most, rows.count - first);
    sum_across<1>(count, width, rows.scratch, [&](ptrdiff_t at) HWY_ATTR {
      return [gradient = rows.gradients[first + at]](auto extent, ptrdiff_t column)
                 HWY_ATTR { return squares(load(extent, gradient + column)); };
    });
    std::copy_n(rows.scratch, count, results + first);
  }
}
