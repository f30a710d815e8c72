#include "workloads/runner.hpp"

namespace rowgrad::bench {

void Runner::warm_up(Operation operation) {
  if (operation == Operation::update && plans_.empty()) {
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
  const size_t batch = next_batch();
  switch (operation) {
    case Operation::forward:
      fixture_.forward(batch);
      break;
    case Operation::plan:
      fixture_.plan(batch, fixture_.workspace);
      break;
    case Operation::update:
      fixture_.update(plans_.at(batch));
      break;
    case Operation::backward:
      fixture_.backward(batch);
      break;
    case Operation::step:
      fixture_.forward(batch);
      fixture_.backward(batch);
      break;
  }
  return fixture_.batches[batch].ids.size();
}

}  // namespace rowgrad::bench
