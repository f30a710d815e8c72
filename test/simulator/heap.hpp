// The memory of the simulated devices: which bytes exist, and which of them are unwritten scratch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace rowgrad::simulator {

// Fills what is unwritten. As an index it is far out of bounds, and as a float huge.
inline constexpr int garbage = 0x6d;

class Region {
 public:
  Region(std::byte* data, int64_t bytes) : data_(data), bytes_(bytes) {}

  bool holds(const void* first, int64_t bytes) const {
    return bytes <= bytes_ && offset(first) <= static_cast<uint64_t>(bytes_ - bytes);
  }
  bool is_written(const void* first, int64_t bytes) const;
  void mark_written(const void* first, int64_t bytes);
  void mark_unwritten(void* first, int64_t bytes);

 private:
  uint64_t offset(const void* first) const {
    return reinterpret_cast<uintptr_t>(first) - reinterpret_cast<uintptr_t>(data_);
  }

  std::byte* data_;
  int64_t bytes_;
  std::vector<uint8_t> unwritten_;  // a flag for each byte; empty until some are marked
};

// Returns zeros, in pages that cost nothing until they are touched.
void* allocate_region(int64_t bytes);
void release_region(void* data, int64_t bytes);
// Null unless one allocation holds all of these bytes.
Region* find_region(const void* first, int64_t bytes);

}  // namespace rowgrad::simulator
