// Kernels that scripts/device_code must find fault with, and one that it must not. They are only
// compiled.
#pragma once

#include "core/scalar.hpp"
#include "gpu/platform.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

#ifdef __HIP__
ROWGRAD_DEVICE float quick_divide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }
ROWGRAD_DEVICE float quick_root(float a) { return __builtin_amdgcn_sqrtf(a); }
ROWGRAD_DEVICE uint32_t careless_half(float a) {
  return bit_cast<uint16_t>(static_cast<_Float16>(a));
}
#else
ROWGRAD_DEVICE float quick_divide(float a, float b) { return __fdividef(a, b); }
ROWGRAD_DEVICE float quick_root(float a) { return a * rsqrtf(a); }
ROWGRAD_DEVICE uint32_t careless_half(float a) {
  uint16_t bits;
  asm("cvt.rz.f16.f32 %0, %1;" : "=h"(bits) : "f"(a));
  return bits;
}
#endif

struct Arguments {
  const float* values;
  float* results;
  const int64_t* first;
  float factors[256];
  int count;
};

// Applies a formula to `Bytes` at a time.
template <class Formula, int Bytes = 16, int Threads = 64>
struct Loop : Arguments {
  static constexpr int threads = Threads;
  using Shared = gpu::Nothing;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    for (int64_t i = read_constant(first) + thread_index(); i < count; i += threads) {
      const int64_t at = i * (Bytes / 4);
      auto data = load_if<Bytes>(at < count, values + at);
      ROWGRAD_UNROLL
      for (uint32_t& word : data.words) word = Formula::of(as_float(word), factors[i % 256], *this);
      store_if(at < count, results + at, data);
    }
  }
};

struct Exact {
  static ROWGRAD_DEVICE uint32_t of(float a, float b, const Arguments&) {
    return floats_to_halves(square_root(a * b + a) / shuffle_xor(a, 1) * b, a * b);
  }
};

struct Fused {
  static ROWGRAD_DEVICE uint32_t of(float a, float b, const Arguments&) {
    return as_bits(fmaf(a, b, a));
  }
};

struct QuickDivide {
  static ROWGRAD_DEVICE uint32_t of(float a, float b, const Arguments&) {
    return as_bits(quick_divide(a, b));
  }
};

struct QuickRoot {
  static ROWGRAD_DEVICE uint32_t of(float a, float, const Arguments&) {
    return as_bits(quick_root(a));
  }
};

struct CarelessHalf {
  static ROWGRAD_DEVICE uint32_t of(float a, float b, const Arguments&) {
    return careless_half(a * b);
  }
};

struct FloatAtomic {
  static ROWGRAD_DEVICE uint32_t of(float a, float, const Arguments& arguments) {
    return as_bits(atomicAdd(arguments.results, a));
  }
};

struct OnStack {
  static ROWGRAD_DEVICE uint32_t of(float a, float b, const Arguments& arguments) {
    float array[256];
    for (int i = 0; i < arguments.count; ++i) array[i] = a *= b;
    return as_bits(array[as_bits(b) % 256]);
  }
};

// Keeps more values alive than a block of 1,024 threads has registers for.
struct Spills {
  static ROWGRAD_DEVICE uint32_t of(float a, float, const Arguments& arguments) {
    float live[300];
    ROWGRAD_UNROLL
    for (float& value : live) value = a = a * a + 1;
    ROWGRAD_UNROLL
    for (const float value : live) a = a * value;
    return as_bits(a) + arguments.count;
  }
};

// Its only wide load is outside any loop.
struct NoLoop : Arguments {
  static constexpr int threads = 64;
  using Shared = gpu::Nothing;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    store_if(count > 0, results, load_if<16>(count > 0, values + 4 * thread_index()));
  }
};

// Its wide loads are of descriptions, and not of rows.
struct WideButNoRow : Arguments {
  static constexpr int threads = 64;
  using Shared = gpu::Nothing;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    for (int i = thread_index(); i < count; i += threads) {
      const float4 quad = read(reinterpret_cast<const float4*>(values) + i);
      results[i] = quad.x + quad.y + quad.z + quad.w;
    }
  }
};

const void* const entries[] = {
    reinterpret_cast<const void*>(entry<Loop<Exact>>),
#ifndef ROWGRAD_WRONG_FLAGS
    reinterpret_cast<const void*>(entry<Loop<Exact, 4>>),
    reinterpret_cast<const void*>(entry<NoLoop>),
    reinterpret_cast<const void*>(entry<WideButNoRow>),
    reinterpret_cast<const void*>(entry<Loop<Fused>>),
    reinterpret_cast<const void*>(entry<Loop<QuickDivide>>),
    reinterpret_cast<const void*>(entry<Loop<QuickRoot>>),
    reinterpret_cast<const void*>(entry<Loop<CarelessHalf, 4>>),
    reinterpret_cast<const void*>(entry<Loop<FloatAtomic>>),
    reinterpret_cast<const void*>(entry<Loop<OnStack>>),
    reinterpret_cast<const void*>(entry<Loop<Spills, 4, 1024>>),
#endif
};

const void* const* wrong_kernels() { return entries; }

}  // namespace rowgrad::detail::ROWGRAD_GPU
