#pragma once

#include "rowgrad/detail/select.hpp"
#include "rowgrad/explain.hpp"

namespace rowgrad::detail {

// Pure. The query names its device.
Explanation explain_choice(const Choice& choice, const Query& query);

}  // namespace rowgrad::detail
