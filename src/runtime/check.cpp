// Collects what the kernels have found, and numbers the plans so that they can tell a stale one.
#include <atomic>
#include <chrono>

#include "core/messages.hpp"
#include "core/rule.hpp"
#include "rowgrad/backward.hpp"
#include "rowgrad/forward.hpp"

namespace rowgrad {

uint64_t detail::next_plan_serial() {
  // It is hashed, so that leftovers in a workspace are unlikely to look like one.
  static const auto start =
      static_cast<uint64_t>(std::chrono::steady_clock::now().time_since_epoch().count());
  static std::atomic<uint64_t> count{0};
  return mix(start, count++) | 1;
}

Skipped check(const Context& context, const Tables& tables) {
  const detail::Dispatch dispatch("check", context, tables);
  const detail::Memory& memory = dispatch.backend().memory();
  detail::Status* const status = dispatch.layout().view.status;
  detail::Status seen{};
  if (&memory == &detail::host_memory()) {
    seen.skipped_by_forward = __atomic_exchange_n(&status->skipped_by_forward, 0, __ATOMIC_RELAXED);
    seen.skipped_by_plan = __atomic_exchange_n(&status->skipped_by_plan, 0, __ATOMIC_RELAXED);
  } else {
    const detail::Status clear{};
    memory.read(detail::queue_of(context), status, &seen, sizeof seen);
    // A kernel on another stream is still looking for the fault, so a later check must have it.
    if (seen.claimed != 0 && seen.kind == ErrorKind{}) return {};
    if (seen.claimed != 0 || seen.is_stale != 0 || seen.skipped_by_forward != 0 ||
        seen.skipped_by_plan != 0) {
      memory.write(detail::queue_of(context), status, &clear, sizeof clear);
    }
  }
  if (seen.is_stale != 0) detail::throw_stale_plan();
  if (seen.claimed != 0) detail::throw_fault(dispatch.layout(), seen.kind, seen.fault);
  return {static_cast<int64_t>(seen.skipped_by_forward),
          static_cast<int64_t>(seen.skipped_by_plan)};
}

}  // namespace rowgrad
