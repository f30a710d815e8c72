#include "checked/twin.hpp"

#include "core/addresser.hpp"
#include "core/bags.hpp"
#include "core/host.hpp"

namespace rowgrad::detail {
namespace {

Context host_context(const Context& real) {
  Context context{"reference"};
  context.bad_ids = real.bad_ids;
  return context;
}

}  // namespace

Twin::Twin(const Call& real, const Memory& memory)
    : memory_(memory),
      queue_(queue_of(real.context)),
      context_(host_context(real.context)),
      tables_(context_, real.layout.given_tables, real.layout.given_features,
              real.layout.given_optimizer) {}

Mirror& Twin::add(const void* real, int64_t bytes, Use use, const char* name) {
  return (use == Use::read ? read_ : written_).emplace_back(memory_, queue_, real, bytes, name);
}

void* Twin::copy(const void* real, const Mirror::Stretch& whole, Use use, const char* name) {
  Mirror& mirror = add(real, whole.count * whole.element_bytes, use, name);
  mirror.copy(whole);
  return mirror.data();
}

BatchView Twin::batch(BatchView real) {
  const auto indices = [&](const void* data, int64_t count, bool is_int64) {
    return copy(data, {0, count, is_int64 ? 8 : 4, {}}, Use::read, "");
  };
  real.ids = indices(real.ids, real.id_count, real.ids_are_int64);
  real.offsets = indices(real.offsets, int64_t{real.bag_count} + 1, real.offsets_are_int64);
  real.sample_weights = static_cast<const float*>(
      copy(real.sample_weights, {0, real.id_count, 4, {}}, Use::read, ""));
  real.feature_bags = static_cast<const FeatureBags*>(
      copy(real.feature_bags, {0, count_of(tables_.features()) + 1, sizeof(FeatureBags), {}},
           Use::read, ""));
  return real;
}

Touched Twin::touched(Span<const BatchView> batches) const {
  validate_data(call(), batches);
  Touched rows;
  for (const BatchView& each : batches) {
    for_each_bag(call().layout.view, each, [&](const Bag& bag) {
      for (int64_t position = bag.begin; position < bag.end; ++position) {
        const int64_t id = id_at(each, position);
        if (in_table(bag.table, id)) rows.emplace(bag.table_index, id);
      }
    });
  }
  return rows;
}

void* Twin::weights(const void* real, const Touched& rows, Use use, const char* name) {
  const Layout& layout = call().layout;
  Mirror& mirror = add(real, layout.end_bytes[0], use, name);
  for (const auto& [index, row] : rows) {
    const TableLayout& table = layout.tables[index];
    mirror.copy(
        {start_of(table.weights, row), table.width, size_of(table.dtype), table.dtype, index, row});
  }
  return mirror.data();
}

float* Twin::state(int slot, float* real, const Touched& rows) {
  const Layout& layout = call().layout;
  const StateShape shape = state_shape(layout.optimizer, slot);
  Mirror& mirror = add(real, layout.end_bytes[slot + 1], Use::written, state_names[slot]);
  for (const auto& [index, row] : rows) {
    const TableLayout& table = layout.tables[index];
    if (table.frozen || shape == StateShape::none) continue;
    mirror.copy({start_of(table.state[slot], row), shape == StateShape::row ? 1 : table.width, 4,
                 DType::fp32, index, row});
  }
  return reinterpret_cast<float*>(mirror.data());
}

Span<std::byte> Twin::keys(Span<const std::byte> real, const Touched& rows) {
  const Layout& layout = call().layout;
  if (layout.map_bytes == 0) return {};
  Mirror& mirror = add(real.data, layout.map_bytes, Use::read, "");
  for (const auto& [index, row] : rows) {
    const int64_t slots_at = layout.tables[index].slots_at;
    if (slots_at != 0)
      mirror.copy({slots_at + row * int64_t{sizeof(Slot)}, sizeof(Slot::key), 1, {}});
  }
  return {mirror.data(), layout.map_bytes};
}

void Twin::compare(const char* operation, const char* kernel) const {
  for (const Mirror& mirror : written_) {
    const std::optional<std::string> difference = mirror.first_difference();
    if (!difference) continue;
    for (const Mirror& each : written_) each.restore();
    throw Error(ErrorKind::mismatch,
                join("checked: ", operation, " on ", kernel, ": ", *difference));
  }
}

}  // namespace rowgrad::detail
