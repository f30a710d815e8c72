// The map on several threads, and the work that its index and shortlists take.
#include "core/host_map.hpp"

#include <algorithm>
#include <stdexcept>

#include "host/threading.hpp"
#include "support/map_script.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

const Context reference{"reference"};

// Enough for several workers in each stage of map_keys.
constexpr int64_t many_samples = 3000;

class MapThreads : public testing::Test {
 protected:
  void SetUp() override {
    if (explain(cpu).kernel == "reference") GTEST_SKIP() << "this build has no tuned CPU kernels";
  }
  const Context cpu{"cpu"};
};

TEST_F(MapThreads, AnySplitGivesTheReferencesBits) {
  const Problem problem = evicting_problem(many_samples, 6);
  const Records expected = run_prefetching(reference, problem);
  for (const Context& split :
       {with(cpu, 2), with(cpu, 7, on_new_threads), with(cpu, 5, in_reverse)}) {
    EXPECT_TRUE(same_results(run_prefetching(split, problem), expected)) << split.threads;
  }
}

// Threads race to stamp the hot keys, and an overflow or a bad id must take every stamp back.
TEST_F(MapThreads, AFailedCallChangesNothing) {
  const Problem problem = evicting_problem(many_samples, 5);
  MapScript script{problem.tables, {{0}, {1}, {2}, {3}}, BadIds::fail, {}};
  for (const HostBatch& batch : problem.batches) {
    MapCall call{{batch.ids, batch.offsets}, true, 9};
    script.calls.push_back(call);
    call.held = 0;
    script.calls.push_back(call);
    call.batch.ids.back() = -1;
    script.calls.insert(script.calls.end() - 2, call);
  }
  int overflows = 0;
  const auto count = [&](const MapTrial& trial) {
    overflows += trial.error() == ErrorKind::table_full ? 1 : 0;
  };
  EXPECT_EQ(play(with(cpu, 7, on_new_threads), script, count), "");
  EXPECT_GT(overflows, 0);
}

TEST_F(MapThreads, ACallCanBeRepeatedAfterItsParallelForThrows) {
  const Problem problem = evicting_problem(many_samples, 4);
  const auto outcome = [&](const Context& last) {
    MappedInstance mapped(cpu, problem);
    for (size_t batch = 0; batch < 3; ++batch) mapped.map(batch);
    try {
      mapped.start_mapping(last, 3);
    } catch (const std::domain_error&) {
      if (mapped.contents(0).counts.clock == 3) mapped.map(3);
    }
    Records records = mapped.maps();
    for (Record& record : mapped.values()) records.push_back(std::move(record));
    return records;
  };
  const Records expected = outcome(cpu);
  int failing_call = 0;
  for (bool has_failed = true; has_failed; ++failing_call) {
    for (const int workers_run : {0, 1}) {
      int call = 0;
      const Context failing = with(cpu, 7, failing_at(failing_call, workers_run, call));
      EXPECT_TRUE(same_results(outcome(failing), expected)) << failing_call;
      has_failed = call > failing_call;
    }
  }
  EXPECT_GT(failing_call, 2);
}

TEST_F(MapThreads, TheNextBatchMayBeMappedWhileThisOneTrains) {
  const Problem problem = evicting_problem(300, 8);
  MappedInstance mapped(with(cpu, 1), problem);
  MappedInstance expected(reference, problem);
  Instance& in = mapped.in;
  Buffer<std::byte> workspace(cpu, in.workspace.size);
  mapped.map(0);
  expected.map(0);
  for (size_t batch = 0; batch + 1 < problem.batches.size(); ++batch) {
    const Batch current = in.batches[batch];
    at_once(2, [&](int thread) {
      if (thread == 0) return mapped.map(batch + 1, true, 1);
      backward(in.context, in.tables, in.storage, current, in.gradients[batch], workspace, in.step);
    });
    expected.map(batch + 1, true, 1);
    backward(reference, expected.in.tables, expected.in.storage, expected.in.batches[batch],
             expected.in.gradients[batch], expected.in.workspace, expected.in.step);
  }
  EXPECT_TRUE(same_results(mapped.values(), expected.values()));
}

detail::host::Map first_map(const Tables& tables, Span<std::byte> buffer) {
  return {buffer.data, detail::layout_of(tables).mappings[0].maps[0]};
}

// One table of width 1 that is given keys by number.
class Churn {
 public:
  Churn(int64_t capacity, std::function<uint64_t(uint64_t)> key_of)
      : tables_(context_, {keyed_table(capacity, 1, Eviction::lru)}, {}, {OptimizerKind::sgd}),
        weights_(context_, tables_.weight_size()),
        map_(context_, tables_.map_bytes()),
        workspace_(context_, workspace_size(context_, tables_, Capacity{capacity, 1})),
        key_of_(std::move(key_of)) {}

  void add_keys(int64_t count) {
    keys_.resize(count);
    slots_.resize(count);
    for (int64_t& key : keys_) key = static_cast<int64_t>(key_of_(next_++));
    offsets_[1] = count;
    map_keys(context_, tables_, {weights_, {}, {}, {}, map_}, {keys_, offsets_}, slots_,
             workspace_);
  }

