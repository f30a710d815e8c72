// What a lookup contributes, for any lane type V. Like every -inl.h here it has no include guard:
// a back end includes it inside its own namespace, after core/rule.hpp.

// Comparisons rather than min and max, so that a NaN stays one on every machine.
template <class V>
ROWGRAD_INLINE V unscaled(V gradient, const Unscale& unscale) {
  const V value = gradient * V(unscale.factor);
  const V most(unscale.bound);
  const V least(-unscale.bound);
  return choose(value > most, most, choose(value < least, least, value));
}

// Max pooling: the first NaN wins, else the first greatest.
template <class V>
ROWGRAD_INLINE auto beats(V value, V best) {
  // NOLINTNEXTLINE(misc-redundant-expression): x == x is the test for NaN
  return (best == best) && !(value <= best);
}
