// Optimizer steps whose answers can be worked out by hand, and the scratch that they need.
#include <cmath>

#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Training, all_targets());

void expect_near(const Floats& values, float expected) {
  ASSERT_FALSE(values.empty());
  for (const float value : values) EXPECT_NEAR(value, expected, 1e-5);
}

TEST_P(Training, StateIsFp32ForA16BitTable) {
  for (const int64_t width : {64, 128, 160, 192, 256, 320}) {
    Problem problem = one_row_problem(OptimizerKind::rowwise_adagrad, width, 0);
    problem.tables[0].dtype = problem.gradient.dtype = DType::fp16;
    fill_gradients(problem, 512);
    Instance instance(context(), problem);
    instance.backward();
    EXPECT_EQ(instance.state(0)[0], (Floats{0, 262144, 0})) << width;
    Floats expected(3 * width, 0);
    std::fill_n(expected.begin() + width, width, -1.0f);
    EXPECT_EQ(instance.weights()[0], expected) << width;
  }
}

TEST_P(Training, ARowSumTakesEveryColumn) {
  Problem problem = one_row_problem(OptimizerKind::rowwise_adagrad, 256, 0);
  const Integers columns = up_to(255);
  problem.batches[0].gradient.assign(columns.begin(), columns.end());
  Instance instance(context(), problem);
  instance.backward();
  EXPECT_EQ(instance.state(0)[0][1], 21717.5f);
}

TEST_P(Training, ANarrowHotRowIsUpdatedOnce) {
  Problem problem = one_row_problem(OptimizerKind::partial_rowwise_adam, 8, 10, 1000);
  problem.optimizer.learning_rate = 0.1f;
  expect_near(row_of(trained(context(), problem)[0], 1, 8), 9.9f);
}

TEST_P(Training, AdamDecaysOnlyTheRowsThatItTouches) {
  Problem problem = one_row_problem(OptimizerKind::adam, 4, 10);
  problem.optimizer.learning_rate = problem.optimizer.weight_decay = 0.1f;
  fill_gradients(problem, 2);
  const Floats weights = trained(context(), problem)[0];
  expect_near(row_of(weights, 1), 9.8f);
  EXPECT_EQ(row_of(weights, 0), Floats(4, 10));
  EXPECT_EQ(row_of(weights, 2), Floats(4, 10));
}

// At a rate of 1, from a weight of 8, with a gradient of 1.
TEST_P(Training, SgdTakesMomentumAndDecayOnlyInTheKindsThatNameThem) {
  const std::pair<OptimizerKind, float> cases[] = {
      {OptimizerKind::sgd, 8 - 1 - 1},
      {OptimizerKind::decayed_sgd, 8 - 3 - 2.25f},
      {OptimizerKind::momentum, 8 - 3 - (1.5f + 2.25f)},
      {OptimizerKind::nesterov, 8 - (3 + 1.5f) - (1.875f + 1.6875f)}};
  for (const auto& [kind, moved] : cases) {
    Problem problem = one_row_problem(kind, 4, 8);
    problem.optimizer.momentum = 0.5f;
    problem.optimizer.weight_decay = 0.25f;
    Instance instance(context(), problem);
    for (int step = 0; step < 2; ++step) instance.backward();
    EXPECT_EQ(instance.weights()[0], (Floats{8, 8, 8, 8, moved, moved, moved, moved, 8, 8, 8, 8}))
        << name_of(kind);
  }
}

TEST_P(Training, SparseAdamAddsEpsBeforeItCorrectsTheBias) {
  Problem problem = one_row_problem(OptimizerKind::sparse_adam, 4, 0);
  problem.optimizer.beta2 = 0.75f;
  problem.optimizer.eps = 1.5f;
  expect_near(row_of(trained(context(), problem)[0], 1), -0.5f / (0.5f + 1.5f));
  problem.optimizer.kind = OptimizerKind::adam;
  expect_near(row_of(trained(context(), problem)[0], 1), -1 / (1 + 1.5f));
}

TEST_P(Training, BiasCorrectionByRowGivesEachRowAdamsBitsAtItsOwnCount) {
  for (const int64_t width : {3, 64, 200, 1500}) {
    Problem problem = one_row_problem(OptimizerKind::adam, width, 10, 70);
    problem.optimizer.weight_decay = 0.01f;
    Instance adam(context(), problem);
    problem.optimizer.kind = OptimizerKind::rowwise_corrected_adam;
    Instance by_row(context(), problem);
    by_row.step.count = 10000;
    for (int step = 0; step < 3; ++step) {
      adam.backward();
      by_row.backward();
    }
    EXPECT_TRUE(same_bits(by_row.weights()[0], adam.weights()[0])) << width;
    EXPECT_EQ(by_row.state(2)[0], (Floats{0, 3, 0})) << width;
  }
}

