#include "support/map_trial.hpp"

#include <algorithm>
#include <utility>

namespace rowgrad::test {
namespace {

using namespace kit;  // NOLINT(google-build-using-namespace)
using detail::count_of;
using detail::join;

Problem problem_of(std::vector<Table> tables, std::vector<Feature> features, BadIds bad_ids) {
  Problem problem{std::move(tables), std::move(features), {OptimizerKind::adagrad, 0.125f}};
  problem.bad_ids = bad_ids;
  problem.batches = {{{}, {0}}};
  return problem;
}

bool is_outside(const Table& table, int64_t id) {
  const int64_t rows = is_cached(table) ? table.mapping->home->rows : table.rows;
  return !is_keyed(table) && (id < 0 || id >= rows);
}

bool is_in_data(ErrorKind kind) {
  return kind == ErrorKind::bad_offsets || kind == ErrorKind::bad_id ||
         kind == ErrorKind::table_full || kind == ErrorKind::candidates_full;
}

Record outcome(std::optional<ErrorKind> kind = {}, int64_t position = 0, int64_t value = 0) {
  return {"the error (kind or -1, position or slots needed, value or capacity)",
          {},
          {kind ? static_cast<int64_t>(*kind) : -1, position, value}};
}

}  // namespace

MapTrial::MapTrial(const Context& context, std::vector<Table> tables, std::vector<Feature> features,
                   BadIds bad_ids)
    : problem_(problem_of(std::move(tables), std::move(features), bad_ids)),
      instance_(context, problem_),
      oracles_(problem_.tables.begin(), problem_.tables.end()),
      keys_(problem_.tables.size()) {}

std::string MapTrial::call(const MapCall& call) {
  std::string difference = first_difference({attempt(call)}, {expect(call)});
  if (difference.empty()) difference = compare_maps(call.batch);
  return difference.empty() ? compare_sums() : difference;
}

Record MapTrial::expect(const MapCall& call) {
  const std::optional<Integers> owners = tables_by_position(problem_, call.batch);
  if (!owners) return outcome(ErrorKind::bad_offsets);
  std::vector<Integers> ids(oracles_.size());
  for (int64_t position = 0; position < count_of(*owners); ++position) {
    const int64_t table = (*owners)[position];
    if (table < 0) continue;
    const int64_t id = ids[table].emplace_back(call.batch.ids[position]);
    if (problem_.bad_ids == BadIds::fail && is_outside(problem_.tables[table], id)) {
      return outcome(ErrorKind::bad_id, position, id);
    }
  }
  if (!call.trains && std::none_of(problem_.tables.begin(), problem_.tables.end(), is_cached)) {
    return outcome();
  }
  std::vector<MapOracle> next = oracles_;
  for (size_t table = 0; table < next.size(); ++table) {
    if (const auto overflow =
            next[table].look_up(ids[table], {call.trains, call.held, {}, call.renews})) {
      return outcome(overflow->kind, overflow->needed, overflow->capacity);
    }
    if (call.trains) next[table].train(ids[table]);
  }
  oracles_ = std::move(next);
  return outcome();
}

// As in a GPU's step, nothing looks for a fault until the update has been asked for.
Record MapTrial::attempt(const MapCall& call) {
  HostBatch batch = call.batch;
  const detail::Shape shape = output_shape(problem_, batch);
  batch.gradient.assign(shape.rows * shape.width, 1);
  instance_.load_batches({batch});
  error_.reset();
  try {
    instance_.start_mapping(instance_.in.context, 0, {call.trains, call.held, {}, call.renews});
    call.trains ? instance_.in.backward() : static_cast<void>(instance_.in.forward());
    return outcome();
  } catch (const Error& error) {
    if (!is_in_data(error.kind())) throw;
    error_ = error.kind();
    if (error_ == ErrorKind::bad_offsets) return outcome(error_);
    return outcome(error_, error.fault().position, error.fault().value);
  }
}

std::string MapTrial::compare_maps(const HostBatch& batch) {
  for (int64_t table = 0; table < count_of(oracles_); ++table) {
    if (!problem_.tables[table].mapping) continue;
    const MapContents contents = instance_.contents(table);
    std::string difference = first_difference(records_of(table, contents),
                                              records_of(table, oracles_[table].contents()));
    if (!difference.empty()) return difference;
    const Integers before = std::exchange(keys_[table], contents.rows.keys);
    for (size_t index = 0; index < before.size(); ++index) {
      if (keys_[table].at(index) != before[index] && oracles_[table].has_row(before[index])) {
        return join("the key ", before[index], " of table ", table, " has changed its slot");
      }
    }
  }
  if (error_) return "";

  const Integers slots = instance_.slots(0);
  const Integers owners = tables_by_position(problem_, batch).value();
  for (size_t position = 0; position < slots.size(); ++position) {
    const int64_t table = owners[position], id = batch.ids[position], slot = slots[position];
    if (table < 0) continue;
    bool is_right = slot == 0;
    if (!problem_.tables[table].mapping) {
      is_right = slot == id;
    } else if (is_outside(problem_.tables[table], id)) {
      is_right = slot < 0 || slot >= problem_.tables[table].rows;
    } else if (oracles_[table].has_row(id)) {
      is_right = slot >= 1 && slot <= count_of(keys_[table]) && keys_[table][slot - 1] == id;
    }
    if (!is_right) return join("the id ", id, " at position ", position, " has the slot ", slot);
  }
  return "";
}

std::string MapTrial::compare_sums() const {
  const TableValues sums = instance_.rows(1);
  for (size_t table = 0; table < oracles_.size(); ++table) {
    const std::string name = join("Adagrad's sums of table ", table);
    const int64_t width = problem_.tables[table].width;
    std::string difference = first_difference({{name, sums[table], {}, width}},
                                              {{name, oracles_[table].sums(), {}, width}});
    if (!difference.empty()) return difference;
  }
  return "";
}

}  // namespace rowgrad::test
