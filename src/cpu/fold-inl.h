// Sums across rows, adding adjacent pairs and then pairs of pairs.

// The sums of adjacent pairs in `low`, then those in `high`.
ROWGRAD_INLINE Floats add_pairs(Floats low, Floats high) {
  return hn::Add(hn::ConcatEven(float_tag, high.raw, low.raw),
                 hn::ConcatOdd(float_tag, high.raw, low.raw));
}

ROWGRAD_INLINE Terms<Floats> add_pairs(const Terms<Floats>& low, const Terms<Floats>& high) {
  return {add_pairs(low.first, high.first), add_pairs(low.second, high.second)};
}

// Halves a stretch of vectors, padding an odd one out. Returns the end of what it wrote.
ROWGRAD_INLINE float* halve(const float* from, int32_t vectors, float* to) {
  for (; vectors >= 2; vectors -= 2, from += 2 * ptrdiff_t{lanes}, to += lanes) {
    store(Whole{}, add_pairs(load(Whole{}, from), load(Whole{}, from + lanes)), to);
  }
  if (vectors == 0) return to;
  store(Whole{}, add_pairs(load(Whole{}, from), Floats(identity())), to);
  return to + lanes;
}

// `terms` holds rows of `vectors` vectors each; afterwards terms[i] is the sum of row i. The rows
// are halved together, so the last steps share a vector instead of wasting most of its lanes.
HWY_NOINLINE void fold_rows(float* terms, int32_t rows, int32_t vectors) {
  for (; vectors > 1; vectors = divide_up(vectors, 2)) {
    if (vectors % 2 == 0) {
      halve(terms, rows * vectors, terms);
      continue;
    }
    float* to = terms;
    for (ptrdiff_t row = 0; row < rows; ++row) {
      to = halve(terms + row * vectors * lanes, vectors, to);
    }
  }
  for (int32_t span = lanes; span > 1; span /= 2, rows = divide_up(rows, 2)) {
    halve(terms, rows, terms);
  }
}
