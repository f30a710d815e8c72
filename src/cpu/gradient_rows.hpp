// Finds the gradient row and the scale behind each of one table's lookups.
#pragma once

#include <cstdint>

#include "cpu/workspace.hpp"

namespace rowgrad::detail::cpu {

class GradientRows {
 public:
  GradientRows(const VectorKernels& kernels, const Layout& layout, const Reduction& reduction,
               const Workspace& workspace, const WorkerScratch& scratch)
      : kernels_(kernels),
        layout_(layout),
        reduction_(reduction),
        workspace_(workspace),
        scratch_(scratch),
        unscale_(reduction.scaling) {}

  // `expected_lookups` is how many of the table's lookups this worker can expect to sum.
  void open(int32_t table, int64_t expected_lookups);
  // Up to WorkerScratch::max_lookups lookups. The result holds until the next call.
  Source source(const Lookup* lookups, int32_t count) const;

 private:
  struct Rows {
    uintptr_t first;
    int64_t stride;  // bytes
  };

  Rows rows_in(const FeatureIds& feature_ids) const;
  const FeatureIds& feature_of(int32_t source) const;
  void pack();
  void find_winners(const Lookup* lookups, int32_t count) const;

  const VectorKernels& kernels_;
  const Layout& layout_;
  const Reduction& reduction_;
  const Workspace& workspace_;
  const WorkerScratch& scratch_;
  const Unscale unscale_;
  const TablePlan* table_ = nullptr;
  int32_t width_ = 0;
  bool is_reused_ = false;  // so that most reads of the gradient find it in a cache
  bool packed_ = false;
};

}  // namespace rowgrad::detail::cpu
