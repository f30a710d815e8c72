#include "gpu/backend.hpp"
#include "hip/calls.hpp"
#include "hip/hip.hpp"

namespace rowgrad::detail::hip {
namespace {

struct Parts {
  Calls calls;
  Runtime runtime{calls};
  GpuBackend backend{runtime};
};

// Never destroyed, so that a Buffer with static storage can outlive it.
const Parts& parts() {
  static const Parts* const parts = new Parts;
  return *parts;
}

}  // namespace

const Backend& backend() { return parts().backend; }

const char* probe() { return parts().runtime.probe(); }

}  // namespace rowgrad::detail::hip