TEST_P(Training, ARowsCountStopsWhereFloatsStopCountingAndRestartsFromNonsense) {
  const std::pair<float, float> cases[] = {
      {0x1p24f - 1, 0x1p24f}, {0x1p24f, 0x1p24f}, {INFINITY, 0x1p24f}, {-1, 1}, {NAN, 1}};
  for (const auto& [before, after] : cases) {
    Problem problem = one_row_problem(OptimizerKind::rowwise_corrected_adam, 4, 0);
    problem.optimizer.beta1 = problem.optimizer.beta2 = 0.75f;
    problem.state[2] = {{7, before, 7}};
    Instance instance(context(), problem);
    instance.step.count = {};  // it has no need of one
    instance.backward();
    EXPECT_EQ(instance.state(2)[0], (Floats{7, after, 7})) << before;
    expect_near(row_of(instance.weights()[0], 1), after == 1 ? -1 : -0.25f / 0.5f);
  }
}

TEST_P(Training, TheThirdStateIsCheckedLikeTheOthers) {
  Instance instance(context(), one_row_problem(OptimizerKind::rowwise_corrected_adam, 4, 0));
  const auto step = [&] { instance.backward(); };
  instance.storage.state3 = {};
  EXPECT_TRUE(throws(ErrorKind::argument, {"state3", "0", "3"}, step));
  instance.storage.state3 = instance.storage.state2;
  EXPECT_TRUE(throws(ErrorKind::argument, {"state2 and state3 overlap"}, step));
}

TEST_P(Training, LambAndLarsMoveARowOfZerosAndSurviveAGradientOfZeros) {
  for (const OptimizerKind kind :
       {OptimizerKind::lamb, OptimizerKind::partial_rowwise_lamb, OptimizerKind::lars}) {
    SCOPED_TRACE(name_of(kind));
    expect_near(row_of(trained(context(), one_row_problem(kind, 4, 0))[0], 1), -1);
    Problem still = one_row_problem(kind, 4, 3);
    still.optimizer.eps = 1e-8f;
    fill_gradients(still, 0);
    EXPECT_EQ(trained(context(), still), still.weights);
  }
}

TEST_P(Training, FtrlHoldsAWeightAtZeroUntilItsGradientsOutweighL1) {
  Problem problem = one_row_problem(OptimizerKind::ftrl, 4, 0);
  problem.optimizer.l1 = 3;
  problem.optimizer.l2 = problem.optimizer.beta = 1;
  Instance instance(context(), problem);
  for (int step = 0; step < 3; ++step) instance.backward();
  EXPECT_EQ(row_of(instance.weights()[0], 1), Floats(4, 0));
  instance.backward();
  EXPECT_EQ(row_of(instance.weights()[0], 1), Floats(4, -0.25f));  // -(4 - 3) / (1 + 2 + 1)
}

TEST_P(Training, FtrlStartsFromTheInitialWeight) {
  Problem problem = one_row_problem(OptimizerKind::ftrl, 4, 10);
  problem.optimizer.beta = 3;
  EXPECT_EQ(row_of(trained(context(), problem)[0], 1), Floats(4, 9.75f));
  // The least of w + 4 (w - 10)^2 / 2 + 3 |w| + 4 w^2 / 2.
  problem.optimizer.l1 = 3;
  problem.optimizer.l2 = 4;
  EXPECT_EQ(row_of(trained(context(), problem)[0], 1), Floats(4, 4.5f));
}

TEST_P(Training, FtrlMovesNoWeightWithoutAGradientOrARate) {
  for (const float start : {0.0f, 10.0f}) {
    Problem problem = one_row_problem(OptimizerKind::ftrl, 4, start);
    problem.optimizer.l1 = 0.5f;
    Problem still = problem;
    fill_gradients(still, 0);
    EXPECT_EQ(trained(context(), still), still.weights);

    Instance instance(context(), problem);
    instance.backward();
    const TableValues moved = instance.weights();
    for (const float rate : {0.0f, 1e-44f, 1e-30f}) {
      instance.step.learning_rate = rate;
      instance.backward();
      EXPECT_EQ(instance.weights(), moved) << rate;
    }

    // A new rate must not rescale what has been learned.
    still.weights = moved;
    still.state = {instance.state(0), instance.state(1)};
    still.optimizer.learning_rate = 0.3f;
    EXPECT_EQ(trained(context(), still), moved);
  }
}

