// Compares a back end with the reference, bit for bit, on generated problems.
#pragma once

#include <cstdint>
#include <ostream>

#include "rowgrad/context.hpp"

namespace rowgrad::selftest {

struct Options {
  int cases = 200;
  uint64_t seed = 1;  // of the first case; each later case takes the next number
};

// Logs the first difference of each failing case with its seed, then a summary and a digest of all
// results, which is the same on every machine. Returns whether all cases agreed. Throws Error if
// the Context's back end cannot run.
bool run(const Context& context, const Options& options, std::ostream& log);

}  // namespace rowgrad::selftest
