// The two summation orders, written afresh, on inputs where another order gives other bits.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Order, all_targets());

float in_order(const Floats& addends) {
  return std::accumulate(addends.begin(), addends.end(), -0.0f);
}

float in_groups(Floats addends, size_t group) {
  while (addends.size() > 1) {
    Floats sums((addends.size() + group - 1) / group, -0.0f);
    for (size_t at = 0; at < addends.size(); ++at) sums[at / group] += addends[at];
    addends = sums;
  }
  return addends.at(0);
}

float in_runs(const Floats& addends) { return in_groups(addends, 64); }
float in_pairs(const Floats& addends) { return in_groups(addends, 2); }

Floats column_of(const Floats& values, int64_t column, int64_t width) {
  Floats result;
  for (int64_t at = column; at < count_of(values); at += width) result.push_back(values[at]);
  return result;
}

Floats sum_columns(const Floats& rows, int64_t width, float (*sum)(const Floats&)) {
  Floats result;
  for (int64_t column = 0; column < width; ++column) {
    result.push_back(sum(column_of(rows, column, width)));
  }
  return result;
}

Floats products(const Floats& a, const Floats& b) {
  Floats result(a.size());
  std::transform(a.begin(), a.end(), b.begin(), result.begin(), std::multiplies<>());
  return result;
}

constexpr int64_t width = 19;
constexpr int64_t lengths[] = {31,  32,  33,  63,   64,   65,   66,   128,
                               129, 512, 513, 1000, 4096, 4097, 4200, 8300};

// The sums in runs of 64, having made sure that these rows tell that order from its neighbours.
Floats expected_sums(const Floats& rows) {
  Floats sums = sum_columns(rows, width, in_runs);
  EXPECT_NE(sums, sum_columns(rows, width, in_pairs));
  if (count_of(rows) > 65 * width) {
    EXPECT_NE(sums, sum_columns(rows, width, in_order));
  }
  return sums;
}

TEST_P(Order, ABagIsSummedInRunsOf64WherePaddingKeepsItsPlace) {
  for (const int64_t length : lengths) {
    SCOPED_TRACE(length);
    Problem problem = random_problem({{20, width}}, 1, length, OptimizerKind::sgd);
    problem.tables[0].padding_id = 7;
    HostBatch& batch = problem.batches[0];
    batch.sample_weights = Random(2).reals(length);
    Floats addends;
    for (int64_t position = 0; position < length; ++position) {
      const int64_t id = batch.ids[position];
      for (const float value : row_of(problem.weights[0], id, width)) {
        addends.push_back(id == 7 ? -0.0f : batch.sample_weights[position] * value);
      }
    }
    const Floats sums = expected_sums(addends);
    EXPECT_TRUE(same_bits(Instance(context(), problem).forward(), sums));

    problem.features[0].pooling = Pooling::mean;
    const auto lookups = length - std::count(batch.ids.begin(), batch.ids.end(), 7);
    EXPECT_TRUE(same_bits(Instance(context(), problem).forward(),
                          products(sums, Floats(width, 1 / static_cast<float>(lookups)))));
  }
}

TEST_P(Order, ARowsLookupsAreSummedInRunsOf64) {
  for (const int64_t length : lengths) {
    SCOPED_TRACE(length);
    // Row 0 comes first in sorted order, so runs counted from the start of the list would show.
    Problem problem = random_problem({{2, width}}, length + 5, 1, OptimizerKind::sgd);
    HostBatch& batch = problem.batches[0];
    batch.ids.assign(length, 1);
    batch.ids.resize(length + 5, 0);
    const Floats addends = row_of(batch.gradient, 0, length * width);
    Instance instance(context(), problem);
    EXPECT_TRUE(same_bits(row_of(instance.sparse_gradient(instance.plan()).values, 1, width),
                          expected_sums(addends)));
  }
}

TEST_P(Order, LookupsGoByBatchThenPositionAcrossSharingFeatures) {
  constexpr int64_t samples = 50;
  constexpr int64_t bag_size = 3;
  Problem problem =
      random_problem({{1, width}, {1, width}, {1, width}}, samples, bag_size, OptimizerKind::sgd);
  problem.features = {{0, Pooling::mean}, {1, Pooling::mean}, {0, Pooling::mean}};
  problem.step.factor = 0.7f;
  problem.step.clamp = 0.6f;
  problem.batches.push_back(problem.batches[0]);
  Random random(3);
  Floats addends;
  for (HostBatch& batch : problem.batches) {
    batch.gradient = random.reals(count_of(batch.gradient));
    batch.sample_weights = random.reals(count_of(batch.ids));
    for (int64_t position = 0; position < count_of(batch.ids); ++position) {
      const int64_t feature = position / bag_size / samples;
      const int64_t sample = position / bag_size % samples;
      if (feature == 1) continue;
      for (const float g : row_of(batch.gradient, sample * 3 + feature, width)) {
        addends.push_back(std::clamp(g * 0.7f, -0.6f, 0.6f) *
                          (batch.sample_weights[position] * (1.0f / bag_size)));
      }
    }
  }
  Instance instance(context(), problem);
  EXPECT_TRUE(same_bits(row_of(instance.sparse_gradient(instance.plan()).values, 0, width),
                        expected_sums(addends)));
}

