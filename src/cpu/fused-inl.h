// The update in one loop over sorted lookups, for the optimizers that need nothing of a row but its
// gradient before they apply the step. Each turn asks for a later row, and sums and updates its
// own. So the wait for memory hides the arithmetic, which update-inl.h's phases do not. Misses
// overlap only for as many rows as fit in the processor's window, so every instruction of a turn
// counts.

// The sum of a vector's lanes, in pairs. After each round a group's lanes agree, so a reversal
// pairs it with the next group.
ROWGRAD_INLINE float add_lanes(Floats values) {
  values = values + hn::Reverse2(float_tag, values.raw);
  values = values + hn::Reverse4(float_tag, values.raw);
#if HWY_TARGET == HWY_AVX3
  values = values + hn::Reverse8(float_tag, values.raw);
#endif
  if (lanes > 4) values = values + hn::Reverse(float_tag, values.raw);
  return hn::GetLane(values.raw);
}

// Folds `Count` vectors from number `first` on into one, in pairs.
template <int Count, class VectorAt>
ROWGRAD_INLINE Floats fold_vectors(int first, const VectorAt& vector_at) {
  if constexpr (Count == 1) {
    return vector_at(first);
  } else if constexpr (Count == 2) {
    return add_pairs(vector_at(first), vector_at(first + 1));
  } else {
    constexpr int part = Count / 4;
    return add_fours(fold_vectors<part>(first, vector_at),
                     fold_vectors<part>(first + part, vector_at),
                     fold_vectors<part>(first + 2 * part, vector_at),
                     fold_vectors<part>(first + 3 * part, vector_at));
  }
}

// Below, a row has exactly `Vectors`, and then the gradient is plain fp32. With 0, anything goes.

template <int Vectors>
ROWGRAD_INLINE float tile_squares(const float* values) {
  return add_lanes(fold_vectors<Vectors>(0, [values](ptrdiff_t at) HWY_ATTR {
    return squares(load(Whole{}, values + at * lanes)).first;
  }));
}

HWY_NOINLINE HWY_FLATTEN float wide_squares(const float* values, ptrdiff_t width) {
  constexpr ptrdiff_t tile = 8 * ptrdiff_t{lanes};
  float sums[max_fused_width / tile + 1];
  sums[0] = 0;
  ptrdiff_t count = 0;
  for (; width >= tile; width -= tile, values += tile) sums[count++] = tile_squares<8>(values);
  if (width > 0) {
    alignas(cache_line) float rest[tile] = {};
    across(width, [&](auto extent, ptrdiff_t at)
                      HWY_ATTR { store(Whole{}, load(extent, values + at), rest + at); });
    sums[count++] = tile_squares<8>(rest);
  }
  for (; count > 1; count = (count + 1) / 2) {
    sums[count] = 0;
    for (ptrdiff_t at = 0; at < count; at += 2) sums[at / 2] = sums[at] + sums[at + 1];
  }
  return sums[0];
}

template <class Method, class T, int Vectors>
class FusedUpdate {
 public:
  ROWGRAD_INLINE FusedUpdate(const Target& target, const SortedRows& rows)
      : table_(target.table),
        rule_(target.rule),
        rows_(rows),
        source_(rows.source),
        width_(Vectors > 0 ? Vectors * lanes : table_.width),
        ahead_(rows_ahead(3072, table_.width * int32_t{sizeof(T)})),
        lookups_ahead_(rows_ahead(source_.bytes_ahead, table_.width * 4)),
        prefetching_end_(lookups_ahead_ > 0 ? source_.count - lookups_ahead_ : 0),
        addresser_(target.rows()),
        weights_(addresser_.weights<T>()),
        state_(has_state ? addresser_.state(0) : StridedRows<float>{}) {}

  ROWGRAD_INLINE void run() const {
    for (ptrdiff_t row = 0; row < ahead_; ++row) prefetch(weights_[rows_.ids[row]], width_);
    for (ptrdiff_t row = 0; row < rows_.count; ++row) {
      const int64_t later = rows_.ids[row + ahead_];
      if (!spreads_prefetch()) prefetch(weights_[later], width_);
      if constexpr (has_state) __builtin_prefetch(state_[later]);

      // A row that is seen once has its bag's gradient, which needs no sum. Its sum of squares
      // serves the bag's other such rows too.
      const int32_t begin = rows_.starts[row];
      const int32_t end = rows_.starts[row + 1];
      const bool is_in_place = end - begin == 1 && (Vectors > 0 || rows_.is_in_place);
      const float* const gradient = is_in_place ? gradient_of(begin) : sum(begin, end);
      Method method;
      if constexpr (has_state) {
        float unknown = -1;
        float& squared = is_in_place && rows_.known_squares != nullptr
                             ? rows_.known_squares[source_.numbers[begin] & source_.mask]
                             : unknown;
        if (squared < 0) squared = square_sum(gradient);
        float* const state = state_[rows_.ids[row]];
        method.row_state = *state;
        method.use_sums(Phase<0>{}, rule_, {squared, 0});
        *state = method.row_state;
      }
      apply(method, rows_.ids[row], gradient, weights_[later]);
    }
  }

