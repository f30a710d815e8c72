// The host's Memory. Large allocations are mapped on huge pages, and small ones come from the heap.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "core/scalar.hpp"
#include "rowgrad/detail/memory.hpp"
#include "rowgrad/error.hpp"

namespace rowgrad::detail {
namespace {

constexpr int64_t huge_page = int64_t{2} << 20;
constexpr int64_t cache_line = 64;

// Untouched pages cost nothing, and huge ones spare random rows most of their TLB misses.
void* map_huge(int64_t bytes) {
  const int64_t size = round_up(bytes, huge_page);
  void* const mapped = mmap(nullptr, size + huge_page, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % huge_page;
  char* const data = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(data + size, huge_page - lead);
#ifdef MADV_HUGEPAGE
  madvise(data, size, MADV_HUGEPAGE);
#endif
  return data;
}

void* allocate_small(int64_t bytes) {
  void* data = nullptr;
  return posix_memalign(&data, cache_line, bytes) == 0 ? std::memset(data, 0, bytes) : nullptr;
}

class HostMemory final : public Memory {
 public:
  const char* name() const override { return "host"; }

  void* allocate(Queue, int64_t bytes) const override {
    void* const data = bytes >= huge_page ? map_huge(bytes) : allocate_small(bytes);
    if (data != nullptr) return data;
    throw Error(ErrorKind::unavailable, join("cannot allocate ", bytes, " bytes of host memory"));
  }

  void release(Queue, void* data, int64_t bytes) const noexcept override {
    if (bytes >= huge_page) {
      munmap(data, round_up(bytes, huge_page));
    } else {
      std::free(data);
    }
  }

  void write(Queue, void* target, const void* host, int64_t bytes) const override {
    std::memcpy(target, host, bytes);
  }

  void read(Queue, const void* source, void* host, int64_t bytes) const override {
    std::memcpy(host, source, bytes);
  }
};

}  // namespace

const Memory& host_memory() {
  // Never destroyed, so that a Buffer with static storage can outlive it.
  static const Memory* const memory = new HostMemory;
  return *memory;
}

}  // namespace rowgrad::detail
