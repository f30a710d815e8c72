// The plain data that passes between the shared kernels and a platform.
#pragma once

#include <cstdint>
#include <string>

namespace rowgrad::detail::gpu {

// Blocks in a grid for each multiprocessor. More than fit at once, so that the hardware's own
// scheduler evens out blocks of unequal cost.
struct Tuning {
  int row_blocks;    // of the kernels that take distinct rows
  int piece_blocks;  // of the kernel that sums long rows
};

struct Device {
  std::string architecture;  // "sm_90", "gfx942"
  int wave_size;
  int processors;
  Tuning tuning;
};

// HIP refuses a launch of 2^32 threads. Kernels with more work than this loop over it.
inline constexpr int64_t max_blocks = int64_t{1} << 22;

// What one load or store moves. Two bytes sit in the low half of a word, under zeros.
template <int Bytes>
struct Chunk {
  static_assert(Bytes == 2 || Bytes == 4 || Bytes == 8 || Bytes == 16);
  uint32_t words[(Bytes + 3) / 4];
};

// A stable sort by the low `bits` bits of the keys, which are uint32_t or uint64_t.
template <class Key>
struct SortJob {
  const Key* keys;
  const uint32_t* payloads;
  Key* sorted_keys;
  uint32_t* sorted_payloads;
  int32_t count;  // at least 1
  int bits;       // at least 1
};

// For a kernel that needs no shared memory.
struct Nothing {};

}  // namespace rowgrad::detail::gpu