 private:
  static constexpr bool has_state = Method::shape1 == StateShape::row;
  static_assert(Method::shape1 != StateShape::element && Method::sums1 == 0);

  ROWGRAD_INLINE bool is_stochastic() const {
    return sizeof(T) == 2 && rule_.rounding == Rounding::stochastic;
  }
  // A wide row has more lines than can be in flight, so a burst of them would stall.
  ROWGRAD_INLINE bool spreads_prefetch() const { return Vectors == 0 && !is_stochastic(); }

  ROWGRAD_INLINE const float* gradient_of(int32_t index) const {
    if (index < prefetching_end_) prefetch(source_.row<float>(index + lookups_ahead_), width_);
    return source_.row<float>(index);
  }

  ROWGRAD_INLINE const float* sum(int32_t begin, int32_t end) const {
    if constexpr (Vectors > 0) {
      if (end - begin <= run_length) {
        Floats tile[Vectors];
        HWY_UNROLL(16)
        for (Floats& vector : tile) vector = Floats(identity());
        for (int32_t index = begin; index < end; ++index) {
          const float* const values = gradient_of(index);
          HWY_UNROLL(16)
          for (ptrdiff_t at = 0; at < Vectors; ++at)
            tile[at] = tile[at] + load(Whole{}, values + at * lanes);
        }
        HWY_UNROLL(16)
        for (ptrdiff_t at = 0; at < Vectors; ++at) store(Whole{}, tile[at], rows_.sum + at * lanes);
        return rows_.sum;
      }
    }
    const Sum all{begin, end - begin, rows_.sum};
    sum_rows(rows_.source, &all, 1, table_.width);
    return rows_.sum;
  }

  ROWGRAD_INLINE float square_sum(const float* gradient) const {
    if constexpr (Vectors > 0) return tile_squares<Vectors>(gradient);
    return wide_squares(gradient, width_);
  }

  ROWGRAD_INLINE void apply(const Method& method, int64_t id, const float* gradient,
                            const T* later) const {
    T* const weight = weights_[id];
    const auto new_weights = [&](auto extent, ptrdiff_t column) HWY_ATTR {
      Element<Floats> element{load(extent, weight + column), load(extent, gradient + column),
                              Floats(0.0f), Floats(0.0f)};
      method.apply(rule_, element);
      return element.weight;
    };
    if (is_stochastic()) {
      return store_stochastic(weight, width_, row_noise_key(rule_, table_, addresser_.key(id)),
                              new_weights);
    }
    const auto update = [&](auto extent, ptrdiff_t column) HWY_ATTR {
      store(extent, new_weights(extent, column), weight + column);
    };
    if constexpr (Vectors > 0) {
      across<Vectors>(width_, update);
    } else {
      across_lines<T>(
          width_,
          [later](ptrdiff_t column) ROWGRAD_PREFETCHES { __builtin_prefetch(later + column); },
          update);
      __builtin_prefetch(later + width_ - 1);
    }
  }

  // Copies where the loop reads them, so that stores cannot alias them.
  const TableLayout& table_;
  const Rule rule_;
  const SortedRows rows_;
  const Source source_;
  const ptrdiff_t width_;
  const ptrdiff_t ahead_;
  const int32_t lookups_ahead_;
  const int32_t prefetching_end_;
  const Addresser addresser_;
  const StridedRows<T> weights_;
  const StridedRows<float> state_;
};

template <class Method, class T, int Vectors>
HWY_FLATTEN void update_sorted(const Target& target, const SortedRows& rows) {
  FusedUpdate<Method, T, Vectors>(target, rows).run();
}

// Null for narrow rows that fill no tile, which gain more from sharing vectors in phases.
template <class Method, class T, int Vectors = 16>
UpdateSorted fused_for_width(int32_t width, bool is_in_place) {
  constexpr int32_t least_width = 65;
  if constexpr (Vectors == 0 || HWY_TARGET == HWY_SSSE3) {
    return width >= least_width && width <= max_fused_width ? update_sorted<Method, T, 0> : nullptr;
  } else {
    if (is_in_place && width == Vectors * lanes) return update_sorted<Method, T, Vectors>;
    return fused_for_width<Method, T, Vectors / 2>(width, is_in_place);
  }
}

UpdateSorted fused_optimizer(const Target& target, bool is_in_place) {
  UpdateSorted found = nullptr;
  ElementTypes::at(target.table.dtype, [&](auto tag) HWY_ATTR {
    using T = typename decltype(tag)::Type;
    const OptimizerKind kind = target.table.optimizer.kind;
    if (kind == OptimizerKind::sgd) {
      found = fused_for_width<Sgd, T>(target.table.width, is_in_place);
    } else if (kind == OptimizerKind::rowwise_adagrad && PlainRowwiseAdagrad::serves(target.rule)) {
      found = fused_for_width<PlainRowwiseAdagrad, T>(target.table.width, is_in_place);
    }
  });
  return found;
}
