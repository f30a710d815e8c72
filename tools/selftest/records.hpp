// Runs every operation on a Problem, and compares what two back ends gave.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "selftest/instance.hpp"
#include "selftest/problem.hpp"

namespace rowgrad::selftest {

// One result. 16-bit values are widened, which keeps different bits different.
struct Record {
  std::string name;
  Floats floats{};
  Integers integers{};
  int64_t width = 0;  // of a row, where it has rows
};
using Records = std::vector<Record>;

// All that a step may change: weights, state, step count, and bytes that it should leave alone.
Records snapshot(const Instance& instance);

// Two steps with every operation. A fault in the data is a result; any other Error is thrown.
Records run_all(const Context& context, const Problem& problem);

// Names the first element whose bits differ, all NaNs being equal. Empty if there is none.
std::string first_difference(const Records& actual, const Records& expected);

// Folds every value into a hash, all NaNs being equal, so that two machines can compare results.
uint64_t digest(const Records& records, uint64_t earlier = 0);

}  // namespace rowgrad::selftest
