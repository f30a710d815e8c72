// Builds the Layout behind Tables.
#include "rowgrad/tables.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/batch.hpp"
#include "core/rule.hpp"
#include "rowgrad/detail/names.hpp"
#include "rowgrad/detail/select.hpp"
#include "runtime/faults.hpp"
#include "runtime/mappings.hpp"
#include "runtime/placement.hpp"
#include "runtime/settings.hpp"

namespace rowgrad {
namespace detail {
namespace {

void validate_table(const Table& table, const std::string& owner, OptimizerKind kind,
                    int64_t most_width) {
  const std::string its = "Tables: " + owner + ": its ";
  require_range(table.rows, 0, limits::rows, its, "number of rows");
  require_range(table.width, 1, most_width, its, "width");
  require_named(table.dtype, its, "dtype");
  if (table.padding_id) require_range(*table.padding_id, 0, table.rows - 1, its, "padding id");
  require_range(table.frozen_rows, 0, table.rows, its, "number of frozen rows");
  require_range(table.origin.first_row, 0, limits::elements, its, "first row");
  require_range(table.origin.first_column, 0, limits::row_stride, its, "first column");
  if (!table.optimizer) return;
  validate_settings(*table.optimizer, its + "optimizer's ");
  require(table.optimizer->kind == kind, its, "optimizer is ", name_of(table.optimizer->kind),
          ", but all must be ", name_of(kind));
}

bool is_lean(const TableLayout& table, const RowLayout& rows) {
  return (rows.offset | rows.stride | table.width) % 4 == 0 &&
         table.rows * rows.stride / 4 < UINT32_MAX;
}

void lay_out_tables(Layout& layout, const Optimizer& optimizer, int64_t most_width) {
  std::array buffers{BufferMap("weights"), BufferMap("state1"), BufferMap("state2"),
                     BufferMap("state3")};
  layout.common_dtype = layout.given_tables.front().dtype;
  for (Table& table : layout.given_tables) {
    const std::string owner = table_label(layout, count_of(layout.tables));
    validate_table(table, owner, optimizer.kind, most_width);
    table.origin.table_id = table.origin.table_id.value_or(layout.tables.size());

    TableLayout laid{};
    laid.rows = table.rows;
    laid.padding_id = table.padding_id.value_or(-1);
    laid.first_sort_key = layout.trained_rows;
    laid.width = static_cast<int32_t>(table.width);
    laid.dtype = table.dtype;
    laid.frozen = table.frozen;
    laid.frozen_rows = table.frozen ? table.rows : table.frozen_rows;
    laid.index = static_cast<uint16_t>(layout.tables.size());
    laid.id = *table.origin.table_id;
    laid.first_column = static_cast<uint32_t>(table.origin.first_column);
    laid.first_row = table.origin.first_row;
    laid.optimizer = table.optimizer.value_or(optimizer);
    laid.weights = buffers[0].place(
        {owner, table.rows, table.width, size_of(table.dtype), !table.frozen}, table.weights);
    laid.is_lean = is_lean(laid, laid.weights);
    for (int slot = 0; slot < max_states; ++slot) {
      const StateShape shape = state_shape(optimizer.kind, slot);
      if (table.frozen || shape == StateShape::none) continue;
      laid.state[slot] = buffers[slot + 1].place(
          {owner, table.rows, shape == StateShape::row ? 1 : table.width, 4, true},
          state_placement(table, slot));
      laid.is_lean &= shape == StateShape::row || is_lean(laid, laid.state[slot]);
    }
    layout.tables.push_back(laid);

    if (table.dtype != layout.common_dtype) layout.common_dtype.reset();
    layout.element_bytes = std::max(layout.element_bytes, size_of(table.dtype));
    layout.max_width = std::max(layout.max_width, table.width);
    if (table.frozen) continue;
    layout.trained_rows += table.rows;
    layout.max_trained_width = std::max(layout.max_trained_width, table.width);
    layout.trains_16_bits |= table.dtype != DType::fp32;
    layout.needs_step_count |=
        counts_steps(optimizer.kind) ||
        (table.dtype != DType::fp32 && laid.optimizer.rounding == Rounding::stochastic);
  }
  for (size_t index = 0; index < buffers.size(); ++index) {
    buffers[index].require_disjoint();
    layout.begin_bytes[index] = buffers[index].begin_bytes();
    layout.end_bytes[index] = buffers[index].end_bytes();
  }
}

void lay_out_features(Layout& layout) {
  layout.unpooled =
      std::all_of(layout.given_features.begin(), layout.given_features.end(),
                  [](const Feature& feature) { return feature.pooling == Pooling::none; });
  layout.first_feature.assign(layout.tables.size() + 1, 0);
  for (const Feature& feature : layout.given_features) {
    const size_t index = layout.features.size();
    require_range(feature.table, 0, count_of(layout.tables) - 1, "Tables: the table of feature ",
                  index);
    require_named(feature.pooling, "Tables: the pooling of feature ", index);
    const Pooling pooling =
        feature.pooling == Pooling::none && !layout.unpooled ? Pooling::sequence : feature.pooling;
    TableLayout& table = layout.tables[feature.table];
    layout.features.push_back(
        {layout.output_width, static_cast<int32_t>(feature.table), pooling, layout.tiles});
    layout.tiles += divide_up(table.width, tile_columns);
    if (is_pooled(pooling)) {
      table.is_lean &= pooling != Pooling::max && layout.output_width % 4 == 0;
      layout.output_width += table.width;
    }
    layout.has_sequences |= pooling == Pooling::sequence;
    layout.takes_sample_weights |= pooling != Pooling::max && pooling != Pooling::none;
    layout.has_mean |= pooling == Pooling::mean;
    layout.has_max |= pooling == Pooling::max;
    ++layout.first_feature[feature.table + 1];
  }
  if (layout.unpooled) layout.output_width = layout.max_width;
  require_range(layout.output_width, 0, limits::row_stride, "Tables: the output's width");

  std::partial_sum(layout.first_feature.begin(), layout.first_feature.end(),
                   layout.first_feature.begin());
  layout.features_by_table.resize(layout.features.size());
  std::iota(layout.features_by_table.begin(), layout.features_by_table.end(), 0);
  std::stable_sort(
      layout.features_by_table.begin(), layout.features_by_table.end(),
      [&](int32_t a, int32_t b) { return layout.features[a].table < layout.features[b].table; });
  for (TableLayout& table : layout.tables) {
    const int32_t first = layout.first_feature[table.index];
    const bool is_sole = layout.first_feature[table.index + 1] == first + 1;
    table.sole_feature = is_sole ? layout.features_by_table[first] : -1;
  }
}

// Dtypes, placements and settings are left out: a plan does not depend on them.
uint64_t fingerprint(const Layout& layout) {
  uint64_t hash = layout.tables.size();
  const auto add = [&hash](auto... values) {
    ((hash = mix(hash, static_cast<uint64_t>(values))), ...);
  };
  for (const TableLayout& table : layout.tables) {
    add(table.rows, table.width, table.padding_id, table.frozen, table.frozen_rows,
        table.slots_at != 0);
  }
  for (const FeatureLayout& feature : layout.features) add(feature.table, feature.pooling);
  return hash;
}

void upload(Layout& layout, const Context& context) {
  const int64_t table_bytes = count_of(layout.tables) * int64_t{sizeof(TableLayout)};
  const int64_t feature_bytes = count_of(layout.features) * int64_t{sizeof(FeatureLayout)};
  const int64_t tables_at = round_up<int64_t>(sizeof(Status), 128);
  const int64_t features_at = tables_at + table_bytes;
  const int64_t mapping_bytes = count_of(layout.mappings) * int64_t{sizeof(MappingLayout)};
  const int64_t order_bytes = mapping_bytes > 0 ? count_of(layout.features) * 4 : 0;
  const int64_t mappings_at = features_at + feature_bytes;
  const int64_t order_at = mappings_at + mapping_bytes;
  layout.uploaded = Allocation(backend_for(context).memory(), context, order_at + order_bytes);
  layout.uploaded.write(tables_at, layout.tables.data(), table_bytes);
  layout.uploaded.write(features_at, layout.features.data(), feature_bytes);
  layout.uploaded.write(mappings_at, layout.mappings.data(), mapping_bytes);
  layout.uploaded.write(order_at, layout.features_by_table.data(), order_bytes);
  auto* const base = static_cast<std::byte*>(layout.uploaded.data());
  layout.mapping_view = reinterpret_cast<const MappingLayout*>(base + mappings_at);
  layout.features_by_table_view = reinterpret_cast<const int32_t*>(base + order_at);
  layout.view = {reinterpret_cast<const TableLayout*>(base + tables_at),
                 reinterpret_cast<const FeatureLayout*>(base + features_at),
                 reinterpret_cast<Status*>(base), static_cast<int32_t>(layout.tables.size()),
                 static_cast<int32_t>(layout.features.size())};
}

}  // namespace

Tables make_tables(const Context& context, std::vector<Table> tables, std::vector<Feature> features,
                   const Optimizer& optimizer, const TableOptions& options) {
  const int64_t count = count_of(tables);
  require_range(count, 1, limits::tables, "Tables: the number of tables");
  require_range(count_of(features), 0, limits::features, "Tables: the number of features");
  validate_settings(optimizer, "Tables: the optimizer's ");
  if (features.empty()) {
    for (int64_t table = 0; table < count; ++table) features.push_back({table});
  }
  auto layout = std::make_shared<Layout>();
  layout->given_tables = std::move(tables);
  layout->given_features = std::move(features);
  layout->given_optimizer = optimizer;
  layout->optimizer = optimizer.kind;
  lay_out_tables(*layout, optimizer, options.most_width);
  lay_out_features(*layout);
  lay_out_mappings(*layout);
  layout->fingerprint = fingerprint(*layout);
  upload(*layout, context);
  layout->view.alarm = options.alarm;
  return Tables(std::move(layout));
}

}  // namespace detail

Tables::Tables(const Context& context, std::vector<Table> tables, std::vector<Feature> features,
               const Optimizer& optimizer)
    : Tables(detail::make_tables(context, std::move(tables), std::move(features), optimizer, {})) {}

const std::vector<Table>& Tables::tables() const { return layout_->given_tables; }
const std::vector<Feature>& Tables::features() const { return layout_->given_features; }
const Optimizer& Tables::optimizer() const { return layout_->given_optimizer; }
int64_t Tables::weight_bytes() const { return layout_->end_bytes[0]; }
int64_t Tables::map_bytes() const { return layout_->map_bytes; }
int64_t Tables::home_weight_bytes() const { return layout_->home_bytes[0]; }
int64_t Tables::max_width() const { return layout_->max_width; }
int64_t Tables::output_width() const { return layout_->output_width; }

int64_t Tables::weight_size() const {
  detail::require(layout_->common_dtype.has_value(),
                  "weight_size: the tables are of mixed dtypes; use weight_bytes()");
  return weight_bytes() / layout_->element_bytes;
}

int64_t Tables::state_size(int slot) const {
  detail::require_range(slot, 0, detail::max_states - 1, "state_size: the slot");
  return layout_->end_bytes[slot + 1] / 4;
}

int64_t Tables::home_state_size(int slot) const {
  detail::require_range(slot, 0, detail::max_states - 1, "home_state_size: the slot");
  return layout_->home_bytes[slot + 1] / 4;
}

}  // namespace rowgrad
