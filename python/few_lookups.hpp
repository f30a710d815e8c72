// One table's lookups without pooling, in float32, when they are so few that no row's sum can pass
// one run. Adding in the order of the ids is then the library's order, and a plan would cost more
// than all the work.
#pragma once

#include <array>
#include <cstdint>

#include "core/summation.hpp"
#include "tensors.hpp"

namespace rowgrad::python {

class FewLookups {
 public:
  FewLookups(const detail::TableLayout& table, Tensor& ids);

  // False if there are none or too many, if one is bad, or if this does not serve the table.
  explicit operator bool() const { return count_ > 0; }

  // These take tensors that are ready for reading, and of the right shapes.
  nb::object rows(const Tensor& weight, const Sizes& shape) const;
  nb::object dense_gradient(const Tensor& gradient) const;
  nb::object sparse_parts(const Tensor& gradient) const;

 private:
  const float* row_in(const Tensor& gradient, int64_t position) const;

  const detail::TableLayout& table_;
  int64_t count_ = 0;
  std::array<int64_t, detail::run_length> ids_;
};

}  // namespace rowgrad::python