TEST_P(Order, ARowIsSummedInAdjacentPairsAtAnyWidth) {
  constexpr int64_t samples = 24;
  for (const int64_t columns : {4, 7, 16, 17, 33, 100, 256, 1025, 4099}) {
    SCOPED_TRACE(columns);
    const Problem problem = random_problem({{1, columns}}, samples, 1, OptimizerKind::sgd);
    Floats paired;
    Floats serial;
    for (int64_t sample = 0; sample < samples; ++sample) {
      const Floats addends =
          products(row_of(problem.batches[0].gradient, sample, columns), problem.weights[0]);
      paired.push_back(in_pairs(addends));
      serial.push_back(in_order(addends));
    }
    ASSERT_NE(paired, serial);
    EXPECT_TRUE(same_bits(Instance(context(), problem).sample_weight_gradient(), paired));
  }
}

TEST_P(Order, RowwiseStateIsSummedInAdjacentPairs) {
  constexpr int64_t rows = 24;
  // Powers of two, so that the mean adds no rounding of its own.
  for (const int64_t columns : {8, 64, 2048}) {
    Problem problem = random_problem({{rows, columns}}, rows, 1, OptimizerKind::rowwise_adagrad);
    problem.batches[0].ids = up_to(rows - 1);
    Floats means;
    for (int64_t row = 0; row < rows; ++row) {
      const Floats g = row_of(problem.batches[0].gradient, row, columns);
      means.push_back(in_pairs(products(g, g)) / static_cast<float>(columns));
    }
    Instance instance(context(), problem);
    instance.backward();
    EXPECT_TRUE(same_bits(instance.state(0)[0], means)) << columns;
  }
}

TEST_P(Order, TheNormSumsDistinctRowsInRunsOf64AcrossTables) {
  int told_apart = 0;
  for (const int64_t rows : {40, 100, 333, 2100, 2500}) {
    Problem problem = random_problem({{rows, 5}, {rows, 5}}, rows, 1, OptimizerKind::sgd);
    HostBatch& batch = problem.batches[0];
    Floats squares;
    for (int64_t position = 0; position < 2 * rows; ++position) {
      const int64_t sample = rows - 1 - position % rows;
      batch.ids[position] = sample;
      const Floats g = row_of(batch.gradient, 2 * sample + position / rows, 5);
      squares.push_back(in_pairs(products(g, g)));
    }
    told_apart += in_runs(squares) != in_order(squares) ? 1 : 0;
    Instance instance(context(), problem);
    EXPECT_EQ(instance.gradient_norm(instance.plan()).squared, in_runs(squares)) << rows;
  }
  EXPECT_GE(told_apart, 3);
}

TEST_P(Order, SumsOfNegativeZerosKeepTheirSignAndEmptySumsArePositive) {
  for (const int64_t columns : {1, 5, 16, 37}) {
    Problem problem = one_row_problem(OptimizerKind::sgd, columns, -0.0f, 70);
    EXPECT_TRUE(same_bits(Instance(context(), problem).forward(), Floats(columns, -0.0f)));
    EXPECT_TRUE(
        same_bits(Instance(context(), problem).sample_weight_gradient(), Floats(70, -0.0f)));
    fill_gradients(problem, -0.0f);
    Instance instance(context(), problem);
    EXPECT_TRUE(
        same_bits(instance.sparse_gradient(instance.plan()).values, Floats(columns, -0.0f)));
  }
  Instance empty(context(), small_problem({}, {0, 0}));
  EXPECT_TRUE(same_bits(empty.forward(), Floats(4, 0.0f)));
  EXPECT_TRUE(same_bits({empty.gradient_norm(empty.plan()).squared}, {0.0f}));
}

TEST_P(Order, AHotRowWithCancellingGradientsIsRepeatable) {
  constexpr int64_t times = 20000;
  Problem problem = small_problem(Integers(times, 1), up_to(times), Pooling::sum, {1});
  Floats& gradient = problem.batches[0].gradient;
  for (int64_t at = 0; at < times; ++at) gradient[at] = Floats{1e8f, 1, -1e8f, 1}[at % 4];
  for (const int threads : {1, 2, 7, 7}) {
    Context with_threads = context();
    with_threads.threads = threads;
    EXPECT_EQ(trained(with_threads, problem)[0][1], 10 - in_runs(gradient)) << threads;
  }
}

}  // namespace
}  // namespace rowgrad::test
