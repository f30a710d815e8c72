// A back end's memory, as the host allocates it and copies to and from it.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "rowgrad/context.hpp"
#include "rowgrad/error.hpp"
#include "rowgrad/limits.hpp"

namespace rowgrad::detail {

// The part of a Context that orders copies.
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
  // Returns zeros, aligned to at least 64 bytes.
  virtual void* allocate(Queue queue, int64_t bytes) const = 0;
  virtual void release(Queue queue, void* data, int64_t bytes) const noexcept = 0;
  // Both are ordered on the stream, and wait for it.
  virtual void write(Queue queue, void* target, const void* host, int64_t bytes) const = 0;
  virtual void read(Queue queue, const void* source, void* host, int64_t bytes) const = 0;
};

const Memory& host_memory();

// The bytes of `count` elements, for the public array class that `what` names.
template <class T>
int64_t array_bytes(int64_t count, const char* what) {
  static_assert(std::is_trivially_copyable_v<T>);
  require_range(count, 0, limits::elements, what, ": the size");
  return count * int64_t{sizeof(T)};
}

// Bytes that it owns, in one kind of memory on one device.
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
  // Whether a call with this memory and Context can read it.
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
