// Small helpers for both host and device code. The first few are the operations on one float that
// the -inl.h files use. Those files use only these and the arithmetic operators, so a back end can
// supply the same names for its vectors.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "rowgrad/types.hpp"

#if defined(__CUDACC__) || defined(__HIP__)
#define ROWGRAD_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define ROWGRAD_INLINE inline __attribute__((always_inline))
#endif

namespace rowgrad::detail {

template <class To, class From>
ROWGRAD_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

ROWGRAD_INLINE uint32_t as_bits(float value) { return bit_cast<uint32_t>(value); }
ROWGRAD_INLINE float as_float(uint32_t bits) { return bit_cast<float>(bits); }
// Not __builtin_sqrtf, which for AMD is approximate before clang 18.
ROWGRAD_INLINE float square_root(float value) { return sqrtf(value); }

template <class T>
ROWGRAD_INLINE T choose(bool condition, T yes, T no) {
  return condition ? yes : no;
}

template <int Count>
ROWGRAD_INLINE uint32_t shift_left(uint32_t bits) {
  return bits << Count;
}

template <int Count>
ROWGRAD_INLINE uint32_t shift_right(uint32_t bits) {
  return bits >> Count;
}

// std::min and std::max are not callable from device code.
template <class T>
ROWGRAD_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ROWGRAD_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
ROWGRAD_INLINE constexpr T divide_up(T count, T unit) {
  return (count + unit - 1) / unit;
}

template <class T>
ROWGRAD_INLINE constexpr T round_up(T count, T unit) {
  return divide_up(count, unit) * unit;
}

// size_of for device code, from which nvcc cannot call a public header's constexpr function.
ROWGRAD_INLINE constexpr int dtype_bytes(DType dtype) {
  return static_cast<int>(dtype == DType::fp32 ? sizeof(float) : sizeof(Half));
}

// The bits needed to tell `count` values apart.
constexpr int bits_for(int64_t count) {
  return count <= 1 ? 0 : 64 - __builtin_clzll(static_cast<uint64_t>(count - 1));
}

// The first index in [begin, end) at which `past` holds, given that it holds from there on.
template <class Index, class Predicate>
ROWGRAD_INLINE Index first_where(Index begin, Index end, const Predicate& past) {
  while (begin < end) {
    const Index middle = begin + (end - begin) / 2;
    if (past(middle)) {
      end = middle;
    } else {
      begin = middle + 1;
    }
  }
  return begin;
}

// Passes a type as an argument, to a generic lambda or to choose an overload.
template <class T>
struct Tag {
  using Type = T;
};

// Turns a value that is known only at run time, such as a DType, into a type.
template <class... Types>
struct TypeList {
  static constexpr int size = sizeof...(Types);

  // Returns `size` for a type that is not listed.
  template <class Type>
  static constexpr int index_of() {
    int position = 0;
    static_cast<void>(((!std::is_same_v<Type, Types> && ++position > 0) && ...));
    return position;
  }

  // Calls visit(Tag<T>) for the type at `index`.
  template <class Index, class Visit>
  static void at(Index index, const Visit& visit) {
    int position = 0;
    ((position++ == static_cast<int>(index) ? visit(Tag<Types>{}) : void()), ...);
  }
};

using ElementTypes = TypeList<float, Half, BFloat16>;  // in the order of DType

}  // namespace rowgrad::detail
