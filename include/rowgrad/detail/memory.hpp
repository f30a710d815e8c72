#pragma once

#include <cstdint>
#include <utility>

#include "rowgrad/context.hpp"

namespace rowgrad::detail {

struct Queue {
  int device = 0;
  void* stream = nullptr;
};

inline Queue queue_of(const Context& context) { return {context.device, context.stream}; }

// A kind of memory: the host's, or one vendor's. Back ends that share one can share Tables.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual const char* name() const = 0;
  // Zeros, aligned to at least 64 bytes.
  virtual void* allocate(Queue queue, int64_t bytes) const = 0;
  virtual void release(Queue queue, void* data, int64_t bytes) const noexcept = 0;
  // Both are ordered on the stream, and wait for it.
  virtual void write(Queue queue, void* target, const void* host, int64_t bytes) const = 0;
  virtual void read(Queue queue, const void* source, void* host, int64_t bytes) const = 0;
};

const Memory& host_memory();

class Allocation {
 public:
  Allocation() = default;
  Allocation(const Memory& memory, const Context& context, int64_t bytes)
      : memory_(&memory),
        queue_(queue_of(context)),
        data_(bytes > 0 ? memory.allocate(queue_, bytes) : nullptr),
        bytes_(bytes) {}
  Allocation(Allocation&& other) noexcept { *this = std::move(other); }
  Allocation& operator=(Allocation&& other) noexcept {
    std::swap(memory_, other.memory_);
    std::swap(queue_, other.queue_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Allocation() {
    if (data_ != nullptr) memory_->release(queue_, data_, bytes_);
  }

  void* data() const { return data_; }
  int64_t bytes() const { return bytes_; }
  bool serves(const Memory& memory, const Context& context) const {
    return memory_ == &memory && (memory_ == &host_memory() || queue_.device == context.device);
  }
  const Memory& memory() const { return *memory_; }
  int device() const { return queue_.device; }

  void write(int64_t at, const void* host, int64_t bytes) const {
    if (bytes > 0) memory_->write(queue_, static_cast<char*>(data_) + at, host, bytes);
  }
  void read(int64_t at, void* host, int64_t bytes) const {
    if (bytes > 0) memory_->read(queue_, static_cast<char*>(data_) + at, host, bytes);
  }

 private:
  const Memory* memory_ = nullptr;
  Queue queue_;
  void* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace rowgrad::detail
