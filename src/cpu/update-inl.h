// Takes rows through an optimizer in groups, a phase at a time. The rows of a phase are
// independent, which hides the latency of their sums, square roots and divisions.

// Stores values_at(extent, column) in a row of 16-bit weights.
template <class T, class ValuesAt>
ROWGRAD_INLINE void store_stochastic(T* row, ptrdiff_t width, uint32_t noise_key,
                                     const ValuesAt& values_at) {
  if constexpr (sizeof(T) == 2) {
    const Bits keys = Bits(noise_key) + Bits(hn::Iota(bits_tag, 0));
    across(width, [&](auto extent, ptrdiff_t column) HWY_ATTR {
      const Bits random = noise(keys + Bits(static_cast<uint32_t>(column)));
      store_shorts(extent, round_stochastic(Tag<T>{}, values_at(extent, column), random),
                   row + column);
    });
  }
}

template <class Method, class T>
class RowUpdate {
 public:
  ROWGRAD_INLINE RowUpdate(const Target& target, const SummedRows& rows)
      : table_(target.table),
        rule_(target.rule),
        rows_(rows),
        width_(table_.width),
        phase_rows_(reads_rows<0>() || reads_rows<1>() ? rows_per_phase(table_.width) : 0),
        ahead_(phase_rows_ + rows_ahead(4096, table_.width * element_bytes)),
        addresser_(target.rows()),
        weights_(addresser_.weights<T>()),
        state_{state_rows(target, 0), state_rows(target, 1), state_rows(target, 2)} {}

  ROWGRAD_INLINE void run() const {
    alignas(Method) std::byte room[max_phase_rows * sizeof(Method)];
    auto* const methods = reinterpret_cast<Method*>(room);
    const ptrdiff_t most = phase_rows_ > 0 ? phase_rows_ : max_phase_rows;
    for (ptrdiff_t first = 0; first < rows_.count; first += most) {
      const ptrdiff_t count = lesser(most, rows_.count - first);
      for (ptrdiff_t at = 0; at < count; ++at) start(methods + at, first + at);
      measure<0>(methods, first, count);
      measure<1>(methods, first, count);
      for (ptrdiff_t at = 0; at < count; ++at) {
        prefetch_row(later(first + at, ahead_));
        apply(methods[at], first + at);
      }
    }
  }

 private:
  static constexpr bool has_state1 = Method::shape1 == StateShape::element;
  static constexpr bool has_state2 = Method::shape2 == StateShape::element;
  static constexpr int state_index = row_state_index<Method>;
  static constexpr int32_t element_bytes = sizeof(T) + 4 * (has_state1 + has_state2);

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

  static ROWGRAD_INLINE StridedRows<float> state_rows(const Target& target, int index) {
    // dense_gradient has null states, whatever offsets its tables give them.
    if (Method::shape1 == StateShape::none || (index == 2 && state_index != 2)) return {};
    return target.rows().state(index);
  }

  ROWGRAD_INLINE Row row_at(ptrdiff_t index) const {
    const int64_t id = rows_.ids[index];
    return {weights_[id], rows_.gradients[index], state_[0][id], state_[1][id]};
  }

  ROWGRAD_INLINE ptrdiff_t later(ptrdiff_t index, ptrdiff_t distance) const {
    return lesser<ptrdiff_t>(index + distance, rows_.known - 1);
  }

  ROWGRAD_INLINE void prefetch_row(ptrdiff_t index) const {
    const Row row = row_at(index);
    // The hardware follows a longer stream itself.
    const ptrdiff_t columns = lesser<ptrdiff_t>(width_, 1024);
    prefetch(row.weight, columns);
    if (rows_.squares == nullptr) prefetch(row.gradient, columns);
    if constexpr (has_state1) prefetch(row.state1, columns);
    if constexpr (has_state2) prefetch(row.state2, columns);
  }

  ROWGRAD_INLINE void start(Method* method, ptrdiff_t index) const {
    new (method) Method;
    if constexpr (state_index >= 0) {
      method->row_state = *state_[state_index][rows_.ids[index]];
      __builtin_prefetch(state_[state_index][rows_.ids[later(index, max_phase_rows)]]);
    }
    method->begin(rule_);
  }