TEST_P(Training, MaxNormRescalesOnlyUpdatedRowsThatExceedIt) {
  Problem problem = one_row_problem(OptimizerKind::rowwise_adagrad, 4, 5);
  problem.optimizer.max_norm = 2;
  EXPECT_EQ(trained(context(), problem)[0], (Floats{5, 5, 5, 5, 1, 1, 1, 1, 5, 5, 5, 5}));
  problem.optimizer.max_norm = 9;
  EXPECT_EQ(row_of(trained(context(), problem)[0], 1), Floats(4, 4));
}

TEST_P(Training, AccumulatedBatchesMakeOneStep) {
  Problem problem = one_row_problem(OptimizerKind::adagrad, 1, 10);
  problem.batches = {{{1}, {0, 1}, {3}}, {{1}, {0, 1}, {1}}};
  Instance instance(context(), problem);
  instance.backward();
  EXPECT_EQ(instance.state(0)[0], (Floats{0, 16, 0}));
  EXPECT_EQ(instance.weights()[0], (Floats{10, 9, 10}));
  EXPECT_EQ(instance.count(), 1);
}

TEST_P(Training, TheNormsRootIsCorrectlyRounded) {
  Instance instance(context(), random_problem({{9, 7}}, 5, 3, OptimizerKind::sgd));
  Buffer<float> result(context(), 2);
  gradient_norm(context(), instance.tables, instance.plan(), instance.gradients,
                {result.data(), nullptr, result.data() + 1});
  const Floats norm = result.read();
  EXPECT_GT(norm[0], 1);
  EXPECT_EQ(norm[1], static_cast<float>(std::sqrt(double{norm[0]})));
}

TEST_P(Training, AStepsSettingsActAsTheTablesOwn) {
  Problem problem = random_problem({{9, 7, DType::fp16}, {4, 3}}, 5, 3, OptimizerKind::adam);
  Instance instance(context(), problem);
  const TableValues by_default = trained(context(), problem);
  problem.optimizer.beta1 = 0.5f;
  problem.optimizer.eps = 0.25f;
  problem.optimizer.learning_rate = 0.3f;
  problem.optimizer.seed = 7;
  instance.step.optimizer = &problem.optimizer;
  instance.backward();
  EXPECT_EQ(instance.weights(), trained(context(), problem));
  EXPECT_NE(instance.weights(), by_default);

  problem.optimizer.beta2 = 1;
  EXPECT_TRUE(throws(ErrorKind::argument, {"beta2 is 1"}, [&] { instance.backward(); }));
  problem.optimizer = {OptimizerKind::lamb};
  EXPECT_TRUE(throws(ErrorKind::argument, {"lamb", "adam"}, [&] { instance.backward(); }));
  EXPECT_EQ(instance.count(), 1);
}

TEST_P(Training, APlanTakesTheMostBatches) {
  Problem problem = one_row_problem(OptimizerKind::sgd, 1, 100);
  problem.batches.resize(limits::batches, HostBatch(problem.batches[0]));
  EXPECT_EQ(trained(context(), problem)[0][1], 100 - limits::batches);
}

// As a loss scaler steps: the norm's overflow flag skips the update, with no visit to the host.
void step_unless_overflow(Instance& instance) {
  Buffer<float> norm(instance.context, 2);
  const Plan plan = instance.plan();
  gradient_norm(instance.context, instance.tables, plan, instance.gradients,
                {norm.data(), norm.data() + 1}, instance.step.scaling);
  instance.step.skip = norm.data() + 1;
  instance.update(plan);
  instance.step.skip = {};
}

TEST_P(Training, LossScalingIsUndoneAndAnOverflowSkipsTheStep) {
  Problem problem = one_row_problem(OptimizerKind::sgd, 4, 10);
  problem.step.factor = 1.0f / 1024;
  fill_gradients(problem, 2048);
  Instance finite(context(), problem);
  step_unless_overflow(finite);
  EXPECT_EQ(row_of(finite.weights()[0], 1), Floats(4, 8));
  EXPECT_EQ(finite.count(), 1);

  problem.optimizer.kind = OptimizerKind::adam;
  for (const float bad : {INFINITY, -INFINITY, NAN}) {
    problem.batches[0].gradient[3] = bad;
    Instance instance(context(), problem);
    const Records before = snapshot(instance);
    step_unless_overflow(instance);
    EXPECT_TRUE(same_results(snapshot(instance), before)) << bad;
  }
}

