// Gives Highway's vectors the operations that core/scalar.hpp gives to one float, so that the
// shared optimizers compile for them. Loads, stores and prefetches of rows follow. A lane is here
// one element of a vector.

namespace hn = hwy::HWY_NAMESPACE;

using detail::choose;
using detail::square_root;

constexpr hn::ScalableTag<float> float_tag;
constexpr hn::RebindToUnsigned<decltype(float_tag)> bits_tag;
constexpr hn::RebindToSigned<decltype(float_tag)> int_tag;
constexpr hn::Rebind<uint16_t, decltype(float_tag)> short_tag;
constexpr int32_t lanes = static_cast<int32_t>(hn::MaxLanes(float_tag));
static_assert(lanes <= max_lanes);

struct Floats {
  hn::Vec<decltype(float_tag)> raw;

  Floats() = default;
  ROWGRAD_INLINE Floats(decltype(raw) vector) : raw(vector) {}
  ROWGRAD_INLINE explicit Floats(float value) : raw(hn::Set(float_tag, value)) {}
};

struct Bits {
  hn::Vec<decltype(bits_tag)> raw;

  ROWGRAD_INLINE Bits(decltype(raw) vector) : raw(vector) {}
  ROWGRAD_INLINE explicit Bits(uint32_t value) : raw(hn::Set(bits_tag, value)) {}
};

struct Mask {
  hn::Mask<hn::ScalableTag<float>> raw;
};

ROWGRAD_INLINE Floats operator+(Floats a, Floats b) { return hn::Add(a.raw, b.raw); }
ROWGRAD_INLINE Floats operator-(Floats a, Floats b) { return hn::Sub(a.raw, b.raw); }
ROWGRAD_INLINE Floats operator*(Floats a, Floats b) { return hn::Mul(a.raw, b.raw); }
ROWGRAD_INLINE Floats operator/(Floats a, Floats b) { return hn::Div(a.raw, b.raw); }
ROWGRAD_INLINE Floats square_root(Floats a) { return hn::Sqrt(a.raw); }
ROWGRAD_INLINE Mask operator<(Floats a, Floats b) { return {hn::Lt(a.raw, b.raw)}; }
ROWGRAD_INLINE Mask operator>(Floats a, Floats b) { return b < a; }
ROWGRAD_INLINE Mask operator<=(Floats a, Floats b) { return {hn::Le(a.raw, b.raw)}; }
ROWGRAD_INLINE Mask operator==(Floats a, Floats b) { return {hn::Eq(a.raw, b.raw)}; }

ROWGRAD_INLINE Mask operator!(Mask a) { return {hn::Not(a.raw)}; }
ROWGRAD_INLINE Mask operator&&(Mask a, Mask b) { return {hn::And(a.raw, b.raw)}; }
ROWGRAD_INLINE Mask operator||(Mask a, Mask b) { return {hn::Or(a.raw, b.raw)}; }

ROWGRAD_INLINE Bits operator+(Bits a, Bits b) { return hn::Add(a.raw, b.raw); }
ROWGRAD_INLINE Bits operator-(Bits a, Bits b) { return hn::Sub(a.raw, b.raw); }
ROWGRAD_INLINE Bits operator*(Bits a, Bits b) { return hn::Mul(a.raw, b.raw); }
ROWGRAD_INLINE Bits operator&(Bits a, Bits b) { return hn::And(a.raw, b.raw); }
ROWGRAD_INLINE Bits operator|(Bits a, Bits b) { return hn::Or(a.raw, b.raw); }
ROWGRAD_INLINE Bits operator^(Bits a, Bits b) { return hn::Xor(a.raw, b.raw); }
ROWGRAD_INLINE Mask operator==(Bits a, Bits b) {
  return {hn::RebindMask(float_tag, hn::Eq(a.raw, b.raw))};
}
// Signed, which is cheaper before AVX-512; the lane code compares only values below 2^31.
ROWGRAD_INLINE Mask operator<(Bits a, Bits b) {
  return {
      hn::RebindMask(float_tag, hn::Lt(hn::BitCast(int_tag, a.raw), hn::BitCast(int_tag, b.raw)))};
}

template <int Count>
ROWGRAD_INLINE Bits shift_left(Bits a) {
  return hn::ShiftLeft<Count>(a.raw);
}
template <int Count>
ROWGRAD_INLINE Bits shift_right(Bits a) {
  return hn::ShiftRight<Count>(a.raw);
}

ROWGRAD_INLINE Bits as_bits(Floats a) { return hn::BitCast(bits_tag, a.raw); }
ROWGRAD_INLINE Floats as_float(Bits a) { return hn::BitCast(float_tag, a.raw); }
ROWGRAD_INLINE Floats choose(Mask mask, Floats yes, Floats no) {
  return hn::IfThenElse(mask.raw, yes.raw, no.raw);
}
ROWGRAD_INLINE Bits choose(Mask mask, Bits yes, Bits no) {
  return as_bits(choose(mask, as_float(yes), as_float(no)));
}

#include "core/lookup-inl.h"
#include "core/optimizers-inl.h"
#include "core/rounding-inl.h"

// An *extent* says how much of a vector lies inside the row. Nothing outside is read or written.
struct Whole {};
struct Part {
  int32_t count;
};

// Before AVX-512, Highway's masked operations may touch the neighbouring lanes.
template <class D>
constexpr bool has_exact_masks = HWY_TARGET == HWY_AVX3 ||
                                 (HWY_TARGET == HWY_AVX2 && sizeof(hn::TFromD<D>) == 4);

