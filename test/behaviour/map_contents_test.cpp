// Checkpoints of maps, and growth.
#include <algorithm>
#include <numeric>

#include "kit/mapped.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(MapResuming, all_targets());

constexpr size_t halfway = 5;
constexpr size_t steps = 2 * halfway;
constexpr int64_t samples = 6;

Records train(MappedInstance& instance, size_t first, size_t end) {
  Records records;
  for (size_t batch = first; batch < end; ++batch) {
    instance.map(batch);
    for (Record& record : instance.train(batch)) records.push_back(std::move(record));
  }
  for (Record& record : instance.values()) records.push_back(std::move(record));
  // The cache may have started again empty.
  for (const int64_t table : {0, 1}) {
    for (Record& record : records_of(table, instance.contents(table))) records.push_back(record);
  }
  return records;
}

// Its keyed tables never evict.
Problem with_capacity(int64_t capacity) {
  Problem problem = evicting_problem(samples, steps);
  for (const int table : {0, 1}) {
    problem.tables[table].rows = capacity + 1;
    problem.tables[table].mapping->eviction = Eviction::none;
  }
  return problem;
}

MapEntries in_key_order(const MapEntries& entries) {
  std::vector<size_t> order(entries.keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return entries.keys[a] < entries.keys[b]; });
  MapEntries sorted;
  for (const size_t index : order) {
    sorted.keys.push_back(entries.keys[index]);
    sorted.last_used.push_back(entries.last_used[index]);
    sorted.lookups.push_back(entries.lookups[index]);
  }
  return sorted;
}

// Saved on the reference, and opened as `opened` with the keys in other slots.
void expect_resumes(const Context& context, const Problem& saved, Problem opened) {
  MappedInstance original(Context{"reference"}, saved);
  train(original, 0, halfway);
  opened.step.count = original.in.count();
  for (int part = 0; part < 3; ++part) {
    TableValues& values = part == 0 ? opened.weights : opened.state[part - 1];
    values = original.rows(part);
    for (const int table : {0, 1}) {
      values[table].insert(values[table].begin(), saved.tables[table].width, 0);
    }
  }
  MappedInstance resumed(context, opened);
  for (const int table : {0, 1}) {
    const MapContents contents = original.contents(table);
    write_map(context, resumed.in.tables, resumed.in.storage.map, table,
              {in_key_order(contents.rows), in_key_order(contents.candidates), contents.counts});
  }
  EXPECT_TRUE(same_results(train(resumed, halfway, steps), train(original, halfway, steps)));
}

TEST_P(MapResuming, ACheckpointGoesOnEvictingTheSameKeys) {
  const Problem problem = evicting_problem(samples, steps);
  expect_resumes(context(), problem, problem);
}

TEST_P(MapResuming, ACheckpointOpensAtALargerOrASmallerCapacity) {
  expect_resumes(context(), with_capacity(60), with_capacity(300));
  expect_resumes(context(), with_capacity(300), with_capacity(60));
}

TEST_P(MapResuming, BadContentsAreRefusedAndChangeNothing) {
  MappedInstance mapped(context(), evicting_problem(2, 1));
  mapped.map(0);
  const Records before = mapped.maps();
  const auto refuses = [&](int64_t table, const MapContents& contents, const std::string& part) {
    return throws(ErrorKind::argument, {"write_map", part}, [&] {
      write_map(context(), mapped.in.tables, mapped.in.storage.map, table, contents);
    });
  };
  const MapEntries good{{7}, {1}, {0}};
  const MapEntries five{up_to(4), Integers(5, 1), Integers(5)};
  EXPECT_TRUE(refuses(0, {five}, "5 keys, but table 0 has room for 4"));
  EXPECT_TRUE(refuses(1, {good, five}, "5 candidates"));
  EXPECT_TRUE(refuses(0, {good, good}, "room for 0"));
  EXPECT_TRUE(refuses(0, {{{7, 7}, {1, 1}, {0, 0}}}, "7 is there twice"));
  EXPECT_TRUE(refuses(0, {{{7, 8}, {1}, {0, 0}}}, "1 last uses"));
  EXPECT_TRUE(refuses(0, {{{7}, {0}, {0}}}, "last use"));
  EXPECT_TRUE(refuses(1, {{{7}, {1}, {-1}}}, "lookups"));
  EXPECT_TRUE(refuses(0, {good, {}, {-1}}, "clock"));
  EXPECT_TRUE(refuses(2, {{{20}, {1}, {0}}}, "20 is outside"));
  EXPECT_TRUE(same_results(mapped.maps(), before));
}

