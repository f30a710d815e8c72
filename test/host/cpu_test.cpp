// The tuned kernels keep the reference's bits however their work is split and scheduled.
#include <algorithm>
#include <atomic>
#include <cfenv>
#include <stdexcept>
#include <thread>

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

Context with(Context context, int threads, ParallelFor parallel_for = {}) {
  context.threads = threads;
  context.parallel_for = std::move(parallel_for);
  return context;
}

void in_turn(int workers, Task task) {
  for (int worker = 0; worker < workers; ++worker) task(worker);
}

void in_reverse(int workers, Task task) {
  while (workers-- > 0) task(workers);
}

void on_new_threads(int workers, Task task) {
  std::vector<std::thread> threads(workers);
  for (int worker = 0; worker < workers; ++worker) threads[worker] = std::thread(task, worker);
  for (std::thread& thread : threads) thread.join();
}

// Worth splitting, with hot rows, rows seen once and sums in several levels.
Problem skewed_problem(OptimizerKind kind = OptimizerKind::lamb) {
  return random_problem({{3, 24}, {9000, 17, DType::bf16}, {200, 40, DType::fp16}}, 3000, 10, kind);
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
    for (const int threads : {1, 2, 7}) {
      EXPECT_TRUE(same_results(run_all(with(target.context, threads), problem), expected))
          << target.name << " on " << threads << " threads";
    }
  }
  if (ran == 0) GTEST_SKIP() << missing;
}

TEST(Large, OneTableWithManyIds) {
  expect_every_split_matches(
      random_problem({{150000, 3, DType::fp16}}, 40000, 8, OptimizerKind::rowwise_adagrad));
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

TEST_P(Threads, GeneratedProblemsMatchTheReferenceAtAnyCount) {
  for (uint64_t seed = 500; seed < 548; ++seed) {
    const Problem problem = generate(seed);
    const Records expected = run_all(reference, problem);
    for (const int threads : {1, 2, 7}) {
      ASSERT_TRUE(same_results(run_all(with(context(), threads), problem), expected))
          << "seed " << seed << " on " << threads << " threads: " << describe(problem);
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

TEST_P(Threads, SeparateWorkspacesMayRunAtOnceOnOneTables) {
  const Problem problem = skewed_problem();
  Instance first(with(context(), 2), problem);
  Instance second(with(context(), 2), problem);
  second.tables = first.tables;
  std::thread other([&] { second.backward(); });
  first.backward();
  other.join();
  const TableValues expected = trained(reference, problem);
  EXPECT_TRUE(first.weights() == expected);
  EXPECT_TRUE(second.weights() == expected);
}

TEST_P(Threads, AParallelForThatThrowsLeavesAWholeStepOrNone) {
  const Problem problem = skewed_problem(OptimizerKind::adam);
  Instance untroubled(reference, problem);
  const Records before = snapshot(untroubled);
  untroubled.backward();
  const Records after = snapshot(untroubled);

  int calls = 0;
  Instance(with(context(), 7,
                [&](int workers, Task task) {
                  ++calls;
                  in_turn(workers, task);
                }),
           problem)
      .backward();
  ASSERT_GT(calls, 0);
  for (int failing_call = 0; failing_call < calls; ++failing_call) {
    for (const int workers_run : {0, 1, 7}) {
      int call = 0;
      const auto failing = [&](int workers, Task task) {
        if (call++ != failing_call) return in_turn(workers, task);
        in_turn(std::min(workers, workers_run), task);
        throw std::domain_error("the pool failed");
      };
      Instance instance(with(context(), 7, failing), problem);
      EXPECT_THROW(instance.backward(), std::domain_error);
      EXPECT_TRUE(same_results(snapshot(instance), instance.count() == 0 ? before : after))
          << "call " << failing_call << " failed after " << workers_run << " workers";
    }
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
