// The calls that read the tables straight from a batch, one output element at a time.
#include <algorithm>

#include "core/bags.hpp"
#include "core/host.hpp"
#include "core/scalar_lanes.hpp"
#include "core/summation.hpp"
#include "reference/reference.hpp"

namespace rowgrad::detail::reference {
namespace {

using scalar::load;
using scalar::store;

float weight_at(const void* weights, const TableLayout& table, int64_t row, int64_t column) {
  return load(weights, table.dtype, start_of(table.weights, row) + column);
}

// An id that gives no row still takes its place in the runs, so the order of the sum depends only
// on the positions.
float pool_sum(const void* weights, const BatchView& batch, const Bag& bag, int64_t column) {
  RunSum sum;
  int64_t lookups = 0;
  for (int64_t position = bag.begin; position < bag.end; ++position) {
    const int64_t id = id_at(batch, position);
    float value = identity();
    if (gives_row(bag.table, bag.pooling, id)) {
      value = weight_at(weights, bag.table, id, column);
      if (batch.sample_weights != nullptr) value *= batch.sample_weights[position];
      ++lookups;
    }
    sum.add(value);
  }
  if (lookups == 0) return 0;
  return bag.pooling == Pooling::mean ? sum.total() * mean_scale(lookups) : sum.total();
}

float pool_max(const void* weights, const BatchView& batch, const Bag& bag, int64_t column,
               int32_t& winner) {
  float best = 0;
  winner = -1;
  for (int64_t position = bag.begin; position < bag.end; ++position) {
    const int64_t id = id_at(batch, position);
    if (!takes_part(bag.table, id)) continue;
    const float value = weight_at(weights, bag.table, id, column);
    if (winner < 0 || scalar::beats(value, best)) {
      best = value;
      winner = static_cast<int32_t>(position);
    }
  }
  return best;
}

// Without pooling, each id has an output row of the greatest width, which ends in zeros.
void copy_rows(const Call& call, const void* weights, const BatchView& batch, const Bag& bag,
               const Output& output) {
  for (int64_t position = bag.begin; position < bag.end; ++position) {
    const int64_t id = id_at(batch, position);
    for (int64_t column = 0; column < call.layout.output_width; ++column) {
      const bool present = in_table(bag.table, id) && column < bag.table.width;
      store(output.data, output.dtype, position * output.row_stride + column,
            present ? weight_at(weights, bag.table, id, column) : 0);
    }
  }
}

}  // namespace

void Reference::forward(const Call& call, const void* weights, const BatchView& batch,
                        const Output& output) const {
  const FloatMode mode;
  const LayoutView& layout = call.layout.view;
  count_skipped(layout.status->skipped_by_forward, validate_data(call, {&batch, 1}));
  for_each_bag(layout, batch, [&](const Bag& bag) {
    if (bag.pooling == Pooling::none) return copy_rows(call, weights, batch, bag, output);
    const auto start = [&](int64_t stride) {
      return start_of(rows_of(layout, batch.feature_bags, bag.feature, stride), bag.sample);
    };
    for (int64_t column = 0; column < bag.table.width; ++column) {
      const float value = bag.pooling == Pooling::max
                              ? pool_max(weights, batch, bag, column,
                                         batch.winners[start(call.layout.output_width) + column])
                              : pool_sum(weights, batch, bag, column);
      store(output.data, output.dtype, start(output.row_stride) + column, value);
    }
  });
}

void Reference::sample_weight_gradient(const Call& call, const void* weights,
                                       const BatchView& batch, const Input& gradient,
                                       const Scaling& scaling, float* result) const {
  const FloatMode mode;
  const LayoutView& layout = call.layout.view;
  validate_data(call, {&batch, 1});
  const Unscale unscale(scaling);
  std::fill_n(result, batch.id_count, 0.0f);
  for_each_bag(layout, batch, [&](const Bag& bag) {
    if (bag.pooling == Pooling::max) return;
    const int64_t start =
        start_of(rows_of(layout, batch.feature_bags, bag.feature, gradient.row_stride), bag.sample);
    const float scale = bag_scale(bag.table, bag.pooling, batch, bag.begin, bag.end);
    for (int64_t position = bag.begin; position < bag.end; ++position) {
      const int64_t id = id_at(batch, position);
      if (!gives_row(bag.table, bag.pooling, id)) continue;
      PairSum dot;
      for (int64_t column = 0; column < bag.table.width; ++column) {
        dot.add(scalar::unscaled(load(gradient.data, gradient.dtype, start + column), unscale) *
                weight_at(weights, bag.table, id, column));
      }
      result[position] = dot.total() * scale;
    }
  });
}

}  // namespace rowgrad::detail::reference
