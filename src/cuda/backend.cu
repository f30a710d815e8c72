// Puts the CUDA back end together from the shared kernels and CUDA's calls.
#include "cuda/calls.hpp"
#include "cuda/cuda.hpp"
#include "gpu/backend.hpp"

namespace rowgrad::detail::cuda {

// It is never destroyed, so that a Buffer with static storage can outlive it.
const Backend& backend() {
  static const auto* const only = new GpuBackend(*new Runtime(*new Calls));
  return *only;
}

const char* probe() { return static_cast<const Runtime&>(backend().memory()).probe(); }

}  // namespace rowgrad::detail::cuda
