// These numbers are reasoned from each chip's limits, not measured. None of them changes a result.
#pragma once

#include "gpu/vendor.hpp"

namespace rowgrad::detail::hip {

// Row blocks: four times the blocks of 256 threads that a multiprocessor can hold. Piece blocks:
// once, since pieces cost about the same and most batches have few. On RDNA, what HIP counts as a
// multiprocessor is a pair of compute units.
inline constexpr gpu::TuningRow tuning_table[] = {
    {"gfx908", {40, 10}},  // 40 waves of 64
    {"gfx9", {32, 8}},     // 32 waves of 64
    {"gfx1", {32, 8}},     // 64 waves of 32
    {"", {16, 4}},
};

}  // namespace rowgrad::detail::hip
