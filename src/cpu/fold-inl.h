// Sums across rows, adding adjacent pairs and then pairs of pairs.

// The sums of adjacent pairs in `low`, then those in `high`.
ROWGRAD_INLINE Floats add_pairs(Floats low, Floats high) {
  return hn::Add(hn::ConcatEven(float_tag, high.raw, low.raw),
                 hn::ConcatOdd(float_tag, high.raw, low.raw));
}

// Two steps at once.
ROWGRAD_INLINE Floats add_fours(Floats a, Floats b, Floats c, Floats d) {
#if HWY_TARGET == HWY_AVX2
  // Shuffles are cheap within 128-bit blocks, so one permutation at the end orders the sums.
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

// Halves a stretch of vectors, padding an odd one out. Returns the end of what it wrote.
ROWGRAD_INLINE float* halve(const float* from, ptrdiff_t vectors, float* to) {
  for (; vectors >= 2; vectors -= 2, from += 2 * ptrdiff_t{lanes}, to += lanes) {
    store(Whole{}, add_pairs(load(Whole{}, from), load(Whole{}, from + lanes)), to);
  }
  if (vectors == 0) return to;
  store(Whole{}, add_pairs(load(Whole{}, from), Floats(identity())), to);
  return to + lanes;
}

// `fold` holds rows of `vectors` vectors each; afterwards fold[i] is the sum of row i. The rows
// are halved together, so the last steps share a vector instead of wasting most of its lanes.
HWY_NOINLINE void fold_rows(float* fold, ptrdiff_t rows, ptrdiff_t vectors) {
  for (; vectors > 1; vectors = (vectors + 1) / 2) {
    if (vectors % 2 == 0) {
      halve(fold, rows * vectors, fold);
      continue;
    }
    float* to = fold;
    for (ptrdiff_t row = 0; row < rows; ++row) {
      to = halve(fold + row * vectors * lanes, vectors, to);
    }
  }
  for (ptrdiff_t span = lanes; span > 1; span /= 2, rows = (rows + 1) / 2) {
    halve(fold, rows, fold);
  }
}

// One or two sums across each of a group of rows. values_of(row) gives a function from an extent
// and a column to Terms. Afterwards row i's sums start at fold[i * Sums].
template <int Sums, class TermsOf>
ROWGRAD_INLINE void sum_across(ptrdiff_t rows, ptrdiff_t width, float* fold,
                               const TermsOf& values_of) {
  // Where the width allows, the first two steps stay in registers.
  const bool by_fours = width % (4 * lanes) == 0;
  const ptrdiff_t pitch = by_fours ? width / 4 : round_up<ptrdiff_t>(width, lanes);
  for (ptrdiff_t row = 0; row < rows; ++row) {
    const auto values_at = values_of(row);
    const auto keep = [&](auto extent, const Measures<Floats>& kept, ptrdiff_t at) HWY_ATTR {
      float* const to = fold + row * Sums * pitch + at;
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
  fold_rows(fold, rows * Sums, pitch / lanes);
}
