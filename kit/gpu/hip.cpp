// HIP's names for the calls of vendor_gpu.hpp.
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>

#include "kit/gpu/vendor_gpu.hpp"

namespace rowgrad::kit {
namespace {

struct Hip {
  using Status = hipError_t;
  using Properties = hipDeviceProp_t;
  using Stream = hipStream_t;
  using Event = hipEvent_t;
  using Graph = hipGraph_t;
  using Executable = hipGraphExec_t;

  static constexpr Status success = hipSuccess;
  static constexpr unsigned non_blocking = hipStreamNonBlocking;
  static constexpr auto within_device = hipMemcpyDeviceToDevice;
  static constexpr auto strictest_capture = hipStreamCaptureModeGlobal;

  static constexpr auto error_name = hipGetErrorName;
  static constexpr auto take_last_error = hipGetLastError;
  static constexpr auto set_device = hipSetDevice;
  static constexpr auto get_properties = hipGetDeviceProperties;
  static constexpr auto runtime_version = hipRuntimeGetVersion;
  static constexpr auto driver_version = hipDriverGetVersion;
  static constexpr auto memory_info = hipMemGetInfo;
  static constexpr auto copy = hipMemcpyAsync;
  static constexpr auto create_stream = hipStreamCreateWithFlags;
  static constexpr auto destroy_stream = hipStreamDestroy;
  static constexpr auto create_event = hipEventCreate;
  static constexpr auto destroy_event = hipEventDestroy;
  static constexpr auto record = hipEventRecord;
  static constexpr auto wait_for = hipEventSynchronize;
  static constexpr auto elapsed = hipEventElapsedTime;
  static constexpr auto begin_capture = hipStreamBeginCapture;
  static constexpr auto end_capture = hipStreamEndCapture;
  static constexpr auto destroy_graph = hipGraphDestroy;
  static constexpr auto instantiate = hipGraphInstantiateWithFlags;
  static constexpr auto destroy_executable = hipGraphExecDestroy;
  static constexpr auto launch = hipGraphLaunch;

  // HIP documents its driver version as one not to rely on.
  static std::string versions(int runtime, int) {
    return detail::join("HIP ", runtime / 10000000, ".", runtime / 100000 % 100, ".",
                        runtime % 100000, ", built with ", HIP_VERSION_MAJOR, ".",
                        HIP_VERSION_MINOR, ".", HIP_VERSION_PATCH);
  }
};

}  // namespace

std::unique_ptr<Gpu> open_hip(int device) { return std::make_unique<VendorGpu<Hip>>(device); }

}  // namespace rowgrad::kit
