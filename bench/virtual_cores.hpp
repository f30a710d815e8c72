// A parallel-for that plays many cores on one. Each worker is a fiber with a clock of its own, and
// after every chunk of work the one whose clock is furthest behind goes on. So the workers claim
// and steal chunks as they would on real cores, and each pays for what it repeats of the others'.
#pragma once

#include <ucontext.h>

#include <cstddef>
#include <functional>
#include <vector>

#include "rowgrad/context.hpp"

namespace rowgrad::bench {

// Times are in seconds.
struct Timeline {
  double serial = 0;   // outside the parallel regions
  double elapsed = 0;  // that, and the last worker's time in each region
  double work = 0;     // that, and every worker's time
  double largest_chunk = 0;
  int barriers = 0;
};

// The processor time of this thread, which leaves out other programs' turns.
double thread_seconds();

// One may exist at a time, and no other thread may call the CPU back end meanwhile.
class VirtualCores {
 public:
  explicit VirtualCores(int count, double (*clock)() = thread_seconds);
  VirtualCores(const VirtualCores&) = delete;
  VirtualCores& operator=(const VirtualCores&) = delete;
  ~VirtualCores();

  // For Context::parallel_for.
  void run(int workers, Task task);
  // Makes the call three times, and times the last.
  Timeline time(const std::function<void()>& call);

 private:
  struct Core {
    std::vector<std::byte> stack;
    ucontext_t context;
    double seconds;
    bool done;
  };

  static void start_worker();
  static void end_chunk();
  // The time since the last call, less the cost of reading the clock.
  double lap();

  double (*clock_)();
  double clock_cost_ = 0;
  double last_reading_ = 0;
  std::vector<Core> cores_;
  ucontext_t scheduler_{};
  Core* running_ = nullptr;
  Task task_{};
  Timeline timeline_;
  // Fibers share one cache, as cores do not. So each runs undisturbed for most of the time that a
  // worker took on average in the same region, in the faster of the calls before.
  std::vector<double> mean_seconds_;
  double head_start_ = 0;
};

}  // namespace rowgrad::bench
