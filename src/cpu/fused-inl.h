// The fused update sums and updates rows in one loop. It serves SGD and plain row-wise Adagrad,
// which need nothing of a row but its gradient before they apply the step. One worker runs it, over
// the rows of its chunk:
//
//   distinct rows   . . . . . [ i ] . . . . . [ i + ahead ] . . .
//                               |                   |
//                     sum its gradient rows,    prefetch its weights
//                     update its weights        and its state
//
// So the arithmetic hides behind the wait for memory, which it does not in the phases of
// update-inl.h. A prefetch that misses the TLB holds up all that follows it, and misses overlap
// only for as many turns as fit in the processor's reorder buffer. Hence every instruction counts.

// A row has exactly `Vectors` vectors, and its gradient is plain fp32. With 0, neither need hold.
template <class Method, class T, int Vectors>
struct FusedUpdate {
  static constexpr bool has_state = Method::shape1 == StateShape::row;
  static_assert(Method::shape1 != StateShape::element && Method::sums1 == 0);

  const Target& target;
  const SortedRows& given;
  // Vector stores may alias anything, so the loop reads copies. References would add 2% to the
  // instructions on `uniform`.
  const SortedRows rows = given;
  const Rule rule = target.rule;
  const ptrdiff_t width = Vectors > 0 ? Vectors* lanes : target.table.width;
  const ptrdiff_t ahead = rows_ahead(3072, target.table.width* int32_t{sizeof(T)});
  const int32_t lookups_ahead = rows_ahead(rows.gradients.bytes_ahead, target.table.width * 4);
  const int32_t prefetching_end = lookups_ahead > 0 ? rows.gradients.count - lookups_ahead : 0;
  const StridedRows<T> weights = target.rows().template weights<T>();
  const StridedRows<float> states = has_state ? target.rows().state(0) : StridedRows<float>{};

  ROWGRAD_INLINE void update() const {
    for (ptrdiff_t row = 0; row < ahead; ++row) prefetch(weights[rows.ids[row]], width);
    for (ptrdiff_t row = 0; row < rows.count; ++row) {
      const int64_t later = rows.ids[row + ahead];
      // In the other cases, `apply` prefetches the later row line by line.
      if (Vectors > 0 || is_stochastic<T>(rule)) prefetch(weights[later], width);
      if constexpr (has_state) __builtin_prefetch(states[later]);

      // A row that is looked up once has its bag's gradient, which needs no sum.
      const int32_t begin = rows.starts[row];
      const int32_t end = rows.starts[row + 1];
      const bool is_in_place = end - begin == 1 && (Vectors > 0 || rows.is_plain_fp32);
      const float* const gradient = is_in_place ? gradient_of(begin) : sum(begin, end);
      Method method;
      if constexpr (has_state) {
        float unknown = -1;  // see square_cache.hpp
        float& squared =
            is_in_place && rows.known_squares != nullptr
                ? rows.known_squares[rows.gradients.numbers[begin] & rows.gradients.mask]
                : unknown;
        if (squared < 0) squared = square_sum(gradient);
        float* const state = states[rows.ids[row]];
        method.row_state = *state;
        method.use_sums(Phase<0>{}, rule, {squared, 0});
        *state = method.row_state;
      }
      apply(method, rows.ids[row], gradient, weights[later]);
    }
  }

  ROWGRAD_INLINE const float* gradient_of(int32_t lookup) const {
    if (lookup < prefetching_end)
      prefetch(rows.gradients.row<float>(lookup + lookups_ahead), width);
    return rows.gradients.row<float>(lookup);
  }

