// CUDA's side of launch_clock.hpp.
#include <cuda_runtime_api.h>

#include "gpu_check/launch_clock.hpp"
#include "rowgrad/error.hpp"

// Their header is a package of its own, which a toolkit may lack.
extern "C" cudaError_t cudaProfilerStart();
extern "C" cudaError_t cudaProfilerStop();

namespace rowgrad::gpu_check {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw Error(ErrorKind::device, detail::join("cannot time a launch: ", cudaGetErrorName(status)));
}

cudaEvent_t handle_of(const vendor::Event& event) { return static_cast<cudaEvent_t>(event.get()); }

// No kernel's name is passed on here, since the emulator's profile has them.
template <class Launch>
cudaError_t timed(dim3 grid, dim3 block, cudaStream_t stream, const Launch& launch) {
  cudaError_t status{};
  watch_launch(volume(grid), volume(block), nullptr, stream, [&] { status = launch(); });
  return status;
}

}  // namespace

const char* const vendor::backend = "cuda";

vendor::Event vendor::record(void* stream) {
  cudaEvent_t handle{};
  check(cudaEventCreate(&handle));
  Event event(handle, cudaEventDestroy);
  check(cudaEventRecord(handle, static_cast<cudaStream_t>(stream)));
  return event;
}

float vendor::milliseconds_between(const Event& start, const Event& stop) {
  float milliseconds = 0;
  check(cudaEventSynchronize(handle_of(stop)));
  check(cudaEventElapsedTime(&milliseconds, handle_of(start), handle_of(stop)));
  return milliseconds;
}

void vendor::set_profiling(bool on) { on ? cudaProfilerStart() : cudaProfilerStop(); }

// The linker's --wrap gives these names. nvcc turns <<<...>>> into the second call.
extern "C" {

cudaError_t __real_cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t);
cudaError_t __real___cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t);
cudaError_t __real_cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**);

cudaError_t __wrap_cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                    size_t shared, cudaStream_t stream) {
  return timed(grid, block, stream, [&] {
    return __real_cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
  });
}

cudaError_t __wrap___cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                                      size_t shared, cudaStream_t stream) {
  return timed(grid, block, stream, [&] {
    return __real___cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
  });
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel,
                                       void** arguments) {
  return timed(launch->gridDim, launch->blockDim, launch->stream,
               [&] { return __real_cudaLaunchKernelExC(launch, kernel, arguments); });
}

}  // extern "C"

}  // namespace rowgrad::gpu_check
