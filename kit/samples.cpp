#include "kit/samples.hpp"

#include <algorithm>
#include <iomanip>
#include <sstream>

namespace rowgrad::kit {

double median(Samples samples) {
  std::sort(samples.begin(), samples.end());
  return (samples.at(samples.size() / 2) + samples.at((samples.size() - 1) / 2)) / 2;
}

std::string describe(const Samples& samples) {
  if (samples.empty()) return "-";
  const double middle = median(samples);
  std::ostringstream text;
  text << std::fixed << std::setprecision(middle < 1 ? 3 : middle < 100 ? 2 : 0) << middle;
  if (samples.size() > 1) {
    const auto [least, most] = std::minmax_element(samples.begin(), samples.end());
    text << " ~" << std::setprecision(0) << 50 * (*most - *least) / middle << '%';
  }
  return text.str();
}

Samples ratios(const Samples& above, const Samples& below) {
  Samples result;
  for (size_t round = 0; round < std::min(above.size(), below.size()); ++round) {
    result.push_back(above[round] / below[round]);
  }
  return result;
}

}  // namespace rowgrad::kit
