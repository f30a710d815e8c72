// What is timed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "workloads/fixture.hpp"

namespace rowgrad::bench {

enum class Operation : uint8_t { forward, plan, update, backward, step };
inline constexpr std::array operation_names{"forward", "plan", "update", "backward", "step"};

// One workload's memory, and the operations on it. Every call takes the next batch, whichever
// operation made the last, so none finds the rows of its own batch left in the cache.
class Runner {
 public:
  explicit Runner(Fixture fixture) : fixture_(std::move(fixture)) {}

  Fixture& fixture() { return fixture_; }
  size_t next_batch() { return calls_++ % fixture_.batches.size(); }

  // Builds what the operation needs and runs it once, to take its page faults and load its code.
  void warm_up(Operation operation);
  // Returns the number of lookups. It does not wait for a GPU.
  int64_t run_next(Operation operation);

 private:
  Fixture fixture_;
  size_t calls_ = 0;
  std::vector<Buffer<std::byte>> plan_workspaces_;
  std::vector<Plan> plans_;  // for `update` alone
};

}  // namespace rowgrad::bench
