// The gradient of the sample weights.
#include "gpu/backend.hpp"
#include "gpu/members.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// A group of lanes, sized to the table's width, owns a bag. It takes the dot product of the bag's
// gradient with `depth` members at a time. The groups of a wave loop together, since they shuffle.
template <class T>
struct DotMembers {
  static constexpr const char* name = "dot_members";
  static constexpr int threads = 128;
  static constexpr int pack = pack_size<T>;
  using Shared = gpu::Nothing;
  using Group = Seating<pack, 1>;

  Lookups lookups;
  Shares shares;
  const void* gradient;
  DType dtype;
  int64_t stride;
  Scaling scaling;
  float* result;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    Findings findings;
    const int waves = threads / wave_size();
    const int wave = wave_in_block();
    shares.for_each(lookups, [&](const Share& share) {
      if (share.table.dtype != dtype_for<T>) return;
      const Group group(share.table.width);
      for (int64_t first = (share.index * waves + wave) * group.rows(); first < share.bags;
           first += share.count * waves * group.rows()) {
        take_bag(share, group, first + group.row(0), findings);
      }
    });
    lookups.report(findings, nullptr);
  }

  ROWGRAD_DEVICE void take_bag(const Share& share, const Group& group, int64_t sample,
                               Findings& findings) const {
    const BatchView& batch = lookups.batch;
    const bool active = sample < share.bags;
    const Range bag = active ? findings.bag(batch, share.first_bag + sample) : Range{0, 0};
    const bool leads = group.seat_in_row(0) == 0;
    const float scale =
        leads ? bag_scale(share.table, share.pooling, batch, bag.begin, bag.end) : 0;
    const int64_t start =
        start_of(rows_of(lookups.layout, batch.blocks, share.feature, stride), active ? sample : 0);
    const Unscale unscale(scaling);

    for (Range rest = bag; ballot(rest.begin < rest.end) != 0;
         rest.begin = lesser(rest.begin + depth, rest.end)) {
      TileSum earlier[depth];
      for (int tile = 0; tile < group.tiles(); ++tile) {
        const int column = group.column(0, tile);
        const int count = rest.size() > 0 ? group.count(0, tile) : 0;
        const Place place[] = {{gradient, start + column, count}};
        float row[1][pack];
        load_floats(dtype, place, row);
        const auto members =
            Members<T, pack>::from(lookups, share.table, rest, column, false, findings);
        const bool is_last = tile + 1 == group.tiles();
        ROWGRAD_UNROLL
        for (int k = 0; k < depth; ++k) {
          float products[pack];
          ROWGRAD_UNROLL
          for (int e = 0; e < pack; ++e) {
            products[e] =
                e < count ? unscaled(row[0][e], unscale) * members.value(k, e) : identity();
          }
          float sum[] = {add_pairs<pack>(products)};
          group.fold(sum);
          const float dot = earlier[k].add(sum[0], tile, is_last);
          if (is_last && leads && members.present[k]) result[rest.begin + k] = dot * scale;
        }
      }
    }
  }
};

}  // namespace

void GpuBackend::sample_weight_gradient(const Call& call, const void* weights,
                                        const BatchView& batch, const Input& gradient,
                                        const Scaling& scaling, float* result) const {
  const Lookups lookups = lookups_of(call, weights, batch);
  Stream stream = open(call);
  if (batch.id_count > 0) stream.zero(result, batch.id_count * int64_t{sizeof(float)});
  for_each_dtype(call.layout, [&](auto tag) {
    using Kernel = DotMembers<typename decltype(tag)::Type>;
    const Shares shares(call.layout, batch, gradient.size, int64_t{Kernel::threads} * Kernel::pack);
    stream.launch(grid_for(shares.count, 1), Kernel{lookups, shares, gradient.data, gradient.dtype,
                                                    gradient.row_stride, scaling, result});
  });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
