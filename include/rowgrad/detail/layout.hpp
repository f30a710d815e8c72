// Tables and BatchSizes as the back ends see them. src/runtime fills these in once, and uploads the
// plain structs among them, so that a GPU can read them too.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "rowgrad/detail/memory.hpp"
#include "rowgrad/error.hpp"
#include "rowgrad/tables.hpp"

namespace rowgrad::detail {

// Row r starts at element `offset + r * stride` of its buffer.
struct RowLayout {
  int64_t offset;
  int64_t stride;
};

struct TableLayout {
  int64_t rows;
  int64_t padding_id;      // -1 for none
  int64_t first_sort_key;  // a row's sort key is this plus its id
  RowLayout weights;
  int32_t width;
  DType dtype;
  bool frozen;
  uint16_t index;  // among the tables
  RowLayout state[max_states];
  uint32_t id;  // this and the next two come from its Origin
  uint32_t first_column;
  int64_t first_row;
  Optimizer optimizer;
  int32_t sole_feature;  // -1 unless just one feature reads the table
  // Its rows, their state and its features' columns lie at multiples of 4 elements, the rows span
  // less than 2^34 elements, and no feature takes their maximum. A GPU then needs fewer
  // instructions.
  bool is_lean;
  int64_t frozen_rows;  // so many leading rows are not trained: all, if it is frozen
  int64_t slots_at;     // as in MapLayout; 0 for a plain table
};

// Where one map's arrays lie in the map's buffer, in bytes: see src/core/map.hpp.
struct MapLayout {
  int64_t state_at;
  int64_t slots_at;
  int64_t buckets_at;
  int64_t lookups_at;  // 0 if it does not count lookups
  int64_t shortlists_at;
  int64_t end;
  uint32_t capacity;  // 0 if there is no such map
  uint32_t buckets;
  uint32_t slot_mask;  // the bits of a bucket's entry that hold the slot
  Eviction eviction;
};

// What map_keys needs to know of a table. If any table has a map, plain ones get this too.
struct MappingLayout {
  MapLayout maps[2];  // of the keys that have a row, and of the candidates
  TableLayout home;   // of a cached table
  uint64_t seed;
  float initial_bound;
  uint32_t admit_after;
  int32_t state_widths[max_states];  // see state_width
  int32_t first_feature;             // in Layout::features_by_table
  int32_t end_feature;
  bool is_mapped;
  bool is_cached;
};

// Going forward, a GPU sums a feature's columns in tiles of this many.
inline constexpr int tile_columns = 128;

struct FeatureLayout {
  int64_t column;  // in a pooled output row
  int32_t table;
  Pooling pooling;     // `none` only if the layout is unpooled
  int64_t first_tile;  // the number of tiles in the earlier features
};

// What kernels have found since the last `check`. It is all zeros if they have found nothing.
struct Status {
  uint64_t skipped_by_forward;
  uint64_t skipped_by_plan;
  uint32_t claimed;   // by a kernel that met a fault; it then fills in `fault`, and `kind` last
  uint32_t is_stale;  // a call was given a plan whose workspace has been planned again
  ErrorKind kind;
  Fault fault;
};

// What a kernel takes by value. The arrays behind its pointers are in the back end's memory.
struct LayoutView {
  const TableLayout* tables;
  const FeatureLayout* features;
  Status* status;
  int32_t table_count;
  int32_t feature_count;
  uint32_t* alarm = nullptr;  // see TableOptions
};

// The bytes that the tables use in the weights and in each state.
struct UsedBytes {
  std::array<int64_t, row_buffers> begin{};
  std::array<int64_t, row_buffers> end{};
};

// All that the host knows of a Tables.
struct Layout {
  std::vector<Table> given_tables;
  std::vector<Feature> given_features;
  Optimizer given_optimizer;
  std::vector<TableLayout> tables;
  std::vector<FeatureLayout> features;
  // The features ordered by table, and where each table's start in that list.
  std::vector<int32_t> features_by_table;
  std::vector<int32_t> first_feature;

  OptimizerKind optimizer = OptimizerKind::sgd;
  std::array<StateShape, max_states> state_shapes{};
  std::optional<DType> common_dtype;
  int64_t element_bytes = 2;  // of the widest dtype
  UsedBytes used;
  int64_t trained_rows = 0;
  int64_t max_width = 0;
  int64_t max_trained_width = 0;
  int64_t output_width = 0;
  int64_t tiles = 0;      // of all features
  bool unpooled = false;  // all features have Pooling::none
  bool has_sequences = false;
  bool takes_sample_weights = false;
  bool has_mean = false;
  bool has_max = false;
  bool needs_step_count = false;  // under the tables' own settings
  bool trains_16_bits = false;
  uint64_t fingerprint = 0;  // of all that a plan depends on

  std::vector<MappingLayout> mappings;  // one for each table, if any is keyed or cached
  int64_t map_bytes = 0;
  UsedBytes used_at_home;
  bool has_cached = false;
  bool counts_lookups = false;

  std::shared_ptr<const Allocation> uploaded;  // holds what the views point to
  LayoutView view{};
  // These two are in the back end's memory as well, if there are mappings.
  const MappingLayout* mapping_view = nullptr;
  const int32_t* features_by_table_view = nullptr;
};

// The floats that one of a table's rows has in a state, which may be none.
inline int32_t state_width(const Layout& layout, const TableLayout& table, int state_index) {
  const StateShape shape = layout.state_shapes[static_cast<size_t>(state_index)];
  if (table.frozen || shape == StateShape::none) return 0;
  return shape == StateShape::row ? 1 : table.width;
}

// Where one feature's bags start, in a batch with a size for each feature, and where their rows lie
// in the output. A list has one more of these than there are features, which holds the totals.
struct FeatureBags {
  int64_t first_bag;
  int64_t output_start;
  int64_t row_stride;
  int64_t tiles_before;  // in all the bags of earlier features
};

// All that the host knows of a BatchSizes.
struct SizesLayout {
  int64_t bags = 0;
  int64_t output_size = 0;
  std::vector<int64_t> output_starts;
  uint64_t fingerprint = 0;
  bool are_aligned = true;  // every output row starts at a multiple of 4
  Allocation uploaded;      // empty if the caller keeps the list
  const FeatureBags* list = nullptr;
};

// Returns the bytes of workspace that map_keys needs, or 0 if no table is keyed or cached.
int64_t map_workspace_size(const Layout& layout, int64_t ids);

}  // namespace rowgrad::detail
