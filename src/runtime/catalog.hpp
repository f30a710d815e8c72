// For a back end that is linked apart from the library, as those of the Python package are.
#pragma once

#include <string_view>

#include "rowgrad/detail/backend.hpp"

namespace rowgrad::detail {

// Fills in a kernel that the catalog lists as not built. Other threads may be making calls.
void supply_kernel(std::string_view backend, std::string_view name, const Backend& plain,
                   const char* (*probe)());

}  // namespace rowgrad::detail
