// The list of kernels. This is the one file that knows which back ends a build has.
#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "checked/checked.hpp"
#include "reference/reference.hpp"
#include "rowgrad/detail/select.hpp"
#include "rowgrad/explain.hpp"

#ifdef ROWGRAD_WITH_HIGHWAY
#include "cpu/cpu.hpp"
#endif
#ifdef ROWGRAD_WITH_CUDA
#include "cuda/cuda.hpp"
#endif
#ifdef ROWGRAD_WITH_HIP
#include "hip/hip.hpp"
#endif

namespace rowgrad {

const char* version() { return ROWGRAD_VERSION; }

namespace detail {
namespace {

void build(Kernel& kernel, const Backend& backend, const char* (*probe)()) {
  kernel.plain = &backend;
  kernel.missing = "";
  kernel.probe = probe;
}

std::vector<Kernel> built_in_kernels() {
  std::vector<Kernel> kernels;
#ifdef ROWGRAD_WITH_HIGHWAY
  for (const Kernel& kernel : cpu::kernels()) kernels.push_back(kernel);
#else
  kernels.push_back({"cpu", "cpu", "stable", "vector kernels", nullptr,
                     "this build lacks Highway; install it (Debian: libhwy-dev) and build again"});
#endif
  // A GPU's kernels stay experimental until they have passed on hardware.
  kernels.push_back({"gpu_generic", "cuda", "experimental", "the shared GPU kernels, with CUB",
                     nullptr, "this build lacks CUDA; configure with -DROWGRAD_CUDA=ON"});
#ifdef ROWGRAD_WITH_CUDA
  build(kernels.back(), cuda::backend(), cuda::probe);
#endif
  kernels.push_back({"gpu_generic", "hip", "experimental", "the shared GPU kernels, for AMD",
                     nullptr, "this build lacks HIP; configure with -DROWGRAD_HIP=ON"});
#ifdef ROWGRAD_WITH_HIP
  build(kernels.back(), hip::backend(), hip::probe);
#endif
  kernels.push_back({"hip_tuned", "hip", "experimental",
                     "the backward kernel for AMD's 64-lane waves", nullptr,
                     "this build lacks the tuned HIP kernel; configure with -DROWGRAD_HIP=ON "
                     "-DROWGRAD_HIP_BACKWARD=ON"});
#ifdef ROWGRAD_WITH_HIP_BACKWARD
  build(kernels.back(), hip::tuned_backend(), hip::probe);
#endif
  kernels.push_back({"reference", "reference", "debug",
                     "plain scalar loops that define the results", &reference::backend()});
  return kernels;
}

// Calls read the list without a lock. So a change publishes a new list and keeps the old ones,
// which other threads may still be reading.
class Catalog {
 public:
  Catalog() { publish(built_in_kernels()); }

  const std::vector<Kernel>& kernels() const { return *current_.load(std::memory_order_acquire); }

  template <class Edit>
  void change(const Edit& edit) {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::vector<Kernel> copy = kernels();
    edit(copy);
    publish(std::move(copy));
  }

 private:
  void publish(std::vector<Kernel> kernels) {
    for (Kernel& kernel : kernels) {
      if (kernel.plain == nullptr || kernel.checked != nullptr) continue;
      kernel.checked =
          checkers_.emplace_back(make_checked(kernel.name, *kernel.plain, reference::backend()))
              .get();
    }
    current_.store(&lists_.emplace_back(std::move(kernels)), std::memory_order_release);
  }

  std::mutex mutex_;
  std::list<std::vector<Kernel>> lists_;
  std::vector<std::unique_ptr<const Backend>> checkers_;
  std::atomic<const std::vector<Kernel>*> current_{};
};

Catalog& the_catalog() {
  // It is never destroyed, since other threads and static destructors may still call in at exit.
  static auto* const catalog = new Catalog;
  return *catalog;
}

}  // namespace

Span<const Kernel> catalog() { return the_catalog().kernels(); }

void add_kernel(Kernel kernel) {
  the_catalog().change([&](std::vector<Kernel>& kernels) { kernels.push_back(kernel); });
}

void supply_kernel(std::string_view backend, std::string_view name, const Backend& plain,
                   const char* (*probe)()) {
  the_catalog().change([&](std::vector<Kernel>& kernels) {
    for (Kernel& kernel : kernels) {
      const bool is_named = backend == kernel.backend && name == kernel.name;
      if (is_named && kernel.plain == nullptr) build(kernel, plain, probe);
    }
  });
}

}  // namespace detail
}  // namespace rowgrad
