// Runs every operation on a Problem, and compares a back end with the reference on generated ones.
#pragma once

#include <cstdint>
#include <ostream>

#include "kit/compare.hpp"
#include "kit/instance.hpp"
#include "kit/problem.hpp"

namespace rowgrad::kit {

// Takes two steps with every operation, and returns all that they gave. A fault in the data is a
// result like any other, since back ends must agree on it. Any other Error is thrown.
Records run_all(const Context& context, const Problem& problem);

struct SelftestOptions {
  int cases = 200;
  uint64_t seed = 1;  // of the first case; each later case takes the next number
};

// Logs the first difference of each failing case with its seed, then a summary and a digest of all
// results, which is the same on every machine. Returns whether all cases agreed. Throws Error if
// the Context's back end cannot run.
bool run_selftest(const Context& context, const SelftestOptions& options, std::ostream& log);

}  // namespace rowgrad::kit
