// Stacks, and jumps between them. Boost's `fiber` class would cost three jumps more for each lane,
// and tells AddressSanitizer nothing, so this uses the layer below it.
#pragma once

#include <sanitizer/asan_interface.h>

#include <boost/context/detail/fcontext.hpp>
#include <cstddef>

#if defined(__SANITIZE_ADDRESS__)
#define ROWGRAD_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define ROWGRAD_ASAN 1
#endif
#endif

namespace rowgrad::simulator {

class Fiber {
 public:
  // Stands for a thread's own stack.
  Fiber() = default;
  // `body` starts at the first jump here, and never returns.
  explicit Fiber(void (*body)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  // Runs no destructor of what is on the stack.
  ~Fiber();

  // Call it on the running fiber. Returns when another jumps back.
  __attribute__((always_inline)) void jump_to(Fiber& next) {
    if (&next == this) return;
#ifdef ROWGRAD_ASAN
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
#endif
    target_ = &next;
    land(boost::context::detail::jump_fcontext(next.context_, this));
  }

 private:
  static void start(boost::context::detail::transfer_t transfer);

  void land(boost::context::detail::transfer_t transfer) {
    Fiber& previous = *static_cast<Fiber*>(transfer.data);
    previous.context_ = transfer.fctx;
#ifdef ROWGRAD_ASAN
    __sanitizer_finish_switch_fiber(fake_stack_, &previous.bottom_, &previous.size_);
#endif
  }

  boost::context::detail::fcontext_t context_ = nullptr;
  Fiber* target_ = nullptr;
  void (*body_)() = nullptr;
  std::byte* mapping_ = nullptr;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
  [[maybe_unused]] void* fake_stack_ = nullptr;
};

}  // namespace rowgrad::simulator
