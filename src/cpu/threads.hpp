// Spreads chunks of work over the caller's threads.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/scalar.hpp"
#include "rowgrad/context.hpp"

namespace rowgrad::detail::cpu {

// The most workers that a call on this Context may use.
int max_workers(const Context& context);

// As many workers as have at least `grain` each of `work`.
inline int workers_for(const Context& context, int64_t work, int64_t grain) {
  if (work < 2 * grain) return 1;
  return static_cast<int>(lesser<int64_t>(max_workers(context), work / grain));
}

// Runs each worker's task in the standard floating-point mode. One worker runs on this thread.
void run_workers(const Context& context, int workers, Task task);

template <class Work>
void run_workers(const Context& context, int workers, const Work& work) {
  const auto call = [](void* state, int worker) { (*static_cast<const Work*>(state))(worker); };
  run_workers(context, workers, Task{call, const_cast<Work*>(&work)});
}

// For bench/scaling.cpp, which times the chunks. If set, a worker calls it after each.
inline void (*after_chunk)() = nullptr;

// Hands out each of `count` chunks once. A worker starts on its own range, so that neighbouring
// chunks share a cache, and then helps with the others'. Any one worker can finish the lot.
class ChunkQueue {
 public:
  ChunkQueue(int64_t count, int workers) : count_(count), ranges_(lesser(workers, max_ranges)) {
    for (int index = 0; index < ranges_; ++index) {
      counters_[index].next.store(count * index / ranges_, std::memory_order_relaxed);
      counters_[index].end = count * (index + 1) / ranges_;
    }
  }

  template <class Visit>
  void drain(int worker, const Visit& visit) {
    for (int tried = 0, range = worker % ranges_; tried < ranges_; ++tried, ++range) {
      if (range == ranges_) range = 0;
      const int64_t end = counters_[range].end;
      std::atomic<int64_t>& next = counters_[range].next;
      while (next.load(std::memory_order_relaxed) < end) {
        const int64_t chunk = next.fetch_add(1, std::memory_order_relaxed);
        if (chunk >= end) break;
        visit(chunk);
        if (after_chunk != nullptr) after_chunk();
      }
    }
  }

  // How many chunks in a row a worker that has claimed `chunk` is likely to get: the rest of their
  // range, divided among those who work on it.
  int64_t expected(int worker, int64_t chunk) const {
    const auto range = static_cast<int>(((chunk + 1) * ranges_ - 1) / count_);
    // A helper has found the ranges before this one finished, so their owners are here too.
    const int helpers = (range - worker % ranges_ + ranges_) % ranges_;
    return divide_up<int64_t>(counters_[range].end - chunk, helpers + 1);
  }

 private:
  static constexpr int max_ranges = 128;

  struct alignas(64) Counter {
    std::atomic<int64_t> next;
    int64_t end;
  };

  int64_t count_;
  int ranges_;
  Counter counters_[max_ranges];
};

// Calls visit(chunk) for each of `count` chunks.
template <class Visit>
void for_each_chunk(const Context& context, int workers, int64_t count, const Visit& visit) {
  workers = static_cast<int>(greater<int64_t>(1, lesser<int64_t>(workers, count)));
  ChunkQueue chunks(count, workers);
  run_workers(context, workers, [&](int worker) { chunks.drain(worker, visit); });
}

}  // namespace rowgrad::detail::cpu
