// AMD's side of gpu/platform.hpp, which says what each of these does. It keeps to what HIP 5.2 and
// ROCm 6 and 7 have in common.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>
#include <type_traits>

#include "core/scalar.hpp"
#include "gpu/device.hpp"
#include "gpu/vendor_runtime.hpp"
#include "hip/tuning.hpp"

#define ROWGRAD_GPU hip
#define ROWGRAD_DEVICE __device__ inline __attribute__((always_inline))
#define ROWGRAD_UNROLL _Pragma("unroll")
#define ROWGRAD_NO_UNROLL _Pragma("unroll 1")

namespace rowgrad::detail::hip {

// Each target is compiled on its own. The host's pass must not depend on these: it asks the device.
#ifdef __HIP_DEVICE_COMPILE__
inline constexpr gpu::Tuning compiled_tuning = gpu::tuning_for(__amdgcn_processor__, tuning_table);
#else
inline constexpr gpu::Tuning compiled_tuning = gpu::tuning_for("", tuning_table);
#endif

#ifdef __GFX9__
using LaneMask = uint64_t;
#else
using LaneMask = uint32_t;
#endif

template <class T>
using InConstant = const __attribute__((address_space(4))) T*;

ROWGRAD_DEVICE constexpr int wave_size() { return 8 * sizeof(LaneMask); }

ROWGRAD_DEVICE int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
ROWGRAD_DEVICE int block_index() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
ROWGRAD_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

ROWGRAD_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

ROWGRAD_DEVICE uint32_t shuffle(uint32_t value, int lane) {
  return __builtin_amdgcn_ds_bpermute(lane * 4, static_cast<int>(value));
}

// AMD's data-parallel primitives (DPP) move values within each 16 lanes. The move becomes an
// operand of the next instruction, and so is free.
template <int Control>
ROWGRAD_DEVICE int permute_in_row(int bits) {
  return __builtin_amdgcn_update_dpp(0, bits, Control, 0xf, 0xf, true);
}

template <int Mask>
ROWGRAD_DEVICE int swizzle_xor(int bits) {
  return __builtin_amdgcn_ds_swizzle(bits, Mask << 10 | 0x1f);
}

// A mask that is known at compile time needs no lane addresses, and most need no trip through the
// LDS unit. That saves the update 5 registers on gfx942.
ROWGRAD_DEVICE int exchange_xor(int bits, int mask) {
  if (__builtin_constant_p(mask)) {
    if (mask == 1) return permute_in_row<0xb1>(bits);   // quad_perm:[1,0,3,2]
    if (mask == 2) return permute_in_row<0x4e>(bits);   // quad_perm:[2,3,0,1]
    if (mask == 8) return permute_in_row<0x128>(bits);  // row_ror:8
    if (mask == 4) return swizzle_xor<4>(bits);
    if (mask == 16) return swizzle_xor<16>(bits);
  }
  return __builtin_amdgcn_ds_bpermute(((thread_index() ^ mask) & (wave_size() - 1)) * 4, bits);
}

ROWGRAD_DEVICE float shuffle_xor(float value, int mask) {
  return bit_cast<float>(exchange_xor(bit_cast<int>(value), mask));
}

ROWGRAD_DEVICE LaneMask ballot(bool vote) { return static_cast<LaneMask>(__ballot(vote)); }
ROWGRAD_DEVICE bool any(bool vote) { return ballot(vote) != 0; }

// Loads into scalar registers, which the whole wave shares. The scalar unit loads only whole words,
// from an address that the compiler knows to be the same in all lanes.
template <class T>
ROWGRAD_DEVICE T read_constant(const T* place) {
  if constexpr (alignof(T) < 4) {
    return *place;
  } else {
    const auto address = reinterpret_cast<uint64_t>(place);
    const uint64_t low = static_cast<uint32_t>(uniform(static_cast<int>(address)));
    const uint64_t high = static_cast<uint32_t>(uniform(static_cast<int>(address >> 32)));
    const auto source = reinterpret_cast<InConstant<uint32_t>>(high << 32 | low);
    uint32_t words[sizeof(T) / 4];
    ROWGRAD_UNROLL
    for (size_t i = 0; i < sizeof(T) / 4; ++i) words[i] = source[i];
    return bit_cast<T>(words);
  }
}

// A built-in type of that size, which the compiler moves in one instruction. It may alias, since
// rows are also read as floats.
template <int Bytes>
struct Access {
  using Type __attribute__((ext_vector_type(Bytes / 4), may_alias)) = uint32_t;
};
template <>
struct Access<2> {
  using Type __attribute__((may_alias)) = uint16_t;
};

// An idle lane loads these zeros instead of skipping its load. With a branch around each load,
// clang waits for one before it starts the next.
alignas(16) static __device__ const uint32_t zeros[4] = {};

template <gpu::Reuse Hint>
inline constexpr bool streams = (Hint == gpu::Reuse::unlikely) && compiled_tuning.streams;

template <int Bytes, gpu::Reuse Hint = gpu::Reuse::likely>
ROWGRAD_DEVICE gpu::Words<Bytes> load_always(const void* place) {
  using Type = typename Access<Bytes>::Type;
  const auto* const source = (const __attribute__((address_space(1))) Type*)place;
  Type bits;
  if constexpr (streams<Hint>) {
    bits = __builtin_nontemporal_load(source);
  } else {
    bits = *source;
  }
  if constexpr (Bytes == 2) {
    return {{bits}};
  } else {
    return bit_cast<gpu::Words<Bytes>>(bits);
  }
}

template <int Bytes, gpu::Reuse Hint = gpu::Reuse::likely>
ROWGRAD_DEVICE gpu::Words<Bytes> load_if(bool active, const void* place) {
  return load_always<Bytes, Hint>(active ? place : zeros);
}

template <int Bytes, gpu::Reuse Hint = gpu::Reuse::likely>
ROWGRAD_DEVICE void store_if(bool active, void* place, const gpu::Words<Bytes>& data) {
  using Type = typename Access<Bytes>::Type;
  auto* const target = (__attribute__((address_space(1))) Type*)place;
  Type bits;
  __builtin_memcpy(&bits, &data, Bytes);
  if (!active) return;
  if constexpr (streams<Hint>) {
    __builtin_nontemporal_store(bits, target);
  } else {
    *target = bits;
  }
}

// These chips have no instruction to prefetch.
ROWGRAD_DEVICE void prefetch(const void*) {}

ROWGRAD_DEVICE float half_to_float(uint32_t pair, bool is_high) {
  return bit_cast<_Float16>(static_cast<uint16_t>(is_high ? pair >> 16 : pair));
}

ROWGRAD_DEVICE uint32_t floats_to_halves(float low, float high) {
  // This barrier protects the bits. Even with contraction off, clang would fuse an earlier multiply
  // into the narrowing, and so round once where the reference rounds twice.
  asm("" : "+v"(low), "+v"(high));
  return bit_cast<uint16_t>(static_cast<_Float16>(low)) |
         uint32_t{bit_cast<uint16_t>(static_cast<_Float16>(high))} << 16;
}

// This is written as two branches that clang cannot join. Its own form of if-else leaves the
// results undefined on one path, and then reserves their registers throughout every enclosing loop.
// Row-wise Adagrad would take 216 registers on gfx942 in place of 145.
template <class Yes, class No>
ROWGRAD_DEVICE void either(bool condition, const Yes& yes, const No& no) {
  if (__builtin_constant_p(condition)) return condition ? yes() : no();
  if (condition) yes();
  int again = uniform(condition ? 1 : 0);
  asm volatile("" : "+s"(again));
  if (again == 0) no();
}

// Clang 19 cannot tell that a pointer among a kernel's arguments is to global memory. It would use
// flat accesses, and after one of those a wave can only wait for all of its loads at once.
template <class T>
ROWGRAD_DEVICE T* in_global(T* pointer) {
  return (T*)reinterpret_cast<__attribute__((address_space(1))) T*>(
      reinterpret_cast<uintptr_t>(pointer));
}

ROWGRAD_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+v"(value));
  return value;
}

ROWGRAD_DEVICE int count_bits(LaneMask bits) { return __builtin_popcountll(bits); }
ROWGRAD_DEVICE int lowest_bit(LaneMask bits) { return __builtin_ctzll(bits); }
ROWGRAD_DEVICE int highest_bit(LaneMask bits) { return 63 - __builtin_clzll(bits); }

// Every kernel is launched through this function, and reads its arguments where the launch put
// them. The parameter would be a copy, which goes on the stack if an array in it is indexed.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads, gpu::least_blocks<Kernel>) entry(Kernel) {
  __shared__ typename Kernel::Shared shared;
  (*(const Kernel*)__builtin_amdgcn_kernarg_segment_ptr())(shared);
}

#include "gpu/primitives-inl.h"

}  // namespace rowgrad::detail::hip
