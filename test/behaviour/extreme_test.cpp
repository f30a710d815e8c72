// The largest tables and the oddest numbers, on every back end.
#include <algorithm>
#include <cmath>
#include <limits>

#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Extreme, all_targets());

// Looks up and trains the last row. The pages that it does not touch cost a host no memory.
template <class Id>
void expect_last_row_trained(const Context& context, const Table& table) {
  const int64_t rows = table.rows, width = table.width;
  const int64_t last = (rows - 1) * table.weights.row_stride.value_or(width);
  const Tables tables(context, {table}, {}, {OptimizerKind::sgd, 0.5f});
  Buffer<Half> weights;
  try {
    weights = Buffer<Half>(context, tables.weight_size());
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
    GTEST_SKIP() << "no room for " << tables.weight_bytes() << " bytes: " << error.what();
  }
  weights.write(std::vector<Half>(width, to_half(1)), last);
  const Buffer<Id> ids(context, std::vector<Id>{static_cast<Id>(rows - 1)});
  const Buffer<int32_t> offsets(context, {0, 1});
  const Batch batch{ids, offsets};
  Buffer<float> output(context, width);
  forward(context, tables, weights, batch, output);
  EXPECT_EQ(output.read(), Floats(width, 1));

  Buffer<std::byte> workspace(context, workspace_size(context, tables, batch));
  backward(context, tables, {weights}, batch, output, workspace, {0});
  check(context, tables);
  for (const Half value : weights.read(last, width)) EXPECT_EQ(to_float(value), 0.5f);
  for (const Half value : weights.read(0, width)) EXPECT_EQ(value.bits, 0);
}

TEST_P(Extreme, ReachesElementsPast2To31) {
  expect_last_row_trained<int32_t>(context(), {(1 << 24) + 1, 128, DType::fp16});
}

TEST_P(Extreme, ReachesRowsPast2To32UpToTheLimit) {
  for (const int64_t rows : {(int64_t{1} << 32) + 1, limits::rows}) {
    expect_last_row_trained<int64_t>(context(), {rows, 1, DType::fp16});
  }
}

// A GPU addresses the first table with 32 bits, and must not try that on the second.
TEST_P(Extreme, ReachesElementsAround2To34) {
  for (const int64_t rows : {1023, 1025}) {
    Table table{rows, 8, DType::fp16};
    table.weights.row_stride = 1 << 24;
    expect_last_row_trained<int32_t>(context(), table);
  }
}

TEST_P(Extreme, TakesTheLongestRowStride) {
  Table table{3, 8, DType::fp16};
  table.weights.row_stride = limits::row_stride;
  expect_last_row_trained<int32_t>(context(), table);
}

TEST_P(Extreme, TakesTheMostTables) {
  Problem problem{std::vector<Table>(limits::tables, {2, 1})};
  problem.optimizer = {OptimizerKind::sgd, 1};
  problem.weights.assign(limits::tables, {5, 7});
  for (int64_t table = 0; table < limits::tables; ++table) problem.features.push_back({table});
  // Most bags are empty, which spares the simulator.
  HostBatch batch{{1, 0}, Integers(limits::tables + 1, 1)};
  batch.offsets.front() = 0;
  batch.offsets.back() = 2;
  problem.batches = {batch};
  fill_gradients(problem, 1);
  TableValues expected = problem.weights;
  expected.front() = {5, 6};
  expected.back() = {4, 7};
  EXPECT_TRUE(trained(context(), problem) == expected);
}

TEST_P(Extreme, SubnormalsAndSignedZerosSurviveALookupAndAStep) {
  constexpr float least = std::numeric_limits<float>::denorm_min();
  Problem problem = one_row_problem(OptimizerKind::sgd, 4, 0, 2);
  problem.weights[0] = {0, 0, 0, 0, 3 * least, -least, -0.0f, -0.0f, 0, 0, 0, 0};
  problem.batches[0].gradient = {least, least, 0.0f, -0.0f};
  Instance instance(context(), problem);
  EXPECT_TRUE(same_bits(instance.forward(), {6 * least, -2 * least, -0.0f, -0.0f}));
  instance.backward();
  EXPECT_TRUE(same_bits(row_of(instance.weights()[0], 1), {least, -3 * least, -0.0f, 0.0f}));
}

TEST_P(Extreme, ANaNOrAnInfinityReachesItsOwnRowAndNoOther) {
  constexpr int64_t width = 5;
  const auto others = [](Floats weights) {
    weights.erase(weights.begin() + 2 * width, weights.begin() + 3 * width);
    return weights;
  };
  for (size_t kind = 0; kind < detail::count_of_names<OptimizerKind>; ++kind) {
    Problem problem = small_problem({1, 2, 3}, {0, 1, 2, 3}, Pooling::sum, {width});
    problem.optimizer = {static_cast<OptimizerKind>(kind), 0.5f};
    const Floats healthy = trained(context(), problem)[0];
    for (const float value : {NAN, INFINITY, -INFINITY}) {
      SCOPED_TRACE(join(name_of(problem.optimizer.kind), " with ", value));
      problem.batches[0].gradient[width] = value;
      const Floats weights = trained(context(), problem)[0];
      EXPECT_TRUE(same_bits(weights, trained(Context{"reference"}, problem)[0]));
      EXPECT_FALSE(std::isfinite(weights[2 * width]));
      EXPECT_TRUE(same_bits(others(weights), others(healthy)));
    }
  }
}

// On a GPU, these widths leave lanes idle, and infinity times their zero would be NaN.
TEST_P(Extreme, AnInfiniteSampleWeightGivesAnInfiniteSumOfSquares) {
  for (const int64_t width : {12, 160}) {
    Problem problem = small_problem({1, 2, 2}, {0, 1, 3}, Pooling::sum, {width});
    problem.optimizer = {OptimizerKind::rowwise_adagrad, 0.5f};
    problem.batches[0].sample_weights = {INFINITY, 1, INFINITY};
    Instance instance(context(), problem);
    Instance expected(Context{"reference"}, problem);
    instance.backward();
    expected.backward();
    EXPECT_TRUE(same_results(snapshot(instance), snapshot(expected))) << width;
  }
}

}  // namespace
}  // namespace rowgrad::test
