// The gradient of the sample weights.
#include "gpu/backend.hpp"
#include "gpu/lookups.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// A group of lanes owns a bag. It takes the dot product of the bag's gradient with four members at
// a time, and each sum ends in the lane that is the member's steward.
struct DotMembers {
  static constexpr const char* name = "dot_members";
  static constexpr int threads = Shares::threads;
  using Shared = gpu::Nothing;

  Lookups lookups;
  Shares shares;
  const void* gradient;
  DType dtype;
  int64_t stride;
  Scaling scaling;
  float* result;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    shares.visit_own(lookups, [&](const Share& share) {
      if (share.first_column > 0) return;
      Findings findings;
      const BatchView& batch = lookups.batch;
      const Members<false> members(lookups, read_constant(lookups.layout.tables + share.table),
                                   share.pooling, false);
      const Groups groups(members.source.width, 4);
      const Matrix rows(gradient,
                        rows_of(lookups.layout, batch.feature_bags, share.feature, stride),
                        members.source.width, dtype);
      const Range samples = share.samples;
      for (uint32_t first = samples.begin; first < samples.end; first += groups.count()) {
        const uint32_t sample = first + groups.index();
        const Range bag =
            sample < samples.end ? findings.bag(batch, share.first_bag + sample) : Range{};
        findings.look_at(bag, share.pooling);
        const float scale = share.pooling == Pooling::mean ? scale_of(members, groups, bag) : 1;
        for (uint32_t done = 0; any(done < bag.size()); done += groups.size()) {
          const uint32_t position = bag.begin + done + groups.seat();
          const Term<false> term =
              members.term_at(position, done + groups.seat() < bag.size(), findings.bad_ids);
          const float dot = dots(members.source, groups, term, rows, sample, bag.size() > 0);
          if (term.start.is_present() && share.pooling != Pooling::max)
            result[position] = dot * scale;
        }
      }
      lookups.report(findings, nullptr);
    });
    lookups.check_empty_batch();
  }

  static ROWGRAD_DEVICE float scale_of(const Members<false>& members, const Groups& groups,
                                       Range bag) {
    int32_t count = 0;
    uint32_t counted_later = 0;
    for (uint32_t own = groups.seat(); any(own < bag.size()); own += groups.size()) {
      count += groups.count_votes(
          members.term_at(bag.begin + own, own < bag.size(), counted_later).start.is_present());
    }
    return mean_scale(count);
  }

  ROWGRAD_DEVICE float dots(const Source& source, const Groups& groups, const Term<false>& term,
                            const Matrix& rows, uint32_t sample, bool has_bag) const {
    const Unscale by(scaling);
    float own = 0;
    for (int first = 0; any(term.start.is_present() && groups.seat() >= first); first += 4) {
      const auto dot_in_tile = [&](int tile_column) {
        const int column = tile_column + 4 * groups.seat();
        const int count = has_bag ? source.width - column : 0;
        Quad row[1];
        load<Reuse::likely>(rows.format, {Place::at(rows.address(sample, column), count)}, row);
        Place places[4];
        Quad products[4];
        load_terms(source, term, groups.first_lane() + first, source.origin_at(column),
                   Room::of(count), places, products);
        unscale(by, row);
        float sums[4];
        unrolled<4>([&](int s) {
          unrolled<4>([&](int e) { products[s].of[e] *= row[0].of[e]; });
          products[s].keep(count, identity());
          sums[s] = products[s].add_pairs();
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
      if (groups.seat() / 4 == first / 4) own = dot;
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
  const Shares shares(stream.device(), call.layout, batch, gradient.size);
  stream.launch(shares.blocks(stream.device()),
                DotMembers{Lookups(call, weights, batch), shares, gradient.data, gradient.dtype,
                           gradient.row_stride, scaling, result});
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
