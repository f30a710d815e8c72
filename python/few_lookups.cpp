#include "few_lookups.hpp"

#include <algorithm>
#include <functional>

#include "core/batch.hpp"
#include "core/host.hpp"

namespace rowgrad::python {
namespace {

// Past this the kernels' wider vectors and threads repay their start.
constexpr int64_t most_elements = 16384;

void add(const float* row, int64_t width, float* sum) {
  std::transform(sum, sum + width, row, sum, std::plus<>());
}

}  // namespace

FewLookups::FewLookups(const detail::TableLayout& table, Tensor& ids) : table_(table) {
  const int64_t count = ids.size();
  if (table.dtype != DType::fp32 || table.frozen_rows > 0 || count > detail::run_length ||
      count * table.width > most_elements) {
    return;
  }
  const void* const given = ids.for_reading().data<void>();
  for (int64_t at = 0; at < count; ++at) {
    ids_[at] = detail::index_at(given, ids.element() == Element::int64, at);
    if (ids_[at] < 0 || ids_[at] >= table.rows) return;
  }
  count_ = count;
}

nb::object FewLookups::rows(const Tensor& weight, const Sizes& shape) const {
  const Tensor output = weight.new_empty(shape);
  const int64_t width = table_.width;
  for (int64_t at = 0; at < count_; ++at) {
    std::copy_n(weight.data<float>() + ids_[at] * width, width, output.data<float>() + at * width);
  }
  return output.object();
}

const float* FewLookups::row_in(const Tensor& gradient, int64_t position) const {
  const int64_t stride = gradient.values().row_stride;
  return gradient.data<float>() + position * (stride != 0 ? stride : table_.width);
}

nb::object FewLookups::dense_gradient(const Tensor& gradient) const {
  const int64_t width = table_.width;
  const Tensor dense = Device::host().table_of_zeros({table_.rows, width}, Element::fp32);
  const detail::FloatMode mode;
  for (int64_t at = 0; at < count_; ++at) {
    if (ids_[at] == table_.padding_id) continue;
    add(row_in(gradient, at), width, dense.data<float>() + ids_[at] * width);
  }
  return dense.object();
}

nb::object FewLookups::sparse_parts(const Tensor& gradient) const {
  std::array<int64_t, detail::run_length> distinct;
  int64_t* const begin = distinct.data();
  int64_t* end = std::remove_copy(ids_.data(), ids_.data() + count_, begin, table_.padding_id);
  std::sort(begin, end);
  end = std::unique(begin, end);

  const int64_t rows = end - begin, width = table_.width;
  const Tensor indices = Device::host().empty({1, rows}, Element::int64);
  const Tensor values = gradient.new_empty({rows, width});
  std::copy(begin, end, indices.data<int64_t>());
  std::fill_n(values.data<float>(), values.size(), detail::identity());
  {
    const detail::FloatMode mode;
    for (int64_t at = 0; at < count_; ++at) {
      if (ids_[at] == table_.padding_id) continue;
      const int64_t row = std::lower_bound(begin, end, ids_[at]) - begin;
      add(row_in(gradient, at), width, values.data<float>() + row * width);
    }
  }
  return nb::make_tuple(indices.object(), values.object());
}

}  // namespace rowgrad::python
