// The calls in which CUDA differs from HIP. The others are in gpu/calls-inl.h.
#include "cuda/calls.hpp"

#include <string>

#include "cuda/tuning.hpp"

namespace rowgrad::detail::cuda {

using gpu::Outcome;

Outcome outcome_of(cudaError_t error) {
  switch (error) {
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorSystemDriverMismatch:
      return Outcome::no_driver;
    case cudaErrorNoDevice:
      return Outcome::no_device;
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return Outcome::no_code;
    case cudaErrorMemoryAllocation:
      return Outcome::no_memory;
    case cudaErrorCudartUnloading:
    case cudaErrorInitializationError:  // as in a forked child
      return Outcome::ended;
    default:
      return Outcome::other;
  }
}

gpu::VendorFacts Calls::facts() const {
  return {"cuda", ROWGRAD_TARGETS,
          "no NVIDIA driver, or one too old for CUDA " ROWGRAD_TOOLKIT
          "; install or update it, or in a container pass --gpus",
          "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"};
}

std::string Calls::clash() const { return ""; }

// Machine code also runs on later chips of the same major version.
bool Calls::runs(std::string_view target, std::string_view architecture) const {
  const auto capability = [](std::string_view name) {
    return std::stoi(std::string(name.substr(name.find('_') + 1)));
  };
  const int built = capability(target), found = capability(architecture);
  return built / 10 == found / 10 && built <= found;
}

Reply Calls::describe(int number, gpu::Device& device) const {
  cudaDeviceProp properties{};
  const Reply reply = reply_to(cudaGetDeviceProperties(&properties, number));
  const std::string name = "sm_" + std::to_string(properties.major * 10 + properties.minor);
  device = {name, properties.warpSize, properties.multiProcessorCount,
            gpu::tuning_for(name, tuning_table)};
  return reply;
}

Reply Calls::allocate_pinned(void*& data, size_t bytes) const {
  return reply_to(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped));
}

Reply Calls::release_pinned(void* data) const { return free_with(cudaFreeHost, data); }

}  // namespace rowgrad::detail::cuda
