// The calls into CUDA's runtime.
#pragma once

#include <cuda_runtime_api.h>

#include "gpu/vendor.hpp"

#define ROWGRAD_VENDOR(name) cuda##name
namespace rowgrad::detail::cuda {
#include "gpu/calls-inl.h"
}
#undef ROWGRAD_VENDOR
