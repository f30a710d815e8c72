// The calls in which HIP differs from CUDA. The others are in gpu/calls-inl.h.
#include "hip/calls.hpp"

#include <hip/hip_version.h>
#include <unistd.h>

#include <string>

#include "hip/loaded_runtimes.hpp"
#include "hip/tuning.hpp"

namespace rowgrad::detail::hip {

using gpu::Outcome;

Outcome outcome_of(hipError_t error) {
  switch (error) {
    case hipErrorInsufficientDriver:
      return Outcome::no_driver;
    case hipErrorNoDevice:
      // HIP also says this when there is no driver, whose file is /dev/kfd, or /dev/dxg under WSL.
      return access("/dev/kfd", F_OK) == 0 || access("/dev/dxg", F_OK) == 0 ? Outcome::no_device
                                                                            : Outcome::no_driver;
    case hipErrorNoBinaryForGpu:
    case hipErrorInvalidDeviceFunction:
    case hipErrorInvalidImage:
      return Outcome::no_code;
    case hipErrorOutOfMemory:
      return Outcome::no_memory;
    case hipErrorDeinitialized:
      return Outcome::ended;
    default:
      return Outcome::other;
  }
}

gpu::VendorFacts Calls::facts() const {
  return {"hip", ROWGRAD_TARGETS,
          "no AMD GPU driver; install amdgpu, or in a container pass /dev/kfd and /dev/dri",
          "no AMD GPU is visible; check rocminfo, HIP_VISIBLE_DEVICES, and that this user is in "
          "the render group"};
}

std::string Calls::clash() const { return clash_of_runtimes(HIP_VERSION_MAJOR); }

bool Calls::runs(std::string_view target, std::string_view architecture) const {
  return target == architecture;
}

Reply Calls::describe(int number, gpu::Device& device) const {
  hipDeviceProp_t properties{};
  const Reply reply = reply_to(hipGetDeviceProperties(&properties, number));
  const std::string with_features = properties.gcnArchName;  // "gfx90a:sramecc+:xnack-"
  const std::string name = with_features.substr(0, with_features.find(':'));
  device = {name, properties.warpSize, properties.multiProcessorCount,
            gpu::tuning_for(name, tuning_table)};
  // The kernels take their wave size from the architecture: see primitives.hpp.
  if (properties.warpSize == 64 && name.rfind("gfx9", 0) != 0)
    return reply_to(hipErrorNotSupported);
  return reply;
}

Reply Calls::allocate_pinned(void*& data, size_t bytes) const {
  return reply_to(hipHostMalloc(&data, bytes, hipHostMallocPortable | hipHostMallocMapped));
}

Reply Calls::release_pinned(void* data) const { return free_with(hipHostFree, data); }

}  // namespace rowgrad::detail::hip
