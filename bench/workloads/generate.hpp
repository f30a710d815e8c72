// Seeded batches. The standard library's distributions differ between vendors, so none is used.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "workloads/workload.hpp"

namespace rowgrad::bench {

using Random = std::mt19937_64;

// From 0 up to, but not including, 1.
inline double draw_unit(Random& random) { return static_cast<double>(random() >> 11) * 0x1p-53; }

// Draws rank k of 1 to `ranks` with weight k^-exponent, in constant time and memory, by the
// rejection-inversion method of Hörmann and Derflinger.
class Zipf {
 public:
  Zipf(int64_t ranks, double exponent);
  int64_t operator()(Random& random) const;

 private:
  double weight(double rank) const;
  double integral(double rank) const;  // of the weight, from 1
  double inverse_integral(double area) const;

  double ranks_;
  double exponent_;
  double least_area_;
  double most_area_;
  double sure_distance_;  // a point this close to its rank is accepted without the full test
};

// A bijection on 0 to rows - 1 that puts neighbours far apart. Each table gets its own.
class Scatter {
 public:
  Scatter(int64_t rows, int64_t table);
  int64_t operator()(int64_t index) const { return (index * multiplier_ + shift_) % rows_; }

 private:
  int64_t rows_;
  int64_t multiplier_;
  int64_t shift_;
};

// Laid out as Batch asks: by feature, then sample.
struct HostBatch {
  std::vector<int64_t> ids;
  std::vector<int64_t> offsets;
};

// The hot rows are the same for every seed, as they are from step to step in training.
HostBatch generate_batch(const Workload& workload, uint64_t seed);

}  // namespace rowgrad::bench
