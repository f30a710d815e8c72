// A workload loaded on a back end, and the calls that the benchmarks time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kit/instance.hpp"
#include "kit/workload.hpp"

namespace rowgrad::kit {

enum class Operation : uint8_t { forward, plan, update, backward, step };
inline constexpr std::array operation_names{"forward", "plan", "update", "backward", "step"};

struct RunnerOptions {
  Optimizer optimizer{OptimizerKind::rowwise_adagrad};
  DType dtype = DType::fp32;  // of the tables; output and gradient are fp32
  int64_t batches = 8;
  DeviceCopy copy{};
};

// Each batch is a step of its own, and all of them use the same output and gradient. Weights, state
// and gradient are random, and the same on every back end. Unlike those of Instance, the calls read
// nothing back and do not wait for a GPU: call `wait` for that.
class Runner {
 public:
  Runner(const Context& context, const Workload& workload, const RunnerOptions& options = {});

  Instance instance;
  Arrays output;
  Arrays gradient;

  void forward(size_t batch);
  Plan plan(size_t batch) const;
  void update(const Plan& ready);
  void backward(size_t batch);
  void wait() const { check(instance.context, instance.tables); }
  // The latest output, and all that the steps may have changed.
  Records results() const;

  // Builds what the operation needs and runs it once, to take its page faults and load its code.
  void warm_up(Operation operation);
  // Returns the number of lookups. Every call takes the next batch, whichever operation made the
  // last, so that none finds the rows of its own batch left in the cache.
  int64_t run_next(Operation operation);
  size_t next_batch() { return calls_++ % instance.batches.size(); }

 private:
  Runner(const Context& context, const Problem& problem, const DeviceCopy& copy);

  size_t calls_ = 0;
  // A plan of each batch, made ahead so that Operation::update can be timed alone.
  std::vector<Plan> plans_;
  std::vector<Buffer<std::byte>> plan_workspaces_;
};

// Sizes::gpu if the Context's memory is not the host's.
Sizes sizes_for(const Context& context);

// About the most that a Runner allocates, found without drawing a batch.
int64_t bytes_needed(const Context& context, const Workload& workload,
                     const RunnerOptions& options);

// Small tables, but enough ids that a hot row needs every level of the summation tree.
inline constexpr Scale comparison_scale{1.0 / 128, 1.0 / 8};

// Runs every operation here and on the reference, and throws ErrorKind::mismatch at the first
// value that differs. It reads whole tables back, so give it a scaled-down workload.
void compare_with_reference(const Context& context, const Workload& workload,
                            RunnerOptions options);

}  // namespace rowgrad::kit
