// Loops that read a list of rows. A tile of columns stays in registers while the rows go by.

enum class Loading { plain, scaled, masked };

// A tile has two halves. Where its columns are too few for both, they overlap.
template <class T, Loading How, int Vectors, class Extent>
struct TileSum {
  const Source source;  // from `column` on; a copy, so that stores cannot alias it
  const int32_t column;
  const int32_t columns;
  const Extent extent;
  const int32_t ahead;
  const int32_t prefetching_end = ahead > 0 ? source.count - ahead : 0;
  const bool is_aligned = (source.base | source.stride) % cache_line == 0;

  static constexpr ptrdiff_t half = (Vectors + 1) / 2;

  ROWGRAD_INLINE ptrdiff_t start(ptrdiff_t vector) const {
    return vector < half ? vector * lanes : columns - (Vectors - vector) * lanes;
  }

  // Where a row's halves start. GCC would keep each vector's offset on the stack instead.
  struct Halves {
    const T* starts[2];

    ROWGRAD_INLINE const T* operator[](ptrdiff_t vector) const {
      return starts[vector / half] + vector % half * lanes;
    }
  };

  ROWGRAD_INLINE Halves halves(int32_t index) const {
    const T* const first = opaque(source.row<T>(index));
    return {{first, Vectors > 1 ? opaque(first + start(half)) : first}};
  }

  ROWGRAD_INLINE void prefetch_row(int32_t index) const {
    const Halves later = halves(index);
    prefetch_aligned<half * lanes>(later[0]);
    if constexpr (Vectors > 1 && half * lanes * sizeof(T) >= cache_line) {
      prefetch_aligned<half * lanes>(later[half]);
    }
    if (!is_aligned) __builtin_prefetch(later[0] + columns - 1);
  }

  ROWGRAD_INLINE void add(int32_t index, Floats (&tile)[Vectors]) const {
    if (How != Loading::plain && source.numbers[index] == Source::absent) return;
    const Halves row = halves(index);
    const Floats scale(How != Loading::plain && source.scales != nullptr ? source.scales[index]
                                                                         : 1.0f);
    HWY_UNROLL(16)
    for (ptrdiff_t at = 0; at < Vectors; ++at) {
      Floats value = load(extent, row[at]);
      if constexpr (How != Loading::plain) {
        if (source.unscale != nullptr) value = unscaled(value, *source.unscale);
        value = value * scale;
      }
      if (How == Loading::masked && source.winners[index] != nullptr) {
        const Bits winners = as_bits(load(extent, source.winners[index] + column + start(at)));
        value = choose(winners == Bits(source.positions[index]), value, Floats(identity()));
      }
      tile[at] = tile[at] + value;
    }
  }

  ROWGRAD_INLINE void add_run(int32_t begin, int32_t end, bool is_first, float* result) const {
    Floats tile[Vectors];
    HWY_UNROLL(16)
    for (Floats& vector : tile) vector = Floats(identity());
    for (int32_t index = begin; index < end; ++index) {
      if (index < prefetching_end) prefetch_row(index + ahead);
      add(index, tile);
    }
    if (!is_first) {
      HWY_UNROLL(16)
      for (ptrdiff_t at = 0; at < Vectors; ++at) {
        tile[at] = load(extent, result + start(at)) + tile[at];
      }
    }
    HWY_UNROLL(16)
    for (ptrdiff_t at = 0; at < Vectors; ++at) store(extent, tile[at], result + start(at));
  }
};

template <class T, Loading How, int Vectors, class Extent>
HWY_NOINLINE void sum_tile(const Source& source, const Sum* sums, int32_t count, int32_t column,
                           int32_t columns, int32_t width, Extent extent) {
  Source shifted = source;
  shifted.base += column * sizeof(T);
  const TileSum<T, How, Vectors, Extent> tile{
      shifted, column, columns, extent, rows_ahead(source.bytes_ahead, width * int32_t{sizeof(T)})};
  for (const Sum* sum = sums; sum != sums + count; ++sum) {
    const int32_t end = sum->first + sum->count;
    int32_t begin = sum->first;
    do {
      tile.add_run(begin, lesser(begin + run_length, end), begin == sum->first,
                   sum->result + column);
      begin += run_length;
    } while (begin < end);
  }
}

// Covers the columns from `column` on with tiles of `Vectors`, then with smaller ones.
template <class T, Loading How, int Vectors>
void sum_tiles(const Source& source, const Sum* sums, int32_t count, int32_t column,
               int32_t width) {
  constexpr int32_t full = Vectors * lanes;
  // A pass over the rows costs about as much as four more vectors in it.
  constexpr int32_t least = Vectors == 1 ? lanes : greater(full / 2, full - 4 * lanes) + 1;
  for (; column + least <= width; column += full) {
    sum_tile<T, How, Vectors>(source, sums, count, column, lesser(full, width - column), width,
                              Whole{});
  }
  if constexpr (Vectors > 1) {
    sum_tiles<T, How, Vectors / 2>(source, sums, count, column, width);
  } else if (const int32_t rest = width - column; rest > 0) {
    sum_tile<T, How, 1>(source, sums, count, column, rest, width, Part{rest});
  }
}

