#include "kit/problem.hpp"

#include <algorithm>

namespace rowgrad::kit {

using detail::count_of;

int64_t state_width(const Optimizer& optimizer, const Table& table, int state_index) {
  const StateShape shape = state_shape(optimizer.kind, state_index);
  if (table.frozen || shape == StateShape::none) return 0;
  return shape == StateShape::row ? 1 : table.width;
}

bool is_unpooled(const Problem& problem) {
  return std::all_of(problem.features.begin(), problem.features.end(),
                     [](const Feature& feature) { return feature.pooling == Pooling::none; });
}

bool is_sequence(const Problem& problem, const Feature& feature) {
  return feature.pooling == Pooling::sequence ||
         (feature.pooling == Pooling::none && !is_unpooled(problem));
}

bool has_sequences(const Problem& problem) {
  return !is_unpooled(problem) &&
         std::any_of(problem.features.begin(), problem.features.end(),
                     [&](const Feature& feature) { return is_sequence(problem, feature); });
}

detail::Shape output_shape(const Problem& problem, const HostBatch& batch) {
  int64_t width = 0;
  if (is_unpooled(problem)) {
    for (const Table& table : problem.tables) width = std::max(width, table.width);
    return {count_of(batch.ids), width, false};
  }
  const bool flat = !batch.sizes.empty();
  for (size_t feature = 0; feature < problem.features.size(); ++feature) {
    const int64_t start = batch.output_starts.empty() ? width : batch.output_starts[feature];
    const int64_t samples = flat ? batch.sizes[feature] : 1;
    if (samples == 0) continue;
    width =
        std::max(width, start + samples * problem.tables[problem.features[feature].table].width);
  }
  return {flat ? 1 : (count_of(batch.offsets) - 1) / count_of(problem.features), width, flat};
}

bool takes_sample_weights(const Problem& problem) {
  return !is_unpooled(problem) &&
         std::any_of(problem.features.begin(), problem.features.end(),
                     [](const Feature& feature) { return feature.pooling != Pooling::max; });
}

std::string describe(const Problem& problem) {
  using detail::join;
  using detail::name_of;
  constexpr size_t most_listed = 4;
  std::string text = join(name_of(problem.optimizer.kind), "; ", problem.tables.size(), " tables:");
  for (size_t index = 0; index < std::min(problem.tables.size(), most_listed); ++index) {
    const Table& table = problem.tables[index];
    text += join(" ", table.rows, "x", table.width, " ", name_of(table.dtype));
  }
  text += join("; ", problem.features.size(), " features:");
  for (size_t index = 0; index < std::min(problem.features.size(), most_listed); ++index) {
    text += join(" ", name_of(problem.features[index].pooling));
  }
  text += "; ids in each batch:";
  for (const HostBatch& batch : problem.batches) text += join(" ", batch.ids.size());
  return text;
}

}  // namespace rowgrad::kit
