#include "kit/mapped.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "kit/random.hpp"

namespace rowgrad::kit {
namespace {

using detail::count_of;
using detail::join;

int64_t width_of(const Problem& problem, const Table& table, int part) {
  return part == 0 ? table.width : state_width(problem.optimizer, table, part - 1);
}

// Empty if the problem gives none.
Floats given_values(const Problem& problem, size_t table, int part) {
  const TableValues& values = part == 0 ? problem.weights : problem.state[part - 1];
  return table < values.size() ? values[table] : Floats{};
}

// The problem as the Instance sees it, where a keyed or cached table's rows are its slots.
Problem of_slots(const Problem& given) {
  Problem problem = given;
  for (int part = 0; part < row_parts; ++part) {
    TableValues& values = part == 0 ? problem.weights : problem.state[part - 1];
    values.clear();
    for (const Table& table : given.tables) {
      const int64_t width = width_of(given, table, part);
      Floats own = is_cached(table) ? Floats{} : given_values(given, values.size(), part);
      if (own.empty()) own.resize(table.mapping ? width : table.rows * width);
      own.resize(table.rows * width, poison_value(part == 0 ? table.dtype : DType::fp32));
      values.push_back(std::move(own));
    }
  }
  return problem;
}

Arrays home_of(const Instance& in, const Problem& problem, int part) {
  std::vector<Region> regions;
  TableValues values;
  for (const Table& table : in.tables.tables()) {
    const int64_t width = is_cached(table) ? width_of(problem, table, part) : 0;
    Floats& own = values.emplace_back();
    Region& region = regions.emplace_back();
    if (width == 0) continue;
    const Home& whole = *table.mapping->home;
    const Placement& place = part == 0 ? whole.weights : whole.state[part - 1];
    region = {part == 0 ? table.dtype : DType::fp32, place.offset.value(), whole.rows, width,
              place.row_stride.value()};
    own = given_values(problem, values.size() - 1, part);
    own.resize(whole.rows * width);
  }
  return {in.context, regions, values,
          part == 0 ? in.tables.home_weight_bytes() : 4 * in.tables.home_state_size(part - 1)};
}

std::vector<size_t> in_key_order(const Integers& keys) {
  std::vector<size_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return keys[a] < keys[b]; });
  return order;
}

Record record_of(std::string name, const MapEntries& entries) {
  Record record{std::move(name) + " (key, last use, lookups)", {}, {}, 3};
  for (const size_t index : in_key_order(entries.keys)) {
    record.integers.insert(record.integers.end(),
                           {entries.keys[index], entries.last_used[index], entries.lookups[index]});
  }
  return record;
}

void append(Records& records, const Records& more) {
  records.insert(records.end(), more.begin(), more.end());
}

}  // namespace

bool is_cached(const Table& table) { return table.mapping && table.mapping->home; }
bool is_keyed(const Table& table) { return table.mapping && !table.mapping->home; }

MappedInstance::MappedInstance(const Context& context, const Problem& problem)
    : in(context, of_slots(problem)),
      problem_{problem.tables, problem.features, problem.optimizer} {
  problem_.gradient = problem.gradient;
  for (int part = 0; part < row_parts; ++part) home_[part] = home_of(in, problem, part);
  home = {home_[0].as_weights(), home_[1].as_floats(), home_[2].as_floats(), home_[3].as_floats()};
  keep_keys();
}

void MappedInstance::load_batches(std::vector<HostBatch> batches) {
  problem_.batches = std::move(batches);
  in.load_batches(problem_);
  keep_keys();
}

void MappedInstance::keep_keys() {
  keys_ = in.batches;
  slots_.clear();
  for (const Batch& batch : keys_) slots_.emplace_back(in.context, 8 * batch.ids.size);
}

void MappedInstance::start_mapping(const Context& context, size_t batch, MapOptions options) {
  if (in.tables.map_bytes() == 0) return;
  options.home = home;
  const Span<int64_t> slots(reinterpret_cast<int64_t*>(slots_.at(batch).data()),
                            keys_[batch].ids.size);
  in.batches[batch] =
      map_keys(context, in.tables, in.storage, keys_[batch], slots, in.workspace, options);
}

void MappedInstance::map(size_t batch, bool trains, int64_t held) {
  start_mapping(in.context, batch, {trains, held});
  check(in.context, in.tables);
}

Integers MappedInstance::slots(size_t batch) const {
  const std::vector<std::byte> bytes = slots_.at(batch).read();
  Integers numbers(bytes.size() / 8);
  if (!bytes.empty()) std::memcpy(numbers.data(), bytes.data(), bytes.size());
  return numbers;
}

Records MappedInstance::train(size_t first, size_t count) {
  Records records;
  for (size_t batch = first; batch < first + count; ++batch) {
    records.push_back({join("output of batch ", batch), in.forward(batch)});
    if (!takes_sample_weights(problem_)) continue;
    records.push_back(
        {join("sample weight gradient of batch ", batch), in.sample_weight_gradient(batch)});
  }
  const auto part_of = [&](auto& list) {
    const auto begin = list.begin() + static_cast<ptrdiff_t>(first);
    return std::exchange(list, {begin, begin + static_cast<ptrdiff_t>(count)});
  };
  std::vector<Batch> batches = part_of(in.batches);
  std::vector<Input> gradients = part_of(in.gradients);
  const Step step = in.step;
  const Plan plan = in.plan();
  const HostNorm norm = in.gradient_norm(plan);
  records.push_back({join("gradient norm from batch ", first), {norm.squared, norm.overflow}});
  if (norm.overflow == 0 && norm.squared > 1) in.step.scaling.factor = 1 / std::sqrt(norm.squared);
  in.update(plan);
  in.step = step;
  in.batches = std::move(batches);
  in.gradients = std::move(gradients);
  return records;
}

