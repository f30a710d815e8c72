// Puts the CUDA kernels into the catalog when librowgrad_cuda is loaded. That starts no driver.
#include "cuda/cuda.hpp"

#include "rowgrad/detail/select.hpp"

namespace rowgrad::detail::cuda {
namespace {

[[maybe_unused]] const bool supplied = [] {
  supply_kernel("cuda", "gpu_generic", backend(), probe);
  return true;
}();

}  // namespace
}  // namespace rowgrad::detail::cuda
