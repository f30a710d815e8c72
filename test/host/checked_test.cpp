// The `checked` back end and the self-test: both pass a right back end and catch a wrong one.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <sstream>

#include "kit/selftest.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

// The wrong element is column 2 of the second sample, which looks up row 3.
Problem two_samples() {
  Problem problem = small_problem({1, 3}, {0, 1, 2});
  problem.optimizer.kind = OptimizerKind::adam;
  return problem;
}

TEST(Checked, NamesTheFirstDifferenceOfAnUpdateAndUndoesIt) {
  Instance instance(Context{"checked:wrong"}, two_samples());
  const Records before = snapshot(instance);
  EXPECT_TRUE(
      throws(ErrorKind::mismatch,
             {"update", "wrong_sign", "weights", "table 0", "row 3", "column 2", "33", "31"},
             [&] { instance.backward(); }));
  EXPECT_TRUE(same_results(snapshot(instance), before));
}

TEST(Checked, CatchesEveryOtherOperation) {
  const Problem problem = two_samples();
  Instance instance(Context{"checked:wrong_sign"}, problem);
  const Plan plan = instance.plan();
  const std::pair<std::vector<std::string>, std::function<void()>> calls[] = {
      {{"forward", "element 6", "-32"}, [&] { instance.forward(); }},
      {{"sample_weight_gradient", "62", "126"}, [&] { instance.sample_weight_gradient(); }},
      {{"sparse_gradient", "element 6"}, [&] { instance.sparse_gradient(plan); }},
      {{"dense_gradient", "row 3", "column 2"},
       [&] { instance.dense_gradient(plan, problem.weights); }},
      {{"gradient_norm", "-8"}, [&] { instance.gradient_norm(plan); }}};
  for (const auto& [words, call] : calls) EXPECT_TRUE(throws(ErrorKind::mismatch, words, call));
}

TEST(Checked, TellsTheZerosApartButNotTheNaNs) {
  Problem problem = two_samples();
  problem.weights[0][14] = 0;
  EXPECT_TRUE(throws(ErrorKind::mismatch, {"forward"},
                     [&] { Instance(Context{"checked:wrong"}, problem).forward(); }));
  problem.weights[0][14] = NAN;
  EXPECT_TRUE(std::isnan(Instance(Context{"checked:wrong"}, problem).forward()[6]));
}

TEST(Checked, RefusesAPlanThatItDidNotSeeMade) {
  Instance instance(Context{"reference"}, two_samples());
  const Plan plan = instance.plan();
  instance.context.backend = "checked:reference";
  EXPECT_TRUE(throws(ErrorKind::argument, {"checked"}, [&] { instance.update(plan); }));
  instance.context.backend = "wrong";
  EXPECT_TRUE(throws(ErrorKind::argument, {"reference", "wrong"}, [&] { instance.update(plan); }));
}

TEST(Selftest, PassesOnTheCheckedDefaultBackEnd) {
  std::ostringstream log;
  EXPECT_TRUE(run_selftest(Context{"checked"}, {40, 1000}, log)) << log.str();
  EXPECT_TRUE(contains(log.str(), {"40 of 40"}));
}

TEST(Selftest, FailsOnAWrongBackEndAndGivesTheSeed) {
  for (const char* name : {"wrong", "checked:wrong"}) {
    std::ostringstream log;
    EXPECT_FALSE(run_selftest(Context{name}, {3, 70}, log));
    EXPECT_TRUE(contains(log.str(), {"seed 71", "wrong_sign", "of 3"}));
  }
}

TEST(Selftest, RefusesToPassWithoutRunning) {
  std::ostringstream log;
  EXPECT_TRUE(
      throws(ErrorKind::argument, {"0"}, [&] { run_selftest(Context{"reference"}, {0}, log); }));
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"no such chip"},
                     [&] { run_selftest(Context{"absent"}, {}, log); }));
}

TEST(Selftest, NamesTheFirstDifferentElement) {
  const Records expected = {{"rows", {1, NAN, 3, 0, 5, 6}, {}, 2}};
  EXPECT_EQ(first_difference({{"rows", {1, -NAN, 3, 0, 5, 6}}}, expected), "");
  EXPECT_TRUE(contains(first_difference({{"rows", {1, NAN, 3, -0.0f, 7, 6}}}, expected),
                       {"rows", "row 1, column 1", "0x80000000"}));
  EXPECT_TRUE(contains(first_difference({{"rows", {1}}}, expected), {"1 values", "6"}));
  EXPECT_TRUE(contains(first_difference({}, expected), {"0 results"}));
}

TEST(Selftest, TheDigestSeesEveryBitAndTheOrderButNotWhichNaN) {
  const uint64_t expected = digest({{"rows", {1, NAN, 0}, {7}}});
  EXPECT_EQ(digest({{"rows", {1, -NAN, 0}, {7}}}), expected);
  EXPECT_NE(digest({{"rows", {1, NAN, -0.0f}, {7}}}), expected);
  EXPECT_NE(digest({{"rows", {0, NAN, 1}, {7}}}), expected);
  EXPECT_NE(digest({{"rows", {1, NAN, 0}, {6}}}), expected);
  EXPECT_NE(digest({{"rows", {1, NAN, 0}, {7}}}, 1), expected);
}

TEST(Selftest, SeesAWriteBetweenRows) {
  Arrays rows(Context{"reference"}, Format{DType::fp32, 1}, {2, 3, false});
  rows.as_floats().data[2] = 0;
  EXPECT_EQ(rows.stray_bytes(), 0);
  rows.as_floats().data[3] = 0;
  EXPECT_EQ(rows.stray_bytes(), 4);
}

void note_shapes(const Problem& problem, std::set<std::string>& seen) {
  for (const Table& table : problem.tables) {
    seen.insert(join(name_of(problem.optimizer.kind), " ", name_of(table.dtype)));
    if (table.width == 1) seen.insert("width 1");
    if (table.width > 1024) seen.insert("wide rows");
    if (table.dtype != problem.tables[0].dtype) seen.insert("mixed dtypes");
  }
  for (const Feature& feature : problem.features) seen.insert(name_of(feature.pooling));
  for (const HostBatch& batch : problem.batches) {
    std::map<int64_t, int> lookups;
    for (const int64_t id : batch.ids) {
      if (++lookups[id] > 4096 && problem.features.size() == 1) seen.insert("hot row");
    }
    for (size_t bag = 1; bag < batch.offsets.size(); ++bag) {
      const int64_t length = batch.offsets[bag] - batch.offsets[bag - 1];
      if (length > 4096 && length <= count_of(batch.ids)) seen.insert("long bag");
    }
    if (!batch.output_starts.empty()) seen.insert("output starts");
  }
}

TEST(Selftest, TheDefaultCasesReachTheRareShapes) {
  std::set<std::string> seen;
  const SelftestOptions options;
  for (int index = 0; index < options.cases; ++index) {
    note_shapes(generate(options.seed + index), seen);
  }
  for (const char* shape : {"width 1", "wide rows", "mixed dtypes", "hot row", "long bag",
                            "output starts", "sum", "mean", "max", "none"}) {
    EXPECT_EQ(seen.count(shape), 1u) << shape;
  }
  for (const char* optimizer : detail::names(OptimizerKind{})) {
    for (const char* dtype : detail::names(DType{})) {
      EXPECT_EQ(seen.count(join(optimizer, " ", dtype)), 1u) << optimizer << " " << dtype;
    }
  }
}

}  // namespace
}  // namespace rowgrad::test
