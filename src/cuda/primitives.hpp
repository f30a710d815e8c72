// NVIDIA's side of gpu/platform.hpp, which says what each of these does.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "core/scalar.hpp"
#include "cuda/tuning.hpp"
#include "gpu/device.hpp"
#include "gpu/vendor_runtime.hpp"

#define ROWGRAD_GPU cuda
#define ROWGRAD_DEVICE __device__ __forceinline__
#define ROWGRAD_UNROLL _Pragma("unroll")
#define ROWGRAD_NO_UNROLL _Pragma("unroll 1")

namespace rowgrad::detail::cuda {

#define ROWGRAD_QUOTE(text) #text
#define ROWGRAD_TARGET(capability) "sm_" ROWGRAD_QUOTE(capability)
inline constexpr gpu::Tuning compiled_tuning = gpu::tuning_for(
    ROWGRAD_TARGET(__CUDA_ARCH__), tuning_table);  // "sm_900" starts as "sm_90" does
#undef ROWGRAD_TARGET
#undef ROWGRAD_QUOTE

using LaneMask = uint32_t;
inline constexpr LaneMask whole_wave = 0xffffffffu;

ROWGRAD_DEVICE constexpr int wave_size() { return 32; }
ROWGRAD_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
ROWGRAD_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
ROWGRAD_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

ROWGRAD_DEVICE uint32_t shuffle(uint32_t value, int lane) {
  return __shfl_sync(whole_wave, value, lane);
}

ROWGRAD_DEVICE float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(whole_wave, value, mask);
}

ROWGRAD_DEVICE LaneMask ballot(bool vote) { return __ballot_sync(whole_wave, vote); }
ROWGRAD_DEVICE bool any(bool vote) { return __any_sync(whole_wave, vote) != 0; }

// The shuffle tells ptxas that branches on the result keep the wave together, which spares every
// later shuffle a test for that. Without it, updating a row takes 19% more instructions on sm_90.
ROWGRAD_DEVICE int uniform(int value) { return __shfl_sync(whole_wave, value, 0); }

// This returns a reference, so that each field is loaded where it is used. NVIDIA has no scalar
// registers to keep a copy in, and a table's layout and rule would take some thirty of each lane's.
template <class T>
ROWGRAD_DEVICE const T& read_constant(const T* place) {
  __builtin_assume(__isGlobal(place));  // saves 0.6% of the update's instructions on sm_90
  return *place;
}

// Loads and stores are written in PTX, so that each is one predicated instruction. The compiler may
// split a plain access, or put a branch around it that keeps the next load from starting. `.cs`
// asks the cache to evict the data first.
#define ROWGRAD_IF(flag, instruction) \
  "{ .reg .pred on; setp.ne.u32 on, " flag ", 0; @on " instruction "; }"
#define ROWGRAD_ACCESS(flag, verb, rest, ...)                                      \
  if constexpr (Hint == gpu::Reuse::unlikely && compiled_tuning.streams) {         \
    asm volatile(ROWGRAD_IF(flag, verb ".global.cs" rest) __VA_ARGS__ : "memory"); \
  } else {                                                                         \
    asm volatile(ROWGRAD_IF(flag, verb ".global" rest) __VA_ARGS__ : "memory");    \
  }

template <int Bytes, gpu::Reuse Hint = gpu::Reuse::likely>
ROWGRAD_DEVICE gpu::Words<Bytes> load_if(bool active, const void* place) {
  gpu::Words<Bytes> data{};
  uint32_t* const w = data.words;
  const uint32_t flag = active;
  if constexpr (Bytes == 16) {
    ROWGRAD_ACCESS("%4", "ld", ".v4.u32 {%0, %1, %2, %3}, [%5]",
                   : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                   : "r"(flag), "l"(place))
  } else if constexpr (Bytes == 8) {
    ROWGRAD_ACCESS("%2", "ld", ".v2.u32 {%0, %1}, [%3]",
                   : "+r"(w[0]), "+r"(w[1])
                   : "r"(flag), "l"(place))
  } else if constexpr (Bytes == 4) {
    ROWGRAD_ACCESS("%1", "ld", ".u32 %0, [%2]", : "+r"(w[0]) : "r"(flag), "l"(place))
  } else {
    ROWGRAD_ACCESS("%1", "ld", ".u16 %0, [%2]", : "+r"(w[0]) : "r"(flag), "l"(place))
  }
  return data;
}

template <int Bytes>
ROWGRAD_DEVICE gpu::Words<Bytes> load_always(const void* place) {
  gpu::Words<Bytes> data;
  uint32_t* const w = data.words;
  if constexpr (Bytes == 16) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(place));
  } else {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(place));
  }
  return data;
}

template <int Bytes, gpu::Reuse Hint = gpu::Reuse::likely>
ROWGRAD_DEVICE void store_if(bool active, void* place, const gpu::Words<Bytes>& data) {
  const uint32_t* const w = data.words;
  const uint32_t flag = active;
  if constexpr (Bytes == 16) {
    ROWGRAD_ACCESS("%0", "st", ".v4.u32 [%1], {%2, %3, %4, %5}",
                   :
                   : "r"(flag), "l"(place), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]))
  } else if constexpr (Bytes == 8) {
    ROWGRAD_ACCESS("%0", "st", ".v2.u32 [%1], {%2, %3}",
                   :
                   : "r"(flag), "l"(place), "r"(w[0]), "r"(w[1]))
  } else if constexpr (Bytes == 4) {
    ROWGRAD_ACCESS("%0", "st", ".u32 [%1], %2", : : "r"(flag), "l"(place), "r"(w[0]))
  } else {
    ROWGRAD_ACCESS("%0", "st", ".u16 [%1], %2", : : "r"(flag), "l"(place), "r"(w[0]))
  }
}

#undef ROWGRAD_ACCESS
#undef ROWGRAD_IF

ROWGRAD_DEVICE void prefetch(const void* place) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(place));
}

ROWGRAD_DEVICE float half_to_float(uint32_t pair, bool is_high) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(halves[is_high]));
  return value;
}

ROWGRAD_DEVICE uint32_t floats_to_halves(float low, float high) {
  uint32_t pair;
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

// nvcc needs no help with this or the next.
template <class Yes, class No>
ROWGRAD_DEVICE void either(bool condition, const Yes& yes, const No& no) {
  condition ? yes() : no();
}

template <class T>
ROWGRAD_DEVICE T* in_global(T* pointer) {
  return pointer;
}

ROWGRAD_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

ROWGRAD_DEVICE int count_bits(LaneMask bits) { return __popc(bits); }
ROWGRAD_DEVICE int lowest_bit(LaneMask bits) { return __ffs(static_cast<int>(bits)) - 1; }

// With `31 - __clz(bits)`, the update executes 80.9 instructions a row in place of 79.6.
ROWGRAD_DEVICE int highest_bit(LaneMask bits) {
  int place;
  asm("bfind.u32 %0, %1;" : "=r"(place) : "r"(bits));
  return place;
}

// Every kernel is launched through this function. Without __grid_constant__, indexing an array in
// the arguments would copy them to the stack. Without the second launch bound, ptxas spills a few
// registers wherever that fits one more block.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads, gpu::least_blocks<Kernel>)
    entry(const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(shared);
}

#include "gpu/primitives-inl.h"

}  // namespace rowgrad::detail::cuda
