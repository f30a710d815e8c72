// The lane code of the -inl.h files for plain floats on the host.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/rule.hpp"
#include "core/scalar.hpp"

namespace rowgrad::detail::scalar {

#include "core/lookup-inl.h"
#include "core/optimizers-inl.h"
#include "core/rounding-inl.h"

inline float load(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::fp32) return static_cast<const float*>(data)[index];
  const uint32_t bits = static_cast<const Half*>(data)[index].bits;
  return dtype == DType::fp16 ? widen(Tag<Half>{}, bits) : widen(Tag<BFloat16>{}, bits);
}

inline void store(void* data, DType dtype, int64_t index, float value,
                  Rounding rounding = Rounding::nearest, uint32_t noise_key = 0) {
  ElementTypes::at(dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (std::is_same_v<T, float>) {
      static_cast<T*>(data)[index] = value;
    } else {
      static_cast<T*>(data)[index].bits = static_cast<uint16_t>(
          rounding == Rounding::nearest ? round_nearest(tag, value)
                                        : round_stochastic(tag, value, noise(noise_key)));
    }
  });
}

}  // namespace rowgrad::detail::scalar
