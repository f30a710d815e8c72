// These numbers are reasoned from each chip's limits. None was timed. `./run gpu-tune` prints a row
// for the local card; gpu/tuning.hpp names the columns.
#pragma once

#include "gpu/tuning.hpp"

namespace rowgrad::detail::hip {

// Registers are not capped, since clang then spills. On RDNA, what HIP counts as a multiprocessor
// is a pair of compute units. Of MI300's caches, the one that counts is the L2 of each die.
inline constexpr gpu::TuningRow tuning_table[] = {
    {"gfx90", {4, 1, 1, 1, false, 24, 384, 256, 3, 8, 6}},
    {"gfx9", {4, 1, 1, 1, false, 24, 384, 256, 3, 8, 3}},
    {"", {4, 1, 1, 1, false, 32, 384, 256, 3, 8, 4}},
};

}  // namespace rowgrad::detail::hip
