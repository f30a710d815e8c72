#include "timer.hpp"

#include <benchmark/benchmark.h>

#include "kit/gpu/memory.hpp"

namespace rowgrad::bench {
namespace {

void set_counters(benchmark::State& state, int64_t lookups, int64_t scratch_bytes) {
  using benchmark::Counter;
  state.counters["lookups"] = Counter(static_cast<double>(lookups), Counter::kIsRate);
  state.counters["scratch_bytes"] = static_cast<double>(scratch_bytes);
}

}  // namespace

void Timer::time(kit::Operation operation, benchmark::State& state) {
  if (!std::exchange(warm_[static_cast<size_t>(operation)], true)) runner_.warm_up(operation);
  int64_t lookups = 0;
  // One wait for all the calls, so that a GPU's queue stays full as it does in training.
  const benchmark::IterationCount calls = state.max_iterations;
  const auto run_all = [&] {
    for (benchmark::IterationCount call = 0; call < calls; ++call) {
      lookups += runner_.run_next(operation);
    }
  };
  while (state.KeepRunningBatch(calls)) {
    if (gpu_ != nullptr) {
      state.SetIterationTime(gpu_->seconds(run_all));
    } else {
      run_all();
    }
  }
  runner_.wait();
  set_counters(state, lookups,
               operation == kit::Operation::forward ? 0 : runner_.instance.workspace.size);
}

void Timer::time_floor(Floor::Reads reads, benchmark::State& state) {
  std::optional<Floor>& cpu_floor = cpu_floors_[static_cast<size_t>(reads)];
  if (gpu_ != nullptr && !gpu_floor_seconds_) {
    gpu_floor_seconds_ = kit::least_backward_bytes(runner_) / copy_bandwidth_;
  } else if (gpu_ == nullptr && !cpu_floor) {
    cpu_floor.emplace(runner_, reads);
  }
  int64_t lookups = 0;
  while (state.KeepRunning()) {
    const size_t batch = runner_.next_batch();
    if (cpu_floor) cpu_floor->run(batch);
    if (gpu_floor_seconds_) state.SetIterationTime(*gpu_floor_seconds_);
    lookups += runner_.instance.batches[batch].ids.size;
  }
  set_counters(state, lookups, 0);
}

}  // namespace rowgrad::bench
