// Seeded problems from the whole space that the library takes, each small enough to run at once.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

#include "selftest/problem.hpp"

namespace rowgrad::selftest {

// The standard fixes the engine's output but not its distributions', so these are our own.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  int64_t below(int64_t end) { return static_cast<int64_t>(bits() % static_cast<uint64_t>(end)); }
  int64_t between(int64_t least, int64_t most) { return least + below(most - least + 1); }
  bool one_in(int64_t times) { return below(times) == 0; }
  // From -1 up to 1.
  float real() { return static_cast<float>(static_cast<int32_t>(bits())) * 0x1p-31f; }
  Floats reals(int64_t count) {
    Floats values(count);
    for (float& value : values) value = real();
    return values;
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(detail::count_of(choices))];
  }

 private:
  std::mt19937_64 engine_;
};

enum class Scope : uint8_t {
  everything,
  // The same without the longest rows and bags, and with few enough values to run by the thousand.
  small,
  // fp32, moderate numbers and no faults, so that exact arithmetic gives nearly the same results.
  well_conditioned,
};

// Consecutive seeds take the optimizers in turn.
Problem generate(uint64_t seed, Scope scope = Scope::everything);

}  // namespace rowgrad::selftest
