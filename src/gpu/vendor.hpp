// The calls into one vendor's runtime and sorting library. They decide nothing, so that all the
// logic around them (vendor_runtime.hpp) can be tested without a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "gpu/device.hpp"

namespace rowgrad::detail::gpu {

enum class Outcome : uint8_t { success, no_driver, no_device, no_code, no_memory, ended, other };

struct Reply {
  Outcome outcome = Outcome::success;
  const char* error = "";  // the vendor's name for it
};

struct VendorFacts {
  const char* name;       // of the back end
  const char* targets;    // that this binary has code for, between commas
  const char* no_driver;  // what is wrong and what to do about it
  const char* no_device;
};

// The first six calls need no device to be current. The others act on the current one.
class Vendor {
 public:
  virtual ~Vendor() = default;

  virtual VendorFacts facts() const = 0;
  // Says what else in the process makes the runtime unsafe to use, or "". It starts no driver.
  virtual std::string clash() const = 0;
  virtual bool runs(std::string_view target, std::string_view architecture) const = 0;
  virtual Reply count_devices(int& count) const = 0;
  virtual Reply describe(int number, Device& device) const = 0;
  virtual Reply set_device(int number) const = 0;

  virtual Reply get_device(int& number) const = 0;
  virtual Reply allocate(void*& data, size_t bytes) const = 0;
  virtual Reply release(void* data) const = 0;
  // Host memory that every device reaches at the same address.
  virtual Reply allocate_pinned(void*& data, size_t bytes) const = 0;
  virtual Reply release_pinned(void* data) const = 0;
  virtual Reply wait(void* stream) const = 0;

  // These only queue their work.
  virtual Reply zero(void* data, size_t bytes, void* stream) const = 0;
  virtual Reply upload(void* target, const void* host, size_t bytes, void* stream) const = 0;
  virtual Reply download(void* host, const void* source, size_t bytes, void* stream) const = 0;
  virtual Reply launch(const void* entry, unsigned blocks, unsigned threads, void** arguments,
                       void* stream) const = 0;
  // With null scratch these set `bytes` to what they need, and do nothing else.
  virtual Reply sort(SortJob<uint32_t>& job, void* scratch, size_t& bytes, void* stream) const = 0;
  virtual Reply sort(SortJob<uint64_t>& job, void* scratch, size_t& bytes, void* stream) const = 0;
};

}  // namespace rowgrad::detail::gpu
