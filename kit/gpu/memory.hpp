// A GPU's memory: its room, its speed, and the least that a backward pass asks of it.
#pragma once

#include <cstdint>
#include <string>

#include "kit/gpu/gpu.hpp"
#include "kit/runner.hpp"
#include "kit/samples.hpp"

namespace rowgrad::kit {

inline DeviceCopy copy_on(Gpu& gpu) {
  return
      [&gpu](void* target, const void* source, int64_t bytes) { gpu.copy(target, source, bytes); };
}

// Says what is lacking. The text is empty if the bytes fit, with some to spare for the runtime.
std::string why_no_room(const Gpu& gpu, int64_t bytes);

// Bytes read plus bytes written in a second, by copies far larger than any cache. The Context must
// be on the Gpu's stream. `scale` shrinks the copies.
Samples copy_bandwidth(Gpu& gpu, const Context& context, double scale = 1);

// A backward pass must read and write each touched row and its state once, and read the ids and the
// gradient once. This is the mean of those bytes over the runner's batches.
double least_backward_bytes(const Runner& runner);

}  // namespace rowgrad::kit
