// Seeded random numbers. The C++ standard fixes what its engines give, but not what its
// distributions make of that, so these are our own and a seed means the same with every compiler.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

namespace rowgrad::kit {

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  int64_t below(int64_t end) { return static_cast<int64_t>(bits() % static_cast<uint64_t>(end)); }
  int64_t between(int64_t least, int64_t most) { return least + below(most - least + 1); }
  bool one_in(int64_t times) { return below(times) == 0; }
  // From 0 up to, but not including, 1.
  double fraction() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  // From -1 up to 1.
  float real() { return static_cast<float>(static_cast<int32_t>(bits())) * 0x1p-31f; }
  std::vector<float> reals(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = real();
    return values;
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int64_t>(choices.size()))];
  }

 private:
  std::mt19937_64 engine_;
};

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

// The key that stands for an id where a workload runs on keyed tables. It is a bijection whose
// results look random: MurmurHash3's finalizer, which is not the map's own hash.
inline int64_t hashed(int64_t id) {
  auto bits = static_cast<uint64_t>(id) + 1;
  for (const uint64_t factor : {0xff51afd7ed558ccdU, 0xc4ceb9fe1a85ec53U}) {
    bits = (bits ^ bits >> 33) * factor;
  }
  return static_cast<int64_t>(bits ^ bits >> 33);
}

}  // namespace rowgrad::kit
