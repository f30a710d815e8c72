#include "simulator/fiber.hpp"

#include <sys/mman.h>

#include "rowgrad/error.hpp"

namespace rowgrad::simulator {
namespace {

constexpr size_t guard_bytes = size_t{64} << 10;
constexpr size_t stack_bytes = size_t{1} << 20;  // only the pages in use cost memory

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body) {
  void* const mapped = mmap(nullptr, guard_bytes + stack_bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (mapped == MAP_FAILED) throw Error(ErrorKind::unavailable, "cannot map a lane's stack");
  mapping_ = static_cast<std::byte*>(mapped);
  mprotect(mapping_, guard_bytes, PROT_NONE);
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  static size_t made = 0;
  size_ = stack_bytes - made++ % 64 * 17 * 64;
  bottom_ = mapping_ + guard_bytes;
  context_ = boost::context::detail::make_fcontext(mapping_ + guard_bytes + size_, size_, &start);
}

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
  ASAN_UNPOISON_MEMORY_REGION(bottom_, size_);
  munmap(mapping_, guard_bytes + stack_bytes);
}

void Fiber::start(boost::context::detail::transfer_t transfer) {
  Fiber& self = *static_cast<Fiber*>(transfer.data)->target_;
  self.land(transfer);
  self.body_();
}

}  // namespace rowgrad::simulator