template <class D>
ROWGRAD_INLINE hn::Vec<D> load_lanes(D tag, Whole, const void* from) {
  return hn::LoadU(tag, static_cast<const hn::TFromD<D>*>(from));
}

template <class D>
ROWGRAD_INLINE hn::Vec<D> load_lanes(D tag, Part part, const void* from) {
  const auto* const typed = static_cast<const hn::TFromD<D>*>(from);
  if constexpr (has_exact_masks<D>) {
    return hn::MaskedLoad(hn::FirstN(tag, part.count), tag, typed);
  } else {
    hn::TFromD<D> copy[lanes] = {};
    std::memcpy(copy, typed, part.count * sizeof *copy);
    return hn::LoadU(tag, copy);
  }
}

template <class D>
ROWGRAD_INLINE void store_lanes(D tag, Whole, hn::Vec<D> vector, void* to) {
  hn::StoreU(vector, tag, static_cast<hn::TFromD<D>*>(to));
}

template <class D>
ROWGRAD_INLINE void store_lanes(D tag, Part part, hn::Vec<D> vector, void* to) {
  if constexpr (has_exact_masks<D>) {
    hn::BlendedStore(vector, hn::FirstN(tag, part.count), tag, static_cast<hn::TFromD<D>*>(to));
  } else {
    hn::TFromD<D> copy[lanes];
    hn::StoreU(vector, tag, copy);
    std::memcpy(to, copy, part.count * sizeof *copy);
  }
}

// On the other targets Highway 1.0 converts fp16 in software, and gets infinities and rounding
// wrong.
template <class T>
constexpr bool converts_in_hardware = std::is_same_v<T, Half> &&
                                      (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2);
constexpr hn::Rebind<hwy::float16_t, decltype(float_tag)> half_tag;

template <class Extent, class T>
ROWGRAD_INLINE Floats load(Extent extent, const T* from) {
  if constexpr (sizeof(T) == 4) {
    return load_lanes(float_tag, extent, from);
  } else if constexpr (converts_in_hardware<T>) {
    return hn::PromoteTo(float_tag, hn::BitCast(half_tag, load_lanes(short_tag, extent, from)));
  } else {
    return widen(Tag<T>{}, Bits(hn::PromoteTo(bits_tag, load_lanes(short_tag, extent, from))));
  }
}

template <class Extent>
ROWGRAD_INLINE void store_shorts(Extent extent, Bits bits, void* to) {
  store_lanes(short_tag, extent, hn::DemoteTo(short_tag, hn::BitCast(int_tag, bits.raw)), to);
}

// Rounds to nearest.
template <class Extent, class T>
ROWGRAD_INLINE void store(Extent extent, Floats value, T* to) {
  if constexpr (sizeof(T) == 4) {
    store_lanes(float_tag, extent, value.raw, to);
  } else if constexpr (converts_in_hardware<T>) {
    store_lanes(short_tag, extent, hn::BitCast(short_tag, hn::DemoteTo(half_tag, value.raw)), to);
  } else {
    store_shorts(extent, round_nearest(Tag<T>{}, value), to);
  }
}

// Fills the lanes outside the row with a value that adds nothing.
ROWGRAD_INLINE Floats padded(Whole, Floats value) { return value; }
ROWGRAD_INLINE Floats padded(Part part, Floats value) {
  return choose(Mask{hn::FirstN(float_tag, part.count)}, value, Floats(identity()));
}

// Calls visit(extent, column) for each vector of a row, `Unrolled` of them in a turn.
template <int Unrolled = 1, class Visit>
ROWGRAD_INLINE void across(ptrdiff_t width, const Visit& visit) {
  ptrdiff_t column = 0;
  for (; Unrolled > 1 && column + Unrolled * lanes <= width; column += Unrolled * lanes) {
    HWY_UNROLL(16)
    for (ptrdiff_t at = 0; at < Unrolled; ++at) visit(Whole{}, column + at * lanes);
  }
  for (; column + lanes <= width; column += lanes) visit(Whole{}, column);
  if (column < width) visit(Part{static_cast<int32_t>(width - column)}, column);
}

constexpr ptrdiff_t cache_line = 64;

// Prefetches `Count` values that start on a cache line.
template <ptrdiff_t Count, class T>
ROWGRAD_INLINE void prefetch_aligned(const T* values) {
  HWY_UNROLL(16)
  for (ptrdiff_t at = 0; at < Count; at += cache_line / ptrdiff_t{sizeof(T)}) {
    __builtin_prefetch(values + at);
  }
}

// Prefetches a row in bursts of lines, which on Zen 5 was a fifth faster than one line in a turn.
template <class T>
ROWGRAD_INLINE void prefetch(const T* values, ptrdiff_t count) {
  constexpr ptrdiff_t line = cache_line / sizeof(T);
  ptrdiff_t at = 0;
  for (; at + 8 * line <= count; at += 8 * line) prefetch_aligned<8 * line>(values + at);
  if (at + 4 * line <= count) {
    prefetch_aligned<4 * line>(values + at);
    at += 4 * line;
  }
  for (; at < count; at += line) __builtin_prefetch(values + at);
  __builtin_prefetch(values + count - 1);  // a row need not start on a line
}

// How many rows ahead to prefetch, so that about the same bytes are in flight at any width.
ROWGRAD_INLINE int32_t rows_ahead(int32_t bytes_ahead, int32_t row_bytes) {
  return lesser(max_rows_ahead, divide_up(bytes_ahead, row_bytes));
}
