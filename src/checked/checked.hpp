// The back end "checked", which compares any kernel with the reference.
#pragma once

#include <memory>

#include "rowgrad/detail/backend.hpp"

namespace rowgrad::detail {

// Wraps a kernel so that each call also runs `reference` on host copies of what the call touches.
// At the first element that differs it puts back what was there, and throws. It allocates and
// waits for the device, so it is for debugging only.
std::unique_ptr<const Backend> make_checked(const char* name, const Backend& inner,
                                            const Backend& reference);

}  // namespace rowgrad::detail
