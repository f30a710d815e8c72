#include "workloads/generate.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rowgrad::bench {
namespace {

int64_t draw_below(int64_t bound, Random& random) {
  return static_cast<int64_t>(random() % static_cast<uint64_t>(bound));
}

}  // namespace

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
    const double area = least_area_ + draw_unit(random) * (most_area_ - least_area_);
    const double point = inverse_integral(area);
    const double rank = std::clamp(std::floor(point + 0.5), 1.0, ranks_);
    if (rank - point <= sure_distance_ || area >= integral(rank + 0.5) - weight(rank)) {
      return static_cast<int64_t>(rank);
    }
  }
}

// Steps of the golden ratio spread any number of leading ranks evenly.
Scatter::Scatter(int64_t rows, int64_t table)
    : rows_(rows), multiplier_(static_cast<int64_t>(static_cast<double>(rows) * 0.6180339887)) {
  while (std::gcd(multiplier_, rows) != 1) ++multiplier_;
  Random random(static_cast<uint64_t>(table));
  shift_ = draw_below(rows, random);
}

HostBatch generate_batch(const Workload& workload, uint64_t seed) {
  Random random(seed);
  HostBatch batch{{}, {0}};
  int64_t index = 0;
  for (const TableShape& table : workload.tables) {
    const Scatter scatter(table.rows, index++);
    const Zipf zipf(table.rows, workload.exponent);
    const auto draw_id = [&] {
      if (workload.distribution == Distribution::uniform) return draw_below(table.rows, random);
      return scatter(workload.distribution == Distribution::zipf ? zipf(random) - 1 : 0);
    };
    for (int64_t sample = 0; sample < workload.batch_size; ++sample) {
      const int64_t length =
          table.shortest_bag + draw_below(table.longest_bag - table.shortest_bag + 1, random);
      std::generate_n(std::back_inserter(batch.ids), length, draw_id);
      batch.offsets.push_back(static_cast<int64_t>(batch.ids.size()));
    }
  }
  return batch;
}

}  // namespace rowgrad::bench
