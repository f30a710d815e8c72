// What is timed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "floor.hpp"
#include "workloads/fixture.hpp"

namespace benchmark {
class State;
}

namespace rowgrad::bench {

enum class Operation : uint8_t { forward, plan, update, backward, step, floor };
inline constexpr std::array operation_names{"forward",  "plan", "update",
                                            "backward", "step", "floor"};

// One workload's memory, and the operations on it. Every call takes the next batch, whichever
// operation made the last, so none finds the rows of its own batch left in the cache.
class Runner {
 public:
  Runner(const Context& context, const Workload& workload, const FixtureOptions& options)
      : fixture_(context, workload, options) {}

  void time(Operation operation, benchmark::State& state);

 private:
  // Builds what the operation needs and runs it once, to take its page faults.
  void prepare(Operation operation);
  // Returns the number of lookups.
  int64_t run_next(Operation operation);

  Fixture fixture_;
  size_t calls_ = 0;
  std::array<bool, operation_names.size()> prepared_{};
  std::vector<Buffer<std::byte>> plan_workspaces_;
  std::vector<Plan> plans_;  // for `update` alone
  std::optional<Floor> floor_;
};

}  // namespace rowgrad::bench
