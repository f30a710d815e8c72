// The Runtime and Stream of platform.hpp, for any vendor. They find the devices, make the right one
// current, and turn the vendor's error codes into messages that say what to do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <type_traits>
#include <vector>

#include "gpu/vendor.hpp"
#include "rowgrad/detail/memory.hpp"
#include "rowgrad/types.hpp"

namespace rowgrad::detail::gpu {

// Leaves the driver alone until its first use.
class VendorRuntime final : public Memory {
 public:
  explicit VendorRuntime(const Vendor& vendor) : vendor_(vendor) {}

  const char* name() const override { return vendor_.facts().name; }
  void* allocate(Queue queue, int64_t bytes) const override;
  void release(Queue queue, void* data, int64_t bytes) const noexcept override {
    release_with(&Vendor::release, queue, data, bytes);
  }
  void write(Queue queue, void* target, const void* host, int64_t bytes) const override;
  void read(Queue queue, const void* source, void* host, int64_t bytes) const override;

  // Why no device can be used, or "" if one can.
  const char* probe() const { return survey().problem.c_str(); }

  // Host memory that the devices can reach.
  const Memory& pinned() const { return pinned_; }

 private:
  friend class VendorStream;

  class Pinned final : public Memory {
   public:
    explicit Pinned(const VendorRuntime& runtime) : runtime_(runtime) {}

    const char* name() const override { return "pinned"; }
    void* allocate(Queue queue, int64_t bytes) const override;
    void release(Queue queue, void* data, int64_t bytes) const noexcept override {
      runtime_.release_with(&Vendor::release_pinned, queue, data, bytes);
    }
    void write(Queue queue, void* target, const void* host, int64_t bytes) const override;
    void read(Queue queue, const void* source, void* host, int64_t bytes) const override;

   private:
    const VendorRuntime& runtime_;
  };

  struct FoundDevice {
    Device device;
    std::string problem;  // why it cannot be used, or ""
  };
  struct Survey {
    std::vector<FoundDevice> devices;
    std::string problem;  // why none can be used, or ""
  };

  using Release = Reply (Vendor::*)(void*) const;

  void release_with(Release call, Queue queue, void* data, int64_t bytes) const noexcept;
  const Survey& survey() const;
  Survey take_survey() const;
  FoundDevice examine(int number) const;
  const Device& usable_device(int number) const;
  std::string lacks_code(int number, const Device& device) const;

  const Vendor& vendor_;
  Pinned pinned_{*this};
  mutable std::once_flag surveyed_;
  mutable Survey survey_;
};

// Makes the queue's device current while it lives, and then restores the caller's.
class VendorStream {
 public:
  VendorStream(const VendorRuntime& runtime, Queue queue);
  VendorStream(const VendorStream&) = delete;
  VendorStream& operator=(const VendorStream&) = delete;
  ~VendorStream();

  const Device& device() const { return device_; }
  void zero(void* data, int64_t bytes) const;
  template <class SortKey>
  void sort(SortJob<SortKey>& job, Span<std::byte> scratch) const;
  void mark_unwritten(Span<std::byte>) const {}

  // `entry` is the __global__ function that takes a Kernel.
  template <class Kernel>
  void launch_entry(void (*entry)(Kernel), int64_t blocks, const Kernel& kernel) const {
    static_assert(sizeof(Kernel) <= 4096 && std::is_trivially_copyable_v<Kernel>);
    static_assert(Kernel::threads % 64 == 0 && Kernel::threads <= 1024);
    launch(Kernel::name, reinterpret_cast<const void*>(entry), blocks, Kernel::threads, &kernel);
  }

 private:
  friend class VendorRuntime;

  void launch(const char* name, const void* entry, int64_t blocks, int threads,
              const void* kernel) const;
  void wait() const;
  template <class... Parts>
  void check(Reply reply, const Parts&... what) const;

  const VendorRuntime& runtime_;
  const Vendor& vendor_;
  Queue queue_;
  const Device& device_;
  int callers_device_ = 0;
};

}  // namespace rowgrad::detail::gpu
