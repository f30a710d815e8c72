// The loops that read a list of rows: their sum, their maximum and their dot products.
//
// A sum keeps a tile of up to 16 vectors in registers while the rows go by, so that a lookup costs
// one load and one addition for each vector. Wider rows take a pass for each tile. A tile that has
// too few columns lets its two halves overlap, which needs no masks:
//
//   columns       0 . . . . . . . 63 . . . . 99     100 columns, in a tile of 16 vectors of 8
//   first half    [---------------]
//   second half            [-----------------]      the overlap is summed twice, to the same bits

// Values are added as they are, or after scaling, or only in the columns where they won a maximum.
enum class Loading { plain, scaled, masked };

// Returns the same pointer, but hides from the compiler how it was worked out. GCC then
// addresses a tile's vectors from it, which saves 2% of forward's instructions on `uniform`.
template <class T>
ROWGRAD_INLINE const T* opaque(const T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <class T, Loading How, int Vectors, class Extent>
struct TileSum {
  const RowList list;  // its rows start at `column`
  const int32_t column;
  const int32_t columns;
  const Extent extent;
  const int32_t ahead;
  const int32_t prefetching_end = ahead > 0 ? list.count - ahead : 0;
  const bool is_aligned = (list.base | list.stride) % cache_line == 0;

  static constexpr ptrdiff_t half = (Vectors + 1) / 2;

  ROWGRAD_INLINE ptrdiff_t start(ptrdiff_t vector) const {
    return vector < half ? vector * lanes : columns - (Vectors - vector) * lanes;
  }

  // Each of a row's vectors lies at a constant distance from the start of one of its halves.
  struct Halves {
    const T* starts[2];

    ROWGRAD_INLINE const T* operator[](ptrdiff_t vector) const {
      return starts[vector / half] + vector % half * lanes;
    }
  };

  ROWGRAD_INLINE Halves halves(int32_t index) const {
    const T* const first = opaque(list.row<T>(index));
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
    if (How != Loading::plain && list.numbers[index] == RowList::absent) return;
    const Halves row = halves(index);
    const Floats scale(How != Loading::plain && list.scales != nullptr ? list.scales[index] : 1.0f);
    HWY_UNROLL(16)
    for (ptrdiff_t at = 0; at < Vectors; ++at) {
      Floats value = load(extent, row[at]);
      if constexpr (How != Loading::plain) {
        if (list.unscale != nullptr) value = unscaled(value, *list.unscale);
        value = value * scale;
      }
      if (How == Loading::masked && list.winners[index] != nullptr) {
        const Bits winners = as_bits(load(extent, list.winners[index] + column + start(at)));
        value = choose(winners == Bits(list.positions[index]), value, Floats(identity()));
      }
      tile[at] = tile[at] + value;
    }
  }

  // The sums of a Sum's later runs are added to the result of its first.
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
HWY_NOINLINE void sum_tile(const RowList& list, const Sum* sums, int32_t count, int32_t column,
                           int32_t columns, int32_t width, Extent extent) {
  RowList shifted = list;
  shifted.base += column * sizeof(T);
  const TileSum<T, How, Vectors, Extent> tile{
      shifted, column, columns, extent, rows_ahead(list.bytes_ahead, width * int32_t{sizeof(T)})};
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
void sum_tiles(const RowList& list, const Sum* sums, int32_t count, int32_t column, int32_t width) {
  constexpr int32_t full = Vectors * lanes;
  // A pass over the rows costs about as much as four more vectors in it.
  constexpr int32_t least = Vectors == 1 ? lanes : greater(full / 2, full - 4 * lanes) + 1;
  for (; column + least <= width; column += full) {
    sum_tile<T, How, Vectors>(list, sums, count, column, lesser(full, width - column), width,
                              Whole{});
  }
  if constexpr (Vectors > 1) {
    sum_tiles<T, How, Vectors / 2>(list, sums, count, column, width);
  } else if (const int32_t rest = width - column; rest > 0) {
    sum_tile<T, How, 1>(list, sums, count, column, rest, width, Part{rest});
  }
}

// Rows wider than a tile take a pass for each. The passes cover only a few rows at a time, so that
// they find those rows' pages in the TLB.
template <class T, int Vectors>
void sum_wide(RowList list, const Sum* sums, int32_t count, int32_t width) {
  constexpr int32_t least_rows = 16, least_bytes_ahead = 16384;
  list.bytes_ahead = greater(list.bytes_ahead, least_bytes_ahead);
  const int32_t ahead = rows_ahead(list.bytes_ahead, width * int32_t{sizeof(T)});
  for (int32_t first = 0, end = 0; first < count; first = end) {
    const Sum& sum = sums[end++];
    if (sizeof(T) == 4 && sum.count == 1) {
      // The C library's copy need not read the lines that it overwrites.
      __builtin_prefetch(list.row<T>(lesser(sum.first + ahead, list.count - 1)));
      std::memcpy(sum.result, list.row<T>(sum.first), width * sizeof(T));
      continue;
    }
    for (int32_t rows = sum.count; rows < least_rows && end < count; ++end) rows += sums[end].count;
    sum_tiles<T, Loading::plain, Vectors>(list, sums + first, end - first, 0, width);
  }
}

HWY_NOINLINE void sum_rows(const RowList& list, const Sum* sums, int32_t count, int32_t width) {
  ElementTypes::at(list.dtype, [&](auto tag) HWY_ATTR {
    using T = typename decltype(tag)::Type;
    // Sixteen sums fill AVX2's registers, which leaves none for a conversion.
    constexpr int widest = HWY_TARGET == HWY_AVX3 || sizeof(T) == 4 ? 16 : 8;
    if (list.is_plain() && width > widest * lanes) {
      sum_wide<T, widest>(list, sums, count, width);
    } else if (list.is_plain()) {
      sum_tiles<T, Loading::plain, widest>(list, sums, count, 0, width);
    } else if (list.winners == nullptr) {
      sum_tiles<T, Loading::scaled, 8>(list, sums, count, 0, width);
    } else {
      sum_tiles<T, Loading::masked, 2>(list, sums, count, 0, width);
    }
  });
}

// Calls visit(index, row) for the lookups that are present, with later ones prefetched.
template <class Visit>
ROWGRAD_INLINE void for_each_row(const RowList& list, const Sum& lookups, int32_t width,
                                 const Visit& visit) {
  ElementTypes::at(list.dtype, [&](auto tag) HWY_ATTR {
    using T = typename decltype(tag)::Type;
    const int32_t ahead = rows_ahead(list.bytes_ahead, width * int32_t{sizeof(T)});
    for (int32_t index = lookups.first; index < lookups.first + lookups.count; ++index) {
      prefetch(list.row<T>(lesser(index + ahead, list.count - 1)), width);
      if (list.numbers[index] != RowList::absent) visit(index, list.row<T>(index));
    }
  });
}

void max_rows(const RowList& list, const Sum& lookups, int32_t first_position, int32_t width,
              int32_t* winners) {
  float* const best = lookups.result;
  for_each_row(list, lookups, width, [&](int32_t index, const auto* row) HWY_ATTR {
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

void dot_rows(const RowList& list, const Sum& lookups, const float* vector, int32_t width) {
  alignas(cache_line) float all_products[dot_lookups * dot_width];
  const int32_t pitch = round_up(width, lanes);
  if (list.has_absent) std::fill_n(all_products, lookups.count * pitch, 0.0f);
  for_each_row(list, lookups, width, [&](int32_t index, const auto* row) HWY_ATTR {
    float* const products = all_products + ptrdiff_t{index - lookups.first} * pitch;
    across(width, [&](auto extent, ptrdiff_t column) HWY_ATTR {
      const Floats product = load(extent, vector + column) * load(extent, row + column);
      store(Whole{}, padded(extent, product), products + column);
    });
  });
  fold_rows(all_products, lookups.count, pitch / lanes);
  std::copy_n(all_products, lookups.count, lookups.result);
}

void store_row(const float* values, float scale, int32_t width, DType dtype, void* row) {
  ElementTypes::at(dtype, [&](auto tag) HWY_ATTR {
    auto* const typed = static_cast<typename decltype(tag)::Type*>(row);
    across(width, [&](auto extent, ptrdiff_t column) HWY_ATTR {
      store(extent, load(extent, values + column) * Floats(scale), typed + column);
    });
  });
}