TEST_P(Training, ClampingComesBeforeTheSumAndLetsANaNThrough) {
  Problem problem = one_row_problem(OptimizerKind::sgd, 4, 0, 3);
  problem.batches[0].gradient = {1, 100, -INFINITY, NAN};
  problem.step.factor = 0.5f;
  problem.step.clamp = 2;
  EXPECT_TRUE(same_bits(row_of(trained(context(), problem)[0], 1), {-1.5, -6, 6, NAN}));
}

TEST_P(Training, TheSameCallSeesNewIdsAndANewRate) {
  constexpr int64_t times = 4096;
  Instance instance(context(), one_row_problem(OptimizerKind::sgd, 1, 10, times));
  Buffer<int32_t> ids(context(), std::vector<int32_t>(times, 1));
  Buffer<float> rate(context(), Floats{0x1p-12f});
  instance.batches[0].ids = ids;
  instance.step.learning_rate = rate.data();
  instance.backward();
  ids.write(std::vector<int32_t>(times, 2));
  rate.write({0x1p-11f});
  instance.backward();
  EXPECT_EQ(instance.weights()[0], (Floats{10, 9, 8}));
  EXPECT_EQ(instance.count(), 2);
}

TEST_P(Training, AResumedRunHasTheBitsOfAnUnbrokenOne) {
  Problem problem = random_problem({{30, 21, DType::fp16}}, 20, 3, OptimizerKind::adam);
  Instance unbroken(context(), problem);
  for (int step = 0; step < 3; ++step) unbroken.backward();
  problem.weights = unbroken.weights();
  problem.state = {unbroken.state(0), unbroken.state(1)};
  problem.step.count = unbroken.count();
  Instance resumed(context(), problem);
  for (int step = 0; step < 2; ++step) {
    unbroken.backward();
    resumed.backward();
  }
  EXPECT_EQ(resumed.count(), 5);
  EXPECT_TRUE(same_results(snapshot(resumed), snapshot(unbroken)));
}

TEST_P(Training, AFrozenTableIsReadButHasNoStateAndNoRowsInThePlan) {
  Problem problem = small_problem({1, 1}, {0, 1, 2}, Pooling::sum, {4, 4});
  problem.tables[0].frozen = true;
  Instance instance(context(), problem);
  EXPECT_EQ(instance.forward(), (Floats{10, 11, 12, 13, 10, 11, 12, 13}));
  const Plan plan = instance.plan();
  EXPECT_EQ(instance.sparse_gradient(plan).table_starts, (Integers{0, 0, 1}));
  instance.update(plan);
  EXPECT_EQ(instance.weights()[0], problem.weights[0]);
  EXPECT_EQ(row_of(instance.weights()[1], 1), (Floats{9, 10, 11, 12}));
  EXPECT_EQ(Tables(context(), problem.tables, {}, {OptimizerKind::adam}).state_size(0), 20);
}

TEST_P(Training, ScratchGrowsWithTheIdsAndNotWithTheRows) {
  const auto size = [](int64_t rows, int64_t ids) {
    return workspace_size(context(), Tables(context(), {{rows, 64}}), Capacity{ids, ids / 8});
  };
  // Wider sort keys may cost a constant factor.
  EXPECT_LE(size(limits::rows, 100000), 2 * size(100000, 100000));
  EXPECT_GT(size(1 << 20, 1000000), size(1 << 20, 100000));
  EXPECT_LE(size(1 << 20, 1000000), 11 * size(1 << 20, 100000));
}

TEST_P(Training, ScratchIsSizedIn64BitsAndNeverFallsAsTheCapacityGrows) {
  const Tables tables(context(), {{1 << 24, 256}});
  int64_t previous = 0;
  for (const Capacity& capacity :
       {Capacity{0, 0}, Capacity{1, 1}, Capacity{int64_t{65536} * 214, 65536},
        Capacity{int64_t{65536} * 214, (1 << 26) + 1}, Capacity{limits::ids, limits::bags, 64}}) {
    const int64_t size = workspace_size(context(), tables, capacity);
    EXPECT_GE(size, previous);
    EXPECT_GE(size, 4 * capacity.ids);
    previous = size;
  }
}

TEST_P(Training, ScratchSizedByFeatureServesASmallerBatch) {
  const Problem problem = small_problem({1, 2, 3}, {0, 2, 3}, Pooling::sum, {4, 2});
  Instance instance(context(), problem);
  Buffer<std::byte> workspace(
      context(), workspace_size(context(), instance.tables, std::vector<Capacity>{{9, 2}, {5, 2}}));
  instance.workspace = workspace;
  instance.backward();
  EXPECT_EQ(row_of(instance.weights()[1], 3, 2), (Floats{29, 30}));
}

}  // namespace
}  // namespace rowgrad::test
