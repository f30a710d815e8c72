// Seeded problems from the whole space that the library takes, each small enough to run at once.
#pragma once

#include <cstdint>

#include "kit/problem.hpp"
#include "kit/random.hpp"

namespace rowgrad::kit {

enum class Scope : uint8_t {
  everything,
  // The same without the longest rows and bags, and with few enough values to run by the thousand.
  small,
  // fp32, moderate numbers and no faults, so that exact arithmetic gives nearly the same results.
  well_conditioned,
};

// Consecutive seeds take the optimizers in turn.
Problem generate(uint64_t seed, Scope scope = Scope::everything);

}  // namespace rowgrad::kit
