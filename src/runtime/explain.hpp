// The two forms of an explanation, which the tests call with choices of their own.
#pragma once

#include <string_view>

#include "rowgrad/detail/select.hpp"
#include "rowgrad/explain.hpp"

namespace rowgrad::detail {

// For an update of real tables, as ROWGRAD_LOG prints it.
Explanation explain_choice(const Choice& choice, std::string_view architecture,
                           const Layout& layout);
// For a query that names its device.
Explanation explain_choice(const Choice& choice, const Query& query);

}  // namespace rowgrad::detail
