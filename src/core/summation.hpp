// The two orders of addition that make every back end give the same bits.
//
// Floating-point addition is not associative, so the order is part of the result. Both orders here
// are trees whose shape depends only on the count, and so any number of workers can follow them:
//
//   along lookups    (l0 + l1 + ... + l63) + (l64 + ... + l127) + ...   runs, then runs of runs
//   across a row     ((v0 + v1) + (v2 + v3)) + ((v4 + v5) + ...)        pairs, then pairs of pairs
#pragma once

#include <cstdint>

#include "core/scalar.hpp"

namespace rowgrad::detail {

inline constexpr int run_length = 64;
inline constexpr int run_of_runs_length = run_length * run_length;
inline constexpr int max_run_levels = 6;  // 64^6 exceeds limits::ids

// x + -0 is x for every x, which +0 cannot say of -0. So sums start from it and pad with it.
ROWGRAD_INLINE constexpr float identity() { return -0.0f; }

// Adds `Radix` values in order, then `Radix` of those sums, and so on.
template <int Radix, int Levels>
class TreeSum {
 public:
  ROWGRAD_INLINE TreeSum() {
    for (float& sum : sums_) sum = identity();
  }

  ROWGRAD_INLINE void add(float value) {
    sums_[0] += value;
    carry_from<0>(++count_);
  }

  ROWGRAD_INLINE float total() const {
    float carry = identity();
    for (const float sum : sums_) carry = sum + carry;
    return carry;
  }

 private:
  // This is no loop, since an index would put the sums on a GPU's stack.
  template <int Level>
  ROWGRAD_INLINE void carry_from([[maybe_unused]] uint32_t count) {
    if constexpr (Level + 1 < Levels) {
      if (count % Radix != 0) return;
      sums_[Level + 1] += sums_[Level];
      sums_[Level] = identity();
      carry_from<Level + 1>(count / Radix);
    }
  }

  float sums_[Levels];
  uint32_t count_ = 0;
};

// For the lookups of a row or a bag.
using RunSum = TreeSum<run_length, max_run_levels>;
// For the values across a row of any width.
using PairSum = TreeSum<2, 31>;

}  // namespace rowgrad::detail
