// Makes simulated GPUs known to the library, so that a Context can name them.
#pragma once

#include "gpu/device.hpp"

namespace rowgrad::simulator {

// Adds a simulated device to the catalog, as a kernel of this name and back end.
void add_device(const char* name, const char* backend, const detail::gpu::Device& device);
// The same with the tuned HIP kernel, where that serves the call.
void add_tuned_device(const char* name, const char* backend, const detail::gpu::Device& device);
// The back end "sim": sim32, sim64 and sim_tuned. And sim_dies, which is tuned and has three dies.
void add_small_devices();

}  // namespace rowgrad::simulator
