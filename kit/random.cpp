#include "kit/random.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rowgrad::kit {
Zipf::Zipf(int64_t ranks, double exponent)
    : ranks_(static_cast<double>(ranks)),
      exponent_(exponent),
      least_area_(integral(1.5) - weight(1)),
      most_area_(integral(ranks_ + 0.5)),
      sure_distance_(2 - inverse_integral(integral(2.5) - weight(2))) {}

double Zipf::weight(double rank) const { return std::pow(rank, -exponent_); }

double Zipf::integral(double rank) const {
  const double power = 1 - exponent_;
  return power == 0 ? std::log(rank) : std::expm1(power * std::log(rank)) / power;
}

double Zipf::inverse_integral(double area) const {
  const double power = 1 - exponent_;
  return std::exp(power == 0 ? area : std::log1p(std::max(power * area, -1.0)) / power);
}

// Rank k owns the area from k - 1/2 to k + 1/2, and accepts the last weight(k) of it.
int64_t Zipf::operator()(Random& random) const {
  while (true) {
    const double area = least_area_ + random.fraction() * (most_area_ - least_area_);
    const double point = inverse_integral(area);
    const double rank = std::clamp(std::floor(point + 0.5), 1.0, ranks_);
    if (rank - point <= sure_distance_ || area >= integral(rank + 0.5) - weight(rank)) {
      return static_cast<int64_t>(rank);
    }
  }
}

// Multiples of the golden ratio spread any number of leading ranks evenly.
Scatter::Scatter(int64_t rows, int64_t table)
    : rows_(rows), multiplier_(static_cast<int64_t>(static_cast<double>(rows) * 0.6180339887)) {
  while (std::gcd(multiplier_, rows) != 1) ++multiplier_;
  shift_ = Random(static_cast<uint64_t>(table)).below(rows);
}

}  // namespace rowgrad::kit
