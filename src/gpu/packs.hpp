// Loads and stores of a few adjacent elements a lane, as wide as their addresses allow. Each call
// takes several places, so that all their loads are in flight together.
#pragma once

#include "gpu/lanes.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// The elements in 16 bytes.
template <class T>
inline constexpr int pack_size = 16 / sizeof(T);

template <class T>
inline constexpr DType dtype_for = dtype_of(static_cast<const T*>(nullptr));

struct Place {
  const void* base;
  int64_t first;  // in elements
  int count;      // 0 for an idle lane

  template <class T>
  ROWGRAD_DEVICE T* address(int element) const {
    return static_cast<T*>(const_cast<void*>(base)) + (first + element);
  }
};

// N elements as they lie in memory. Past the end of a row they load as zeros.
template <class T, int N>
struct Pack {
  static constexpr int bytes = N * sizeof(T);
  uint32_t words[bytes / 4];

  ROWGRAD_DEVICE uint32_t bits(int element) const {
    if constexpr (sizeof(T) == 4) {
      return words[element];
    } else {
      return (words[element / 2] >> (element % 2 * 16)) & 0xffff;
    }
  }

  // Elements must be set in order.
  ROWGRAD_DEVICE void set_bits(int element, uint32_t value) {
    if constexpr (sizeof(T) == 4) {
      words[element] = value;
    } else {
      words[element / 2] = element % 2 == 0 ? value : words[element / 2] | value << 16;
    }
  }
};

template <class T>
ROWGRAD_DEVICE float from_bits(uint32_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return as_float(bits);
  } else if constexpr (std::is_same_v<T, Half>) {
    return half_to_float(bits);
  } else {
    return widen(Tag<T>{}, bits);
  }
}

// Rounds to nearest.
template <class T>
ROWGRAD_DEVICE uint32_t to_bits(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return as_bits(value);
  } else if constexpr (std::is_same_v<T, Half>) {
    return float_to_half(value);
  } else {
    return round_nearest(Tag<T>{}, value);
  }
}

// Calls visit(integral_constant) with the most bytes that one access can move at all the places.
template <class T, int N, int S, class Visit>
ROWGRAD_DEVICE void with_widest(const Place (&places)[S], const Visit& visit) {
  uint32_t low_bits = 0;
  ROWGRAD_UNROLL
  for (int s = 0; s < S; ++s) {
    low_bits |=
        static_cast<uint32_t>(reinterpret_cast<uintptr_t>(places[s].template address<T>(0))) |
        static_cast<uint32_t>(places[s].count * sizeof(T));
  }
  constexpr int widest = lesser(16, Pack<T, N>::bytes);
  if (low_bits % widest == 0) return visit(std::integral_constant<int, widest>{});
  if constexpr (sizeof(T) == 2 && widest == 16) {
    // Widths are often multiples of 4.
    if (low_bits % 8 == 0) return visit(std::integral_constant<int, 8>{});
  }
  visit(std::integral_constant<int, sizeof(T)>{});
}

template <class T, int N, int S>
ROWGRAD_DEVICE void load(const Place (&places)[S], Pack<T, N> (&packs)[S]) {
  with_widest<T, N>(places, [&](auto size) {
    constexpr int bytes = decltype(size)::value;
    ROWGRAD_UNROLL
    for (int s = 0; s < S; ++s) {
      ROWGRAD_UNROLL
      for (int e = 0; e < N; e += bytes / int{sizeof(T)}) {
        const gpu::Chunk<bytes> chunk =
            load_if<bytes>(e < places[s].count, places[s].template address<T>(e));
        if constexpr (bytes == 2) packs[s].set_bits(e, chunk.words[0]);
        ROWGRAD_UNROLL
        for (int w = 0; w < bytes / 4; ++w) packs[s].words[e * sizeof(T) / 4 + w] = chunk.words[w];
      }
      // A place at a time, or these rare loads would decide the registers of the whole kernel.
      if constexpr (bytes == 2) packs[s] = awaited(packs[s]);
    }
  });
}

template <class T, int N, int S>
ROWGRAD_DEVICE void store(const Place (&places)[S], const Pack<T, N> (&packs)[S]) {
  with_widest<T, N>(places, [&](auto size) {
    constexpr int bytes = decltype(size)::value;
    ROWGRAD_UNROLL
    for (int s = 0; s < S; ++s) {
      ROWGRAD_UNROLL
      for (int e = 0; e < N; e += bytes / int{sizeof(T)}) {
        gpu::Chunk<bytes> chunk{{packs[s].bits(e)}};
        ROWGRAD_UNROLL
        for (int w = 0; w < bytes / 4; ++w) chunk.words[w] = packs[s].words[e * sizeof(T) / 4 + w];
        store_if(e < places[s].count, places[s].template address<T>(e), chunk);
      }
    }
  });
}

// Calls visit(s, e) for S rows of N elements.
template <int S, int N, class Visit>
ROWGRAD_DEVICE void for_each_element(const Visit& visit) {
  ROWGRAD_UNROLL
  for (int s = 0; s < S; ++s) {
    ROWGRAD_UNROLL
    for (int e = 0; e < N; ++e) visit(s, e);
  }
}

template <class T, int N, int S>
ROWGRAD_DEVICE void load_floats(const Place (&places)[S], float (&values)[S][N]) {
  Pack<T, N> packs[S];
  load(places, packs);
  for_each_element<S, N>([&](int s, int e) { values[s][e] = from_bits<T>(packs[s].bits(e)); });
}

template <class T, int N, int S>
ROWGRAD_DEVICE void store_floats(const Place (&places)[S], const float (&values)[S][N]) {
  Pack<T, N> packs[S];
  for_each_element<S, N>([&](int s, int e) { packs[s].set_bits(e, to_bits<T>(values[s][e])); });
  store(places, packs);
}

// For a 16-bit dtype known only at run time.
template <int N, int S>
ROWGRAD_DEVICE void widen_packs(DType dtype, const Pack<uint16_t, N> (&packs)[S],
                                float (&values)[S][N]) {
  if (dtype == DType::fp16) {
    for_each_element<S, N>([&](int s, int e) { values[s][e] = half_to_float(packs[s].bits(e)); });
  } else {
    for_each_element<S, N>(
        [&](int s, int e) { values[s][e] = from_bits<BFloat16>(packs[s].bits(e)); });
  }
}

// The 16-bit formats share their accesses.
template <int N, int S>
ROWGRAD_DEVICE void load_floats(DType dtype, const Place (&places)[S], float (&values)[S][N]) {
  if (dtype == DType::fp32) return load_floats<float>(places, values);
  Pack<uint16_t, N> packs[S];
  load(places, packs);
  widen_packs(dtype, packs, values);
}

template <int N, int S>
ROWGRAD_DEVICE void store_floats(DType dtype, const Place (&places)[S],
                                 const float (&values)[S][N]) {
  if (dtype == DType::fp32) return store_floats<float>(places, values);
  Pack<uint16_t, N> packs[S];
  if (dtype == DType::fp16) {
    for_each_element<S, N>(
        [&](int s, int e) { packs[s].set_bits(e, float_to_half(values[s][e])); });
  } else {
    for_each_element<S, N>(
        [&](int s, int e) { packs[s].set_bits(e, to_bits<BFloat16>(values[s][e])); });
  }
  store(places, packs);
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
