// The one symbol that a module of trial kernels shows.
#include "gpu/backend.hpp"

extern "C" __attribute__((visibility("default"))) const rowgrad::detail::Backend* rowgrad_trial(
    const rowgrad::detail::gpu::VendorRuntime& runtime) {
  return new rowgrad::detail::ROWGRAD_GPU::GpuBackend(runtime);
}
