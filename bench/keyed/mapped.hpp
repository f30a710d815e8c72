// Keyed or cached tables under row-wise Adagrad, loaded for timing. Every row starts as zeros.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kit/instance.hpp"

namespace rowgrad::bench {

inline constexpr std::array evictions{Eviction::none, Eviction::lru, Eviction::lfu};

struct Mapped {
  Mapped(const Context& context, std::vector<Table> list, const Capacity& capacity);

  Batch map_keys(const Batch& keys, bool trains = true);
  void train(const Batch& mapped, const Output& output, const Input& gradient);
  // Summed over the tables that are keyed or cached.
  MapCounts counts() const;

  kit::Instance instance;
  Buffer<std::byte> home_weights;
  Buffer<float> home_state;
  Buffer<int64_t> slots;
};

}  // namespace rowgrad::bench
