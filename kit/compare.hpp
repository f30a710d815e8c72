// Named results, and the comparison of their bits. All NaNs count as equal, since back ends may
// differ in a NaN's sign and payload. -0 and +0 do not.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kit/batch.hpp"

namespace rowgrad::kit {

// One result. 16-bit values are widened, which keeps different bits different.
struct Record {
  std::string name;
  Floats floats{};
  Integers integers{};
  int64_t width = 0;  // of a row, where it has rows
};
using Records = std::vector<Record>;

// Names the first element whose bits differ. The text is empty if there is none.
std::string first_difference(const Records& actual, const Records& expected);

// Throws that text as ErrorKind::mismatch, after the subject if there is one.
void require_same(const Records& actual, const Records& expected, const std::string& subject = "");

// Folds every value into a hash, so that two machines can compare results.
uint64_t digest(const Records& records, uint64_t earlier = 0);

}  // namespace rowgrad::kit
