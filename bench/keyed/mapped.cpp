#include "mapped.hpp"

#include <utility>

namespace rowgrad::bench {

Mapped::Mapped(const Context& context, std::vector<Table> list, const Capacity& capacity)
    : instance(context, {std::move(list), {}, {OptimizerKind::rowwise_adagrad}}, capacity),
      home_weights(context, instance.tables.home_weight_bytes()),
      home_state(context, instance.tables.home_state_size(0)),
      slots(context, capacity.ids) {}

Batch Mapped::map_keys(const Batch& keys, bool trains) {
  return rowgrad::map_keys(instance.context, instance.tables, instance.storage, keys, slots,
                           instance.workspace, {trains, 0, {home_weights, home_state}});
}

void Mapped::train(const Batch& mapped, const Output& output, const Input& gradient) {
  forward(instance.context, instance.tables, instance.storage.weights, mapped, output);
  backward(instance.context, instance.tables, instance.storage, mapped, gradient,
           instance.workspace);
}

MapCounts Mapped::counts() const {
  const Tables& tables = instance.tables;
  MapCounts sum;
  for (int64_t table = 0; table < detail::count_of(tables.tables()); ++table) {
    if (!tables.tables()[table].mapping) continue;
    const MapCounts own = map_counts(instance.context, tables, instance.storage.map, table);
    for (const auto count :
         {&MapCounts::size, &MapCounts::hits, &MapCounts::misses, &MapCounts::insertions,
          &MapCounts::evictions, &MapCounts::write_backs}) {
      sum.*count += own.*count;
    }
  }
  return sum;
}

}  // namespace rowgrad::bench
