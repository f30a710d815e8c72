// The instructions of AMD's 64-lane GPUs that the tuned kernels are built on. The lane simulator
// has a model of each, in a header of the same name. Sections are those of AMD's ISA manuals for
// CDNA 2 to 4.
#pragma once

#include "primitives.hpp"

namespace rowgrad::detail::hip {

// For other targets in the same binary, the kernels are compiled empty and never launched.
ROWGRAD_DEVICE constexpr bool is_cdna() { return wave_size() == 64; }

// The value of lane `Lane` among each four, by DPP. The compiler folds it into the instruction that
// uses it.
template <int Lane>
ROWGRAD_DEVICE uint32_t quad_broadcast(uint32_t value) {
  return permute_in_row<0x55 * Lane>(static_cast<int>(value));
}

// Lane 0's value, in a scalar register.
ROWGRAD_DEVICE uint32_t first_lane(uint32_t value) { return __builtin_amdgcn_readfirstlane(value); }

// A constant that the compiler cannot see through. What is derived from it is then worked out where
// it is used, and does not wait in one of the few scalar registers.
ROWGRAD_DEVICE int fresh(int value) {
  asm volatile("" : "+s"(value));
  return value;
}

// Registers that hold anything. Left undefined, they would be reserved through every loop around.
template <class Vector>
ROWGRAD_DEVICE Vector anything() {
  Vector value;
  asm volatile("" : "=v"(value));
  return value;
}

// An `if` that stays one. The compiler would run its body in any case, and then select each result.
template <class Body>
ROWGRAD_DEVICE void branch(bool condition, const Body& body) {
  if (!condition) return;
  asm volatile("");
  body();
}

using Words2 = uint32_t __attribute__((ext_vector_type(2)));
using Words4 = uint32_t __attribute__((ext_vector_type(4)));

// Clang has built-ins for these only from version 19.
__device__ uint32_t load_1(Words4, uint32_t, int, int) __asm("llvm.amdgcn.raw.buffer.load.i32");
__device__ Words2 load_2(Words4, uint32_t, int, int) __asm("llvm.amdgcn.raw.buffer.load.v2i32");
__device__ Words4 load_4(Words4, uint32_t, int, int) __asm("llvm.amdgcn.raw.buffer.load.v4i32");
__device__ void store_words(uint32_t, Words4, uint32_t, int,
                            int) __asm("llvm.amdgcn.raw.buffer.store.i32");
__device__ void store_words(Words2, Words4, uint32_t, int,
                            int) __asm("llvm.amdgcn.raw.buffer.store.v2i32");
__device__ void store_words(Words4, Words4, uint32_t, int,
                            int) __asm("llvm.amdgcn.raw.buffer.store.v4i32");

// The non-temporal bit: NT from CDNA 3, and SLC before (9.1.10).
template <gpu::Reuse Hint>
inline constexpr int cache_policy = Hint == gpu::Reuse::unlikely ? 2 : 0;

// All lanes give the same descriptor and `skip`, which is added to the address. Where a lane's
// `offset` is out of range, a load gives zeros and a store is dropped (9.1.5.1).
template <int Bytes, gpu::Reuse Hint>
ROWGRAD_DEVICE gpu::Words<Bytes> buffer_load(const gpu::Words<16>& descriptor, uint32_t offset,
                                             int skip) {
  const auto resource = bit_cast<Words4>(descriptor);
  if constexpr (Bytes == 4) {
    return {{load_1(resource, offset, skip, cache_policy<Hint>)}};
  } else if constexpr (Bytes == 8) {
    return bit_cast<gpu::Words<8>>(load_2(resource, offset, skip, cache_policy<Hint>));
  } else {
    return bit_cast<gpu::Words<16>>(load_4(resource, offset, skip, cache_policy<Hint>));
  }
}

template <int Bytes, gpu::Reuse Hint>
ROWGRAD_DEVICE void buffer_store(const gpu::Words<16>& descriptor, uint32_t offset, int skip,
                                 const gpu::Words<Bytes>& data) {
  using Vector =
      std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 8, Words2, Words4>>;
  store_words(bit_cast<Vector>(data), bit_cast<Words4>(descriptor), offset, skip,
              cache_policy<Hint>);
}

}  // namespace rowgrad::detail::hip
