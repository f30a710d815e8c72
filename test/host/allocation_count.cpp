#include "host/allocation_count.hpp"

#include <atomic>
#include <cerrno>
#include <cstdlib>

namespace {

std::atomic<int64_t> allocations{0};
std::atomic<int64_t> allocated_bytes{0};

void note(size_t size) {
  ++allocations;
  allocated_bytes += static_cast<int64_t>(size);
}

}  // namespace

// Names that the sanitizers and the C library fix.
// NOLINTBEGIN(bugprone-reserved-identifier)
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define ROWGRAD_SANITIZER_OWNS_MALLOC
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define ROWGRAD_SANITIZER_OWNS_MALLOC
#endif
#endif

#if defined(ROWGRAD_SANITIZER_OWNS_MALLOC)
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                                         void (*)(const volatile void*));
static const bool counting =
    __sanitizer_install_malloc_and_free_hooks([](const volatile void*, size_t size) { note(size); },
                                              [](const volatile void*) {}) != 0;
#elif defined(__GLIBC__)
// The standard library's operator new comes through these too.
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

void* malloc(size_t size) noexcept {
  note(size);
  return __libc_malloc(size);
}
void* calloc(size_t count, size_t size) noexcept {
  note(count * size);
  return __libc_calloc(count, size);
}
void* realloc(void* old, size_t size) noexcept {
  note(size);
  return __libc_realloc(old, size);
}
void* memalign(size_t alignment, size_t size) noexcept {
  note(size);
  return __libc_memalign(alignment, size);
}
void* aligned_alloc(size_t alignment, size_t size) noexcept { return memalign(alignment, size); }
int posix_memalign(void** result, size_t alignment, size_t size) noexcept {
  *result = memalign(alignment, size);
  return *result != nullptr ? 0 : ENOMEM;
}
}
static const bool counting = true;
#else
static const bool counting = false;
#endif
// NOLINTEND(bugprone-reserved-identifier)

namespace rowgrad::test {

bool can_count_allocations() { return counting; }

Allocated allocated_in(const std::function<void()>& calls) {
  const Allocated before{allocations, allocated_bytes};
  calls();
  return {allocations - before.count, allocated_bytes - before.bytes};
}

}  // namespace rowgrad::test
