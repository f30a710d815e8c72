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
        ahead_(group_rows(width_) * 3 / 2 + 1),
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

    for (int32_t row = 0; row < group_.count; ++row) {
      if (Method::sums0 == 0) prefetch_half<0>(row + ahead_);
      prefetch_half<1>(row + ahead_);
      const Method method = methods[row];
      if constexpr (slot >= 0) *state_[slot][group_.ids[row]] = method.row_state;
      apply(method, row);
    }
  }

 private:
  static constexpr bool has_state1 = Method::shape1 == StateShape::element;
  static constexpr bool has_state2 = Method::shape2 == StateShape::element;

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

    // Not a lambda: GCC drops a call that only prefetches, unless it must inline it.
    ROWGRAD_INLINE void prefetch(int32_t column) const {
      __builtin_prefetch(weight + column);
      __builtin_prefetch(gradient + column);
      if constexpr (has_state1) __builtin_prefetch(state1 + column);
      if constexpr (has_state2) __builtin_prefetch(state2 + column);
    }
  };

  static ROWGRAD_INLINE Rows<float> state_rows(const Target& target, int slot) {
    return {target.state[slot] + target.table.state[slot].offset, target.table.state[slot].stride};
  }

  ROWGRAD_INLINE Row row_at(int32_t row) const {
    const int64_t id = group_.ids[row];
    return {weights_[id], group_.gradients[row], state_[0][id], state_[1][id]};
  }

  // Half while a row is measured and half while one is applied, so that memory is never idle.
  template <int Which>
  ROWGRAD_INLINE void prefetch_half(int32_t index) const {
    if (index >= group_.known) return;
    const Row row = row_at(index);
    constexpr int32_t line = cache_line / 4;
    const int32_t columns = lesser(width_, 1024);  // the hardware follows a longer stream itself
    const int32_t middle = round_up(divide_up(columns, 2), line);
    const int32_t end = Which == 0 ? middle : columns;
    int32_t column = Which * middle;
    for (; column + 4 * line <= end; column += 4 * line) {
      HWY_UNROLL(4)
      for (int32_t at = 0; at < 4; ++at) row.prefetch(column + at * line);
    }
    for (; column < end; column += line) row.prefetch(column);
    if (Which == 1) row.prefetch(columns - 1);  // a row need not start on a line
    if constexpr (Which == 0 && row_slot<Method> >= 0) {
      __builtin_prefetch(state_[row_slot<Method>][group_.ids[index]]);
    }
  }

  template <int Index>
  ROWGRAD_INLINE void measure(Method* methods) const {
    if constexpr (constexpr int sums = sums_in<Method, Index>; sums > 0) {
      if (!Method::runs(Phase<Index>{}, rule_)) return;
      // Where the width allows, the first two steps of the sum stay in registers.
      const bool by_fours = width_ % (4 * lanes) == 0;
      const ptrdiff_t pitch = by_fours ? width_ / 4 : round_up(width_, lanes);
      for (int32_t index = 0; index < group_.count; ++index) {
        if (Index == 0) prefetch_half<0>(index + ahead_);
        const Method method = methods[index];
        const Row row = row_at(index);
        float* const to = group_.terms + index * pitch * sums;
        const auto terms_at = [&](auto extent, int32_t column) HWY_ATTR {
          const Terms<Floats> terms = method.measure(Phase<Index>{}, rule_, row.at(extent, column));
          return Terms<Floats>{padded(extent, terms.first), padded(extent, terms.second)};
        };
        const auto keep = [&](const Terms<Floats>& terms, int32_t at) HWY_ATTR {
          store(Whole{}, terms.first, to + at);
          if (sums == 2) store(Whole{}, terms.second, to + pitch + at);
        };
        if (by_fours) {
          const auto two = [&](int32_t column) HWY_ATTR {
            return add_pairs(terms_at(Whole{}, column), terms_at(Whole{}, column + lanes));
          };
          for (int32_t column = 0; column < width_; column += 4 * lanes) {
            keep(add_pairs(two(column), two(column + 2 * lanes)), column / 4);
          }
        } else {
          across(width_, [&](auto extent, int32_t column)
                             HWY_ATTR { keep(terms_at(extent, column), column); });
        }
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
  const int32_t ahead_;  // more than a group, since a group is measured before any is applied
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
