// Sums across a row. Every back end adds adjacent pairs, then pairs of those sums, and so on. That
// order does not depend on how long a vector is:
//
//   a b c d | e f g h   -->   a+b c+d e+f g+h   -->   (a+b)+(c+d) (e+f)+(g+h)   -->   ...

// The sums of adjacent pairs in `low`, then those in `high`.
ROWGRAD_INLINE Floats add_pairs(Floats low, Floats high) {
  return hn::Add(hn::ConcatEven(float_tag, high.raw, low.raw),
                 hn::ConcatOdd(float_tag, high.raw, low.raw));
}

// Adds two levels of pairs at once.
ROWGRAD_INLINE Floats add_fours(Floats a, Floats b, Floats c, Floats d) {
#if HWY_TARGET == HWY_AVX2
  // Shuffles are cheap within each half of a vector, so one permutation at the end orders the sums.
  // That saves 3% of backward's instructions on `uniform`, and 6% on `tokens`.
  const auto sums =
      _mm256_hadd_ps(_mm256_hadd_ps(a.raw.raw, b.raw.raw), _mm256_hadd_ps(c.raw.raw, d.raw.raw));
  return Floats({_mm256_permutevar8x32_ps(sums, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))});
#else
  return add_pairs(add_pairs(a, b), add_pairs(c, d));
#endif
}

ROWGRAD_INLINE Measures<Floats> add_fours(const Measures<Floats>& a, const Measures<Floats>& b,
                                          const Measures<Floats>& c, const Measures<Floats>& d) {
  return {add_fours(a.first, b.first, c.first, d.first),
          add_fours(a.second, b.second, c.second, d.second)};
}

// Adds the pairs in some vectors, padding an odd one out. Returns the end of what it wrote.
ROWGRAD_INLINE float* halve(const float* from, ptrdiff_t vectors, float* to) {
  for (; vectors >= 2; vectors -= 2, from += 2 * ptrdiff_t{lanes}, to += lanes) {
    store(Whole{}, add_pairs(load(Whole{}, from), load(Whole{}, from + lanes)), to);
  }
  if (vectors == 0) return to;
  store(Whole{}, add_pairs(load(Whole{}, from), Floats(identity())), to);
  return to + lanes;
}

// `values` holds rows of `vectors` vectors each; afterwards values[i] is the sum of row i. The rows
// are halved together, so the last levels share a vector instead of wasting most of its lanes.
HWY_NOINLINE void fold_rows(float* values, ptrdiff_t rows, ptrdiff_t vectors) {
  for (; vectors > 1; vectors = (vectors + 1) / 2) {
    if (vectors % 2 == 0) {
      halve(values, rows * vectors, values);
      continue;
    }
    float* to = values;
    for (ptrdiff_t row = 0; row < rows; ++row) {
      to = halve(values + row * vectors * lanes, vectors, to);
    }
  }
  for (ptrdiff_t span = lanes; span > 1; span /= 2, rows = (rows + 1) / 2) {
    halve(values, rows, values);
  }
}

// Takes one or two sums across each of several rows. values_of(row) gives a function from an extent
// and a column to Measures. Afterwards row i's sums start at values[i * Sums].
template <int Sums, class ValuesOf>
ROWGRAD_INLINE void sum_across(ptrdiff_t rows, ptrdiff_t width, float* values,
                               const ValuesOf& values_of) {
  // Where the width allows, the first two levels stay in registers.
  const bool by_fours = width % (4 * lanes) == 0;
  const ptrdiff_t pitch = by_fours ? width / 4 : round_up<ptrdiff_t>(width, lanes);
  for (ptrdiff_t row = 0; row < rows; ++row) {
    const auto values_at = values_of(row);
    const auto keep = [&](auto extent, const Measures<Floats>& kept, ptrdiff_t at) HWY_ATTR {
      float* const to = values + row * Sums * pitch + at;
      store(Whole{}, padded(extent, kept.first), to);
      if (Sums == 2) store(Whole{}, padded(extent, kept.second), to + pitch);
    };
    if (by_fours) {
      for (ptrdiff_t at = 0; at < pitch; at += lanes) {
        const auto vector = [&](ptrdiff_t index)
                                HWY_ATTR { return values_at(Whole{}, 4 * at + index * lanes); };
        keep(Whole{}, add_fours(vector(0), vector(1), vector(2), vector(3)), at);
      }
    } else {
      across(width, [&](auto extent, ptrdiff_t column)
                        HWY_ATTR { keep(extent, values_at(extent, column), column); });
    }
  }
  fold_rows(values, rows * Sums, pitch / lanes);
}

// The rest of this file sums one row at a time, in registers, for fused-inl.h.

// Adds up a vector's lanes. After each level, all the lanes that were added together hold the same
// sum, so a reversal serves to pair them with their neighbours.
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

// The sum of the squares in exactly `Vectors` vectors.
template <int Vectors>
ROWGRAD_INLINE float tile_squares(const float* values) {
  return add_lanes(fold_vectors<Vectors>(0, [values](ptrdiff_t at) HWY_ATTR {
    return squares(load(Whole{}, values + at * lanes)).first;
  }));
}

// The same for any width up to max_fused_width. Squares are never -0, so +0 serves as padding.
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
