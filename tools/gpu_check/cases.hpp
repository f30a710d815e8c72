// What generated problems cannot show. Each throws ErrorKind::mismatch, saying what went wrong,
// and takes a Context on the Gpu's stream.
#pragma once

#include <cstdint>

#include "kit/gpu/gpu.hpp"

namespace rowgrad::gpu_check {

// A captured step must see new ids, a new rate and a new step count in device memory, and each
// replay must advance Adam's step and the rounding seed.
void check_graph_replay(kit::Gpu& gpu, const Context& context);

// The vendors' sorts and scans change method with the count, and are separate code for sort keys of
// 32 and of 64 bits.
void check_replayed_sort(kit::Gpu& gpu, const Context& context, int64_t ids);

// Keyed and cached tables that evict, with thousands of lanes racing for the same keys and buckets.
void check_maps(const Context& context, int64_t samples);

// Reads and trains the last row of a table of `large_table_bytes`: past 2^31 elements and 4 GiB.
void check_large_table(const Context& context);
inline constexpr int64_t large_table_bytes = (int64_t{1} << 32) + 256;

}  // namespace rowgrad::gpu_check
