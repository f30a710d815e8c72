#include "checked/twin.hpp"

#include "core/addresser.hpp"
#include "core/bags.hpp"
#include "core/host.hpp"

namespace rowgrad::detail {

Twin::Twin(const Call& real, const Memory& memory)
    : memory_(memory), queue_(queue_of(real.context)), layout_(real.layout) {
  context_.bad_ids = real.context.bad_ids;
  layout_.view = {layout_.tables.data(), layout_.features.data(), &status_,
                  layout_.view.table_count, layout_.view.feature_count};
}

Mirror& Twin::add(const void* real, int64_t bytes, Use use, const char* name) {
  return (use == Use::read ? read_ : written_).emplace_back(memory_, queue_, real, bytes, name);
}

void* Twin::copy(const void* real, const Mirror::Range& whole, Use use, const char* name) {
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
      copy(real.feature_bags, {0, count_of(layout_.features) + 1, sizeof(FeatureBags), {}},
           Use::read, ""));
  return real;
}

Touched Twin::touched(Span<const BatchView> batches) const {
  validate_data(call(), batches);
  Touched rows;
  for (const BatchView& each : batches) {
    for_each_bag(layout_.view, each, [&](const Bag& bag) {
      for (int64_t position = bag.begin; position < bag.end; ++position) {
        const int64_t id = id_at(each, position);
        if (in_table(bag.table, id)) rows.emplace(bag.table_index, id);
      }
    });
  }
  return rows;
}

void* Twin::rows(int buffer, const void* real, const Touched& touched, Use use, const char* name) {
  Mirror& mirror = add(real, layout_.used.end[buffer], use, name);
  for (const auto& [table, row] : touched) {
    const RowBytes bytes(layout_, layout_.tables[table], buffer);
    const int64_t unit = size_of(bytes.dtype);
    mirror.copy(
        {start_of(bytes.rows, row) / unit, bytes.width / unit, unit, bytes.dtype, table, row});
  }
  return mirror.data();
}

Span<std::byte> Twin::keys(Span<const std::byte> real, const Touched& rows) {
  if (layout_.map_bytes == 0) return {};
  Mirror& mirror = add(real.data, layout_.map_bytes, Use::read, "");
  for (const auto& [table, row] : rows) {
    const int64_t slots_at = layout_.tables[table].slots_at;
    if (slots_at == 0) continue;
    mirror.copy({slots_at + row * int64_t{sizeof(Slot)}, sizeof(Slot::key), 1, {}});
  }
  return {mirror.data(), layout_.map_bytes};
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