TEST_P(MapResuming, CountsOfLookupsStopAtTheirLimitAndTheClockPasses32Bits) {
  constexpr int64_t most = int64_t{1} << 31, late = int64_t{1} << 40;
  Problem problem{{keyed_table(2, 1, Eviction::lfu)}, {{0}}};
  problem.batches = {{Integers(200, 1), {0, 200}, {1}}, {{3}, {0, 1}, {1}}};
  MappedInstance mapped(context(), problem);
  write_map(context(), mapped.in.tables, mapped.in.storage.map, 0,
            {{{1, 2}, {1, late}, {most - 1, most - 1}}});
  mapped.map(0);
  mapped.map(1);
  EXPECT_EQ(mapped.maps()[0].integers, (Integers{1, late + 1, most, 3, late + 2, 1}));
}

TEST_P(MapResuming, AGrownTableGoesOnAsOneThatWasAlwaysLarge) {
  MappedInstance always(Context{"reference"}, with_capacity(90));
  MappedInstance small(context(), with_capacity(30));
  train(always, 0, halfway);
  for (size_t batch = 0; batch < halfway; ++batch) {
    small.map(batch);
    small.train(batch);
  }
  Problem problem = with_capacity(90);
  problem.tables[0].weights = {0, 13};
  problem.tables[2].rows += 5;
  problem.step.count = halfway;
  // Rows that have changed are still in the cache, and must get home from the new one.
  problem.weights = small.rows_at_home(0);
  problem.state = {small.rows_at_home(1), small.rows_at_home(2)};
  MappedInstance large(context(), problem);
  const Records source = snapshot(small.in);
  grow(context(), small.in.tables, small.in.storage, large.in.tables, large.in.storage);
  EXPECT_TRUE(same_results(snapshot(small.in), source));
  for (const int table : {0, 1, 2}) {
    EXPECT_EQ(large.contents(table).rows.keys, small.contents(table).rows.keys);
  }
  EXPECT_TRUE(same_results(train(large, halfway, steps), train(always, halfway, steps)));
}

TEST_P(MapResuming, AGrowthThatFailsLosesNothing) {
  MappedInstance always(Context{"reference"}, with_capacity(60));
  MappedInstance source(context(), with_capacity(60));
  train(always, 0, halfway);
  train(source, 0, halfway);
  const auto refuses = [&](const std::function<void(Problem&)>& change,
                           const std::function<void(Storage&)>& spoil, const std::string& part) {
    Problem problem = with_capacity(90);
    change(problem);
    MappedInstance target(context(), problem);
    spoil(target.in.storage);
    return throws(ErrorKind::argument, {"grow", part}, [&] {
      grow(context(), source.in.tables, source.in.storage, target.in.tables, target.in.storage);
    });
  };
  const auto keep = [](auto&) {};
  EXPECT_TRUE(refuses([](Problem& p) { p.tables[1].rows = 9; }, keep, "with 9"));
  EXPECT_TRUE(refuses([](Problem& p) { p.tables[0].dtype = DType::bf16; }, keep, "bf16"));
  EXPECT_TRUE(refuses([](Problem& p) { p.tables[0].mapping.reset(); }, keep, "plain"));
  EXPECT_TRUE(refuses([](Problem& p) { p.optimizer.kind = OptimizerKind::sgd; }, keep, "sgd"));
  // This one fails when the first table has been copied.
  EXPECT_TRUE(refuses([](Problem& p) { p.tables[1].mapping->candidates = 1; }, keep, "room for 1"));
  EXPECT_TRUE(refuses(
      keep, [](Storage& target) { target.state1 = {}; }, "state1"));
  EXPECT_TRUE(throws(ErrorKind::argument, {"overlap"}, [&] {
    grow(context(), source.in.tables, source.in.storage, source.in.tables, source.in.storage);
  }));
  EXPECT_TRUE(same_results(train(source, halfway, steps), train(always, halfway, steps)));
}

}  // namespace
}  // namespace rowgrad::test
