// The HIP back end, for code that includes no vendor header.
#pragma once

#include "rowgrad/detail/backend.hpp"

namespace rowgrad::detail::hip {

const Backend& backend();
// Only in a build with ROWGRAD_HIP_BACKWARD.
const Backend& tuned_backend();
// Why no device can be used, or "" if one can. The first call starts the driver.
const char* probe();

}  // namespace rowgrad::detail::hip
