// CUDA's names for the calls of vendor_gpu.hpp.
#include <cuda_runtime_api.h>

#include "kit/gpu/vendor_gpu.hpp"

namespace rowgrad::kit {
namespace {

struct Cuda {
  using Status = cudaError_t;
  using Properties = cudaDeviceProp;
  using Stream = cudaStream_t;
  using Event = cudaEvent_t;
  using Graph = cudaGraph_t;
  using Executable = cudaGraphExec_t;

  static constexpr Status success = cudaSuccess;
  static constexpr unsigned non_blocking = cudaStreamNonBlocking;
  static constexpr auto within_device = cudaMemcpyDeviceToDevice;
  static constexpr auto strictest_capture = cudaStreamCaptureModeGlobal;

  static constexpr auto error_name = cudaGetErrorName;
  static constexpr auto take_last_error = cudaGetLastError;
  static constexpr auto set_device = cudaSetDevice;
  static constexpr auto get_properties = cudaGetDeviceProperties;
  static constexpr auto runtime_version = cudaRuntimeGetVersion;
  static constexpr auto driver_version = cudaDriverGetVersion;
  static constexpr auto memory_info = cudaMemGetInfo;
  static constexpr auto copy = cudaMemcpyAsync;
  static constexpr auto create_stream = cudaStreamCreateWithFlags;
  static constexpr auto destroy_stream = cudaStreamDestroy;
  static constexpr auto create_event = cudaEventCreate;
  static constexpr auto destroy_event = cudaEventDestroy;
  static constexpr auto record = cudaEventRecord;
  static constexpr auto wait_for = cudaEventSynchronize;
  static constexpr auto elapsed = cudaEventElapsedTime;
  static constexpr auto begin_capture = cudaStreamBeginCapture;
  static constexpr auto end_capture = cudaStreamEndCapture;
  static constexpr auto destroy_graph = cudaGraphDestroy;
  static constexpr auto instantiate = cudaGraphInstantiateWithFlags;
  static constexpr auto destroy_executable = cudaGraphExecDestroy;
  static constexpr auto launch = cudaGraphLaunch;

  static std::string versions(int runtime, int driver) {
    const auto text = [](int number) {
      return detail::join(number / 1000, ".", number % 1000 / 10);
    };
    return detail::join("CUDA ", text(runtime), ", on a driver for CUDA ", text(driver));
  }
};

}  // namespace

std::unique_ptr<Gpu> open_cuda(int device) { return std::make_unique<VendorGpu<Cuda>>(device); }

}  // namespace rowgrad::kit