  MapCounts counts() const { return map_counts(context_, tables_, map_, 0); }

  // A search goes on from each bucket that some key has passed.
  void expect_short_searches(const std::string& what) {
    const detail::host::Map map = first_map(tables_, map_);
    const detail::Bucket* const buckets = map.first_bucket(0);
    int64_t passes = 0, chain = 0, longest = 0, buckets_for_misses = 0;
    for (uint32_t index = 0; index < map.layout.buckets; ++index) {
      passes += buckets[index].passed;
      chain = buckets[index].passed > 0 ? chain + 1 : 0;
      longest = std::max(longest, chain);
      buckets_for_misses += 1 + chain;
    }
    // After evictions, a hit reads about 1.12 buckets and a miss 1.45.
    EXPECT_LT(passes, map.layout.capacity / 5) << what;
    EXPECT_LT(buckets_for_misses, map.layout.buckets * 1.75) << what;
    EXPECT_LE(longest, 32) << what;
  }

 private:
  const Context context_{"cpu"};
  Tables tables_;
  Buffer<float> weights_;
  Buffer<std::byte> map_;
  Buffer<std::byte> workspace_;
  std::function<uint64_t(uint64_t)> key_of_;
  Integers keys_, slots_, offsets_{0, 0};
  uint64_t next_ = 0;
};

TEST(MapWork, NoPatternOfKeysLengthensTheSearches) {
  constexpr int64_t capacity = 1 << 13;
  for (int shift = 0; shift <= 64 - 15; ++shift) {
    for (const uint64_t low_bits : {uint64_t{0}, (uint64_t{1} << shift) - 1}) {
      Churn churn(capacity, [&](uint64_t number) { return number << shift | low_bits; });
      churn.add_keys(capacity);
      for (int round = 0; round < 4; ++round) churn.add_keys(capacity / 4);
      churn.expect_short_searches(join("multiples of 2^", shift, " plus ", low_bits));
    }
  }
  Random random(1);
  Churn scattered(capacity, [&](uint64_t) { return random.bits(); });
  for (int round = 0; round < 2; ++round) scattered.add_keys(capacity);
  scattered.expect_short_searches("random keys");
  Churn halves(capacity, [](uint64_t number) { return number << 32 | number; });
  halves.add_keys(capacity);
  halves.expect_short_searches("equal halves");
}

TEST(MapWork, AMillionCallsThatEvictLeaveTheSearchesShort) {
  constexpr int64_t capacity = 1 << 12, calls = 1'000'000;
  Churn churn(capacity, [](uint64_t number) { return number; });
  churn.add_keys(capacity);
  for (int64_t call = 0; call < calls; ++call) churn.add_keys(1);
  EXPECT_EQ(churn.counts().evictions, calls);
  churn.expect_short_searches("a counter");
}

// Most of the first list's keys rise past its bound, which lies among those with two lookups. A
// list that is then drawn from the rest must not claim all the keys with two.
TEST(MapWork, AShortlistReachesNoFurtherThanTheOneItIsDrawnFrom) {
  const auto range = [](int64_t first, int64_t end) {
    Integers keys = up_to(end - 1);
    keys.erase(keys.begin(), keys.begin() + first);
    return keys;
  };
  // The bound comes from a sample, and is near the key 128.
  for (int64_t risen = 80; risen < 200; risen += 15) {
    MapScript script{{keyed_table(1024, 1, Eviction::lfu)}, {{0}}, BadIds::fail, {}};
    const auto add = [&](const Integers& ids) {
      script.calls.push_back({{ids, {0, count_of(ids)}}});
    };
    add(range(0, 1024));
    add(range(8, 1024));
    add(range(2000, 2017));  // too many for the second list
    add(range(17, risen));
    add(range(2000, 2009));
    add(range(2000, 2009));
    for (int64_t key = 3000; key < 3040; ++key) add({key, key});
    EXPECT_EQ(play(reference, script), "") << risen;
  }
}

// Otherwise the behaviour tests of large tables would prove nothing about the shortlists.
TEST(MapWork, SmallBatchesFindTheirVictimsInTheShortestList) {
  for (const Table& table :
       {keyed_table(4200, 1, Eviction::lru), cached_table({12000, 1}, 4096, Eviction::lfu)}) {
    Integers calls_by_levels(4);
    const auto count = [&](const MapTrial& trial) {
      const Instance& in = trial.instance().in;
      ++calls_by_levels.at(first_map(in.tables, in.storage.map).state()->levels);
    };
    EXPECT_EQ(play(reference, churn_script(table, is_cached(table) ? 61 : 60), count), "");
    EXPECT_GT(*std::min_element(calls_by_levels.begin(), calls_by_levels.end()), 0);
    EXPECT_GT(calls_by_levels[3], 15);
  }
}

}  // namespace
}  // namespace rowgrad::test
