// These numbers are reasoned from each chip's limits, not measured. None of them changes a result.
#pragma once

#include "gpu/vendor.hpp"

namespace rowgrad::detail::cuda {

// Row blocks: four times the blocks of 256 threads that a multiprocessor can hold. Piece blocks:
// once, since pieces cost about the same and most batches have few.
inline constexpr gpu::TuningRow tuning_table[] = {
    {"sm_80", {32, 8}},  // 2,048 threads
    {"sm_90", {32, 8}},  // the same
    {"sm_10", {32, 8}},  // the same
    {"sm_8", {24, 6}},   // 1,536 threads
    {"sm_12", {24, 6}},  // the same
    {"", {16, 4}},       // any other holds at least 1,024
};

}  // namespace rowgrad::detail::cuda
