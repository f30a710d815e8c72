#include "operations.hpp"

#include <benchmark/benchmark.h>

#include <utility>

namespace rowgrad::bench {

void Runner::prepare(Operation operation) {
  if (std::exchange(prepared_[static_cast<size_t>(operation)], true)) return;
  if (operation == Operation::floor) floor_.emplace(fixture_);
  if (operation == Operation::update) {
    for (size_t batch = 0; batch < fixture_.batches.size(); ++batch) {
      plan_workspaces_.emplace_back(fixture_.context, fixture_.workspace.size());
      plans_.push_back(fixture_.plan(batch, plan_workspaces_.back()));
    }
    for (const Plan& ready : plans_) fixture_.update(ready);
  }
  run_next(operation);
  fixture_.wait();
}

int64_t Runner::run_next(Operation operation) {
  const size_t batch = calls_++ % fixture_.batches.size();
  switch (operation) {
    case Operation::forward:
      fixture_.forward(batch);
      break;
    case Operation::plan:
      fixture_.plan(batch, fixture_.workspace);
      break;
    case Operation::update:
      fixture_.update(plans_[batch]);
      break;
    case Operation::backward:
      fixture_.backward(batch);
      break;
    case Operation::step:
      fixture_.forward(batch);
      fixture_.backward(batch);
      break;
    case Operation::floor:
      floor_->run(batch);
      break;
  }
  return fixture_.batches[batch].ids.size();
}

void Runner::time(Operation operation, benchmark::State& state) {
  using benchmark::Counter;
  prepare(operation);
  int64_t lookups = 0;
  // One wait for all the calls, so that a GPU's queue stays full as it does in training.
  const benchmark::IterationCount calls = state.max_iterations;
  while (state.KeepRunningBatch(calls)) {
    for (benchmark::IterationCount call = 0; call < calls; ++call) lookups += run_next(operation);
    fixture_.wait();
  }
  const bool uses_scratch = operation != Operation::forward && operation != Operation::floor;
  state.counters["lookups"] = Counter(static_cast<double>(lookups), Counter::kIsRate);
  state.counters["scratch_bytes"] =
      uses_scratch ? static_cast<double>(fixture_.workspace.size()) : 0;
}

}  // namespace rowgrad::bench
