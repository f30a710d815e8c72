// The benchmarks mean something only if the kit's workloads are what they claim to be.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "kit/runner.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

TEST(Workloads, ReadListsCapsAndGpuSizes) {
  EXPECT_EQ(standard_workloads().size(), 9U);
  EXPECT_EQ(standard_workload("dlrm_v2").tables[20].rows, 500000);
  EXPECT_EQ(standard_workload("dlrm_v2").tables[20].longest_bag, 100);
  EXPECT_EQ(standard_workload("dlrm_v2", Sizes::gpu).tables[20].rows, 10000000);
  EXPECT_EQ(standard_workload("kaggle").tables.back().rows, 142572);
  EXPECT_EQ(standard_workload("mixed").tables[8].width, 32);
  EXPECT_EQ(standard_workload("fbgemm_default", Sizes::gpu).batch_size, 512);
  EXPECT_EQ(standard_workload("tokens").pooling, Pooling::none);
}

TEST(Workloads, ErrorsNameTheMistake) {
  const std::string valid =
      "[a]\ntables = 1\nrows = 9\nwidths = 4\nbatch = 2\nbags = 1\nids = same\n";
  for (const auto& [line, expected] : {std::pair{"rows = 1e3", "'1e3'"},
                                       {"bags = 5-2", "'2'"},
                                       {"ids = zipf x", "'x'"},
                                       {"width = 3", "'width'"},
                                       {"rows 3", "line 8"},
                                       {"[b]", "missing"}}) {
    try {
      parse_workloads(valid + line, Sizes::cpu);
      ADD_FAILURE() << "accepted: " << line;
    } catch (const Error& error) {
      EXPECT_NE(std::strstr(error.what(), expected), nullptr) << error.what();
    }
  }
}

TEST(Workloads, ZipfHasTheStatedFrequencies) {
  constexpr size_t ranks = 50;
  constexpr int draws = 400000;
  for (const double exponent : {0.5, 1.0, 1.05, 1.15, 2.0}) {
    Random random(1);
    const Zipf zipf(ranks, exponent);
    std::vector<int> counts(ranks);
    for (int draw = 0; draw < draws; ++draw) ++counts.at(static_cast<size_t>(zipf(random) - 1));
    double total = 0;
    for (size_t rank = 1; rank <= ranks; ++rank) total += std::pow(rank, -exponent);
    for (size_t rank = 1; rank <= ranks; ++rank) {
      const double expected = draws * std::pow(rank, -exponent) / total;
      EXPECT_NEAR(counts[rank - 1], expected, 4.5 * std::sqrt(expected))
          << "rank " << rank << ", exponent " << exponent;
    }
  }
}

TEST(Workloads, ScatterIsABijection) {
  for (const int64_t rows : {1, 2, 3, 24, 1024, 2310, 50257}) {
    const Scatter scatter(rows, 3);
    std::vector<bool> seen(static_cast<size_t>(rows));
    for (int64_t rank = 0; rank < rows; ++rank) seen.at(static_cast<size_t>(scatter(rank))) = true;
    EXPECT_EQ(std::count(seen.begin(), seen.end(), true), rows);
  }
}

TEST(Workloads, BatchesAreSeededAndInRange) {
  for (const Workload& full : standard_workloads(Sizes::gpu)) {
    SCOPED_TRACE(full.name);
    const Workload workload = scaled(full, {1, 0.002});
    const HostBatch batch = draw_batch(workload, 1);
    EXPECT_EQ(batch.ids, draw_batch(workload, 1).ids);
    EXPECT_EQ(batch.ids == draw_batch(workload, 2).ids, full.name == "hot_row");
    const auto samples = static_cast<size_t>(workload.batch_size);
    ASSERT_EQ(batch.offsets.size(), workload.tables.size() * samples + 1);
    ASSERT_EQ(batch.offsets.back(), detail::count_of(batch.ids));
    for (size_t bag = 0; bag + 1 < batch.offsets.size(); ++bag) {
      const TableShape& table = workload.tables[bag / samples];
      const auto first = batch.ids.begin() + batch.offsets[bag];
      const auto last = batch.ids.begin() + batch.offsets[bag + 1];
      ASSERT_GE(last - first, table.shortest_bag);
      ASSERT_LE(last - first, table.longest_bag);
      ASSERT_TRUE(std::all_of(first, last, [&](int64_t id) { return id >= 0 && id < table.rows; }));
    }
  }
}

// Published timings were taken on these ids. test/python/test_kit.py holds Python to the same sum.
TEST(Workloads, KeepTheirIds) {
  uint64_t sum = 0;
  for (const Sizes sizes : {Sizes::cpu, Sizes::gpu}) {
    for (const Workload& workload : standard_workloads(sizes)) {
      const HostBatch batch = draw_batch(scaled(workload, {1.0 / 256, 1.0 / 256}), batch_seed(1));
      uint64_t place = 0;
      for (const int64_t id : batch.ids) sum += ++place * id;
      for (const int64_t offset : batch.offsets) sum += ++place * offset;
    }
  }
  EXPECT_EQ(sum, 69547320310349U);
}

TEST(Runner, ResultsShowAWritePastTheOutput) {
  if (guard_bytes(Use::timing) == 0) GTEST_SKIP() << "a sanitizer takes the guards' place";
  Runner runner(Context{"reference"}, {"small", {{9, 4, 1, 2}}, 3});
  const Records before = runner.results();
  const Span<float> output = runner.output.as_floats();
  output.data[output.size] = 0;
  EXPECT_TRUE(throws(ErrorKind::mismatch, {"small: count of bytes written around the output"},
                     [&] { require_same(runner.results(), before, "small"); }));
}

TEST(Runner, HasNoGuardsForAGpusSanitizer) {
  setenv("ROWGRAD_KIT_NO_GUARDS", "1", 1);
  EXPECT_EQ(guard_bytes(Use::timing), 0);
  EXPECT_EQ(guard_bytes(Use::checking), 0);
  EXPECT_NO_THROW(compare_with_reference(Context{}, {"small", {{9, 4, 1, 2}}, 3}, {}));
  unsetenv("ROWGRAD_KIT_NO_GUARDS");
}

}  // namespace
}  // namespace rowgrad::test
