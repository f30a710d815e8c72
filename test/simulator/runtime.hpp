// The host's side of the simulated platform. Work runs at once, unless a Graph captures it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#include "gpu/device.hpp"
#include "rowgrad/detail/memory.hpp"
#include "rowgrad/types.hpp"
#include "simulator/scheduler.hpp"

namespace rowgrad::simulator {

// What every supported GPU allows.
inline constexpr int64_t max_argument_bytes = 4096;
inline constexpr int64_t max_shared_bytes = int64_t{48} << 10;

// So few waves that each takes several turns, and so small a cache that gradients go in tiles.
inline constexpr detail::gpu::Tuning small_tuning{0, 0, 0, 0, false, 2, 2, 64, 2, 3, 0};

// A capturing stream: give its address as Context::stream. As on a GPU, the work is recorded with
// its arguments and does not run, and a call that would allocate, copy or wait is an error.
class Graph {
 public:
  void replay() const;
  // The launches of the library's own kernels, without sorts and fills.
  const std::vector<Launch>& launches() const { return launches_; }

 private:
  friend class Stream;

  std::vector<std::function<void()>> nodes_;
  std::vector<Launch> launches_;
};

class Runtime final : public detail::Memory {
 public:
  // The seed decides the orders in which blocks, waves and lanes run.
  explicit Runtime(detail::gpu::Device device, uint64_t seed = 1)
      : device_(std::move(device)), seed_(seed) {}

  // If set, it runs the kernels in place of the fibers.
  std::function<void(const Launch&, const void* kernel)> machine;

  const char* name() const override { return "simulated"; }
  void* allocate(detail::Queue queue, int64_t bytes) const override;
  void release(detail::Queue queue, void* data, int64_t bytes) const noexcept override;
  void write(detail::Queue queue, void* target, const void* host, int64_t bytes) const override;
  void read(detail::Queue queue, const void* source, void* host, int64_t bytes) const override;

  // Counts the calls of the four above. No other can allocate, copy to or from the host, or wait.
  int64_t blocking_calls() const { return blocking_calls_; }

 private:
  friend class Stream;

  void count_blocking_call(detail::Queue queue, const char* call) const;

  detail::gpu::Device device_;
  mutable uint64_t seed_;
  mutable int64_t blocking_calls_ = 0;
};

class Stream {
 public:
  Stream(const Runtime& runtime, detail::Queue queue)
      : runtime_(runtime), graph_(static_cast<Graph*>(queue.stream)) {}

  const detail::gpu::Device& device() const { return runtime_.device_; }

  template <class Kernel>
  void launch(int64_t blocks, const Kernel& kernel) const {
    using Shared = typename Kernel::Shared;
    static_assert(std::is_trivially_copyable_v<Kernel>);
    static_assert(alignof(Shared) <= __STDCPP_DEFAULT_NEW_ALIGNMENT__);
    const auto body = [](const void* arguments, void* shared) {
      (*static_cast<const Kernel*>(arguments))(*static_cast<Shared*>(shared));
    };
    submit({Kernel::name, blocks, Kernel::threads, sizeof(Kernel), sizeof(Shared), body,
            &typeid(Kernel)},
           &kernel);
  }

  void zero(void* data, int64_t bytes) const;
  // The host stands in for the vendors' libraries, and ends in either pair of arrays.
  template <class SortKey>
  void sort(detail::gpu::SortJob<SortKey>& job, Span<std::byte> scratch) const;
  void mark_unwritten(Span<std::byte> scratch) const;

 private:
  void submit(const Launch& launch, const void* kernel) const;
  void enqueue(std::function<void()> work) const;

  const Runtime& runtime_;
  Graph* graph_;
};

}  // namespace rowgrad::simulator
