// Generated problems against the fp64 oracle, finite differences, and the reference's bits.
#include "support/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Generated, all_targets());

constexpr uint64_t oracle_cases = 96;

testing::AssertionResult close(const Floats& actual, const Doubles& expected) {
  constexpr double tolerance = 2e-4;
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, expected " << expected.size();
  }
  for (size_t at = 0; at < actual.size(); ++at) {
    if (!(std::abs(actual[at] - expected[at]) <= tolerance * (1 + std::abs(expected[at])))) {
      return testing::AssertionFailure()
             << "element " << at << " is " << actual[at] << ", expected " << expected[at];
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult close(const TableValues& actual, const std::vector<Doubles>& expected) {
  for (size_t table = 0; table < expected.size(); ++table) {
    testing::AssertionResult result = close(actual.at(table), expected[table]);
    if (!result) return result << " in table " << table;
  }
  return testing::AssertionSuccess();
}

template <class Check>
void for_each_case(const Context& context, Check check) {
  for (uint64_t seed = 0; seed < oracle_cases && !testing::Test::HasFailure(); ++seed) {
    const Problem problem = generate(seed, Scope::well_conditioned);
    SCOPED_TRACE(join("seed ", seed, ": ", describe(problem)));
    Instance instance(context, problem);
    Oracle oracle(problem);
    check(problem, instance, oracle);
    EXPECT_EQ(instance.stray_bytes(), 0);
  }
}

void expect_lookups(const Problem& problem, Instance& instance, const Oracle& oracle) {
  for (size_t batch = 0; batch < problem.batches.size(); ++batch) {
    EXPECT_TRUE(close(instance.forward(batch), oracle.forward(batch, poison_value(DType::fp32))));
    if (!takes_sample_weights(problem)) continue;
    EXPECT_TRUE(
        close(instance.sample_weight_gradient(batch), oracle.sample_weight_gradient(batch)));
  }
}

TEST_P(Generated, LookupsAndGradientsMatchTheOracle) {
  for_each_case(context(), [](const Problem& problem, Instance& instance, Oracle& oracle) {
    expect_lookups(problem, instance, oracle);
    Integers rows;
    Integers starts(problem.tables.size() + 1);
    Doubles values;
    std::vector<Doubles> dense = oracle.weights;
    for (const auto& [place, gradient] : oracle.row_gradients()) {
      const auto [table, row] = place;
      rows.push_back(row);
      ++starts[table + 1];
      values.insert(values.end(), gradient.begin(), gradient.end());
      values.resize(rows.size() * instance.tables.max_width());
      double* const target = &dense[table][row * gradient.size()];
      std::transform(gradient.begin(), gradient.end(), target, target, std::plus<>());
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());

    const Plan plan = instance.plan();
    const HostSparseGradient sparse = instance.sparse_gradient(plan);
    EXPECT_EQ(sparse.rows, rows);
    EXPECT_EQ(sparse.table_starts, starts);
    EXPECT_TRUE(close(sparse.values, values));
    EXPECT_TRUE(close(instance.dense_gradient(plan, problem.weights), dense));
    const HostNorm norm = instance.gradient_norm(plan);
    EXPECT_TRUE(close({norm.squared, norm.overflow},
                      {std::inner_product(values.begin(), values.end(), values.begin(), 0.0), 0}));
  });
}

TEST_P(Generated, EveryOptimizerFollowsTheOracleForThreeSteps) {
  for_each_case(context(), [](const Problem& problem, Instance& instance, Oracle& oracle) {
    for (int step = 1; step <= 3; ++step) {
      SCOPED_TRACE(join("step ", step));
      for (size_t batch = 0; batch < problem.batches.size(); ++batch) instance.forward(batch);
      instance.backward();
      oracle.step();
      ASSERT_TRUE(close(instance.weights(), oracle.weights));
      for (int state_index = 0; state_index < detail::max_states; ++state_index) {
        ASSERT_TRUE(close(instance.state(state_index), oracle.state[state_index]))
            << "state " << state_index;
      }
      ASSERT_EQ(instance.count(), problem.step.count + step);
    }
  });
}

// The derivatives of the loss <G, output> by each value, from the back end's own forward pass.
// The loss is linear in each, short of a tie under max pooling, so the step can be large.
Doubles central_differences(const Context& context, Problem& problem, Floats& values) {
  constexpr float step = 0.125f;
  const auto loss = [&] {
    const Floats output = Instance(context, problem).forward();
    return std::inner_product(output.begin(), output.end(), problem.batches[0].gradient.begin(),
                              0.0);
  };
  Doubles derivatives;
  for (float& value : values) {
    const float centre = value;
    value = centre + step;
    const double above = loss();
    value = centre - step;
    derivatives.push_back((above - loss()) / (2 * step));
    value = centre;
  }
  return derivatives;
}

TEST_P(Generated, GradientsMatchFiniteDifferences) {
  for (const Pooling pooling : {Pooling::sum, Pooling::mean, Pooling::max, Pooling::none}) {
    SCOPED_TRACE(name_of(pooling));
    Random random(5);
    Problem problem =
        small_problem({1, 3, 1, 0, 2, 3, 4, 4, 1, 2, 0}, {0, 3, 3, 6, 8, 9, 11}, pooling, {3, 2});
    problem.features.push_back({0, pooling});
    for (Floats& table : problem.weights) {
      // Distinct, half a unit apart, and in no order.
      for (size_t at = 0; at < table.size(); ++at) table[at] = static_cast<float>(at * 7 % 17) / 2;
    }
    HostBatch& batch = problem.batches[0];
    fill_gradients(problem, 0);
    batch.gradient = random.reals(count_of(batch.gradient));
    if (takes_sample_weights(problem)) {
      problem.tables[0].padding_id = 3;
      batch.sample_weights = random.reals(count_of(batch.ids));
    }

    Instance instance(context(), problem);
    instance.forward();
    const TableValues rows = instance.dense_gradient(instance.plan(), zeros_like(problem.weights));
    for (size_t table = 0; table < rows.size(); ++table) {
      EXPECT_TRUE(
          close(rows[table], central_differences(context(), problem, problem.weights[table])));
    }
    if (!takes_sample_weights(problem)) continue;
    EXPECT_TRUE(close(instance.sample_weight_gradient(),
                      central_differences(context(), problem, batch.sample_weights)));
  }
}

TEST_P(Generated, HasTheBitsOfTheReferenceAndWritesNothingElse) {
  for (uint64_t seed = 1; seed <= 120; ++seed) {
    const Problem problem = generate(seed);
    SCOPED_TRACE(join("seed ", seed, ": ", describe(problem)));
    const Records results = run_all(context(), problem);
    ASSERT_TRUE(same_results(results, run_all(Context{"reference"}, problem)));
    const auto integers = [&](const std::string& name) {
      const auto found = std::find_if(results.begin(), results.end(),
                                      [&](const Record& record) { return record.name == name; });
      return results.at(found - results.begin()).integers;
    };
    ASSERT_EQ(integers("step 2: count of bytes written out of place"), Integers{0});
    ASSERT_EQ(integers("ids of batch 0"), problem.batches[0].ids);
  }
}

}  // namespace
}  // namespace rowgrad::test
