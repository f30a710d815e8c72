// A GPU's memory: its room, its speed, and the least that a backward pass asks of it.
#pragma once

#include <cstdint>
#include <string>

#include "hardware/gpu.hpp"
#include "workloads/fixture.hpp"
#include "workloads/samples.hpp"

namespace rowgrad::bench {

// For FixtureOptions::copy.
inline auto copy_on(Gpu& gpu) {
  return
      [&gpu](void* target, const void* source, int64_t bytes) { gpu.copy(target, source, bytes); };
}

// Empty if the bytes fit, with some to spare for the runtime.
std::string why_no_room(const Gpu& gpu, int64_t bytes);

// Bytes read plus bytes written in a second, by copies far larger than any cache. The Context must
// be on the Gpu's stream. `scale` shrinks the copies.
Samples copy_bandwidth(Gpu& gpu, const Context& context, double scale = 1);

// Each touched row and its state read and written once, and the ids and the gradient read once.
// It is the mean over the fixture's batches.
double least_backward_bytes(const Fixture& fixture);

}  // namespace rowgrad::bench
