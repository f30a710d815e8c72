// The squared norms of rows' gradients, for the sinks that begin with them. A row that is seen once
// has its bag's gradient, so one sum serves all such rows of a bag.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

class SquareCache {
 public:
  SquareCache(const VectorKernels& kernels, const WorkerScratch& scratch)
      : kernels_(kernels), known_(scratch.known_squares), capacity_(scratch.max_known_squares) {}

  // Returns whether it pays, for a worker that can expect `expected_lookups` of the table's
  // lookups.
  bool open(const TablePlan& table, int32_t width, int64_t expected_lookups) {
    width_ = width;
    constexpr int64_t min_width = 32, min_reuse = 2;
    if (table.by_id_index || table.gradient_rows > capacity_) return false;
    if (width < min_width || expected_lookups < min_reuse * table.gradient_rows) return false;
    std::fill_n(known_, table.gradient_rows + 1, unknown);
    return true;
  }

  // By the payload of a lookup.
  float* known() const { return known_ + 1; }

  // A row's index is 0 if its gradient is a sum, which is not kept.
  static int32_t index_of(Lookup first, bool is_summed) {
    return (static_cast<int32_t>(first & payload_mask) + 1) & (int32_t{is_summed} - 1);
  }

  void find(const SummedRows& rows, const int32_t* cache_indices, float* squares) const {
    constexpr int32_t most = 256;
    for (int32_t first = 0; first < rows.count; first += most) {
      int32_t missing[most];
      int32_t count = 0;
      for (int32_t row = first; row < lesser(first + most, rows.count); ++row) {
        squares[row] = known_[cache_indices[row]];
        missing[count] = row;
        count += squares[row] < 0 ? 1 : 0;
      }
      const float* gradients[most];
      float found[most];
      for (int32_t at = 0; at < count; ++at) gradients[at] = rows.gradients[missing[at]];
      kernels_.square_sums({nullptr, gradients, count, count, rows.fold}, width_, found);
      for (int32_t at = 0; at < count; ++at) {
        squares[missing[at]] = known_[cache_indices[missing[at]]] = found[at];
      }
      known_[0] = unknown;
    }
  }

 private:
  static constexpr float unknown = -1;

  const VectorKernels& kernels_;
  float* const known_;
  const int64_t capacity_;
  int32_t width_ = 0;
};

}  // namespace rowgrad::detail::cpu
