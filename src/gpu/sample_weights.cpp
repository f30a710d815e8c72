// The gradient of the sample weights: for each lookup, its row's dot product with its bag's
// gradient.
#include "gpu/backend.hpp"
#include "gpu/bags.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// A wave owns a chunk of bags, as in PoolBags, and a group of lanes owns one bag at a time. The
// group takes four of the bag's lookups in a turn, because four sums across a row share one set of
// shuffles:
//
//              lane 0     lane 1     lane 2     lane 3     lane 4    ...
//   prepare    lookup 0   lookup 1   lookup 2   lookup 3   lookup 4
//   multiply   each lane's quad of rows 0 to 3, by its quad of the gradient
//   add        dot 0      dot 1      dot 2      dot 3
//
// Each dot product ends in its lookup's leader, so the results are written side by side. A dot
// product needs the whole row, so only the chunks of the first tile do any work.
struct DotLookups {
  static constexpr const char* name = "dot_lookups";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  LookupCall call;
  BagChunks chunks;
  const void* gradient;
  DType dtype;
  int64_t stride;
  Scaling scaling;
  float* result;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    chunks.visit_own(call, [&](const BagChunk& chunk) {
      if (chunk.first_column > 0) return;
      Findings findings;
      const BatchView& batch = call.batch;
      const BatchLookups<false> lookups(call, read_constant(call.layout.tables + chunk.table),
                                        chunk.pooling, false);
      const Groups groups(lookups.source.width, 4);
      const Matrix rows(gradient, rows_of(call.layout, batch.feature_bags, chunk.feature, stride),
                        lookups.source.width, dtype);
      const Range samples = chunk.samples;
      for (uint32_t first = samples.begin; first < samples.end; first += groups.count()) {
        const uint32_t sample = first + groups.index();
        const Range bag =
            sample < samples.end ? findings.bag(batch, chunk.first_bag + sample) : Range{};
        findings.check_length(bag, chunk.pooling);
        const float scale = chunk.pooling == Pooling::mean ? scale_of(lookups, groups, bag) : 1;
        for (uint32_t done = 0; any(done < bag.size()); done += groups.size()) {
          const uint32_t position = bag.begin + done + groups.lane_in_group();
          const Lookup<false> lookup = lookups.lookup_at(
              position, done + groups.lane_in_group() < bag.size(), findings.bad_ids);
          const float dot = dots(lookups.source, groups, lookup, rows, sample, bag.size() > 0);
          if (lookup.start.is_present() && chunk.pooling != Pooling::max)
            result[position] = dot * scale;
        }
      }
      call.report(findings, nullptr);
    });
    call.check_empty_batch();
  }

  // The factor of a mean, which leaves out padding and bad ids.
  static ROWGRAD_DEVICE float scale_of(const BatchLookups<false>& lookups, const Groups& groups,
                                       Range bag) {
    int32_t count = 0;
    uint32_t counted_later = 0;
    for (uint32_t own = groups.lane_in_group(); any(own < bag.size()); own += groups.size()) {
      count += groups.count_votes(
          lookups.lookup_at(bag.begin + own, own < bag.size(), counted_later).start.is_present());
    }
    return mean_scale(count);
  }

  // Returns the dot product for this lane's lookup.
  ROWGRAD_DEVICE float dots(const Source& source, const Groups& groups, const Lookup<false>& lookup,
                            const Matrix& rows, uint32_t sample, bool has_bag) const {
    const Unscale by(scaling);
    float own = 0;
    for (int first = 0; any(lookup.start.is_present() && groups.lane_in_group() >= first);
         first += 4) {
      const auto dot_in_tile = [&](int tile_column) {
        const int column = tile_column + 4 * groups.lane_in_group();
        const int count = has_bag ? source.width - column : 0;
        Quad row[1];
        load<Reuse::likely>(rows.format, {Place::at(rows.address(sample, column), count)}, row);
        Place places[4];
        Quad products[4];
        load_lookups(source, lookup, groups.first_lane() + first, source.origin_at(column),
                     Room::of(count), places, products);
        unscale(by, row);
        float sums[4];
        unrolled<4>([&](int q) {
          unrolled<4>([&](int e) { products[q].of[e] *= row[0].of[e]; });
          products[q].keep(count, identity());
          sums[q] = products[q].add_pairs();
        });
        return groups.add_across(sums);
      };
      float dot = 0;
      if (source.width <= groups.columns()) {
        dot = dot_in_tile(0);
      } else {
        TreeSum<2, 24> tiles;
        for (int column = 0; column < source.width; column += groups.columns()) {
          tiles.add(dot_in_tile(column));
        }
        dot = tiles.total();
      }
      if (groups.lane_in_group() / 4 == first / 4) own = dot;
    }
    return own;
  }
};

}  // namespace

void GpuBackend::sample_weight_gradient(const Call& call, const void* weights,
                                        const BatchView& batch, const Input& gradient,
                                        const Scaling& scaling, float* result) const {
  Stream stream = open(call);
  if (batch.id_count > 0) stream.zero(result, batch.id_count * int64_t{sizeof(float)});
  const BagChunks chunks(stream.device(), call.layout, batch, gradient.size);
  stream.launch(grid_of_waves(stream.device(), chunks.count()),
                DotLookups{LookupCall(call, weights, batch), chunks, gradient.data, gradient.dtype,
                           gradient.row_stride, scaling, result});
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
