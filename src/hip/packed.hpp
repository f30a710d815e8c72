// A quad as a type for the optimizers to compute with. From gfx90a on, one instruction adds or
// multiplies two of its elements.
#pragma once

// This comes from the include path, so that the simulator can put its models in its place.
#include <cdna.hpp>
#include <functional>

#include "gpu/quads.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

struct Packed {
  using Floats = float __attribute__((vector_size(16)));
  using Pair = float __attribute__((vector_size(8)));
  using Mask = int32_t __attribute__((vector_size(16)));

  Floats of;

  Packed() = default;
  ROWGRAD_INLINE explicit Packed(float value) : of{value, value, value, value} {}
  ROWGRAD_INLINE explicit Packed(Floats values) : of(values) {}

  // Working on pairs lets a constant take two registers and not four. It saves 5% of the vector
  // instructions for a row of 128 floats on gfx942.
  template <class Operation>
  static ROWGRAD_INLINE Packed by_pairs(Packed a, Packed b, const Operation& operation) {
    const Pair low = operation(Pair{a.of[0], a.of[1]}, Pair{b.of[0], b.of[1]});
    const Pair high = operation(Pair{a.of[2], a.of[3]}, Pair{b.of[2], b.of[3]});
    return Packed(Floats{low[0], low[1], high[0], high[1]});
  }

  friend ROWGRAD_INLINE Packed operator+(Packed a, Packed b) {
    return by_pairs(a, b, std::plus<>());
  }
  friend ROWGRAD_INLINE Packed operator-(Packed a, Packed b) {
    return by_pairs(a, b, std::minus<>());
  }
  friend ROWGRAD_INLINE Packed operator*(Packed a, Packed b) {
    return by_pairs(a, b, std::multiplies<>());
  }
  friend ROWGRAD_INLINE Packed operator/(Packed a, Packed b) { return Packed(a.of / b.of); }
  friend ROWGRAD_INLINE Mask operator==(Packed a, Packed b) { return a.of == b.of; }
  friend ROWGRAD_INLINE Mask operator<(Packed a, Packed b) { return a.of < b.of; }
  friend ROWGRAD_INLINE Mask operator>(Packed a, Packed b) { return a.of > b.of; }

  friend ROWGRAD_INLINE Packed choose(Mask condition, Packed yes, Packed no) {
    return Packed(condition ? yes.of : no.of);
  }
  friend ROWGRAD_INLINE Packed square_root(Packed a) {
    return Packed(Floats{sqrtf(a.of[0]), sqrtf(a.of[1]), sqrtf(a.of[2]), sqrtf(a.of[3])});
  }
};

// Gives the bits of round_stochastic to fp16 in half the instructions, since subnormals cost a GPU
// nothing. Multiplied by 2^-112, every value has exactly 13 bits below fp16's last place, so the
// noise can be added as an integer. The result is exact in fp16, or too big for it.
ROWGRAD_DEVICE Packed cut_to_halves(Packed values, const uint32_t (&random)[4]) {
  constexpr uint32_t dropped = 0x1fff;
  Packed cut = values * Packed(0x1p-112f);
  unrolled<4>([&](int e) {
    cut.of[e] = as_float((as_bits(cut.of[e]) + (random[e] & dropped)) & ~dropped);
  });
  cut = cut * Packed(0x1p112f);
  // Adding noise may have turned a NaN into a number, so NaNs are put back.
  const bool has_nan = __builtin_isunordered(values.of[0], values.of[1]) ||
                       __builtin_isunordered(values.of[2], values.of[3]);
  // NOLINTNEXTLINE(misc-redundant-expression)
  branch(has_nan, [&] { cut = choose(values == values, cut, values); });
  return cut;
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
