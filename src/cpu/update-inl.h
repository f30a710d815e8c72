// Takes a group of rows through an optimizer, a phase at a time. The rows of a phase are
// independent, which hides the latency of their sums, square roots and divisions.

template <class Method, class T>
class GroupUpdate {
 public:
  ROWGRAD_INLINE GroupUpdate(const Target& target, const RowGroup& group)
      : table_(target.table),
        rule_(target.rule),
        group_(group),
        width_(table_.width),
        weights_{static_cast<T*>(target.weights) + table_.weights.offset, table_.weights.stride},
        state_{state_rows(target, 0), state_rows(target, 1)} {}

  ROWGRAD_INLINE void run(Method* methods) const {
    constexpr int slot = row_slot<Method>;
    for (int32_t row = 0; row < group_.count; ++row) {
      new (methods + row) Method;
      if constexpr (slot >= 0) methods[row].row_state = *state_[slot][group_.ids[row]];
    }
    measure<0>(methods);
    measure<1>(methods);

    const int32_t ahead = rows_ahead(width_ * bytes_per_column);
    for (int32_t row = 0; row < group_.count; ++row) {
      if (row + ahead < group_.known) prefetch_row(row + ahead);
      const int32_t later = row + ahead + group_.count;
      if (later < group_.known) prefetch_for_measure(later);
      const Method method = methods[row];
      if constexpr (slot >= 0) *state_[slot][group_.ids[row]] = method.row_state;
      apply(method, row);
    }
  }

 private:
  static constexpr bool has_state1 = Method::shape1 == StateShape::element;
  static constexpr bool has_state2 = Method::shape2 == StateShape::element;
  static constexpr int32_t bytes_per_column =
      sizeof(T) + (has_state1 ? 4 : 0) + (has_state2 ? 4 : 0);

  template <class Value>
  struct Rows {
    Value* first;
    int64_t stride;

    ROWGRAD_INLINE Value* operator[](int64_t id) const { return first + id * stride; }
  };

  struct Row {
    T* weight;
    const float* gradient;
    float* state1;
    float* state2;

    template <class Extent>
    ROWGRAD_INLINE Element<Floats> at(Extent extent, int32_t column) const {
      return {load(extent, weight + column), load(extent, gradient + column),
              has_state1 ? load(extent, state1 + column) : Floats(0.0f),
              has_state2 ? load(extent, state2 + column) : Floats(0.0f)};
    }
  };

  static ROWGRAD_INLINE Rows<float> state_rows(const Target& target, int slot) {
    return {target.state[slot] + target.table.state[slot].offset, target.table.state[slot].stride};
  }

  ROWGRAD_INLINE Row row_at(int32_t row) const {
    const int64_t id = group_.ids[row];
    return {weights_[id], group_.gradients[row], state_[0][id], state_[1][id]};
  }

  ROWGRAD_INLINE void prefetch_row(int32_t index) const {
    const Row row = row_at(index);
    const int32_t columns = lesser(width_, 1024);  // the hardware follows a longer stream itself
    prefetch(row.weight, columns * int32_t{sizeof(T)});
    if constexpr (has_state1) prefetch(row.state1, columns * 4);
    if constexpr (has_state2) prefetch(row.state2, columns * 4);
  }

  ROWGRAD_INLINE void prefetch_for_measure(int32_t index) const {
    if constexpr (row_slot<Method> >= 0) {
      __builtin_prefetch(state_[row_slot<Method>][group_.ids[index]]);
    }
    prefetch(group_.gradients[index], lesser(width_, 1024) * 4);
  }

  template <int Index>
  ROWGRAD_INLINE void measure(Method* methods) const {
    if constexpr (constexpr int sums = sums_in<Method, Index>; sums > 0) {
      if (!Method::runs(Phase<Index>{}, rule_)) return;
      const ptrdiff_t pitch = round_up(width_, lanes);
      for (int32_t index = 0; index < group_.count; ++index) {
        const Method method = methods[index];
        const Row row = row_at(index);
        float* const to = group_.terms + index * pitch * sums;
        across(width_, [&](auto extent, int32_t column) HWY_ATTR {
          const Terms<Floats> terms = method.measure(Phase<Index>{}, rule_, row.at(extent, column));
          store(Whole{}, padded(extent, terms.first), to + column);
          if (sums == 2) store(Whole{}, padded(extent, terms.second), to + pitch + column);
        });
      }
      fold_rows(group_.terms, group_.count * sums, static_cast<int32_t>(pitch / lanes));
      for (ptrdiff_t index = 0; index < group_.count; ++index) {
        const float* const totals = group_.terms + index * sums;
        methods[index].settle(Phase<Index>{}, rule_, {totals[0], totals[sums - 1]});
      }
    }
  }

  ROWGRAD_INLINE void apply(const Method& method, int32_t index) const {
    const Row row = row_at(index);
    const bool stochastic = sizeof(T) == 2 && rule_.rounding == Rounding::stochastic;
    const Bits keys = Bits(stochastic ? row_noise_key(rule_, table_, group_.ids[index]) : 0) +
                      Bits(hn::Iota(bits_tag, 0));
    across(width_, [&](auto extent, int32_t column) HWY_ATTR {
      Element<Floats> element = row.at(extent, column);
      method.apply(rule_, element);
      if constexpr (has_state1) store(extent, element.state1, row.state1 + column);
      if constexpr (has_state2) store(extent, element.state2, row.state2 + column);
      if constexpr (sizeof(T) == 2) {
        if (stochastic) {
          const Bits random = noise(keys + Bits(column));
          store_shorts(extent, round_stochastic(Tag<T>{}, element.weight, random),
                       row.weight + column);
          return;
        }
      }
      store(extent, element.weight, row.weight + column);
    });
  }

  // Copies where the loops read them, so that stores cannot alias them.
  const TableLayout& table_;
  const Rule rule_;
  const RowGroup group_;
  const int32_t width_;
  const Rows<T> weights_;
  const Rows<float> state_[2];
};

template <class Method, class T>
HWY_FLATTEN void update_rows(const Target& target, const RowGroup& group) {
  alignas(Method) std::byte methods[max_group * sizeof(Method)];
  GroupUpdate<Method, T>(target, group).run(reinterpret_cast<Method*>(methods));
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

void square_sums(const RowGroup& group, int32_t width, float* results) {
  const ptrdiff_t pitch = round_up(width, lanes);
  for (int32_t row = 0; row < group.count; ++row) {
    across(width, [&](auto extent, int32_t column) HWY_ATTR {
      const Floats value = load(extent, group.gradients[row] + column);
      store(Whole{}, padded(extent, value * value), group.terms + row * pitch + column);
    });
  }
  fold_rows(group.terms, group.count, static_cast<int32_t>(pitch / lanes));
  std::copy_n(group.terms, group.count, results);
}
