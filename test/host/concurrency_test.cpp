// Calls from several threads, a parallel-for that throws, and fork lose nothing and hang nothing.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <stdexcept>
#include <thread>

#include "host/threading.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

const Context reference{"reference"};

ROWGRAD_SUITE(Concurrency, cpu_targets());

TEST_P(Concurrency, SeparateWorkspacesMayRunAtOnceOnOneTables) {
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

TEST_P(Concurrency, ThreadsMayReadOneBufferAndEverySkippedIdIsCountedOnce) {
  constexpr int threads = 4, rounds = 5;
  Problem problem = skewed_problem();
  problem.bad_ids = BadIds::skip;
  problem.batches[0].ids[100] = problem.batches[0].ids[50000] = -1;
  const Floats expected = Instance(reference, problem).forward();
  const Instance in(with(context(), 2), problem);
  std::atomic<int64_t> by_forward{0}, by_plan{0};
  at_once(threads, [&](int) {
    Floats output(expected.size());
    Buffer<std::byte> workspace(in.context, in.workspace.size);
    for (int round = 0; round < rounds; ++round) {
      forward(in.context, in.tables, in.storage.weights, in.batches[0], output);
      plan(in.context, in.tables, in.batches, workspace);
      const Skipped skipped = check(in.context, in.tables);
      by_forward += skipped.by_forward;
      by_plan += skipped.by_plan;
      EXPECT_TRUE(same_bits(output, expected));
    }
  });
  EXPECT_EQ(by_forward, 2 * threads * rounds);
  EXPECT_EQ(by_plan, 2 * threads * rounds);
}

// Neighbouring rows share vectors and cache lines, so a store that passed a row's end would show.
TEST_P(Concurrency, ThreadsMayTrainDifferentRowsOfOneBufferWhileAnotherFails) {
  constexpr int threads = 3, rounds = 10;
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    Problem problem = random_problem({{60, 5, dtype}}, 200, 4, OptimizerKind::partial_rowwise_adam);
    problem.step.by_address = false;
    problem.batches.resize(threads + 1, HostBatch(problem.batches[0]));
    for (int thread = 0; thread < threads; ++thread) {
      for (int64_t& id : problem.batches[thread].ids) id += thread - id % threads;
    }
    problem.batches[threads].ids.back() = 60;
    const auto train = [](const Instance& in, int batch) {
      Buffer<std::byte> workspace(in.context, in.workspace.size);
      for (int round = 0; round < rounds; ++round) {
        backward(in.context, in.tables, in.storage, in.batches[batch], in.gradients[batch],
                 workspace, in.step);
      }
    };
    const Instance in_order(reference, problem);
    for (int thread = 0; thread < threads; ++thread) train(in_order, thread);
    const Instance shared(context(), problem);
    at_once(threads + 1, [&](int thread) {
      if (thread < threads) return train(shared, thread);
      EXPECT_TRUE(throws(ErrorKind::bad_id, {"60"}, [&] { train(shared, thread); }));
    });
    EXPECT_TRUE(same_results(snapshot(shared), snapshot(in_order))) << name_of(dtype);
  }
}

TEST_P(Concurrency, AParallelForThatThrowsLeavesAWholeStepOrNone) {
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
      Instance instance(with(context(), 7, failing_at(failing_call, workers_run, call)), problem);
      EXPECT_THROW(instance.backward(), std::domain_error);
      EXPECT_TRUE(same_results(snapshot(instance), instance.count() == 0 ? before : after))
          << "call " << failing_call << " failed after " << workers_run << " workers";
    }
  }
}

// Every call that writes no weight, each tried again if it throws. The plan serves them all.
Records retried_results(Instance& in, int& failures) {
  const auto retried = [&](const auto& call) {
    try {
      return call();
    } catch (const std::domain_error&) {
      ++failures;
      return call();
    }
  };
  const Plan plan = retried([&] { return in.plan(); });
  return {{"output", retried([&] { return in.forward(); })},
          {"sample weights", retried([&] { return in.sample_weight_gradient(); })},
          {"norm", {retried([&] { return in.gradient_norm(plan).squared; })}},
          {"sparse", retried([&] { return in.sparse_gradient(plan).values; })},
          {"dense", retried([&] { return in.dense_gradient(plan, in.weights())[0]; })}};
}

TEST_P(Concurrency, AnyCallCanBeRepeatedAfterItsParallelForThrows) {
  const Problem problem = random_problem({{3, 8}, {5000, 5}}, 3000, 10, OptimizerKind::sgd);
  int failures = 0;
  Instance untroubled(reference, problem);
  const Records expected = retried_results(untroubled, failures);
  int failing_call = 0;
  for (; failures == failing_call; ++failing_call) {
    int call = 0;
    Instance instance(with(context(), 7, failing_at(failing_call, 1, call)), problem);
    EXPECT_TRUE(same_results(retried_results(instance, failures), expected)) << failing_call;
    if (call <= failing_call) break;
  }
  EXPECT_GE(failures, 6);
  EXPECT_EQ(failures, failing_call) << "an exception did not reach the caller";
}

// As a data loader does it: after OpenMP has started its threads, and in the middle of a step.
TEST_P(Concurrency, AForkedChildTrainsAndItsParentGoesOn) {
  const Problem problem = skewed_problem();
  const TableValues expected = trained(reference, problem);
  const Context threaded = with(context(), 2);
  Instance for_child(threaded, problem), busy(threaded, problem);
  EXPECT_TRUE(trained(threaded, problem) == expected);

  std::atomic<bool> forked{false};
  std::atomic<int> steps{0};
  std::thread trainer([&] {
    for (; !forked; ++steps) busy.backward();
  });
  while (steps == 0) std::this_thread::yield();
  const pid_t child = fork();
  if (child == 0) {
    alarm(300);  // ends a child that hangs
    for_child.backward();
    _exit(for_child.weights() == expected ? 0 : 1);
  }
  forked = true;
  trainer.join();
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  for_child.backward();
  EXPECT_TRUE(for_child.weights() == expected);
}

}  // namespace
}  // namespace rowgrad::test
