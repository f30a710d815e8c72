// One figure for each round of a timing.
#pragma once

#include <string>
#include <vector>

namespace rowgrad::kit {

using Samples = std::vector<double>;

double median(Samples samples);

// The median, and half the range as a percentage of it: "1.25 ~3%".
std::string describe(const Samples& samples);

// Divides round by round, so that a drift in the machine's speed cancels.
Samples ratios(const Samples& above, const Samples& below);

}  // namespace rowgrad::kit
