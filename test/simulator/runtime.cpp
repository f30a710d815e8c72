#include "simulator/runtime.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <tuple>
#include <utility>

#include "core/rule.hpp"
#include "rowgrad/error.hpp"
#include "simulator/heap.hpp"

namespace rowgrad::simulator {
namespace {

using detail::join;
using detail::Queue;

// There is one scheduler and one heap, so calls from several threads take turns.
std::mutex mutex;

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw Error(ErrorKind::device, join(message...));
}

// An argument of a call on the host.
struct Array {
  const char* name;
  const void* data;
  int64_t bytes;

  template <class T>
  Array(const char* what, const T* first, int64_t count)
      : name(what), data(first), bytes(count * int64_t{sizeof(T)}) {}

  Region& region() const {
    Region* const found = bytes >= 0 ? find_region(data, bytes) : nullptr;
    require(found != nullptr, name, ": ", bytes, " bytes are out of bounds of all device memory");
    return *found;
  }
  void read() const { require(region().is_written(data, bytes), name, " holds unwritten scratch"); }
  void write() const { region().mark_written(data, bytes); }
  void mark_unwritten() const { region().mark_unwritten(const_cast<void*>(data), bytes); }
};

Array bytes_at(const char* name, const void* data, int64_t bytes) {
  return {name, static_cast<const std::byte*>(data), bytes};
}

void require_apart(std::vector<Array> arrays) {
  std::sort(arrays.begin(), arrays.end(),
            [](const Array& a, const Array& b) { return std::less<>()(a.data, b.data); });
  for (size_t index = 1; index < arrays.size(); ++index) {
    const Array& before = arrays[index - 1];
    require(static_cast<const std::byte*>(before.data) + before.bytes <= arrays[index].data,
            before.name, " and ", arrays[index].name, " overlap");
  }
}

void require_within(const Launch& launch, int64_t value, int64_t most, const char* what) {
  require(value >= 1 && value <= most, "kernel '", launch.name, "' is launched with ", value, " ",
          what, ", but the device takes from 1 to ", most);
}

}  // namespace

void Graph::replay() const {
  const std::lock_guard lock(mutex);
  for (const std::function<void()>& node : nodes_) node();
}

void Runtime::count_blocking_call(Queue queue, const char* call) const {
  require(queue.stream == nullptr, call, " is not allowed while the stream is capturing");
  ++blocking_calls_;
}

void* Runtime::allocate(Queue queue, int64_t bytes) const {
  const std::lock_guard lock(mutex);
  count_blocking_call(queue, "an allocation");
  return allocate_region(bytes);
}

void Runtime::release(Queue, void* data, int64_t bytes) const noexcept {
  const std::lock_guard lock(mutex);
  ++blocking_calls_;
  release_region(data, bytes);
}

void Runtime::write(Queue queue, void* target, const void* host, int64_t bytes) const {
  const std::lock_guard lock(mutex);
  count_blocking_call(queue, "a copy from the host");
  if (bytes == 0) return;
  bytes_at("the target of a copy", target, bytes).write();
  std::memcpy(target, host, bytes);
}

void Runtime::read(Queue queue, const void* source, void* host, int64_t bytes) const {
  const std::lock_guard lock(mutex);
  count_blocking_call(queue, "a copy to the host");
  if (bytes == 0) return;
  bytes_at("the source of a copy", source, bytes).region();
  std::memcpy(host, source, bytes);
}

void Stream::enqueue(std::function<void()> work) const {
  if (graph_ != nullptr) {
    graph_->nodes_.push_back(std::move(work));
  } else {
    const std::lock_guard lock(mutex);
    work();
  }
}

void Stream::submit(const Launch& launch, const void* kernel) const {
  require_within(launch, launch.blocks, detail::gpu::max_blocks, "blocks");
  require_within(launch, launch.threads, max_threads, "threads a block");
  require_within(launch, launch.blocks * launch.threads, UINT32_MAX, "threads");
  require_within(launch, launch.argument_bytes, max_argument_bytes, "bytes of arguments");
  require_within(launch, launch.shared_bytes, max_shared_bytes, "bytes of shared memory");
  require(launch.threads % max_wave_size == 0, "kernel '", launch.name, "' has ", launch.threads,
          " threads a block, which is not a multiple of ", max_wave_size);
  if (graph_ != nullptr) graph_->launches_.push_back(launch);
  const auto* const first = static_cast<const std::byte*>(kernel);
  enqueue([launch, &runtime = runtime_,
           arguments = std::vector<std::byte>(first, first + launch.argument_bytes)] {
    if (runtime.machine) return runtime.machine(launch, arguments.data());
    run_grid(launch, arguments.data(), runtime.device_.wave_size, detail::mix(runtime.seed_++, 0));
  });
}

void Stream::zero(void* data, int64_t bytes) const {
  if (bytes == 0) return;
  enqueue([=] {
    bytes_at("the target of a fill", data, bytes).write();
    std::memset(data, 0, bytes);
  });
}

void Stream::mark_unwritten(Span<std::byte> scratch) const {
  if (scratch.size == 0) return;
  enqueue([=] { Array("unwritten scratch", scratch.data, scratch.size).mark_unwritten(); });
}

template <class SortKey>
void Stream::sort(detail::gpu::SortJob<SortKey>& job, Span<std::byte> scratch) const {
  constexpr int most_bits = 8 * sizeof(SortKey);
  require(job.count >= 1, "a sort of ", job.count, " sort keys");
  require(job.bits >= 1 && job.bits <= most_bits, "a sort by ", job.bits, " of ", most_bits,
          " bits");
  const Array sort_keys[] = {{"the first array of sort keys", job.sort_keys[0], job.count},
                             {"the second array of sort keys", job.sort_keys[1], job.count}};
  const Array payloads[] = {{"the first array of payloads", job.payloads[0], job.count},
                            {"the second array of payloads", job.payloads[1], job.count}};
  require(scratch.size >= 1, "a sort without scratch");
  require_apart({sort_keys[0], sort_keys[1], payloads[0], payloads[1],
                 Array("the sort's scratch", scratch.data, scratch.size)});
  job.result = job.bits % 2;
  enqueue([=] {
    sort_keys[0].read();
    payloads[0].read();
    const SortKey mask = ~SortKey{0} >> (most_bits - job.bits);
    std::vector<std::pair<SortKey, uint32_t>> pairs(job.count);
    for (int32_t index = 0; index < job.count; ++index)
      pairs[index] = {job.sort_keys[0][index], job.payloads[0][index]};
    std::stable_sort(pairs.begin(), pairs.end(), [&](const auto& a, const auto& b) {
      return (a.first & mask) < (b.first & mask);
    });
    for (int32_t index = 0; index < job.count; ++index) {
      std::tie(job.sort_keys[job.result][index], job.payloads[job.result][index]) = pairs[index];
    }
    for (const Array* pair : {sort_keys, payloads}) {
      pair[job.result].write();
      pair[1 - job.result].mark_unwritten();
    }
  });
  mark_unwritten(scratch);
}

template void Stream::sort(detail::gpu::SortJob<uint32_t>&, Span<std::byte>) const;
template void Stream::sort(detail::gpu::SortJob<uint64_t>&, Span<std::byte>) const;

}  // namespace rowgrad::simulator
