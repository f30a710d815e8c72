// Spreads chunks of work over the caller's threads.
//
// No worker ever waits for another, and any one of them can finish a parallel region alone. So the
// caller's parallel-for may run its workers in any order, or one after another.
#pragma once

#include <algorithm>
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

// A worker without a chunk would be woken for nothing.
inline int workers_with_chunks(int workers, int64_t chunks) {
  return static_cast<int>(std::clamp<int64_t>(chunks, 1, workers));
}

// Runs each worker's task in the standard floating-point mode. A single worker runs on this thread.
void run_workers(const Context& context, int workers, Task task);

template <class Work>
void run_workers(const Context& context, int workers, const Work& work) {
  const auto call = [](void* state, int worker) { (*static_cast<const Work*>(state))(worker); };
  run_workers(context, workers, Task{call, const_cast<Work*>(&work)});
}

// The caller's parallel-for may throw at any point. If it has started a worker by then, that worker
// has done all the work, and otherwise none is done. `when_done` is called in the first case too.
template <class Work, class WhenDone>
void run_all_or_nothing(const Context& context, int workers, const Work& work,
                        const WhenDone& when_done) {
  std::atomic<bool> started{false};
  try {
    run_workers(context, workers, [&](int worker) {
      started.store(true, std::memory_order_relaxed);
      work(worker);
    });
  } catch (...) {
    if (started) when_done();
    throw;
  }
  if (started) when_done();
}

// If this is set, a worker calls it after each chunk. bench/scaling.cpp times the chunks with it.
inline void (*after_chunk)() = nullptr;

// Hands out each of `count` chunks once. A worker starts on a range of its own, since neighbouring
// chunks tend to read the same memory. When that is finished, it helps with the following ranges.
//
//   chunks    0  1  2  3 | 4  5  6  7 | 8  9 10 11
//             worker 0 ->  worker 1 ->  worker 2 ->  and round to chunk 0
class ChunkQueue {
 public:
  ChunkQueue(int64_t count, int workers) : count_(count), size_(lesser(workers, max_ranges)) {
    for (int index = 0; index < size_; ++index) {
      ranges_[index].next.store(count * index / size_, std::memory_order_relaxed);
      ranges_[index].end = count * (index + 1) / size_;
    }
  }

  // Calls visit(chunk) for each chunk that this worker can claim, until none is left.
  template <class Visit>
  void drain(int worker, const Visit& visit) {
    for (int tried = 0, index = worker % size_; tried < size_; ++tried, ++index) {
      if (index == size_) index = 0;
      Range& range = ranges_[index];
      // Reading first keeps the counter of a finished range from bouncing between the cores.
      while (range.next.load(std::memory_order_relaxed) < range.end) {
        const int64_t chunk = range.next.fetch_add(1, std::memory_order_relaxed);
        if (chunk >= range.end) break;
        visit(chunk);
        if (after_chunk != nullptr) after_chunk();
      }
    }
  }

  // How many chunks a worker that has claimed `chunk` is likely to get from there on: the rest of
  // that range, divided among the workers who are in it.
  int64_t expected(int worker, int64_t chunk) const {
    const auto index = static_cast<int>(((chunk + 1) * size_ - 1) / count_);
    // A helper has found the ranges before this one finished, so their owners are here too.
    const int helpers = (index - worker % size_ + size_) % size_;
    return divide_up<int64_t>(ranges_[index].end - chunk, helpers + 1);
  }

 private:
  static constexpr int max_ranges = 128;

  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };

  int64_t count_;
  int size_;
  Range ranges_[max_ranges];
};

// Calls visit(chunk) for each of `count` chunks, in one parallel region.
template <class Visit>
void for_each_chunk(const Context& context, int workers, int64_t count, const Visit& visit) {
  workers = workers_with_chunks(workers, count);
  ChunkQueue queue(count, workers);
  run_workers(context, workers, [&](int worker) { queue.drain(worker, visit); });
}

// Cuts [0, count) into chunks of `size`, and calls visit(begin, end) for each.
template <class Visit>
void for_each_range(const Context& context, int workers, int64_t count, int64_t size,
                    const Visit& visit) {
  for_each_chunk(context, workers, divide_up(count, size),
                 [&](int64_t chunk) { visit(chunk * size, lesser(count, (chunk + 1) * size)); });
}

}  // namespace rowgrad::detail::cpu
