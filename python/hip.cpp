// Puts the HIP kernels into the catalog when librowgrad_hip is loaded. That starts no driver.
#include "hip/hip.hpp"

#include "rowgrad/detail/select.hpp"

namespace rowgrad::detail::hip {
namespace {

[[maybe_unused]] const bool supplied = [] {
  supply_kernel("hip", "gpu_generic", backend(), probe);
#ifdef ROWGRAD_WITH_HIP_BACKWARD
  supply_kernel("hip", "hip_tuned", tuned_backend(), probe);
#endif
  return true;
}();

}  // namespace
}  // namespace rowgrad::detail::hip
