// The libFuzzer target. An input gives the reference's result, or the reference's error with all
// weights and state unchanged. Back ends share the checks of their input, so those are also held
// to plain ones here. An eighth of the inputs are calls on maps, which are held to the oracle.
#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "kit/generate.hpp"
#include "kit/selftest.hpp"
#include "random/decode.hpp"
#include "random/kernels.hpp"
#include "support/map_script.hpp"

namespace rowgrad::test {
namespace {

using namespace kit;  // NOLINT(google-build-using-namespace)
using detail::count_of;

const Context reference{"reference"};

void expect_none(const std::string& fault, const Context& context, const Problem& problem) {
  if (fault.empty()) return;
  std::cerr << context.backend << ": " << fault << '\n' << describe(problem) << '\n';
  std::abort();
}

// Whether the library takes the descriptors, and their arrays are small enough to make.
bool can_load(const Context& context, const Problem& problem) {
  constexpr int64_t most = 1 << 15;
  try {
    const Tables tables(context, problem.tables, problem.features, problem.optimizer);
    workspace_size(context, tables, Capacity{limits::ids, limits::bags, limits::batches});
    for (const HostBatch& batch : problem.batches) {
      if (batch.sizes.empty()) continue;
      const BatchSizes sizes(context, tables, batch.sizes, batch.output_starts);
      if (output_shape(problem, batch).width > most) return false;
    }
    for (const Table& table : tables.tables()) {
      for (const Placement& place : {table.weights, table.state[0], table.state[1], table.state3}) {
        if (place.offset.value_or(0) > most) return false;
      }
    }
    return std::max({tables.weight_bytes(), tables.state_size(0), tables.state_size(1),
                     tables.state_size(2), tables.max_width()}) <= most;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::argument) throw;
    return false;
  }
}

void fill_values(Problem& problem) {
  Random random(1);
  for (const Table& table : problem.tables) {
    problem.weights.push_back(random.reals(table.rows * table.width));
  }
  for (HostBatch& batch : problem.batches) {
    const detail::Shape shape = output_shape(problem, batch);
    batch.gradient = random.reals(shape.rows * shape.width);
  }
}

bool trained_weights_overlap(const Tables& tables) {
  constexpr int frozen = 1, trained = 2;
  std::vector<int> uses(tables.weight_bytes());
  for (const Table& table : tables.tables()) {
    const int64_t unit = size_of(table.dtype);
    for (int64_t row = 0; row < table.rows; ++row) {
      const int64_t first = *table.weights.offset + row * *table.weights.row_stride;
      for (int64_t at = first * unit; at < (first + table.width) * unit; ++at) {
        if (uses.at(at) > (table.frozen ? frozen : 0)) return true;
        uses[at] = table.frozen ? frozen : trained;
      }
    }
  }
  return false;
}

bool has_bad_data(const Problem& problem, const HostBatch& batch) {
  const Integers& offsets = batch.offsets;
  if (offsets.front() < 0 || offsets.back() > count_of(batch.ids)) return true;
  if (!std::is_sorted(offsets.begin(), offsets.end())) return true;
  size_t bag = 0;
  for (size_t feature = 0; feature < problem.features.size(); ++feature) {
    const int64_t rows = problem.tables[problem.features[feature].table].rows;
    const size_t end = bag + (batch.sizes.empty() ? (offsets.size() - 1) / problem.features.size()
                                                  : batch.sizes[feature]);
    for (; bag < end; ++bag) {
      const int64_t first = offsets.at(bag), last = offsets.at(bag + 1);
      if (last - first > 1 && is_sequence(problem, problem.features[feature])) return true;
      for (int64_t at = first; problem.bad_ids == BadIds::fail && at < last; ++at) {
        if (batch.ids[at] < 0 || batch.ids[at] >= rows) return true;
      }
    }
  }
  return false;
}

struct Outcome {
  Records records;  // an error's is named by its message
  std::optional<ErrorKind> error;
};

Outcome step(const Context& context, const Decoded& input) {
  const Problem& problem = input.problem;
  Instance instance(context, problem);
  if (trained_weights_overlap(instance.tables)) expect_none("tables overlap", context, problem);
  const Records before = snapshot(instance);
  if (input.spoil != nullptr) input.spoil(instance);
  Outcome outcome;
  const auto attempt = [&](const auto& call) {
    try {
      call();
      return true;
    } catch (const Error& error) {
      outcome.records.push_back({error.what()});
      if (outcome.error != ErrorKind::argument) outcome.error = error.kind();
      return false;
    }
  };
  for (size_t batch = 0; batch < problem.batches.size(); ++batch) {
    attempt([&] { outcome.records.push_back({"output", instance.forward(batch)}); });
  }
  const bool applied = attempt([&] { instance.backward(); });
  const Records after = snapshot(instance);
  if (!applied) expect_none(first_difference(after, before), context, problem);
  if (instance.stray_bytes() != 0) expect_none("it wrote outside its arrays", context, problem);
  outcome.records.insert(outcome.records.end(), after.begin(), after.end());
  return outcome;
}

void try_maps(const Context& context, const uint8_t* next, const uint8_t* end) {
  const MapScript script =
      choose_script([&](int64_t count) { return next == end ? 0 : *next++ % count; });
  expect_none(play(context, script), context, {script.tables, script.features});
}

void try_input(const uint8_t* data, size_t size) {
  static const std::vector<Context> contexts = start_kernels();
  if (size > 0 && data[0] >= 224) {
    return try_maps(contexts[data[0] % contexts.size()], data + 1, data + size);
  }
  Decoded input = decode(data, size);
  Problem& problem = input.problem;
  const Context& context = contexts[input.kernel % contexts.size()];
  if (!can_load(context, problem)) return;
  fill_values(problem);

  const Outcome actual = step(context, input);
  expect_none(first_difference(actual.records, step(reference, input).records), context, problem);
  if (input.spoil != nullptr || actual.error == ErrorKind::argument) return;
  const bool is_bad = std::any_of(problem.batches.begin(), problem.batches.end(),
                                  [&](const auto& batch) { return has_bad_data(problem, batch); });
  if (is_bad != actual.error.has_value()) {
    expect_none(is_bad ? "bad data was taken" : "sound data was refused", context, problem);
  }
  expect_none(first_difference(run_all(context, problem), run_all(reference, problem)), context,
              problem);
}

}  // namespace
}  // namespace rowgrad::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  rowgrad::test::try_input(data, size);
  return 0;
}
