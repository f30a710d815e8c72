// Turns a fuzzer's bytes into descriptors, ids and offsets. Most bytes give sound values, so that
// one mutation makes one mistake, and an input that ends early is sound from there on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kit/instance.hpp"
#include "kit/problem.hpp"

namespace rowgrad::test {

struct Decoded {
  size_t kernel = 0;
  // Without weights, state or gradients, whose shapes exist only if the descriptors are sound.
  kit::Problem problem;
  // Misstates the size, stride, type or address of one argument. It may be null.
  void (*spoil)(kit::Instance&) = nullptr;
};

Decoded decode(const uint8_t* data, size_t size);

}  // namespace rowgrad::test
