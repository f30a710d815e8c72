// Sizes at which a kernel changes how it cuts up its work, against the bits of the reference.
#include <algorithm>

#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Edge, all_targets());

// More than 64 * 64 * 64, so that a sum of so many has four levels of runs.
constexpr int64_t crowd = 262144 + 4096 + 65;

void expect_reference_bits(const Context& context, const Problem& problem) {
  EXPECT_TRUE(same_results(run_all(context, problem), run_all(Context{"reference"}, problem)))
      << describe(problem);
}

// Row r of the one table is looked up counts[r] times, in a shuffled order.
Problem rows_seen(const Integers& counts, Table table, int64_t bag_size, OptimizerKind kind) {
  Integers ids;
  for (int64_t row = 0; row < count_of(counts); ++row) ids.insert(ids.end(), counts[row], row);
  Random random(2);
  for (int64_t at = 1; at < count_of(ids); ++at) std::swap(ids[at], ids[random.below(at + 1)]);
  table.rows = count_of(counts);
  Problem problem = random_problem({table}, count_of(ids) / bag_size + 1, bag_size, kind);
  problem.batches[0].offsets.back() = count_of(ids);
  problem.batches[0].ids = ids;
  return problem;
}

void expect_reference_step(const Context& context, const Problem& problem) {
  const auto stepped = [&](const Context& where) {
    Instance instance(where, problem);
    instance.backward();
    return snapshot(instance);
  };
  EXPECT_TRUE(same_results(stepped(context), stepped(Context{"reference"}))) << describe(problem);
}

TEST_P(Edge, RowsAroundOneRunAndOneRunOfRuns) {
  const Integers counts = {1,    64,   65, 0,  2,  4096, 63,  4097, 128,   4095, 129,
                           8192, 8193, 1,  31, 32, 33,   512, 513,  16384, 16385};
  expect_reference_bits(context(), rows_seen(counts, {0, 3}, 7, OptimizerKind::lamb));
  expect_reference_step(context(), rows_seen(counts, {0, 40}, 7, OptimizerKind::rowwise_adagrad));
}

TEST_P(Edge, ARowWithFourLevelsOfRuns) {
  const Integers counts = {3, crowd, 70, 262144};
  expect_reference_step(context(), rows_seen(counts, {0, 2}, 50, OptimizerKind::adagrad));
}

TEST_P(Edge, ABagWithFourLevelsOfRuns) {
  Problem problem =
      random_problem({{1000, 4, DType::fp16}, {1000, 12}}, 1, crowd, OptimizerKind::sgd);
  problem.features[0].pooling = problem.features[1].pooling = Pooling::mean;
  problem.tables[1].padding_id = 7;
  problem.tables[1].weights.row_stride = 13;  // not aligned for a GPU's quads
  EXPECT_TRUE(same_bits(Instance(context(), problem).forward(),
                        Instance(Context{"reference"}, problem).forward()));
  expect_reference_step(context(), problem);
}

TEST_P(Edge, TheNormOfRowsWithFourLevelsOfRuns) {
  const Problem problem = rows_seen(Integers(crowd, 1), {0, 1}, 50, OptimizerKind::sgd);
  const auto norm = [&](const Context& where) {
    Instance instance(where, problem);
    return instance.gradient_norm(instance.plan()).squared;
  };
  EXPECT_EQ(norm(context()), norm(Context{"reference"}));
}

TEST_P(Edge, WidthsAroundOneTileAndSeveralWithEveryOptimizer) {
  for (size_t kind = 0; kind < detail::count_of_names<OptimizerKind>; ++kind) {
    std::vector<Table> tables;
    for (const int64_t width : {255, 257, 511, 512, 513, 1023, 1024, 1025, 2048, 3076}) {
      tables.push_back({3, width, static_cast<DType>((kind + tables.size()) % 3)});
    }
    Problem problem = random_problem(tables, 2, 2, static_cast<OptimizerKind>(kind));
    problem.optimizer.weight_decay = 0.25f;
    problem.optimizer.max_norm = 14;
    expect_reference_bits(context(), problem);
  }
}

TEST_P(Edge, LongRowsOfSeveralTilesWithEveryOptimizer) {
  for (size_t kind = 0; kind < detail::count_of_names<OptimizerKind>; ++kind) {
    const Table table{0, kind % 2 == 0 ? 1028 : 1031, static_cast<DType>(kind % 3)};
    expect_reference_step(context(),
                          rows_seen({65, 1, 130}, table, 9, static_cast<OptimizerKind>(kind)));
  }
  expect_reference_step(context(), rows_seen({2, 4097}, {0, 1028}, 90, OptimizerKind::lars));
}

TEST_P(Edge, UnpooledRowsWithABatchSizeForEachFeatureTakeAnOddStride) {
  const Tables tables(context(), {{2, 4}}, {{0, Pooling::none}, {0, Pooling::none}});
  const Buffer<float> weights(context(), Floats{1, 2, 3, 4, 5, 6, 7, 8});
  const Buffer<int32_t> ids(context(), {1, 0, 1});
  const Buffer<int32_t> offsets(context(), {0, 1, 2, 3});
  const BatchSizes sizes(context(), tables, {1, 2});
  Buffer<float> values(context(), 15);
  Output output = values;
  output.row_stride = 5;
  forward(context(), tables, weights, {ids, offsets, {}, {}, &sizes}, output);
  EXPECT_EQ(values.read(), (Floats{5, 6, 7, 8, 0, 1, 2, 3, 4, 0, 5, 6, 7, 8, 0}));
}

TEST_P(Edge, TheWidestRow) {
  expect_reference_bits(
      context(), random_problem({{2, limits::width, DType::fp16}}, 2, 2, OptimizerKind::lamb));
}

TEST_P(Edge, HundredsOfTables) {
  std::vector<Table> tables;
  for (int64_t index = 0; index < 600; ++index) {
    tables.push_back({1 + index % 7, 1 + index % 37});
    tables.back().frozen = index % 11 == 3;
  }
  expect_reference_bits(context(), random_problem(tables, 2, 2, OptimizerKind::adam));
}

// A CPU throws from `plan`. A GPU returns a plan, and reports at `check`.
TEST_P(Edge, NoCallWithAFailedPlanChangesAnything) {
  for (const ErrorKind kind : {ErrorKind::bad_id, ErrorKind::bad_offsets}) {
    Problem problem = rows_seen({1, 70, 4100}, {0, 5}, 10, OptimizerKind::adam);
    HostBatch& batch = problem.batches[0];
    (kind == ErrorKind::bad_id ? batch.ids : batch.offsets)[300] = -9;
    Instance in(context(), problem);
    const Records before = snapshot(in);
    EXPECT_TRUE(throws(kind, {"-9"}, [&] {
      const Plan failed = plan(in.context, in.tables, in.batches, in.workspace);
      for (int round = 0; round < 2; ++round) {
        update(in.context, in.tables, in.storage, failed, in.gradients, in.step);
        dense_gradient(in.context, in.tables, failed, in.gradients, in.storage.weights);
      }
      check(in.context, in.tables);
    }));
    EXPECT_TRUE(same_results(snapshot(in), before));
  }
}

}  // namespace
}  // namespace rowgrad::test
