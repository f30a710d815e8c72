// Converts between fp32 and the 16-bit formats, for any type V and its 32-bit integer type U. The
// 16 bits sit in the low half of a U. Integer operations do the rounding, because hardware and
// libraries disagree about it. See lookup-inl.h for how to include this.

// A hash that gives uniform bits. Stochastic rounding passes it row_noise_key plus the column.
template <class U>
ROWGRAD_INLINE U noise(U bits) {
  bits = (bits ^ shift_right<16>(bits)) * U(0x7feb352du);
  bits = (bits ^ shift_right<15>(bits)) * U(0x846ca68bu);
  return bits ^ shift_right<16>(bits);
}

template <class U>
ROWGRAD_INLINE auto widen(Tag<BFloat16>, U bits) {
  return as_float(shift_left<16>(bits));
}

// A float's exponent starts at bit 23 and has a bias of 127, against fp16's 15. So 112 << 23 moves
// between the biases, 113 << 23 is fp16's least normal number, and 143 << 23 is where it overflows.
template <class U>
ROWGRAD_INLINE auto widen(Tag<Half>, U bits) {
  using V = decltype(as_float(bits));
  const U body = shift_left<13>(bits & U(0x7fffu));
  const U subnormal = as_bits(as_float(body + U(113u << 23)) - V(0x1p-14f));
  const U normal = body + choose(body < U(31u << 23), U(112u << 23), U(224u << 23));
  const U sign = shift_left<16>(bits & U(0x8000u));
  return as_float(choose(body < U(1u << 23), subnormal, normal) | sign);
}

// Adds `carry` to the bits that bf16 drops, then drops them.
template <class U>
ROWGRAD_INLINE U cut_to_bfloat16(U bits, U carry) {
  const auto is_nan = U(0x7f800000u) < (bits & U(0x7fffffffu));
  return choose(is_nan, U(0x7fc0u), shift_right<16>(bits + carry));
}

template <class V>
ROWGRAD_INLINE auto round_nearest(Tag<BFloat16>, V value) {
  using U = decltype(as_bits(value));
  const U bits = as_bits(value);
  return cut_to_bfloat16(bits, U(0x7fffu) + (shift_right<16>(bits) & U(1u)));
}

template <class V, class U>
ROWGRAD_INLINE U round_stochastic(Tag<BFloat16>, V value, U random) {
  return cut_to_bfloat16(as_bits(value), random & U(0xffffu));
}

// Gives a rounded fp16 magnitude the sign of `bits`, and turns overflow into infinity.
template <class U>
ROWGRAD_INLINE U finish_half(U bits, U rounded) {
  const U body = bits & U(0x7fffffffu);
  const U special = choose(U(0x7f800000u) < body, U(0x7e00u), U(0x7c00u));
  return choose(body < U(143u << 23), rounded, special) | shift_right<16>(bits & U(0x80000000u));
}

template <class V>
ROWGRAD_INLINE auto round_nearest(Tag<Half>, V value) {
  using U = decltype(as_bits(value));
  const U body = as_bits(value) & U(0x7fffffffu);
  const U carry = U(0xfffu) + (shift_right<13>(body) & U(1u));
  const U normal = shift_right<13>(body + carry - U(112u << 23));
  // Next to 0.5, a float's spacing is that of fp16's subnormals, so the adder does the rounding.
  const U subnormal = as_bits(as_float(body) + V(0.5f)) - U(126u << 23);
  return finish_half(as_bits(value), choose(body < U(113u << 23), subnormal, normal));
}

template <class V, class U>
ROWGRAD_INLINE U round_stochastic(Tag<Half>, V value, U random) {
  const U body = as_bits(value) & U(0x7fffffffu);
  // Adding 2^-14 lifts a subnormal into the first normal binade, which has the same spacing. It
  // then has 13 bits below its last place like any other value, and rounds without bias.
  const U subnormal = as_bits(as_float(body) + V(0x1p-14f)) - U(113u << 23);
  const U fixed = choose(body < U(113u << 23), subnormal, body - U(112u << 23));
  return finish_half(as_bits(value), shift_right<13>(fixed + (random & U(0x1fffu))));
}
