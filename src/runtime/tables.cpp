// Builds the Layout behind Tables: it checks the description, places the tables in the buffers and
// the features in the output, and uploads the result.
#include "rowgrad/tables.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/batch.hpp"
#include "core/messages.hpp"
#include "core/rule.hpp"
#include "rowgrad/detail/validate.hpp"
#include "runtime/placement.hpp"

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

// See TableLayout::is_lean.
bool is_lean(const TableLayout& table, const RowLayout& rows) {
  return (rows.offset | rows.stride | table.width) % 4 == 0 &&
         table.rows * rows.stride / 4 < UINT32_MAX;
}

void lay_out_tables(Layout& layout, const Optimizer& optimizer, int64_t most_width) {
  for (int index = 0; index < max_states; ++index) {
    layout.state_shapes[index] = state_shape(optimizer.kind, index);
  }
  Placer placer(layout, "");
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
    placer.place(laid, {&table.weights, &table.state[0], &table.state[1], &table.state3});
    laid.is_lean = is_lean(laid, laid.weights);
    for (int index = 0; index < max_states && !table.frozen; ++index) {
      if (layout.state_shapes[index] != StateShape::element) continue;
      laid.is_lean &= is_lean(laid, laid.state[index]);
    }
    layout.tables.push_back(laid);

    if (table.dtype != layout.common_dtype) layout.common_dtype.reset();
    layout.element_bytes = std::max(layout.element_bytes, size_of(table.dtype));
    layout.max_width = std::max(layout.max_width, table.width);
    if (table.frozen) continue;
    layout.trained_rows += table.rows;
    layout.max_trained_width = std::max(layout.max_trained_width, table.width);
    layout.trains_16_bits |= table.dtype != DType::fp32;
    layout.needs_step_count |= needs_step_count(laid.optimizer, table.dtype != DType::fp32);
  }
  layout.used = placer.finish();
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

  // The rest lists the features by table.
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

// A hash of all that a plan depends on, so it leaves out dtypes, placements and settings.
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

// One allocation holds the Status, and then the arrays that kernels read.
void upload(Layout& layout, const Context& context) {
  const auto bytes_of = [](const auto& list) { return count_of(list) * int64_t{sizeof list[0]}; };
  const auto order = layout.mappings.empty() ? std::vector<int32_t>() : layout.features_by_table;
  int64_t at = round_up<int64_t>(sizeof(Status), 128);
  layout.uploaded =
      std::make_shared<Allocation>(backend_for(context).memory(), context,
                                   at + bytes_of(layout.tables) + bytes_of(layout.features) +
                                       bytes_of(layout.mappings) + bytes_of(order));
  auto* const base = static_cast<std::byte*>(layout.uploaded->data());
  const auto append = [&](const auto& list) {
    layout.uploaded->write(at, list.data(), bytes_of(list));
    return reinterpret_cast<decltype(list.data())>(base + std::exchange(at, at + bytes_of(list)));
  };
  layout.view = {append(layout.tables), append(layout.features), reinterpret_cast<Status*>(base),
                 static_cast<int32_t>(layout.tables.size()),
                 static_cast<int32_t>(layout.features.size())};
  layout.mapping_view = append(layout.mappings);
  layout.features_by_table_view = append(order);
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
int64_t Tables::weight_bytes() const { return layout_->used.end[0]; }
int64_t Tables::map_bytes() const { return layout_->map_bytes; }
int64_t Tables::home_weight_bytes() const { return layout_->used_at_home.end[0]; }
int64_t Tables::max_width() const { return layout_->max_width; }
int64_t Tables::output_width() const { return layout_->output_width; }

int64_t Tables::weight_size() const {
  detail::require(layout_->common_dtype.has_value(),
                  "weight_size: the tables are of mixed dtypes; use weight_bytes()");
  return weight_bytes() / layout_->element_bytes;
}

int64_t Tables::state_size(int slot) const {
  detail::require_range(slot, 0, detail::max_states - 1, "state_size: the slot");
  return layout_->used.end[slot + 1] / 4;
}

int64_t Tables::home_state_size(int slot) const {
  detail::require_range(slot, 0, detail::max_states - 1, "home_state_size: the slot");
  return layout_->used_at_home.end[slot + 1] / 4;
}

}  // namespace rowgrad
