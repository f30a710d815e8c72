// Checks a back end against the reference and times it, on whatever stands behind a Gpu.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "gpu_check/options.hpp"
#include "kit/gpu/gpu.hpp"
#include "kit/runner.hpp"

namespace rowgrad::gpu_check {

// One setting of a back end's gate, or a back end that has none.
struct Side {
  std::string name;
  Context context;
  std::string missing{};  // why this side has nothing to check here
};

// For "cuda" or "hip". It needs no device.
std::vector<Side> sides_of(const std::string& backend, const std::string& architecture);

void describe_gpu(const kit::Gpu& gpu, const Context& context, std::ostream& out);

// Writes the report, and returns whether all of it passed. A failed step stops no other.
bool run(kit::Gpu& gpu, const std::vector<Side>& sides, const Options& options, std::ostream& out);

}  // namespace rowgrad::gpu_check
