// What to check and at which size, and the command line that says so.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kit/workload.hpp"

namespace rowgrad::gpu_check {

enum class Part : uint8_t { cases, workloads, large_table, graphs, timings };

struct Options {
  int cases = 1000;  // of the self-test
  std::vector<kit::Workload> workloads = kit::standard_workloads(kit::Sizes::gpu);
  int rounds = 7;
  uint64_t seed = 1;  // of the first case
  double scale = 1;   // the most that any step keeps of a workload's rows and batch
  std::optional<Part> only{};

  bool has(Part part) const { return !only || *only == part; }
  // Scales the workload by a check's own fractions, or by `scale` where that is smaller.
  kit::Workload shrunk(const kit::Workload& workload, const kit::Scale& own = {}) const;
};

inline constexpr const char* options_usage =
    "[--only PART] [--seed N] [--cases N] [--workload NAME] [--scale FRACTION] [--rounds N]";

// Throws std::runtime_error, naming the option at fault.
Options parse_options(const std::vector<std::string>& words);

}  // namespace rowgrad::gpu_check
