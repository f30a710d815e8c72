// The gradient of the sample weights: each lookup's row times its bag's gradient.
#include <algorithm>

#include "core/summation.hpp"
#include "cpu/cpu.hpp"
#include "cpu/lookup_reader.hpp"

namespace rowgrad::detail::cpu {
namespace {

// Writes the sample-weight gradients of a range of one feature's bags.
class Dotter {
 public:
  Dotter(const VectorKernels& kernels, const Call& call, const void* weights,
         const BatchView& batch, int32_t feature, const Input& gradient, const Unscale& unscale)
      : kernels_(kernels),
        batch_(batch),
        reader_(call, weights, batch, feature),
        gradient_(gradient),
        unscale_(unscale),
        rows_(rows_of(call.layout.view, batch.feature_bags, feature, gradient.row_stride)),
        first_bag_(first_bag(batch, feature)) {}

  // Returns the number of bad ids.
  int64_t run(int64_t begin, int64_t end, float* results) {
    const int64_t last = offset_at(batch_, end);
    int64_t bad = 0;
    int64_t loaded_begin = 0;
    int64_t loaded_end = 0;
    for (int64_t bag = begin; bag < end; ++bag) {
      const int64_t bag_end = offset_at(batch_, bag + 1);
      int64_t at = offset_at(batch_, bag);
      const float scale = bag_scale(reader_.table, reader_.pooling, batch_, at, bag_end);
      while (at < bag_end) {
        if (at >= loaded_end) {
          loaded_begin = at;
          loaded_end = lesser(last, at + run_of_runs_length);
          bad += reader_.load(loaded_begin, loaded_end);
        }
        const int64_t count = std::min({int64_t{dot_lookups}, bag_end - at, loaded_end - at});
        dot(bag,
            {static_cast<int32_t>(at - loaded_begin), static_cast<int32_t>(count), results + at},
            scale);
        at += count;
      }
    }
    // Its ids have to be checked all the same.
    if (reader_.pooling == Pooling::max)
      std::fill(results + offset_at(batch_, begin), results + last, 0.0f);
    return bad;
  }

 private:
  void dot(int64_t bag, const Sum& lookups, float scale) {
    const int32_t width = reader_.table.width;
    float parts[dot_lookups][limits::width / dot_width];
    int32_t tiles = 0;
    for (int32_t column = 0; column < width; column += dot_width, ++tiles) {
      const int32_t columns = lesser(dot_width, width - column);
      float vector[dot_width];
      load_gradient(bag, column, columns, vector);
      kernels_.dot_rows(reader_.source(column), lookups, vector, columns);
      for (int32_t lookup = 0; lookup < lookups.count; ++lookup)
        parts[lookup][tiles] = lookups.result[lookup];
    }
    for (int32_t lookup = 0; lookup < lookups.count; ++lookup) {
      if (tiles > 1) {
        PairSum total;
        for (int32_t tile = 0; tile < tiles; ++tile) total.add(parts[lookup][tile]);
        lookups.result[lookup] = total.total();
      }
      lookups.result[lookup] *= scale;
    }
  }

  void load_gradient(int64_t bag, int32_t column, int32_t columns, float* vector) const {
    const uint64_t lookup = start_of(rows_, bag - first_bag_) + column;
    Source source{reinterpret_cast<uintptr_t>(gradient_.data), size_of(gradient_.dtype), &lookup};
    source.count = 1;
    source.dtype = gradient_.dtype;
    source.unscale = unscale_.changes_nothing() ? nullptr : &unscale_;
    const Sum copy{0, 1, vector};
    kernels_.sum_rows(source, &copy, 1, columns);
  }

  const VectorKernels& kernels_;
  const BatchView& batch_;
  LookupReader reader_;
  const Input& gradient_;
  const Unscale unscale_;
  const RowLayout rows_;
  const int64_t first_bag_;
};

}  // namespace

void Cpu::sample_weight_gradient(const Call& call, const void* weights, const BatchView& batch,
                                 const Input& gradient, const Scaling& scaling,
                                 float* result) const {
  for_each_batch_chunk(call, batch, [&](int32_t feature, int64_t begin, int64_t end) {
    return Dotter(kernels_, call, weights, batch, feature, gradient, Unscale(scaling))
        .run(begin, end, result);
  });
  std::fill(result, result + offset_at(batch, 0), 0.0f);
  std::fill(result + offset_at(batch, batch.bag_count), result + batch.id_count, 0.0f);
}

}  // namespace rowgrad::detail::cpu