MapContents MappedInstance::contents(int64_t table) const {
  return read_map(in.context, in.tables, in.storage.map, table);
}

TableValues MappedInstance::rows(int part) const { return rows(part, false); }

TableValues MappedInstance::rows(int part, bool is_flushed) const {
  TableValues values = part == 0 ? in.weights() : in.state(part - 1);
  TableValues whole = rows_at_home(part);
  for (int64_t index = 0; index < count_of(values); ++index) {
    const Table& table = problem_.tables[index];
    if (!table.mapping) continue;
    const int64_t width = width_of(problem_, table, part);
    const Integers keys = is_cached(table) && is_flushed ? Integers{} : contents(index).rows.keys;
    Floats& target = whole[index];
    if (is_keyed(table)) target.resize(keys.size() * width);
    int64_t rank = 0;
    for (const size_t position : in_key_order(keys)) {
      std::copy_n(values[index].data() + (position + 1) * width, width,
                  target.data() + (is_keyed(table) ? rank++ : keys[position]) * width);
    }
    values[index] = std::move(target);
  }
  return values;
}

Records MappedInstance::values() {
  flush(in.context, in.tables, in.storage, home);
  Records records;
  int64_t stray_bytes = in.stray_bytes();
  for (int part = 0; part < row_parts; ++part) {
    const TableValues values = rows(part, true);
    for (size_t table = 0; table < values.size(); ++table) {
      records.push_back(
          {join(part == 0 ? "weights" : detail::state_names[part - 1], " of table ", table),
           values[table],
           {},
           width_of(problem_, problem_.tables[table], part)});
    }
    stray_bytes += home_[part].stray_bytes();
  }
  for (const Guarded& slots : slots_) stray_bytes += slots.stray_bytes();
  records.push_back({"step count", {}, {in.count()}});
  records.push_back({"count of bytes written out of place", {}, {stray_bytes}});
  return records;
}

Records MappedInstance::maps() const {
  Records records;
  for (int64_t table = 0; table < count_of(problem_.tables); ++table) {
    if (!problem_.tables[table].mapping) continue;
    append(records, records_of(table, contents(table)));
  }
  return records;
}

Records records_of(int64_t table, const MapContents& contents) {
  const MapCounts& counts = contents.counts;
  return {record_of(join("rows of table ", table), contents.rows),
          record_of(join("candidates of table ", table), contents.candidates),
          {join("MapCounts of table ", table),
           {},
           {counts.clock, counts.size, counts.hits, counts.misses, counts.insertions,
            counts.evictions, counts.write_backs, counts.candidates, counts.forgotten}}};
}

std::optional<Integers> tables_by_position(const Problem& problem, const HostBatch& batch) {
  const Integers& offsets = batch.offsets;
  if (offsets.front() < 0 || offsets.back() > count_of(batch.ids)) return {};
  if (!std::is_sorted(offsets.begin(), offsets.end())) return {};
  Integers tables(batch.ids.size(), -1);
  size_t bag = 0;
  for (size_t index = 0; index < problem.features.size(); ++index) {
    const Feature& feature = problem.features[index];
    const size_t end = bag + (batch.sizes.empty() ? (offsets.size() - 1) / problem.features.size()
                                                  : batch.sizes[index]);
    for (; bag < end; ++bag) {
      const int64_t first = offsets.at(bag), last = offsets.at(bag + 1);
      if (last - first > 1 && is_sequence(problem, feature)) return {};
      std::fill(tables.begin() + first, tables.begin() + last, feature.table);
    }
  }
  return tables;
}

Records run_prefetching(const Context& context, const Problem& problem) {
  MappedInstance instance(context, problem);
  Records records;
  instance.map(0);
  for (size_t batch = 0; batch < problem.batches.size(); ++batch) {
    if (batch + 1 < problem.batches.size()) instance.map(batch + 1, true, 1);
    append(records, instance.train(batch));
  }
  append(records, instance.values());
  append(records, instance.maps());
  return records;
}

Problem evicting_problem(int64_t samples, int64_t steps) {
  const int64_t capacity = 2 * samples;
  const int64_t keys = 5 * capacity;
  Problem problem;
  problem.tables = {keyed_table(capacity, 12, Eviction::lru),
                    keyed_table(capacity, 3, Eviction::lfu, 2),
                    cached_table({keys, 7, DType::bf16}, capacity),
                    {keys, 4}};
  problem.tables[0].dtype = DType::fp16;
  problem.features = {{0}, {1, Pooling::mean}, {2}, {3}};
  problem.optimizer = {OptimizerKind::adam, 0.1f};
  problem.optimizer.rounding = Rounding::stochastic;
  Random random(1);
  problem.weights = {{}, {}, random.reals(keys * 7), random.reals(keys * 4)};
  for (int64_t step = 0; step < steps; ++step) {
    HostBatch batch{{}, {0}};
    for (const Table& table : problem.tables) {
      for (int64_t sample = 0; sample < samples; ++sample) {
        const auto id =
            static_cast<uint64_t>(random.below(random.pick({keys / 8 + 1, keys, keys})));
        batch.ids.push_back(static_cast<int64_t>(is_keyed(table) ? id * 0x9e3779b97f4a7c15 : id));
        batch.offsets.push_back(count_of(batch.ids));
      }
    }
    batch.gradient = random.reals(samples * output_shape(problem, batch).width);
    problem.batches.push_back(std::move(batch));
  }
  return problem;
}

}  // namespace rowgrad::kit
