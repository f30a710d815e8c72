// These numbers come from the emulator's model of an H100 and from each chip's limits. None was
// timed. `./run gpu-tune` prints a row for the local card; gpu/tuning.hpp names the columns.
#pragma once

#include "gpu/tuning.hpp"

namespace rowgrad::detail::cuda {

inline constexpr gpu::TuningRow tuning_table[] = {
    {"sm_90", {4, 5, 4, 3, true, 32, 384, 256, 4, 8, 20}},
    {"", {4, 6, 4, 3, true, 32, 256, 128, 4, 8, 4}},
};

}  // namespace rowgrad::detail::cuda
