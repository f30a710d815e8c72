#include "kit/runner.hpp"

#include <algorithm>
#include <future>

namespace rowgrad::kit {
namespace {

using detail::count_of;

// Small enough that thousands of steps on one hot row do not overflow fp16.
constexpr Range value_range{-0.01, 0.01};
// Positive, as sums of squares are. Filling the state also keeps its page faults out of timings.
constexpr Range state_range{0.001, 0.01};

// A batch of a GPU's size has millions of lookups, so each is drawn on a thread of its own.
Problem with_batches(const Workload& workload, const RunnerOptions& options) {
  detail::require(options.batches > 0, "Runner: there are ", options.batches, " batches");
  std::vector<std::future<HostBatch>> drawn(options.batches);
  for (int64_t number = 0; number < options.batches; ++number) {
    drawn[number] = std::async(std::launch::async, draw_batch, workload, batch_seed(number));
  }
  Problem problem = problem_of(workload, options.optimizer, options.dtype);
  for (std::future<HostBatch>& batch : drawn) problem.batches.push_back(batch.get());
  return problem;
}

const HostBatch& largest_batch(const Problem& problem) {
  return *std::max_element(
      problem.batches.begin(), problem.batches.end(),
      [](const HostBatch& a, const HostBatch& b) { return a.ids.size() < b.ids.size(); });
}

Capacity capacity_of(const HostBatch& batch) {
  return {count_of(batch.ids), count_of(batch.offsets) - 1};
}

Arrays like_output(const Context& context, const Problem& problem) {
  const detail::Shape shape = output_shape(problem, largest_batch(problem));
  return {context, {{DType::fp32, 0, shape.rows, shape.width, shape.width}}, {}, 0, Use::timing};
}

}  // namespace

Runner::Runner(const Context& context, const Workload& workload, const RunnerOptions& options)
    : Runner(context, with_batches(workload, options), options.copy) {}

Runner::Runner(const Context& context, const Problem& problem, const DeviceCopy& copy)
    : instance(context, problem, capacity_of(largest_batch(problem))),
      output(like_output(context, problem)),
      gradient(like_output(context, problem)) {
  Random random(1);
  instance.fill_randomly(random, value_range, state_range, copy);
  gradient.fill_randomly(random, value_range, copy);
}

void Runner::forward(size_t batch) {
  rowgrad::forward(instance.context, instance.tables, instance.storage.weights,
                   instance.batches.at(batch), output.as_rows());
}

Plan Runner::plan(size_t batch) const {
  return rowgrad::plan(instance.context, instance.tables, instance.batches.at(batch),
                       instance.workspace);
}

void Runner::update(const Plan& ready) {
  rowgrad::update(instance.context, instance.tables, instance.storage, ready,
                  Input(gradient.as_rows()), instance.step);
}

void Runner::backward(size_t batch) {
  rowgrad::backward(instance.context, instance.tables, instance.storage, instance.batches.at(batch),
                    Input(gradient.as_rows()), instance.workspace, instance.step);
}

Records Runner::results() const {
  Records records = snapshot(instance);
  records.push_back({"output", std::move(output.read()[0]), {}, instance.tables.output_width()});
  records.push_back({"count of bytes written around the output", {}, {output.stray_bytes()}});
  return records;
}

void Runner::warm_up(Operation operation) {
  if (operation == Operation::update && plans_.empty()) {
    for (const Batch& batch : instance.batches) {
      plan_workspaces_.emplace_back(instance.context, instance.workspace.size);
      plans_.push_back(
          rowgrad::plan(instance.context, instance.tables, batch, plan_workspaces_.back()));
    }
    for (const Plan& ready : plans_) update(ready);
  }
  run_next(operation);
  wait();
}

int64_t Runner::run_next(Operation operation) {
  const size_t batch = next_batch();
  if (operation == Operation::forward || operation == Operation::step) forward(batch);
  if (operation == Operation::backward || operation == Operation::step) backward(batch);
  if (operation == Operation::plan) plan(batch);
  if (operation == Operation::update) update(plans_.at(batch));
  return instance.batches[batch].ids.size;
}

Sizes sizes_for(const Context& context) {
  return &detail::backend_for(context).memory() == &detail::host_memory() ? Sizes::cpu : Sizes::gpu;
}

int64_t bytes_needed(const Context& context, const Workload& workload,
                     const RunnerOptions& options) {
  const Problem problem = problem_of(workload, options.optimizer, options.dtype);
  const Tables tables(context, problem.tables, problem.features, problem.optimizer);
  Capacity most{0, workload.batch_size * count_of(workload.tables)};
  for (const TableShape& shape : workload.tables) {
    most.ids += workload.batch_size * shape.longest_bag;
  }
  const int64_t output_rows = is_unpooled(problem) ? most.ids : workload.batch_size;
  const int64_t floats = tables.state_size(0) + tables.state_size(1) + tables.state_size(2) +
                         2 * output_rows * tables.output_width();
  const int64_t integers = options.batches * (most.ids + most.bags + 1) + 1;
  return tables.weight_bytes() + floats * int64_t{sizeof(float)} +
         integers * int64_t{sizeof(int64_t)} +
         (options.batches + 1) * workspace_size(context, tables, most);
}

void compare_with_reference(const Context& context, const Workload& workload,
                            RunnerOptions options) {
  options.batches = 2;
  const auto results_on = [&](const Context& where) {
    Runner runner(where, workload, options);
    runner.forward(0);
    runner.backward(0);
    runner.update(runner.plan(1));
    runner.wait();
    return runner.results();
  };
  const Records actual = results_on(context);
  options.copy = nullptr;  // the reference's memory is the host's
  require_same(actual, results_on(Context{"reference"}),
               detail::join("workload '", workload.name, "'"));
}

}  // namespace rowgrad::kit
