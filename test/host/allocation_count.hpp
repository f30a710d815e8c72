// Counts what any thread takes through operator new or malloc.
#pragma once

#include <cstdint>
#include <functional>

namespace rowgrad::test {

struct Allocated {
  int64_t count;
  int64_t bytes;
};

bool can_count_allocations();
inline constexpr const char* cannot_count = "counting allocations needs glibc or a sanitizer";

Allocated allocated_in(const std::function<void()>& calls);

}  // namespace rowgrad::test
