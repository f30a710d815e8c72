#include "support/support.hpp"

#include <algorithm>
#include <numeric>

namespace rowgrad::test {
namespace {

std::string only_backend;

// Not from `kernels()`, which would start the GPUs' drivers in every test's process.
std::vector<Target> targets_of(const std::string& backend) {
  std::vector<detail::Kernel> listed;
  for (const detail::Kernel& kernel : detail::catalog()) {
    if (backend.empty() || kernel.backend == backend) listed.push_back(kernel);
  }
  if (backend.empty()) listed.push_back({"checked", "checked", "debug", ""});
  std::vector<Target> targets;
  for (const detail::Kernel& kernel : listed) {
    const auto namesakes = std::count_if(listed.begin(), listed.end(), [&](const auto& other) {
      return std::string_view(other.name) == kernel.name;
    });
    const std::string name = namesakes > 1 ? kernel.backend : kernel.name;
    targets.push_back({name, Context{name}, kernel.missing, kernel.probe});
  }
  return targets;
}

}  // namespace

void restrict_targets(const std::string& backend) { only_backend = backend; }
std::vector<Target> all_targets() { return targets_of(only_backend); }
std::vector<Target> cpu_targets() { return targets_of("cpu"); }

void TargetTest::SetUp() {
  const Target& target = GetParam();
  const std::string missing = target.probe != nullptr ? target.probe() : target.missing;
  if (!missing.empty()) GTEST_SKIP() << target.name << ": " << missing;
}

Problem small_problem(const Integers& ids, const Integers& offsets, Pooling pooling,
                      const Integers& widths) {
  constexpr int64_t rows = 5;
  Problem problem;
  for (const int64_t width : widths) {
    problem.features.push_back({count_of(problem.tables), pooling});
    problem.tables.push_back({rows, width});
    Floats& weights = problem.weights.emplace_back();
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < width; ++column) {
        weights.push_back(static_cast<float>(10 * row + column));
      }
    }
  }
  problem.optimizer = {OptimizerKind::sgd, 1, 0};
  problem.batches = {{ids, offsets}};
  fill_gradients(problem, 1);
  return problem;
}

Problem one_row_problem(OptimizerKind kind, int64_t width, float weight, int64_t times) {
  Problem problem = small_problem(Integers(times, 1), {0, times}, Pooling::sum, {width});
  problem.optimizer.kind = kind;
  problem.tables[0].rows = 3;
  problem.weights = {Floats(3 * width, weight)};
  return problem;
}

Problem random_problem(const std::vector<Table>& tables, int64_t bags, int64_t bag_size,
                       OptimizerKind kind) {
  Random random(1);
  Problem problem{tables};
  problem.optimizer = {kind, 0.1f};
  HostBatch batch{{}, {0}};
  for (const Table& table : tables) {
    problem.features.push_back({count_of(problem.features)});
    problem.weights.push_back(random.reals(table.rows * table.width));
    for (int64_t bag = 0; bag < bags; ++bag) {
      for (int64_t lookup = 0; lookup < bag_size; ++lookup) {
        batch.ids.push_back(random.below(table.rows));
      }
      batch.offsets.push_back(count_of(batch.ids));
    }
  }
  batch.gradient = random.reals(bags * output_shape(problem, batch).width);
  problem.batches = {batch};
  return problem;
}

void fill_gradients(Problem& problem, float value) {
  for (HostBatch& batch : problem.batches) {
    const detail::Shape shape = output_shape(problem, batch);
    batch.gradient.assign(shape.rows * shape.width, value);
  }
}

Integers up_to(int64_t last) {
  Integers values(last + 1);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

Floats row_of(const Floats& values, int64_t row, int64_t width) {
  if ((row + 1) * width > count_of(values)) return {};
  return {values.begin() + row * width, values.begin() + (row + 1) * width};
}

TableValues zeros_like(TableValues values) {
  for (Floats& table : values) std::fill(table.begin(), table.end(), 0.0f);
  return values;
}

TableValues trained(const Context& context, const Problem& problem) {
  Instance instance(context, problem);
  instance.backward();
  return instance.weights();
}

testing::AssertionResult same_bits(const Floats& actual, const Floats& expected) {
  return same_results({{"the array", actual}}, {{"the array", expected}});
}

testing::AssertionResult same_results(const Records& actual, const Records& expected) {
  const std::string difference = first_difference(actual, expected);
  if (difference.empty()) return testing::AssertionSuccess() << "the bits are the same";
  return testing::AssertionFailure() << difference;
}

testing::AssertionResult contains(const std::string& text, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (text.find(part) == std::string::npos) {
      return testing::AssertionFailure() << "'" << part << "' is not in: " << text;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult throws(ErrorKind kind, const std::vector<std::string>& parts,
                                const std::function<void()>& calls) {
  try {
    calls();
  } catch (const Error& error) {
    if (error.kind() == kind) return contains(error.what(), parts);
    return testing::AssertionFailure() << "an error of another kind: " << error.what();
  }
  return testing::AssertionFailure()
         << "nothing was thrown; expected " << testing::PrintToString(parts);
}

}  // namespace rowgrad::test
