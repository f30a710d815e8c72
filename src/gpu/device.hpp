// The plain data that passes between the shared kernels and a platform.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#include "gpu/tuning.hpp"

namespace rowgrad::detail::gpu {

struct Device {
  std::string architecture;  // "sm_90", "gfx942"
  int wave_size;
  int processors;
  Tuning tuning;

  // The number of waves that keep the whole device busy.
  int64_t busy_waves() const { return int64_t{processors} * tuning.busy_waves; }
};

// HIP refuses a launch of 2^32 threads. Kernels with more work than this loop over it.
inline constexpr int64_t max_blocks = int64_t{1} << 22;

// What one load or store moves. Two bytes sit in the low half of a word, under zeros.
template <int Bytes>
struct Words {
  static_assert(Bytes == 2 || Bytes == 4 || Bytes == 8 || Bytes == 16);
  uint32_t words[(Bytes + 3) / 4];
};

// Whether what an access touches will soon be wanted again.
enum class Reuse : uint8_t { likely, unlikely };

// A stable sort by the low `bits` bits of the sort keys, which are uint32_t or uint64_t. It starts
// from the first pair of arrays, and may overwrite all four.
template <class SortKey>
struct SortJob {
  SortKey* sort_keys[2];
  uint32_t* payloads[2];
  int32_t count;   // at least 1
  int bits;        // at least 1
  int result = 0;  // set at once, to the pair in which the sort will end
};

// The blocks of a kernel that must fit a multiprocessor. It is 1 unless the kernel says otherwise.
template <class Kernel, class = void>
inline constexpr int least_blocks = 1;
template <class Kernel>
inline constexpr int least_blocks<Kernel, std::void_t<decltype(Kernel::least_blocks)>> =
    Kernel::least_blocks;

// For a kernel that needs no shared memory.
struct Nothing {};

}  // namespace rowgrad::detail::gpu
