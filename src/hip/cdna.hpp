// The instructions of AMD's 64-lane GPUs that the tuned kernel is built on. The lane simulator has
// a model of each, in a header of the same name.
#pragma once

#include "primitives.hpp"

namespace rowgrad::detail::hip {

// For other targets in the same binary, the kernel is compiled empty and never launched.
ROWGRAD_DEVICE constexpr bool is_cdna() { return wave_size() == 64; }

// Another lane's value, by a DPP pattern; 0 where the pattern names no lane. The compiler folds
// it into the instruction that uses it.
template <int Control>
ROWGRAD_DEVICE float dpp(float value) {
  return bit_cast<float>(
      __builtin_amdgcn_update_dpp(0, bit_cast<int>(value), Control, 0xf, 0xf, true));
}

// Into a scalar register.
ROWGRAD_DEVICE uint32_t read_lane(uint32_t value, int lane) {
  return __builtin_amdgcn_readlane(value, lane);
}

using Words2 = uint32_t __attribute__((ext_vector_type(2)));
using Words4 = uint32_t __attribute__((ext_vector_type(4)));

// Clang has built-ins for these only from version 19. The last two arguments are a scalar offset
// and a cache policy.
__device__ uint32_t load_1(Words4, uint32_t, int, int) __asm("llvm.amdgcn.raw.buffer.load.i32");
__device__ Words2 load_2(Words4, uint32_t, int, int) __asm("llvm.amdgcn.raw.buffer.load.v2i32");
__device__ Words4 load_4(Words4, uint32_t, int, int) __asm("llvm.amdgcn.raw.buffer.load.v4i32");
__device__ void store_words(uint32_t, Words4, uint32_t, int,
                            int) __asm("llvm.amdgcn.raw.buffer.store.i32");
__device__ void store_words(Words2, Words4, uint32_t, int,
                            int) __asm("llvm.amdgcn.raw.buffer.store.v2i32");
__device__ void store_words(Words4, Words4, uint32_t, int,
                            int) __asm("llvm.amdgcn.raw.buffer.store.v4i32");

// All lanes give the same descriptor. Past its range a load gives zeros and a store is dropped.
template <int Bytes>
ROWGRAD_DEVICE gpu::Chunk<Bytes> buffer_load(const gpu::Chunk<16>& descriptor, uint32_t offset) {
  const auto resource = bit_cast<Words4>(descriptor);
  if constexpr (Bytes == 4) {
    return {{load_1(resource, offset, 0, 0)}};
  } else if constexpr (Bytes == 8) {
    return bit_cast<gpu::Chunk<8>>(load_2(resource, offset, 0, 0));
  } else {
    return bit_cast<gpu::Chunk<16>>(load_4(resource, offset, 0, 0));
  }
}

template <int Bytes>
ROWGRAD_DEVICE void buffer_store(const gpu::Chunk<16>& descriptor, uint32_t offset,
                                 const gpu::Chunk<Bytes>& chunk) {
  using Words =
      std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 8, Words2, Words4>>;
  store_words(bit_cast<Words>(chunk), bit_cast<Words4>(descriptor), offset, 0, 0);
}

}  // namespace rowgrad::detail::hip
