// Puts the HIP back end together from the shared kernels and HIP's calls.
#include "gpu/backend.hpp"
#include "hip/calls.hpp"
#include "hip/hip.hpp"

namespace rowgrad::detail::hip {

// It is never destroyed, so that a Buffer with static storage can outlive it.
const Backend& backend() {
  static const auto* const only = new GpuBackend(*new Runtime(*new Calls));
  return *only;
}

const char* probe() { return static_cast<const Runtime&>(backend().memory()).probe(); }

}  // namespace rowgrad::detail::hip
