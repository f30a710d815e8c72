// NVIDIA's side of gpu/platform.hpp, which says what each of these does.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "core/scalar.hpp"
#include "gpu/device.hpp"
#include "gpu/vendor_runtime.hpp"

#define ROWGRAD_GPU cuda
#define ROWGRAD_DEVICE __device__ __forceinline__
#define ROWGRAD_UNROLL _Pragma("unroll")
#define ROWGRAD_NO_UNROLL _Pragma("unroll 1")

namespace rowgrad::detail::cuda {

inline constexpr unsigned whole_wave = 0xffffffffu;

ROWGRAD_DEVICE constexpr int wave_size() { return 32; }
ROWGRAD_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
ROWGRAD_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
ROWGRAD_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

ROWGRAD_DEVICE float shuffle(float value, int lane) { return __shfl_sync(whole_wave, value, lane); }

ROWGRAD_DEVICE float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(whole_wave, value, mask);
}

ROWGRAD_DEVICE uint64_t ballot(bool vote) { return __ballot_sync(whole_wave, vote); }

// The shuffle tells ptxas that branches on the result keep the wave together, which spares every
// later shuffle a test for that.
ROWGRAD_DEVICE int uniform(int value) { return __shfl_sync(whole_wave, value, 0); }

ROWGRAD_DEVICE void sync_wave() { __syncwarp(); }
ROWGRAD_DEVICE void sync_block() { __syncthreads(); }

ROWGRAD_DEVICE uint32_t atomic_add(uint32_t* sum, uint32_t term) { return atomicAdd(sum, term); }

ROWGRAD_DEVICE uint64_t atomic_add(uint64_t* sum, uint64_t term) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(sum), term);
}

ROWGRAD_DEVICE uint32_t atomic_exchange(uint32_t* place, uint32_t value) {
  return atomicExch(place, value);
}

template <class T>
ROWGRAD_DEVICE T read(const T* place) {
  return *place;
}

template <class T>
ROWGRAD_DEVICE void write(T* place, const T& value) {
  *place = value;
}

// A reference, so that a field is read where it is used. There are no scalar registers to keep it
// in, and a table's layout and rule would take some thirty of each lane's.
template <class T>
ROWGRAD_DEVICE const T& read_constant(const T* place) {
  __builtin_assume(__isGlobal(place));
  return *place;
}

// In PTX, so that each is one predicated instruction: the compiler may split a plain access, or
// put a branch around it that keeps the next load from starting.
#define ROWGRAD_IF(flag, instruction) \
  "{ .reg .pred on; setp.ne.u32 on, " flag ", 0; @on " instruction "; }"

template <int Bytes>
ROWGRAD_DEVICE gpu::Chunk<Bytes> load_if(bool active, const void* place) {
  gpu::Chunk<Bytes> chunk{};
  uint32_t* const words = chunk.words;
  const uint32_t flag = active;
  if constexpr (Bytes == 16) {
    asm volatile(ROWGRAD_IF("%4", "ld.global.v4.u32 {%0, %1, %2, %3}, [%5]")
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "r"(flag), "l"(place)
                 : "memory");
  } else if constexpr (Bytes == 8) {
    asm volatile(ROWGRAD_IF("%2", "ld.global.v2.u32 {%0, %1}, [%3]")
                 : "+r"(words[0]), "+r"(words[1])
                 : "r"(flag), "l"(place)
                 : "memory");
  } else if constexpr (Bytes == 4) {
    asm volatile(ROWGRAD_IF("%1", "ld.global.u32 %0, [%2]")
                 : "+r"(words[0])
                 : "r"(flag), "l"(place)
                 : "memory");
  } else {
    asm volatile(ROWGRAD_IF("%1", "ld.global.u16 %0, [%2]")
                 : "+r"(words[0])
                 : "r"(flag), "l"(place)
                 : "memory");
  }
  return chunk;
}

template <int Bytes>
ROWGRAD_DEVICE void store_if(bool active, void* place, const gpu::Chunk<Bytes>& chunk) {
  const uint32_t* const words = chunk.words;
  const uint32_t flag = active;
  if constexpr (Bytes == 16) {
    asm volatile(ROWGRAD_IF("%0", "st.global.v4.u32 [%1], {%2, %3, %4, %5}")
                 :
                 : "r"(flag), "l"(place), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else if constexpr (Bytes == 8) {
    asm volatile(ROWGRAD_IF("%0", "st.global.v2.u32 [%1], {%2, %3}")
                 :
                 : "r"(flag), "l"(place), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else if constexpr (Bytes == 4) {
    asm volatile(ROWGRAD_IF("%0", "st.global.u32 [%1], %2")
                 :
                 : "r"(flag), "l"(place), "r"(words[0])
                 : "memory");
  } else {
    asm volatile(ROWGRAD_IF("%0", "st.global.u16 [%1], %2")
                 :
                 : "r"(flag), "l"(place), "r"(words[0])
                 : "memory");
  }
}

#undef ROWGRAD_IF

ROWGRAD_DEVICE float half_to_float(uint32_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
  return value;
}

ROWGRAD_DEVICE uint32_t float_to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

ROWGRAD_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

ROWGRAD_DEVICE void expect(bool, const char*) {}
ROWGRAD_DEVICE int count_bits(uint64_t bits) { return __popcll(bits); }

// For sm_100 and later, ptxas needs a few more registers for the same kernel.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
inline constexpr int most_blocks_asked = 5;
#else
inline constexpr int most_blocks_asked = 6;
#endif

template <class Kernel, class = void>
inline constexpr int least_blocks = 1;
template <class Kernel>
inline constexpr int least_blocks<Kernel, std::void_t<decltype(Kernel::least_blocks)>> =
    lesser(Kernel::least_blocks, most_blocks_asked);

// Without __grid_constant__, indexing an array in the arguments would copy them to the stack.
// Without the least number of blocks, ptxas spills a few registers where that fits one more.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads, least_blocks<Kernel>)
    entry(const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(shared);
}

using Runtime = gpu::VendorRuntime;

class Stream : public gpu::VendorStream {
 public:
  using VendorStream::VendorStream;

  template <class Kernel>
  void launch(int64_t blocks, const Kernel& kernel) const {
    launch_entry<Kernel>(entry<Kernel>, blocks, kernel);
  }
};

}  // namespace rowgrad::detail::cuda
