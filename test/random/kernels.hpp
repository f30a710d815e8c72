// The kernels that the fuzzer and the property tests hold to the reference.
#pragma once

#include <vector>

#include "rowgrad/rowgrad.hpp"
#include "simulator/devices.hpp"

namespace rowgrad::test {

// A Context for each kernel that runs here but the reference, the simulated GPUs included.
inline std::vector<Context> start_kernels() {
  simulator::add_small_devices();
  std::vector<Context> contexts;
  for (const KernelInfo& kernel : kernels()) {
    if (!kernel.missing.empty() || kernel.name == "reference" || kernel.name == "checked") continue;
    // Several back ends have a kernel of that name, so each goes by its back end's.
    contexts.push_back({kernel.name == "gpu_generic" ? kernel.backend : kernel.name});
  }
  return contexts;
}

}  // namespace rowgrad::test
