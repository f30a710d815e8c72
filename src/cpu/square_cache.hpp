// Row-wise optimizers and the norm begin with the sum of a row's squared gradient. A row that is
// looked up once has its bag's gradient, so one such sum serves all those rows of a bag.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

// Each worker has its own.
struct SquareCache {
  static constexpr float unknown = -1;

  const VectorKernels& kernels;
  const WorkerScratch& scratch;
  // By gradient row. Index -1 stands for any row whose gradient is a sum, and stays unknown.
  float* const known = scratch.known_squares + 1;

  // Empties the cache, and returns whether it pays for `expected` of this table's lookups.
  bool open(const TablePlan& table, int32_t width, int64_t expected) const {
    constexpr int64_t min_width = 32, min_reuse = 2;
    if (table.by_id_index || table.gradient_rows > scratch.max_known_squares) return false;
    if (width < min_width || expected < min_reuse * table.gradient_rows) return false;
    std::fill_n(known - 1, table.gradient_rows + 1, unknown);
    return true;
  }

  // Returns the sums for these rows, of which row i has the lookups from starts[i] on. Those that
  // are not known are listed without a branch, and then worked out together.
  const float* find(const SummedRows& rows, int32_t width, const Lookup* lookups,
                    const int32_t* starts) const {
    constexpr int32_t at_once = 256;
    float* const squares = scratch.squares;
    for (int32_t first = 0; first < rows.count; first += at_once) {
      int32_t missing[at_once], indices[at_once];
      int32_t count = 0;
      for (int32_t row = first, end = lesser(first + at_once, rows.count); row < end; ++row) {
        const bool is_sum = starts[row + 1] - starts[row] > 1;
        indices[count] = payload_of(lookups[starts[row]]) | -int32_t{is_sum};
        missing[count] = row;
        squares[row] = known[indices[count]];
        count += squares[row] < 0 ? 1 : 0;
      }
      const float* gradients[at_once];
      float found[at_once];
      for (int32_t at = 0; at < count; ++at) gradients[at] = rows.gradients[missing[at]];
      kernels.square_sums({nullptr, gradients, count, count, rows.scratch}, width, found);
      for (int32_t at = 0; at < count; ++at) squares[missing[at]] = known[indices[at]] = found[at];
      known[-1] = unknown;
    }
    return squares;
  }
};

}  // namespace rowgrad::detail::cpu
