#include "gpu_check/launch_clock.hpp"

#include <cuda_runtime_api.h>

#include <memory>
#include <utility>

#include "rowgrad/error.hpp"

namespace rowgrad::gpu_check {
namespace {

using Event = std::shared_ptr<CUevent_st>;

struct Pending {
  LaunchTime launch;
  Event start;
  Event stop;
};

struct Recording;
Recording* current = nullptr;

struct Recording {
  Recording() { current = this; }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() { current = nullptr; }

  int call = 0;
  std::vector<Pending> launches;
};

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw Error(ErrorKind::device, detail::join("cannot time a launch: ", cudaGetErrorName(status)));
}

Event record(cudaStream_t stream) {
  cudaEvent_t handle{};
  check(cudaEventCreate(&handle));
  Event event(handle, cudaEventDestroy);
  check(cudaEventRecord(handle, stream));
  return event;
}

int64_t volume(dim3 size) { return int64_t{size.x} * size.y * size.z; }

template <class Launch>
cudaError_t timed(dim3 grid, dim3 block, cudaStream_t stream, const Launch& launch) {
  if (current == nullptr) return launch();
  Event start = record(stream);
  const cudaError_t status = launch();
  current->launches.push_back(
      {{current->call, volume(grid), volume(block), 0}, std::move(start), record(stream)});
  return status;
}

}  // namespace

std::vector<LaunchTime> time_launches(const std::function<void(int&)>& work) {
  Recording recording;
  work(recording.call);
  std::vector<LaunchTime> times;
  for (Pending& pending : recording.launches) {
    float milliseconds = 0;
    check(cudaEventSynchronize(pending.stop.get()));
    check(cudaEventElapsedTime(&milliseconds, pending.start.get(), pending.stop.get()));
    pending.launch.microseconds = 1e3 * milliseconds;
    times.push_back(pending.launch);
  }
  return times;
}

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
