// What the kernels move for the benchmark workloads, beside the least that they could.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kit/runner.hpp"
#include "simulator/meter.hpp"

namespace rowgrad::simulator {

struct CallCounts {
  const char* call;
  std::vector<LaunchCounts> launches;
  // Each byte or sector that the call needs, once for reading it and once for writing it.
  std::array<Traffic, role_count> minimum{};

  Traffic moved(Role role) const;
  const Traffic& least(Role role) const { return minimum[static_cast<size_t>(role)]; }
  // The fraction of lanes that are active in row loads; NaN without any.
  double busy_lanes() const;
  // The busiest block's fraction of the bytes that all the call's lanes ask for.
  double busiest_block_fraction() const;
  int64_t most_gradient_bytes_in_a_block() const;
};

struct StepCounts {
  int64_t lookups;
  int64_t most_lookups_of_a_row;
  CallCounts forward;
  CallCounts plan;
  CallCounts update;
};

// The GPU workloads, with rows and batch cut by one fraction, which keeps the lookups per row.
std::vector<kit::Workload> small_workloads();

// Call it once, before any other call into the library.
void add_metered_devices();
StepCounts count_step(const kit::Workload& workload, int wave_size);

}  // namespace rowgrad::simulator
