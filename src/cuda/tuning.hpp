// These numbers come from the emulator's model of an H100 and from each chip's limits. None was
// timed. `./run gpu-tune` prints a row for the local card; gpu/tuning.hpp names the columns.
#pragma once

#include "gpu/tuning.hpp"

namespace rowgrad::detail::cuda {

// The caps on registers are loose enough that no kernel spills. The cache's size is what one
// multiprocessor can reach of the L2 at full speed, less room for other data.
inline constexpr gpu::TuningRow tuning_table[] = {
    {"sm_80", {4, 5, 4, 2, true, 32, 384, 256, 3, 8, 16}},
    {"sm_90", {4, 7, 4, 3, true, 32, 384, 256, 3, 8, 20}},
    {"sm_10", {4, 5, 3, 2, true, 32, 384, 256, 3, 8, 48}},
    {"sm_89", {4, 5, 3, 2, true, 32, 384, 256, 3, 8, 32}},
    {"sm_12", {4, 5, 3, 2, true, 32, 384, 256, 3, 8, 32}},
    {"", {4, 5, 3, 2, true, 32, 384, 256, 3, 8, 4}},
};

}  // namespace rowgrad::detail::cuda
