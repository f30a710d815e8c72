// Ways to run the CPU's workers, and a problem that gives them all something to do.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "support/support.hpp"

namespace rowgrad::test {

inline Context with(Context context, int threads, ParallelFor parallel_for = {}) {
  context.threads = threads;
  context.parallel_for = std::move(parallel_for);
  return context;
}

// None begins until all have started, or the first would often finish alone.
inline void at_once(int count, const std::function<void(int)>& work) {
  std::atomic<int> started{0};
  std::vector<std::thread> threads(count);
  for (int index = 0; index < count; ++index) {
    threads[index] = std::thread([&, index] {
      for (++started; started < count;) std::this_thread::yield();
      work(index);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

inline void on_new_threads(int workers, Task task) { at_once(workers, task); }

inline void in_turn(int workers, Task task) {
  for (int worker = 0; worker < workers; ++worker) task(worker);
}

inline void in_reverse(int workers, Task task) {
  while (workers-- > 0) task(workers);
}

// A parallel-for that counts its calls from 0 in `calls`. In the call `failing_call`, it runs at
// most `workers_run` workers and then throws std::domain_error.
inline ParallelFor failing_at(int failing_call, int workers_run, int& calls) {
  return [=, &calls](int workers, Task task) {
    if (calls++ != failing_call) return in_turn(workers, task);
    in_turn(std::min(workers, workers_run), task);
    throw std::domain_error("the pool failed");
  };
}

// Large enough to split among workers. It has hot rows, rows seen once and sums in several levels.
inline Problem skewed_problem(OptimizerKind kind = OptimizerKind::lamb) {
  return random_problem({{3, 24}, {9000, 17, DType::bf16}, {200, 40, DType::fp16}}, 3000, 10, kind);
}

}  // namespace rowgrad::test
