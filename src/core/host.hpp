// What the back ends that run on the host share: data errors, counts and the floating-point mode.
#pragma once

#include <cstdint>

#include "rowgrad/detail/backend.hpp"

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

namespace rowgrad::detail {

// Throws the first bad offset in the batches.
void validate_offsets(const Call& call, Span<const BatchView> batches);
// Throws the first fault in the batches. Under BadIds::skip, returns the number of bad ids.
int64_t validate_data(const Call& call, Span<const BatchView> batches);

inline Span<const BatchView> batches_of(const PlanData& plan) {
  return {plan.batches.data(), plan.size.batches};
}

inline void count_skipped(uint64_t& counter, int64_t count) {
  if (count > 0) __atomic_fetch_add(&counter, static_cast<uint64_t>(count), __ATOMIC_RELAXED);
}

// Throws unless the workspace, in which the serial `stored` was found, still holds this plan.
void require_current(const PlanData& plan, uint64_t stored);

// A row's squared gradient. A norm sums these in the order of the keys, whatever their slots.
struct KeyedSquare {
  int64_t key;
  float square;

  bool operator<(const KeyedSquare& other) const { return key < other.key; }
};

// While it lives, the thread rounds to nearest and keeps subnormals. A caller may have set another
// mode, as -ffast-math does, and that would change the bits.
class FloatMode {
 public:
  FloatMode() : saved_(get()) { set(standard()); }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  using Mode = uint32_t;
  static Mode standard() { return 0x1f80; }
  static Mode get() { return __builtin_ia32_stmxcsr(); }
  static void set(Mode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
  using Mode = uint64_t;
  static Mode standard() { return 0; }
  static Mode get() {
    Mode mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  using Mode = std::fenv_t;
  static Mode standard() {
    std::fesetenv(FE_DFL_ENV);
    return get();
  }
  static Mode get() {
    Mode mode;
    std::fegetenv(&mode);
    return mode;
  }
  static void set(const Mode& mode) { std::fesetenv(&mode); }
#endif

  Mode saved_;
};

}  // namespace rowgrad::detail
