// The calls into HIP's runtime.
#pragma once

#include <hip/hip_runtime_api.h>

#include "gpu/vendor.hpp"

#define ROWGRAD_VENDOR(name) hip##name
namespace rowgrad::detail::hip {
#include "gpu/calls-inl.h"
}
#undef ROWGRAD_VENDOR
