#include "simulator/devices.hpp"

#include <deque>

#include "gpu/backend.hpp"
#include "rowgrad/detail/select.hpp"

namespace rowgrad::simulator {

void add_device(const char* name, const char* backend, const detail::gpu::Device& device) {
  static std::deque<Runtime> runtimes;
  static std::deque<detail::sim::GpuBackend> backends;
  detail::add_kernel({name, backend, "debug", "the shared GPU kernels in the lane simulator",
                      &backends.emplace_back(runtimes.emplace_back(device))});
}

}  // namespace rowgrad::simulator