// Rows wider than a tile take a pass for each. The passes cover only a few rows at a time, so that
// they find those rows' pages in the TLB.
template <class T, int Vectors>
void sum_wide(Source source, const Sum* sums, int32_t count, int32_t width) {
  constexpr int32_t least_rows = 16, least_bytes_ahead = 16384;
  source.bytes_ahead = greater(source.bytes_ahead, least_bytes_ahead);
  const int32_t ahead = rows_ahead(source.bytes_ahead, width * int32_t{sizeof(T)});
  for (int32_t first = 0, end = 0; first < count; first = end) {
    const Sum& sum = sums[end++];
    if (sizeof(T) == 4 && sum.count == 1) {
      // The C library's copy need not read the lines that it overwrites.
      __builtin_prefetch(source.row<T>(lesser(sum.first + ahead, source.count - 1)));
      std::memcpy(sum.result, source.row<T>(sum.first), width * sizeof(T));
      continue;
    }
    for (int32_t rows = sum.count; rows < least_rows && end < count; ++end) rows += sums[end].count;
    sum_tiles<T, Loading::plain, Vectors>(source, sums + first, end - first, 0, width);
  }
}

HWY_NOINLINE void sum_rows(const Source& source, const Sum* sums, int32_t count, int32_t width) {
  ElementTypes::at(source.dtype, [&](auto tag) HWY_ATTR {
    using T = typename decltype(tag)::Type;
    // Sixteen sums fill AVX2's registers, which leaves none for a conversion.
    constexpr int widest = HWY_TARGET == HWY_AVX3 || sizeof(T) == 4 ? 16 : 8;
    if (source.is_plain() && width > widest * lanes) {
      sum_wide<T, widest>(source, sums, count, width);
    } else if (source.is_plain()) {
      sum_tiles<T, Loading::plain, widest>(source, sums, count, 0, width);
    } else if (source.winners == nullptr) {
      sum_tiles<T, Loading::scaled, 8>(source, sums, count, 0, width);
    } else {
      sum_tiles<T, Loading::masked, 2>(source, sums, count, 0, width);
    }
  });
}

// Calls visit(index, row) for the numbers that are present, with later ones prefetched.
template <class Visit>
ROWGRAD_INLINE void for_each_row(const Source& source, const Sum& lookups, int32_t width,
                                 const Visit& visit) {
  ElementTypes::at(source.dtype, [&](auto tag) HWY_ATTR {
    using T = typename decltype(tag)::Type;
    const int32_t ahead = rows_ahead(source.bytes_ahead, width * int32_t{sizeof(T)});
    for (int32_t index = lookups.first; index < lookups.first + lookups.count; ++index) {
      prefetch(source.row<T>(lesser(index + ahead, source.count - 1)), width);
      if (source.numbers[index] != Source::absent) visit(index, source.row<T>(index));
    }
  });
}

void max_rows(const Source& source, const Sum& lookups, int32_t first_position, int32_t width,
              int32_t* winners) {
  float* const best = lookups.result;
  for_each_row(source, lookups, width, [&](int32_t index, const auto* row) HWY_ATTR {
    const Floats position = as_float(Bits(first_position + index));
    const bool is_first = winners[0] < 0;
    across(width, [&](auto extent, ptrdiff_t column) HWY_ATTR {
      Floats value = load(extent, row + column);
      Floats winner = position;
      if (!is_first) {
        const Floats old = load(extent, best + column);
        const Mask wins = beats(value, old);
        value = choose(wins, value, old);
        winner = choose(wins, winner, load(extent, winners + column));
      }
      store(extent, value, best + column);
      store(extent, winner, winners + column);
    });
  });
}

void dot_rows(const Source& source, const Sum& lookups, const float* vector, int32_t width) {
  alignas(cache_line) float fold[dot_lookups * dot_width];
  const int32_t pitch = round_up(width, lanes);
  if (source.has_absent) std::fill_n(fold, lookups.count * pitch, 0.0f);
  for_each_row(source, lookups, width, [&](int32_t index, const auto* row) HWY_ATTR {
    float* const products = fold + ptrdiff_t{index - lookups.first} * pitch;
    across(width, [&](auto extent, ptrdiff_t column) HWY_ATTR {
      const Floats product = load(extent, vector + column) * load(extent, row + column);
      store(Whole{}, padded(extent, product), products + column);
    });
  });
  fold_rows(fold, lookups.count, pitch / lanes);
  std::copy_n(fold, lookups.count, lookups.result);
}

void store_row(const float* values, float scale, int32_t width, DType dtype, void* row) {
  ElementTypes::at(dtype, [&](auto tag) HWY_ATTR {
    auto* const typed = static_cast<typename decltype(tag)::Type*>(row);
    across(width, [&](auto extent, ptrdiff_t column) HWY_ATTR {
      store(extent, load(extent, values + column) * Floats(scale), typed + column);
    });
  });
}