  template <int Index>
  ROWGRAD_INLINE bool reads_rows() const {
    return sums_in<Method, Index> > 0 && Method::runs(Phase<Index>{}, rule_) &&
           (Index > 0 || rows_.squares == nullptr);
  }

  template <int Index>
  ROWGRAD_INLINE void measure(Method* methods, ptrdiff_t first, ptrdiff_t count) const {
    if constexpr (constexpr int sums = sums_in<Method, Index>; sums > 0) {
      if (!Method::runs(Phase<Index>{}, rule_)) return;
      if (reads_rows<Index>()) {
        sum_across<sums>(count, width_, rows_.fold, [&](ptrdiff_t at) HWY_ATTR {
          return [this, method = methods[at], row = row_at(first + at)](auto extent,
                                                                        ptrdiff_t column) HWY_ATTR {
            return method.measure(Phase<Index>{}, rule_, row.at(extent, column));
          };
        });
      }
      const float* totals = reads_rows<Index>() ? rows_.fold : rows_.squares + first;
      for (ptrdiff_t at = 0; at < count; ++at, totals += sums) {
        methods[at].use_sums(Phase<Index>{}, rule_, {totals[0], totals[sums - 1]});
      }
    }
  }

  ROWGRAD_INLINE void apply(const Method method, ptrdiff_t index) const {
    const Row row = row_at(index);
    if constexpr (state_index >= 0) *state_[state_index][rows_.ids[index]] = method.row_state;
    const auto new_weights = [&](auto extent, ptrdiff_t column) HWY_ATTR {
      Element<Floats> element = row.at(extent, column);
      method.apply(rule_, element);
      if constexpr (has_state1) store(extent, element.state1, row.state1 + column);
      if constexpr (has_state2) store(extent, element.state2, row.state2 + column);
      return element.weight;
    };
    if (sizeof(T) == 2 && rule_.rounding == Rounding::stochastic) {
      return store_stochastic(row.weight, width_,
                              row_noise_key(rule_, table_, addresser_.key(rows_.ids[index])),
                              new_weights);
    }
    across<4>(width_, [&](auto extent, ptrdiff_t column) HWY_ATTR {
      store(extent, new_weights(extent, column), row.weight + column);
    });
  }

  // Copies where the loops read them, so that stores cannot alias them.
  const TableLayout& table_;
  const Rule rule_;
  const SummedRows rows_;
  const ptrdiff_t width_;
  const ptrdiff_t phase_rows_;  // the rows that are read before any is applied, or 0
  const ptrdiff_t ahead_;
  const Addresser addresser_;
  const StridedRows<T> weights_;
  const StridedRows<float> state_[max_states];
};

template <class Method, class T>
HWY_FLATTEN void update_rows(const Target& target, const SummedRows& rows) {
  RowUpdate<Method, T>(target, rows).run();
}

template <class Method>
UpdateRows update_for(DType dtype) {
  constexpr UpdateRows by_dtype[] = {update_rows<Method, float>, update_rows<Method, Half>,
                                     update_rows<Method, BFloat16>};
  return by_dtype[static_cast<int>(dtype)];
}

UpdateRows optimizer(OptimizerKind kind, DType dtype) {
  UpdateRows found = nullptr;
  Optimizers::at(
      kind, [&](auto tag) HWY_ATTR { found = update_for<typename decltype(tag)::Type>(dtype); });
  return found;
}

HWY_FLATTEN void square_sums(const SummedRows& rows, int32_t width, float* results) {
  const int32_t most = rows_per_phase(width);
  for (int32_t first = 0; first < rows.count; first += most) {
    const int32_t count = lesser(most, rows.count - first);
    sum_across<1>(count, width, rows.fold, [&](ptrdiff_t at) HWY_ATTR {
      return [gradient = rows.gradients[first + at]](auto extent, ptrdiff_t column)
                 HWY_ATTR { return squares(load(extent, gradient + column)); };
    });
    std::copy_n(rows.fold, count, results + first);
  }
}