  // A single run of a known width is summed here, which spares it the dispatch of sum_rows.
  ROWGRAD_INLINE const float* sum(int32_t begin, int32_t end) const {
    if constexpr (Vectors > 0) {
      if (end - begin <= run_length) {
        Floats tile[Vectors];
        HWY_UNROLL(16)
        for (Floats& vector : tile) vector = Floats(identity());
        for (int32_t lookup = begin; lookup < end; ++lookup) {
          const float* const values = gradient_of(lookup);
          HWY_UNROLL(16)
          for (ptrdiff_t at = 0; at < Vectors; ++at)
            tile[at] = tile[at] + load(Whole{}, values + at * lanes);
        }
        HWY_UNROLL(16)
        for (ptrdiff_t at = 0; at < Vectors; ++at) store(Whole{}, tile[at], rows.sum + at * lanes);
        return rows.sum;
      }
    }
    const Sum all{begin, end - begin, rows.sum};
    sum_rows(given.gradients, &all, 1, target.table.width);
    return rows.sum;
  }

  ROWGRAD_INLINE float square_sum(const float* gradient) const {
    if constexpr (Vectors > 0) return tile_squares<Vectors>(gradient);
    return wide_squares(gradient, width);
  }

  ROWGRAD_INLINE void apply(const Method& method, int64_t id, const float* gradient,
                            const T* later) const {
    T* const weight = weights[id];
    const auto new_weights = [&](auto extent, ptrdiff_t column) HWY_ATTR {
      Element<Floats> element{load(extent, weight + column), load(extent, gradient + column),
                              Floats(0.0f), Floats(0.0f)};
      method.apply(rule, element);
      return element.weight;
    };
    if (is_stochastic<T>(rule))
      return store_stochastic(target, rule, id, weight, width, new_weights);
    const auto write = [&](auto extent, ptrdiff_t column) HWY_ATTR {
      store(extent, new_weights(extent, column), weight + column);
    };
    if constexpr (Vectors > 0) return across<Vectors>(width, write);

    // A wide row has more cache lines than can be in flight, so a burst of prefetches would stall.
    // Instead, each line that is written fetches the same line of the later row.
    constexpr ptrdiff_t line = cache_line / sizeof(T);
    constexpr ptrdiff_t tile = greater<ptrdiff_t>(line, 4 * ptrdiff_t{lanes});
    ptrdiff_t column = 0;
    for (; column + tile <= width; column += tile) {
      HWY_UNROLL(16)
      for (ptrdiff_t at = 0; at < tile; at += lanes) {
        if (at % line == 0) __builtin_prefetch(later + column + at);
        write(Whole{}, column + at);
      }
    }
    for (ptrdiff_t at = column; at < width; at += line) __builtin_prefetch(later + at);
    across(width - column, [&](auto extent, ptrdiff_t at) HWY_ATTR { write(extent, column + at); });
    __builtin_prefetch(later + width - 1);
  }
};

template <class Method, class T, int Vectors>
HWY_FLATTEN void update_sorted(const Target& target, const SortedRows& rows) {
  FusedUpdate<Method, T, Vectors>{target, rows}.update();
}

// Returns null for other narrow rows, which gain more from sharing vectors in phases.
template <class Method, class T, int Vectors = 16>
UpdateSorted fused_for_width(int32_t width, bool is_plain_fp32) {
  constexpr int32_t least_width = 65;
  if constexpr (Vectors == 0 || HWY_TARGET == HWY_SSSE3) {
    return width >= least_width && width <= max_fused_width ? update_sorted<Method, T, 0> : nullptr;
  } else {
    if (is_plain_fp32 && width == Vectors * lanes) return update_sorted<Method, T, Vectors>;
    return fused_for_width<Method, T, Vectors / 2>(width, is_plain_fp32);
  }
}

UpdateSorted fused_optimizer(const Target& target, bool is_plain_fp32) {
  UpdateSorted found = nullptr;
  ElementTypes::at(target.table.dtype, [&](auto tag) HWY_ATTR {
    using T = typename decltype(tag)::Type;
    const OptimizerKind kind = target.table.optimizer.kind;
    if (kind == OptimizerKind::sgd) {
      found = fused_for_width<Sgd, T>(target.table.width, is_plain_fp32);
    } else if (kind == OptimizerKind::rowwise_adagrad && PlainRowwiseAdagrad::serves(target.rule)) {
      found = fused_for_width<PlainRowwiseAdagrad, T>(target.table.width, is_plain_fp32);
    }
  });
  return found;
}
