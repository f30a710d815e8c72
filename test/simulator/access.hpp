// Checks each access that a kernel makes through the primitives, and passes it to the Meter.
#pragma once

#include <cstdint>

#include "simulator/scheduler.hpp"

namespace rowgrad::simulator {

enum class Access : uint8_t { load, store, read, write, constant, atomic };

// Fails the launch unless the running thread may make this access. An idle lane makes none, but
// keeps its place in its wave's requests.
void watch(Access access, bool active, const void* address, int bytes, int alignment, Site site);

// The scheduler reports its progress with these. The first returns the shared memory.
void* watch_launch(const Launch& launch);
void watch_block();
void watch_meeting();  // all lanes of the running wave have arrived
void watch_barrier();  // and all waves of the block
void watch_end();

}  // namespace rowgrad::simulator
