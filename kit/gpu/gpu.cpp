#include "kit/gpu/gpu.hpp"

#include <string_view>

#include "kit/gpu/vendor_gpu.hpp"
#include "rowgrad/detail/select.hpp"

namespace rowgrad::kit {

std::unique_ptr<Gpu> open_gpu(const Context& context) {
  const detail::Choice choice = detail::resolve(context);
  choice.backend().architecture(context);  // throws if this one device cannot be used
  const std::string_view backend = choice.kernel->backend;
#ifdef ROWGRAD_WITH_CUDA
  if (backend == "cuda") return open_cuda(context.device);
#endif
#ifdef ROWGRAD_WITH_HIP
  if (backend == "hip") return open_hip(context.device);
#endif
  throw Error(ErrorKind::argument,
              detail::join("'", backend, "' is not a GPU back end; those are cuda and hip"));
}

}  // namespace rowgrad::kit
