#include <algorithm>
#include <utility>

#include "core/scalar.hpp"
#include "rowgrad/batch.hpp"
#include "rowgrad/detail/select.hpp"

namespace rowgrad {

BatchSizes::BatchSizes(const Context& context, const Tables& tables,
                       const std::vector<int64_t>& sizes, const std::vector<int64_t>& output_starts)
    : BatchSizes(detail::make_batch_sizes(context, tables, sizes, output_starts, nullptr)) {}

BatchSizes detail::make_batch_sizes(const Context& context, const Tables& tables,
                                    const std::vector<int64_t>& sizes,
                                    const std::vector<int64_t>& output_starts,
                                    const Upload& upload) {
  const Layout& layout = layout_of(tables);
  const size_t features = layout.features.size();
  require(sizes.size() == features, "BatchSizes: there are ", sizes.size(), " sizes for ", features,
          " features");
  require(output_starts.empty() || output_starts.size() == features, "BatchSizes: there are ",
          output_starts.size(), " output starts for ", features, " features");

  auto blocks = std::make_shared<Blocks>();
  std::vector<Block> list;
  std::vector<std::pair<int64_t, int64_t>> extents;
  int64_t slabs = 0;
  for (size_t feature = 0; feature < features; ++feature) {
    require_range(sizes[feature], 0, limits::bags, "BatchSizes: the size of feature ", feature);
    const int64_t start = output_starts.empty() ? blocks->output_size : output_starts[feature];
    require_range(start, 0, limits::elements, "BatchSizes: the output start of feature ", feature);
    const int32_t width = layout.tables[layout.features[feature].table].width;
    const int64_t end = start + sizes[feature] * width;
    list.push_back({blocks->bags, start, slabs});
    slabs += sizes[feature] * divide_up(width, slab_columns);
    blocks->bags += sizes[feature];
    require_range(blocks->bags, 0, limits::bags, "BatchSizes: the number of bags");
    if (start == end) continue;
    blocks->are_aligned &= start % 4 == 0;
    extents.emplace_back(start, end);
    blocks->output_size = std::max(blocks->output_size, end);
  }
  list.push_back({blocks->bags, blocks->output_size, slabs});

  std::sort(extents.begin(), extents.end());
  for (size_t index = 1; index < extents.size(); ++index) {
    require(extents[index - 1].second <= extents[index].first,
            "BatchSizes: the output blocks that start at ", extents[index - 1].first, " and ",
            extents[index].first, " overlap");
  }

  const int64_t bytes = count_of(list) * int64_t{sizeof(Block)};
  blocks->fingerprint = layout.fingerprint;
  blocks->uploaded = Allocation(backend_for(context).memory(), context, upload ? 0 : bytes);
  blocks->uploaded.write(0, list.data(), blocks->uploaded.bytes());
  blocks->list =
      static_cast<const Block*>(upload ? upload(list.data(), bytes) : blocks->uploaded.data());
  return BatchSizes(std::move(blocks));
}

}  // namespace rowgrad
