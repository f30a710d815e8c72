// Compares rows of the tuning table with the current one, in bits and in time, on the same memory.
#pragma once

#include <functional>
#include <vector>

#include "gpu/device.hpp"
#include "gpu_check/options.hpp"
#include "gpu_tune/search.hpp"
#include "kit/gpu/gpu.hpp"

namespace rowgrad::gpu_tune {

struct Rig {
  kit::Gpu& gpu;
  detail::gpu::Device& device;  // what every back end below sizes its grids by
  gpu_check::Options options;   // for the workloads, their scale and the rounds
  // Gives a Context on the Gpu's stream that runs the row's kernels.
  std::function<Context(const Row&)> context_for;
  std::function<double()> seconds_left;
};

// Rejects or times each trial. If the time runs out, it times none. The device keeps its row.
void measure(const Rig& rig, const std::vector<Trial*>& trials);

}  // namespace rowgrad::gpu_tune
