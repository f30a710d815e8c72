// The timings that end the GPU check's report.
#pragma once

#include <vector>

#include "gpu_check/options.hpp"
#include "gpu_check/report.hpp"
#include "kit/gpu/gpu.hpp"

namespace rowgrad::gpu_check {

// Times forward, plan, update and backward with row-wise Adagrad, on fp32 and on fp16 tables, and
// sets them beside the copy bandwidth. The Contexts are of one back end, on the Gpu's stream; they
// take turns on the same memory.
void time_workloads(kit::Gpu& gpu, const std::vector<Context>& contexts, const Options& options,
                    Report& report);

// Skips the step unless the bytes fit in the free memory.
void require_room(const kit::Gpu& gpu, int64_t bytes);

}  // namespace rowgrad::gpu_check
