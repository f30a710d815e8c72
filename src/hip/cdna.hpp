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

// The next three only steer the compiler. Their figures are for TunedRows with row-wise Adagrad and
// up to 8 tiles, on gfx942 with clang 22.

// Returns a constant that the compiler cannot see through. What is derived from it is then worked
// out where it is used, and does not wait in one of the few scalar registers. Without this, the
// kernel has 21% more vector instructions, and 170 registers in place of 139.
ROWGRAD_DEVICE int fresh(int value) {
  asm volatile("" : "+s"(value));
  return value;
}

// Returns registers that hold any value. Left undefined, they would be reserved throughout every
// enclosing loop, and zeroing them adds 8% to the kernel's vector instructions.
template <class Vector>
ROWGRAD_DEVICE Vector anything() {
  Vector value;
  asm volatile("" : "=v"(value));
  return value;
}

// An `if` that stays a branch. The compiler would otherwise run its body in any case and then
// select each result, which executes up to 20% more vector instructions.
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
