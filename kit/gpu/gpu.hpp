// What checking and timing need from a GPU, beyond what the library itself offers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "rowgrad/context.hpp"

namespace rowgrad::kit {

struct GpuFacts {
  std::string name;
  std::string versions;  // of the runtime, and what else its vendor tells
  int multiprocessors = 0;
};

// One stream on one device. It must outlive every Buffer that was made on the stream. A failed call
// throws ErrorKind::device.
class Gpu {
 public:
  // Queues a captured graph on the stream.
  using Replay = std::function<void()>;

  Gpu() = default;
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  virtual ~Gpu() = default;

  virtual GpuFacts facts() const = 0;
  virtual int64_t free_bytes() const = 0;
  // For Context::stream.
  virtual void* stream() const = 0;
  // Queues a copy within the device's memory.
  virtual void copy(void* target, const void* source, int64_t bytes) = 0;
  // How long the device takes over what `work` queues. It waits for that.
  virtual double seconds(const std::function<void()>& work) = 0;
  // Records what `work` queues on the stream that it is given, and runs none of it.
  virtual Replay capture(const std::function<void(void* stream)>& work) = 0;
};

// Makes the Context's device the current one. Throws ErrorKind::unavailable, with the reason, if
// the back end cannot run, and ErrorKind::argument if it is not CUDA or HIP.
std::unique_ptr<Gpu> open_gpu(const Context& context);

}  // namespace rowgrad::kit
