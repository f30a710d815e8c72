#include "simulator/heap.hpp"

#include <sanitizer/asan_interface.h>

#include <array>
#include <cstring>
#include <map>

#include "rowgrad/detail/memory.hpp"

namespace rowgrad::simulator {
namespace {

// The bytes poisoned on each side of an allocation. Large host allocations are mapped, and so get
// no red zones from the sanitizer.
constexpr int64_t margin = 256;

std::map<const void*, Region, std::greater<>> regions;
std::array<Region*, 256> recent;  // by a hash of the address

}  // namespace

bool Region::is_written(const void* first, int64_t bytes) const {
  return unwritten_.empty() || std::memchr(unwritten_.data() + offset(first), 1, bytes) == nullptr;
}

void Region::mark_written(const void* first, int64_t bytes) {
  if (!unwritten_.empty()) std::memset(unwritten_.data() + offset(first), 0, bytes);
}

void Region::mark_unwritten(void* first, int64_t bytes) {
  unwritten_.resize(bytes_);
  std::memset(unwritten_.data() + offset(first), 1, bytes);
  std::memset(first, garbage, bytes);
}

void* allocate_region(int64_t bytes) {
  auto* const data =
      static_cast<std::byte*>(detail::host_memory().allocate({}, bytes + 2 * margin)) + margin;
  ASAN_POISON_MEMORY_REGION(data - margin, margin);
  ASAN_POISON_MEMORY_REGION(data + bytes, margin);
  regions.emplace(data, Region(data, bytes));
  return data;
}

void release_region(void* data, int64_t bytes) {
  regions.erase(data);
  recent.fill(nullptr);
  std::byte* const start = static_cast<std::byte*>(data) - margin;
  ASAN_UNPOISON_MEMORY_REGION(start, margin);
  ASAN_UNPOISON_MEMORY_REGION(start + margin + bytes, margin);
  detail::host_memory().release({}, start, bytes + 2 * margin);
}

Region* find_region(const void* first, int64_t bytes) {
  Region*& guess = recent[reinterpret_cast<uintptr_t>(first) / margin % recent.size()];
  if (guess != nullptr && guess->holds(first, bytes)) return guess;
  const auto found = regions.lower_bound(first);
  if (found == regions.end() || !found->second.holds(first, bytes)) return nullptr;
  return guess = &found->second;
}

}  // namespace rowgrad::simulator
