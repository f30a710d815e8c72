// The tuned kernels keep the reference's bits however their work is split and scheduled.
#include <algorithm>
#include <atomic>
#include <cfenv>
#include <functional>

#include "host/threading.hpp"
#include "support/support.hpp"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace rowgrad::test {
namespace {

std::vector<Target> host_targets() {
  std::vector<Target> targets = cpu_targets();
  targets.push_back({"reference", Context{"reference"}, ""});
  targets.push_back({"checked", Context{"checked"}, ""});
  return targets;
}

ROWGRAD_SUITE(Threads, cpu_targets());
ROWGRAD_SUITE(FloatMode, host_targets());

const Context reference{"reference"};

// ThreadSanitizer sees only the last, since it runs without OpenMP.
std::vector<Context> splits(const Context& context) {
  return {with(context, 1), with(context, 2), with(context, 7, on_new_threads)};
}

// One test takes every kernel, so that the reference runs once.
void expect_every_split_matches(const Problem& problem) {
  const Records expected = run_all(reference, problem);
  std::string missing;
  int ran = 0;
  for (const Target& target : cpu_targets()) {
    missing += target.missing;
    if (!target.missing.empty()) continue;
    ++ran;
    for (const Context& split : splits(target.context)) {
      EXPECT_TRUE(same_results(run_all(split, problem), expected))
          << target.name << " on " << split.threads << " threads";
    }
  }
  if (ran == 0) GTEST_SKIP() << missing;
}

TEST(Large, OneTableWithManyIds) {
  expect_every_split_matches(
      random_problem({{150000, 3, DType::fp16}}, 40000, 8, OptimizerKind::rowwise_adagrad));
}

// The table has enough bits for a long bucket to need a second round.
TEST(Large, APartitionedTableWithAnySkew) {
  constexpr int64_t rows = 1 << 18, count = 30000;
  Problem problem = random_problem({{1, 1}}, count / 10, 10, OptimizerKind::sgd);
  problem.tables[0] = {rows, 1, DType::fp32, 77};
  problem.weights[0].resize(rows);
  problem.bad_ids = BadIds::skip;
  const std::vector<std::function<int64_t(int64_t, int64_t)>> skews{
      [](int64_t, int64_t any) { return any; },
      [](int64_t at, int64_t any) { return at % 3 == 0 ? rows - 1 : any; },  // a hot row
      [](int64_t, int64_t any) { return 200000 + any % 50; },                // a small range
      [](int64_t, int64_t any) { return any >> (any % 18); },                // nested ranges
      [](int64_t at, int64_t) { return 100 + at; },                          // in order
      [](int64_t at, int64_t) { return 100 + at % (count / 2); },            // each half in order
      [](int64_t at, int64_t) { return at; },  // in order, but for the gap of the padding
      [](int64_t at, int64_t any) { return at < count / 2 ? -1 : any; },  // empty input chunks
      [](int64_t, int64_t) { return 77; }};
  Random random(1);
  for (size_t skew = 0; skew < skews.size(); ++skew) {
    for (int64_t at = 0; at < count; ++at) {
      problem.batches[0].ids[at] = skews[skew](at, random.below(rows));
    }
    const TableValues expected = trained(reference, problem);
    for (const Context& split : {with({"cpu"}, 2), with({"cpu"}, 14, on_new_threads)}) {
      EXPECT_TRUE(trained(split, problem) == expected) << skew << " on " << split.threads;
    }
  }
}

// A worker gets so few lookups that rows of a few hundred lookups are summed in tiles of columns.
TEST(Large, HotRowsAreSharedByColumns) {
  for (const Pooling pooling : {Pooling::sum, Pooling::mean, Pooling::max}) {
    Problem problem = random_problem({{12, 100}, {300, 129, DType::bf16}}, 900, 6,
                                     OptimizerKind::rowwise_adagrad);
    // Rows of two runs of runs, of less than one, and too short to share.
    Integers& ids = problem.batches[0].ids;
    for (size_t at = 0; at < ids.size(); ++at) {
      if (at % 10 != 0) ids[at] = at % 10 == 1 ? 3 : 7;
    }
    for (Feature& feature : problem.features) feature.pooling = pooling;
    if (pooling == Pooling::mean) problem.gradient.dtype = DType::bf16;
    const Records expected = run_all(reference, problem);
    for (const Context& split : {with({"cpu"}, 2), with({"cpu"}, 32, on_new_threads)}) {
      EXPECT_TRUE(same_results(run_all(split, problem), expected)) << split.threads;
    }
  }
}

TEST(Large, OneRowWithFourLevelsOfRuns) {
  expect_every_split_matches(random_problem({{1, 9}}, 30000, 10, OptimizerKind::adam));
}

TEST(Large, OneBagWithFourLevelsOfRuns) {
  expect_every_split_matches(random_problem({{50, 9}}, 1, 300000, OptimizerKind::lars));
}

TEST(Large, AThousandTables) {
  std::vector<Table> tables(1000);
  for (int index = 0; index < count_of(tables); ++index) {
    tables[index] = {1 + index % 37, 1 + index % 11, static_cast<DType>(index % 3)};
  }
  expect_every_split_matches(random_problem(tables, 16, 4, OptimizerKind::adagrad));
}

TEST(Large, TheWidestRows) {
  expect_every_split_matches(random_problem({{2, limits::width, DType::bf16}, {3, 5}}, 3, 50,
                                            OptimizerKind::partial_rowwise_lamb));
}

// Most rows are seen once, and share their bag's sum of squares where the optimizer allows.
TEST(Large, LongBagsOfDistinctRowsWithEveryOptimizerAndDecay) {
  for (int kind = 0; kind < detail::count_of_names<OptimizerKind>; ++kind) {
    Problem problem = random_problem({{900, 40}}, 6, 30, static_cast<OptimizerKind>(kind));
    expect_every_split_matches(problem);
    if (problem.optimizer.kind != OptimizerKind::rowwise_adagrad) continue;
    problem.optimizer.weight_decay = 0.5f;
    for (const Decay decay : {Decay::l2, Decay::decoupled}) {
      problem.optimizer.decay = decay;
      expect_every_split_matches(problem);
    }
  }
}

TEST_P(Threads, TheRoomForPackedGradientsDoesNotGrowWithTheThreads) {
  const auto bytes = [](int threads) {
    const Context many = with(context(), threads);
    return workspace_size(many, Tables(many, {{1000, 256}}, {{0}}), {1 << 18, 1 << 12});
  };
  // Each thread's lists take under 0.25 MB, and a packed gradient would take 4.
  EXPECT_LT(bytes(128) - bytes(64), 64 << 18);
}

// Chunks follow the ids, so the long bags' feature has most of them and some have no bag.
TEST(Large, FeaturesWithVeryUnequalBags) {
  Problem problem = random_problem({{50, 40}, {50, 40}}, 100, 100, OptimizerKind::sgd);
  Integers& offsets = problem.batches[0].offsets;
  for (int64_t bag = 0; bag <= 150; ++bag) offsets[bag] = bag / 2;
  expect_every_split_matches(problem);
}

// A sum's tiles overlap differently at each width. The bags have two runs.
TEST(Large, EveryWidthUpToTwoOfTheWidestTiles) {
  std::vector<Table> tables;
  for (int width = 1; width <= 512; ++width) tables.push_back({1, width});
  expect_every_split_matches(random_problem(tables, 1, 66, OptimizerKind::rowwise_adagrad));
}

TEST_P(Threads, AnOffsetThatFallsIsFoundWhereTheScreensChunksMeet) {
  for (const int64_t index : {16383, 16384, 16385, 32768}) {
    Problem problem = small_problem(Integers(32768), up_to(32768));
    problem.batches[0].offsets[index] -= 2;
    Instance instance(with(context(), 2), problem);
    EXPECT_TRUE(throws(ErrorKind::bad_offsets, {join(index)}, [&] { instance.plan(); }));
  }
}

TEST_P(Threads, GeneratedProblemsMatchTheReferenceAtAnyCount) {
  for (uint64_t seed = 500; seed < 548; ++seed) {
    const Problem problem = generate(seed);
    const Records expected = run_all(reference, problem);
    for (const Context& split : splits(context())) {
      ASSERT_TRUE(same_results(run_all(split, problem), expected))
          << "seed " << seed << " on " << split.threads << " threads: " << describe(problem);
    }
  }
}

TEST_P(Threads, TheCallersParallelForMayRunWorkersInAnyOrder) {
  const Problem problem = skewed_problem();
  const Records expected = run_all(reference, problem);
  for (const auto schedule : {in_turn, in_reverse, on_new_threads}) {
    int most_workers = 0;
    const Context counted = with(context(), 7, [&](int workers, Task task) {
      most_workers = std::max(most_workers, workers);
      schedule(workers, task);
    });
    EXPECT_TRUE(same_results(run_all(counted, problem), expected));
    EXPECT_GT(most_workers, 1);
    EXPECT_LE(most_workers, 7);
  }
}

TEST_P(Threads, APlanServesAnotherThreadCountAndAnotherKernel) {
  const Problem problem = skewed_problem();
  const TableValues expected = trained(reference, problem);
  for (const auto& [planning, updating] : {std::pair{1, 7}, {7, 1}, {2, 7}}) {
    Instance instance(with(context(), planning), problem);
    const Plan plan = instance.plan();
    instance.context = with(Context{"cpu"}, updating);
    instance.update(plan);
    EXPECT_TRUE(instance.weights() == expected) << planning << " then " << updating;
    EXPECT_EQ(instance.stray_bytes(), 0);
  }
}

// The control bits of this thread's floating-point unit, and those that flush subnormals.
#if defined(__SSE__)
constexpr uint64_t flush_bits = 0x8040;
uint64_t control() { return _mm_getcsr() & ~0x3fu; }
void set_control(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr uint64_t flush_bits = 1 << 24;
uint64_t control() {
  uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
constexpr uint64_t flush_bits = 0;
uint64_t control() { return 0; }
void set_control(uint64_t) {}
#endif

// Flushes subnormals and rounds upward for as long as it lives.
class HostileMode {
 public:
  HostileMode() {
    std::fegetenv(&saved_);
    std::fesetround(FE_UPWARD);
    set_control(control() | flush_bits);
    control_ = control();
  }
  HostileMode(const HostileMode&) = delete;
  HostileMode& operator=(const HostileMode&) = delete;
  ~HostileMode() { std::fesetenv(&saved_); }

  bool intact() const { return control() == control_; }

 private:
  std::fenv_t saved_{};
  uint64_t control_ = 0;
};

TEST_P(FloatMode, TheCallersModeChangesNothingAndIsRestored) {
  if (flush_bits == 0) GTEST_SKIP() << "this test cannot set flush-to-zero on this architecture";
  Problem problem = skewed_problem(OptimizerKind::adam);
  for (float& value : problem.weights[0]) value *= 0x1p-130f;
  for (float& value : problem.batches[0].gradient) value *= 0x1p-70f;
  const Records expected = run_all(reference, problem);

  std::atomic<bool> workers_intact{true};
  const auto hostile_workers = [&](int workers, Task task) {
    for (int worker = 0; worker < workers; ++worker) {
      const HostileMode mode;
      task(worker);
      if (!mode.intact()) workers_intact = false;
    }
  };
  for (const Context& threaded :
       {with(context(), 1), with(context(), 2), with(context(), 3, hostile_workers)}) {
    const HostileMode mode;
    EXPECT_TRUE(same_results(run_all(threaded, problem), expected)) << threaded.threads;
    EXPECT_TRUE(mode.intact());
  }
  EXPECT_TRUE(workers_intact);
}

TEST_P(FloatMode, IsRestoredAfterAFault) {
  Instance instance(context(), small_problem({1, 9}, {0, 2}));
  const HostileMode mode;
  EXPECT_TRUE(throws(ErrorKind::bad_id, {"9"}, [&] { instance.forward(); }));
  EXPECT_TRUE(throws(ErrorKind::bad_id, {"9"}, [&] { instance.backward(); }));
  EXPECT_TRUE(mode.intact());
}

TEST(CpuWorkspace, SizedForFewerThreadsStillServes) {
  const Problem problem = random_problem({{5000, 16}}, 4000, 20, OptimizerKind::adagrad);
  Context context;
  context.threads = 1;
  Instance instance(context, problem);
  instance.context.threads = 7;
  instance.backward();
  EXPECT_EQ(instance.weights(), trained(Context{"reference"}, problem));
}

}  // namespace
}  // namespace rowgrad::test
