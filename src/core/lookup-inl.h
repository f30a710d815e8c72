// What one lookup contributes to its bag or its row.
//
// The -inl.h files are written once for a type V, which is a float in the reference and on a GPU,
// and a vector on the CPU. They have no include guard: a back end includes them inside its own
// namespace, after core/rule.hpp and after its own versions of the operations in core/scalar.hpp.

// Applies Scaling. It compares rather than taking min and max, so that a NaN stays one on every
// machine.
template <class V>
ROWGRAD_INLINE V unscaled(V gradient, const Unscale& unscale) {
  const V value = gradient * V(unscale.factor);
  const V most(unscale.bound);
  const V least(-unscale.bound);
  return choose(value > most, most, choose(value < least, least, value));
}

// Whether max pooling takes `value` over the best so far. The first NaN wins, or else the first
// greatest.
template <class V>
ROWGRAD_INLINE auto beats(V value, V best) {
  // NOLINTNEXTLINE(misc-redundant-expression): x == x is the test for NaN
  return (best == best) && !(value <= best);
}
