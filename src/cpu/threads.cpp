// Starts the workers: on the caller's parallel-for if there is one, or else on OpenMP's threads.
#include "cpu/threads.hpp"

#include <pthread.h>

#include <thread>

#include "core/host.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace rowgrad::detail::cpu {
namespace {

#ifdef _OPENMP
// A forked child has OpenMP's record of the parent's threads but not the threads, and would wait
// for them for ever.
bool forked = false;
const int fork_watch = pthread_atfork(nullptr, nullptr, [] { forked = true; });

int default_threads(const Context&) { return omp_get_max_threads(); }

bool run_on_own_threads(const Context& context, int workers, Task task) {
  if (forked) return false;
    // A step must not allocate. So the whole team always starts, since libgomp allocates when the
    // team's size changes, and the loop is not an `omp for`, for which LLVM's runtime allocates.
#pragma omp parallel num_threads(max_workers(context))
  for (int worker = omp_get_thread_num(); worker < workers; worker += omp_get_num_threads()) {
    task(worker);
  }
  return true;
}
#else
int default_threads(const Context& context) {
  static const int cores = greater(1, static_cast<int>(std::thread::hardware_concurrency()));
  return context.parallel_for ? cores : 1;
}

bool run_on_own_threads(const Context&, int, Task) { return false; }
#endif

void run_in_standard_mode(void* task, int worker) {
  const FloatMode mode;
  (*static_cast<const Task*>(task))(worker);
}

}  // namespace

int max_workers(const Context& context) {
  return context.threads > 0 ? context.threads
                             : lesser(default_threads(context), static_cast<int>(limits::threads));
}

void run_workers(const Context& context, int workers, Task task) {
  const Task guarded{run_in_standard_mode, &task};
  if (workers > 1 && context.parallel_for) return context.parallel_for(workers, guarded);
  if (workers > 1 && run_on_own_threads(context, workers, guarded)) return;
  guarded(0);  // one worker can do all the work
}

}  // namespace rowgrad::detail::cpu
