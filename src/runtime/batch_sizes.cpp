// Builds the SizesLayout behind BatchSizes: where each feature's bags and output rows start.
#include <algorithm>
#include <optional>
#include <utility>

#include "core/batch.hpp"
#include "rowgrad/batch.hpp"
#include "rowgrad/detail/select.hpp"

namespace rowgrad {
namespace detail {
namespace {

// Returns the rows of the matrix that the pooled features form beside sequences.
int64_t pooled_rows(const Layout& layout, const std::vector<int64_t>& sizes) {
  std::optional<size_t> first;
  for (size_t feature = 0; feature < sizes.size(); ++feature) {
    if (!is_pooled(layout.features[feature].pooling)) continue;
    first = first.value_or(feature);
    require(sizes[feature] == sizes[*first], "BatchSizes: feature ", feature, " has ",
            sizes[feature], " bags and feature ", *first, " has ", sizes[*first],
            ", but beside a sequence the pooled features need one size, or else output starts");
  }
  return first ? sizes[*first] : 0;
}

void require_disjoint(std::vector<std::pair<int64_t, int64_t>> extents) {
  std::sort(extents.begin(), extents.end());
  for (size_t index = 1; index < extents.size(); ++index) {
    require(extents[index - 1].second <= extents[index].first,
            "BatchSizes: the outputs that start at ", extents[index - 1].first, " and ",
            extents[index].first, " overlap");
  }
}

}  // namespace
}  // namespace detail

BatchSizes::BatchSizes(const Context& context, const Tables& tables,
                       const std::vector<int64_t>& sizes, const std::vector<int64_t>& output_starts)
    : BatchSizes(detail::make_batch_sizes(context, tables, sizes, output_starts, nullptr)) {}

int64_t BatchSizes::output_size() const { return layout_->output_size; }

int64_t BatchSizes::output_start(int64_t feature) const {
  detail::require_range(feature, 0, detail::count_of(layout_->output_starts) - 1,
                        "output_start: the feature");
  return layout_->output_starts[feature];
}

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
  for (size_t feature = 0; feature < features; ++feature) {
    require_range(sizes[feature], 0, limits::bags, "BatchSizes: the size of feature ", feature);
  }

  auto laid = std::make_shared<SizesLayout>();
  const bool has_matrix = layout.has_sequences && output_starts.empty();
  if (has_matrix) laid->output_size = pooled_rows(layout, sizes) * layout.output_width;
  std::vector<FeatureBags> list;
  std::vector<std::pair<int64_t, int64_t>> extents;
  int64_t tiles = 0;
  for (size_t feature = 0; feature < features; ++feature) {
    const FeatureLayout& found = layout.features[feature];
    const int32_t width = layout.tables[found.table].width;
    const bool is_in_matrix = has_matrix && is_pooled(found.pooling);
    const int64_t usual_start = is_in_matrix ? found.column : laid->output_size;
    const int64_t start = output_starts.empty() ? usual_start : output_starts[feature];
    require_range(start, 0, limits::elements, "BatchSizes: the output start of feature ", feature);
    const int64_t stride = is_in_matrix ? layout.output_width : width;
    list.push_back({laid->bags, start, stride, tiles});
    laid->output_starts.push_back(start);
    tiles += sizes[feature] * divide_up(width, tile_columns);
    laid->bags += sizes[feature];
    require_range(laid->bags, 0, limits::bags, "BatchSizes: the number of bags");
    if (sizes[feature] == 0) continue;
    laid->are_aligned &= start % 4 == 0 && (!is_in_matrix || stride % 4 == 0);
    if (is_in_matrix) continue;
    extents.emplace_back(start, start + sizes[feature] * width);
    laid->output_size = std::max(laid->output_size, extents.back().second);
  }
  list.push_back({laid->bags, laid->output_size, 0, tiles});
  require_disjoint(std::move(extents));

  const int64_t bytes = count_of(list) * int64_t{sizeof(FeatureBags)};
  laid->fingerprint = layout.fingerprint;
  laid->uploaded = Allocation(backend_for(context).memory(), context, upload ? 0 : bytes);
  laid->uploaded.write(0, list.data(), laid->uploaded.bytes());
  laid->list =
      static_cast<const FeatureBags*>(upload ? upload(list.data(), bytes) : laid->uploaded.data());
  return BatchSizes(std::move(laid));
}

}  // namespace rowgrad
