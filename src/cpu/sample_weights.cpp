// The gradient of the sample weights: the dot product of each lookup's row with its bag's gradient.
//
//   bags       |    0    |  1  |     2     |   3   |
//   results    | . . . . | . . | . . . . . | . . . |    one for each id
//   chunks     |   worker 0    |      worker 1     |
//
// Workers own whole bags, as in the forward pass, so each result has one writer and a bag's
// gradient is converted to fp32 once for up to dot_lookups of its lookups.
#include <algorithm>

#include "core/summation.hpp"
#include "cpu/cpu.hpp"
#include "cpu/lookup_reader.hpp"

namespace rowgrad::detail::cpu {
namespace {

// Multiplies some loaded lookups' rows by the gradient row that starts at the value `row_start`.
void dot(const VectorKernels& kernels, const LookupReader& reader, const Sum& lookups,
         const Input& gradient, const Unscale& unscale, int64_t row_start) {
  float by_tile[dot_lookups][limits::width / dot_width];
  int32_t tiles = 0;
  for (int32_t column = 0; column < reader.table.width; column += dot_width, ++tiles) {
    const int32_t columns = lesser(dot_width, reader.table.width - column);
    float vector[dot_width];
    kernels.load_gradient(gradient, unscale, row_start + column, columns, vector);
    kernels.dot_rows(reader.rows(column), lookups, vector, columns);
    for (int32_t at = 0; at < lookups.count; ++at) by_tile[at][tiles] = lookups.result[at];
  }
  for (int32_t at = 0; tiles > 1 && at < lookups.count; ++at) {
    PairSum total;
    for (int32_t tile = 0; tile < tiles; ++tile) total.add(by_tile[at][tile]);
    lookups.result[at] = total.total();
  }
}

}  // namespace

void Cpu::sample_weight_gradient(const Call& call, const void* weights, const BatchView& batch,
                                 const Input& gradient, const Scaling& scaling,
                                 float* result) const {
  read_batch(call, weights, batch, [&](LookupReader& reader, int64_t begin, int64_t end) {
    const Unscale unscale(scaling);
    const RowLayout rows =
        rows_of(call.layout.view, batch.feature_bags, reader.feature, gradient.row_stride);
    const int64_t last = offset_at(batch, end);
    int64_t loaded_begin = 0, loaded_end = 0;
    for (int64_t bag = begin; bag < end; ++bag) {
      const int64_t bag_begin = offset_at(batch, bag), bag_end = offset_at(batch, bag + 1);
      for (int64_t at = bag_begin, count = 0; at < bag_end; at += count) {
        if (at >= loaded_end) {
          loaded_begin = at;
          loaded_end = lesser(last, at + run_of_runs_length);
          reader.load(loaded_begin, loaded_end);
        }
        count = std::min({int64_t{dot_lookups}, bag_end - at, loaded_end - at});
        dot(kernels_, reader,
            {static_cast<int32_t>(at - loaded_begin), static_cast<int32_t>(count), result + at},
            gradient, unscale, start_of(rows, bag - first_bag(batch, reader.feature)));
      }
      const float scale = bag_scale(reader.table, reader.pooling, batch, bag_begin, bag_end);
      for (int64_t at = bag_begin; at < bag_end; ++at) {
        // Max pooling ignores its sample weights, but its ids had to be checked all the same.
        result[at] = reader.pooling == Pooling::max ? 0 : result[at] * scale;
      }
    }
  });
  // Ids outside all bags have no effect.
  std::fill(result, result + offset_at(batch, 0), 0.0f);
  std::fill(result + offset_at(batch, batch.bag_count), result + batch.id_count, 0.0f);
}

}  // namespace rowgrad::detail::cpu
